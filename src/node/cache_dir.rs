//! The directory on a node that a Helm release uses as its cache.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::list;

/// The chart's `node.cacheDir`.
pub const DEFAULT_CACHE_DIR: &str = "/var/lib/pullgate-node";
/// Holds the release's `namespace/name`. These steps run as root on a path from the chart's values, where a slip
/// must not cost the node its files, so they touch only a directory that was empty when it got this file.
const OWNER_FILE: &str = ".chart-owner";
/// What a server makes in its data directory.
const STORE_NAMES: [&str; 13] = [
    "admin.sock",
    "bucket",
    "cache",
    "exports.json",
    "format",
    "grants.json",
    "history.json",
    "kept",
    "policy-record",
    "scrubbed",
    "staging",
    "tls",
    "lock",
];

/// Whether a pod of the chart is serving from this directory.
pub fn has_running_server(directory: &Path) -> bool {
    directory.join(OWNER_FILE).exists() && UnixStream::connect(directory.join("admin.sock")).is_ok()
}

fn owner_of(directory: &Path) -> io::Result<Option<String>> {
    match fs::read_to_string(directory.join(OWNER_FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        // A claim that was cut short leaves the file empty.
        text => Ok(text?.lines().next().map(String::from)),
    }
}

pub fn claim(directory: &Path, owner: &str) -> Result<()> {
    if let Some(found) = owner_of(directory)? {
        ensure!(
            found == owner,
            "it is the cache of the release {found:?}: give {owner} another node.cacheDir"
        );
        return Ok(());
    }
    let is_harmless = |entry: &PathBuf| entry.ends_with("lost+found") || entry.ends_with(OWNER_FILE);
    ensure!(
        list(directory)?.iter().all(is_harmless),
        "it holds files that are not this release's: set node.cacheDir to an empty or new directory"
    );
    let path = directory.join(OWNER_FILE);
    remove(&path)?;
    let mut file = File::create_new(path)?;
    file.write_all(format!("{owner}\n").as_bytes())?;
    Ok(file.sync_all()?)
}

pub fn hand_over_store(directory: &Path, user: u32) -> io::Result<()> {
    // Private images end up here.
    fs::set_permissions(directory, Permissions::from_mode(0o750))?;
    for name in STORE_NAMES {
        match hand_over(&directory.join(name), user) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            handed_over => handed_over?,
        }
    }
    chown(directory, Some(user), None)
}

/// A directory changes hands after its contents, so one that is the user's already needs no visit.
fn hand_over(path: &Path, user: u32) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.uid() == user {
        return Ok(());
    }
    if metadata.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), user))?;
    }
    lchown(path, Some(user), None)
}

/// The directory itself stays: in the pod it is a mount point.
pub fn remove_cache(directory: &Path, owner: &str, report: impl Fn(String)) -> Result<()> {
    if owner_of(directory)?.as_deref() != Some(owner) {
        report(format!("{} is not the cache of {owner}, and is left alone", directory.display()));
        return Ok(());
    }
    let lock = File::options().create(true).append(true).open(directory.join("lock"))?;
    if lock.try_lock().is_err() {
        report("waiting for the server to stop".into());
        lock.lock()?;
    }
    // The mark goes last: if this is cut short, the next run must still know the directory.
    for name in STORE_NAMES.into_iter().chain([OWNER_FILE]) {
        remove(&directory.join(name))?;
    }
    for entry in list(directory)? {
        report(format!("{} is not pullgate's, and is left alone", entry.display()));
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_name_in_the_stores_layout_is_handed_over_and_removed() {
        let layout = include_str!("../storage/disk/layout.rs");
        let layout = layout.split("pub struct RepositoryLayout").next().unwrap();
        let names = layout.split("self.0.join(\"").skip(1).filter_map(|rest| rest.split(['"', '/']).next());
        let names: Vec<_> = names.collect();
        assert!(names.len() > 5);
        assert_eq!(names.into_iter().find(|name| !super::STORE_NAMES.contains(name)), None);
    }
}
