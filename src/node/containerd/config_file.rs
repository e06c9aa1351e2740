//! containerd's `config.toml`, which its releases read differently.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use toml::{Table, Value};

use super::{REGISTRY_TABLE_V2, REGISTRY_TABLE_V3};
use crate::node::{Node, list, read_toml, texts};

/// What containerd 2.2 takes if `config_path` is not set.
pub const DEFAULT_CONFIG_PATH: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";

/// Ends a circle of imports whose paths grow, as they do with `..`.
const MAX_FILES: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    V1,
    V2,
    V2_2,
    V2_3,
}

impl Release {
    /// The oldest that the program may be, going by text in it. A pod cannot run a node's programs.
    pub fn of_program(path: &Path) -> Option<Self> {
        const CHUNK_BYTES: u64 = 1 << 20;
        let marks = [("containerd/containerd/v2", Self::V2), (DEFAULT_CONFIG_PATH, Self::V2_2)];
        let (mut file, mut chunk, mut found) = (File::open(path).ok()?, Vec::new(), [false; 2]);
        while file.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).ok()? > 0 {
            for (found, (mark, _)) in found.iter_mut().zip(marks) {
                *found |= memchr::memmem::find(&chunk, mark.as_bytes()).is_some();
            }
            chunk.drain(..chunk.len().saturating_sub(DEFAULT_CONFIG_PATH.len()));
        }
        Some(
            marks
                .iter()
                .zip(found)
                .take_while(|(_, found)| *found)
                .last()
                .map_or(Self::V1, |((_, it), _)| *it),
        )
    }
}

/// A file and all that it imports, in the order in which containerd merges them.
#[derive(Default)]
pub struct Config(Vec<(PathBuf, Table)>);

impl Config {
    /// `file` is as the node names it.
    pub fn read(node: &Node, file: &Path) -> Result<Self> {
        let (mut names, mut files) = (vec![file.to_owned()], Vec::new());
        while let Some(name) = names.get(files.len()).cloned() {
            let table = read_toml(&node.path(&name))?;
            for import in texts(table.get("imports")) {
                let found = expand(node, &name.with_file_name("").join(import))?;
                let new: Vec<_> = found.into_iter().filter(|it| !names.contains(it)).collect();
                names.extend(new);
            }
            ensure!(names.len() <= MAX_FILES, "{} imports more than {MAX_FILES} files", file.display());
            files.push((node.path(name), table));
        }
        Ok(Self(files))
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|(path, _)| path.as_path())
    }

    fn version(&self) -> i64 {
        self.0.iter().filter_map(|(_, table)| table.get("version")?.as_integer()).max().unwrap_or(1)
    }

    /// The oldest that accepts this version of the file.
    pub fn oldest_release(&self) -> Release {
        match self.version() {
            ..=2 => Release::V1,
            3 => Release::V2,
            _ => Release::V2_3,
        }
    }

    pub fn disables_cri(&self) -> bool {
        let mut disabled = self.0.iter().flat_map(|(_, table)| texts(table.get("disabled_plugins")));
        disabled.any(|plugin| ["cri", REGISTRY_TABLE_V2, REGISTRY_TABLE_V3].contains(&plugin))
    }

    fn plugin<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |(_, table)| table.get("plugins")?.get(name))
    }

    /// The name under `plugins` at which the file's version has the registry settings.
    fn plugin_name(&self) -> &'static str {
        match self.version() {
            ..=1 => "cri",
            2 => REGISTRY_TABLE_V2,
            _ => REGISTRY_TABLE_V3,
        }
    }

    /// The `registry` table that `release` ends up with.
    pub fn registry(&self, release: Release) -> Table {
        let registry = |plugin: &Value| plugin.get("registry")?.as_table().cloned();
        if release == Release::V1 {
            // An import replaces all of a plugin's settings.
            return self.plugin(self.plugin_name()).last().and_then(registry).unwrap_or_default();
        }
        // An older table is converted, and replaces a newer one. 2.0 to 2.2 skip that for version 1.
        let oldest = if self.version() < 2 && release < Release::V2_3 {
            REGISTRY_TABLE_V3
        } else {
            self.plugin_name()
        };
        let names = ["cri", REGISTRY_TABLE_V2, REGISTRY_TABLE_V3].into_iter();
        let merged = |name| self.plugin(name).filter_map(registry).flatten().collect::<Table>();
        names.skip_while(|name| *name != oldest).map(merged).find(|it| !it.is_empty()).unwrap_or_default()
    }

    /// Whether a setting keeps pulls away from the transfer service, which takes `config_path` for one directory.
    pub fn pulls_locally(&self) -> bool {
        let has_logins = |key| {
            self.registry(Release::V2).get(key).and_then(Value::as_table).is_some_and(|it| !it.is_empty())
        };
        let older = self.plugin(REGISTRY_TABLE_V2).flat_map(|it| [Some(it), it.get("containerd")]).flatten();
        let is_local = |plugin: &Value| {
            let flag = |key| plugin.get(key).and_then(Value::as_bool);
            ["use_local_image_pull", "discard_unpacked_layers", "image_pull_with_sync_fs"]
                .into_iter()
                .any(|key| flag(key) == Some(true))
                || flag("disable_snapshot_annotations") == Some(false)
                || plugin
                    .get("max_concurrent_downloads")
                    .and_then(Value::as_integer)
                    .is_some_and(|it| it != 3)
        };
        has_logins("configs")
            || has_logins("auths")
            || self.plugin(REGISTRY_TABLE_V3).chain(older).any(is_local)
    }

    /// Why `release` would miss the mirrors that the newest finds.
    pub fn missed_by(&self, release: Release) -> Option<String> {
        let has_mirrors = |release| {
            let registry = self.registry(release);
            config_path(&registry).is_some() || inline_mirrors(&registry).is_some()
        };
        if release < self.oldest_release() || has_mirrors(release) || !has_mirrors(Release::V2_3) {
            return None;
        }
        let (main, _) = self.0.first()?;
        if self.version() < 2 {
            let remedy =
                format!("write version = 2 at its top, and use [plugins.\"{REGISTRY_TABLE_V2}\".registry]");
            return Some(format!(
                "not every containerd reads the registry settings of {}: {remedy}",
                main.display()
            ));
        }
        let has_table =
            |table: &Table| table.get("plugins").is_some_and(|it| it.get(REGISTRY_TABLE_V2).is_some());
        let last = self.0.iter().rfind(|(_, table)| has_table(table)).map_or(main, |(file, _)| file);
        Some(format!(
            "containerd 1 takes its registry settings only from [plugins.\"{REGISTRY_TABLE_V2}\".registry] in {}, \
             which has no config_path",
            last.display()
        ))
    }
}

pub fn config_path(registry: &Table) -> Option<&str> {
    registry.get("config_path").and_then(Value::as_str).filter(|path| !path.is_empty())
}

pub fn inline_mirrors(registry: &Table) -> Option<&Table> {
    registry.get("mirrors").and_then(Value::as_table).filter(|mirrors| !mirrors.is_empty())
}

/// The files that an import names, by path or with one `*` in the last part.
fn expand(node: &Node, import: &Path) -> Result<Vec<PathBuf>> {
    let (directory, name) =
        (import.with_file_name(""), import.file_name().unwrap_or_default().to_string_lossy());
    let Some((start, end)) = name.split_once('*') else { return Ok(vec![import.to_owned()]) };
    let names = list(&node.path(&directory))?
        .into_iter()
        .filter_map(|file| Some(file.file_name()?.to_str()?.to_owned()));
    Ok(names
        .filter(|name| name.starts_with(start) && name.ends_with(end))
        .map(|name| directory.join(name))
        .collect())
}
