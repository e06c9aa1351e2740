//! The files that `setup --apply` owns in containerd's `config_path`. Each starts with its owner's mark, and no
//! file without that is ever changed. containerd reads them at every pull, so each change is one rename.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::node::containerd::{HOSTS_FILE, MARK};
use crate::node::list;

/// Says that the directory itself was made here.
const MADE_HERE: &str = ".made-by-pullgate";
const STAGED_PREFIX: &str = ".pullgate-staged-";

pub struct HostsDir {
    pub path: PathBuf,
    mark: String,
    /// Of the files that are written.
    mode: u32,
}

impl HostsDir {
    pub fn new(path: PathBuf, owner: Option<&str>) -> Self {
        let owner = owner.map(|owner| format!(" --owner {owner}")).unwrap_or_default();
        // Later versions must know the files of earlier ones by this line.
        let mark = format!("{MARK}{owner}. Delete this line to keep your own changes.\n");
        Self { path, mark, mode: 0o644 }
    }

    /// For files with a password in them.
    pub fn for_root_only(self) -> Self {
        Self { mode: 0o600, ..self }
    }

    pub fn is_marked(&self, file: &Path) -> bool {
        let is_plain = fs::symlink_metadata(file).is_ok_and(|metadata| metadata.is_file());
        is_plain && fs::read(file).is_ok_and(|bytes| bytes.starts_with(self.mark.as_bytes()))
    }

    /// Makes the directory if it is missing, and clears away what an interrupted run left.
    pub fn prepare(&self) -> Result<()> {
        if !exists(&self.path) {
            let created = create_with(&self.path, MADE_HERE, &self.mark, self.mode);
            created.with_context(|| format!("cannot create {}", self.path.display()))?;
        }
        self.remove_staged()
    }

    /// Writes `name`, which is a file here or a registry's `hosts.toml`. Returns its path, unless it or the
    /// registry's directory has another owner.
    pub fn write(&self, name: &Path, content: &str) -> Result<Option<PathBuf>> {
        let (path, content) = (self.path.join(name), &format!("{}{content}", self.mark));
        let directory = path.parent().unwrap_or(&self.path);
        let written = if !exists(directory) {
            create_with(directory, HOSTS_FILE, content, self.mode)
        } else if self.is_marked(&path) || (directory == self.path && !exists(&path)) {
            self.replace(&path, content)
        } else {
            return Ok(None);
        };
        written.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Some(path))
    }

    /// Removes the marked files that are not in `wanted`, and returns their paths.
    pub fn remove_except(&self, wanted: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let candidates = list(&self.path)?.into_iter().flat_map(|entry| [entry.join(HOSTS_FILE), entry]);
        let unwanted: Vec<_> =
            candidates.filter(|file| self.is_marked(file) && !wanted.contains(file)).collect();
        for file in &unwanted {
            fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
            if let Some(directory) = file.parent().filter(|directory| *directory != self.path) {
                remove_if_empty(directory)?;
            }
        }
        Ok(unwanted)
    }

    /// Removes all that was ever written, and returns the paths of the files.
    pub fn clear(&self) -> Result<Vec<PathBuf>> {
        self.remove_staged()?;
        let was_made_here = self.is_marked(&self.path.join(MADE_HERE));
        let removed = self.remove_except(&[])?;
        if was_made_here {
            remove_if_empty(&self.path)?;
        }
        Ok(removed)
    }

    /// For [`Self::remove_except`] to keep.
    pub fn own_mark(&self) -> PathBuf {
        self.path.join(MADE_HERE)
    }

    fn replace(&self, path: &Path, content: &str) -> io::Result<()> {
        let staged = staging().tempfile_in(&self.path)?;
        fill(staged.as_file(), content, self.mode)?;
        Ok(staged.persist(path).map(drop)?)
    }

    fn remove_staged(&self) -> Result<()> {
        let is_staged = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(STAGED_PREFIX))
        };
        for path in list(&self.path)?.into_iter().filter(is_staged) {
            let removed = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            removed.with_context(|| format!("cannot remove {}", path.display()))?;
        }
        Ok(())
    }
}

fn exists(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok()
}

fn staging() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(STAGED_PREFIX);
    builder
}

/// The directory appears with its file in it: an empty one would take its registry past `_default`.
fn create_with(directory: &Path, name: &str, content: &str, mode: u32) -> io::Result<()> {
    let mut staged = staging().tempdir_in(directory.parent().unwrap_or(directory))?;
    fs::set_permissions(&staged, Permissions::from_mode(0o755))?;
    fill(
        &File::options().write(true).create_new(true).mode(mode).open(staged.path().join(name))?,
        content,
        mode,
    )?;
    fs::rename(&staged, directory)?;
    staged.disable_cleanup(true);
    Ok(())
}

fn fill(mut file: &File, content: &str, mode: u32) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(content.as_bytes())?;
    file.sync_all()
}

fn remove_if_empty(directory: &Path) -> Result<()> {
    match fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", directory.display())),
    }
}
