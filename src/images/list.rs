//! What `-f` reads: a list of names, a lock file, an `ImageSet`, Hauler's manifests, or any other YAML or JSON.
//!
//! Parsing needs no store. [`Resolved`] then turns version ranges, charts and files into images.

mod artifacts;
mod chart_repository;
mod entry;
mod hauler;
mod helm;
mod image_set;
mod lock;
mod other_yaml;
mod resolve;
mod versions;

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use self::entry::{Entry, Source};
pub use self::lock::is_lock;
pub use self::resolve::{Lookup, Resolved};
use super::NamedImage;
use crate::config::yaml::{self, Node, Remark};

#[derive(Default)]
pub struct ImageList {
    entries: Vec<Entry>,
    /// What was not taken, or not honoured.
    pub warnings: Vec<String>,
    /// It is the lock file of an export that left images out.
    pub is_incomplete: bool,
}

impl ImageList {
    pub fn of(images: impl IntoIterator<Item = NamedImage>) -> Self {
        Self { entries: images.into_iter().map(|it| Source::Image(it).into()).collect(), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Those that need no resolving.
    pub fn images(&self) -> impl Iterator<Item = &NamedImage> {
        self.entries
            .iter()
            .filter_map(|entry| if let Source::Image(image) = &entry.source { Some(image) } else { None })
    }
}

/// Joining files that Windows saved leaves byte-order marks in the middle.
fn is_blank(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}')
}

/// The lines that say something, with their numbers and without comments.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let bare = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim_matches(is_blank));
    (1..).zip(bare).filter(|(_, line)| !line.is_empty())
}

/// A name as people paste it.
fn image_name(text: &str) -> Result<NamedImage> {
    let text = text.trim_matches(['"', '\'']);
    Ok(["docker://", "oci://"].iter().find_map(|it| text.strip_prefix(it)).unwrap_or(text).parse()?)
}

/// The paths that it names are relative to `directory`.
pub fn parse_list(text: &str, directory: &Path) -> Result<ImageList> {
    let is_yaml = |line: &str| {
        let has_key = |key: &str| line.get(..key.len()).is_some_and(|start| start.eq_ignore_ascii_case(key));
        ["---", "{", "kind:", "apiVersion:"].into_iter().any(has_key)
            || line == "services:"
            || line.contains("image: ")
    };
    if lines(text).any(|(_, line)| is_yaml(line)) {
        return parse_yaml(text, directory)
            .map_err(|Remark { line, message }| anyhow!("line {line}: {message}"));
    } else if lock::is_lock(text) {
        return lock::parse(text, directory);
    }
    let name = |(number, line)| image_name(line).with_context(|| format!("line {number}"));
    Ok(ImageList::of(lines(text).map(name).collect::<Result<Vec<_>>>()?))
}

fn parse_yaml(mut rest: &str, directory: &Path) -> Result<ImageList, Remark> {
    let (mut list, mut lines_before, mut mentions) =
        (ImageList::default(), 0, other_yaml::Mentions::default());
    while !rest.is_empty() {
        let text = yaml::first_document(rest).0;
        let shift = |remark: Remark| Remark { line: remark.line + lines_before, ..remark };
        let mut remarks = Vec::new();
        let values = other_yaml::parse(text).map_err(|remark| {
            match [image_set::API_GROUP, hauler::API_GROUP].iter().any(|it| text.contains(it)) {
                true => yaml::parse(text).err().unwrap_or(remark),
                false => remark,
            }
        });
        for value in values.map_err(shift)? {
            let (version, kind) = (top_field(&value, "apiVersion"), top_field(&value, "kind"));
            let node = || -> Result<Node, Remark> { yaml::parse(text) };
            // Calico has an `ImageSet` too.
            let entries =
                if version.starts_with(image_set::API_GROUP) || (version.is_empty() && kind == "imageset") {
                    node().and_then(|node| image_set::parse(&node, directory))
                } else if version.contains(hauler::API_GROUP) {
                    node().and_then(|node| hauler::parse(&node, directory, &mut remarks))
                } else {
                    other_yaml::entries(&value, &mut mentions).map_err(|error| Remark::new(1, error))
                };
            list.entries.extend(entries.map_err(shift)?);
        }
        list.warnings
            .extend(remarks.into_iter().map(shift).map(|it| format!("line {}: {}", it.line, it.message)));
        (rest, lines_before) = (&rest[text.len()..], lines_before + text.lines().count() as u64);
    }
    list.warnings.extend(mentions.warnings(list.images()));
    Ok(list)
}

/// In lower case, and empty if there is none.
fn top_field(document: &Value, name: &str) -> String {
    let field = document.as_object().into_iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case(name));
    field.and_then(|(_, value)| value.as_str()).unwrap_or_default().trim().to_ascii_lowercase()
}

#[cfg(test)]
mod tests;
