//! Looking at a data directory from outside.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::{Blob, Pullgate, wait_until};

/// Every regular file below `directory`, sorted. Files may come and go meanwhile.
pub fn files_under(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => files.extend(files_under(&entry.path())),
            Ok(kind) if kind.is_file() => files.push(entry.path()),
            _ => {}
        }
    }
    files.sort();
    files
}

/// Every directory and file below `directory`, with its mode and its text.
pub fn snapshot(directory: &Path) -> BTreeMap<PathBuf, (u32, Option<String>)> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        found.insert(entry.path(), (entry.metadata().unwrap().mode(), fs::read_to_string(entry.path()).ok()));
        found.extend(snapshot(&entry.path()));
    }
    found
}

/// Copies the regular files below `from` into `to`.
pub fn copy_tree(from: &Path, to: &Path) {
    for file in files_under(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
}

/// Changes one byte in the middle of a file, leaving its size and time as bit rot would.
pub fn flip_a_byte(path: &Path) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    let metadata = file.metadata().unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, metadata.len() / 2).unwrap();
    file.write_all_at(&[byte[0] ^ 1], metadata.len() / 2).unwrap();
    file.set_modified(metadata.modified().unwrap()).unwrap();
}

pub fn truncate(path: &Path, size: usize) {
    File::options().write(true).open(path).unwrap().set_len(size as u64).unwrap();
}

impl Pullgate {
    /// The files below one directory of the store.
    pub fn files(&self, directory: &str) -> Vec<PathBuf> {
        files_under(&self.data_dir().join(directory))
    }

    pub fn cached_file(&self, blob: &Blob) -> PathBuf {
        self.data_dir().join("cache/blobs").join(blob.digest.replace(':', "/"))
    }

    pub fn record_file(&self, blob: &Blob) -> PathBuf {
        self.data_dir().join("cache/records").join(blob.digest.replace(':', "/"))
    }

    pub fn kept_file(&self, blob: &Blob) -> PathBuf {
        self.data_dir().join("kept/blobs").join(blob.digest.replace(':', "/"))
    }

    pub fn has_cached(&self, blob: &Blob) -> bool {
        self.cached_file(blob).exists() && self.record_file(blob).exists()
    }

    /// A blob may reach its final place shortly after a client has its last byte.
    #[track_caller]
    pub fn wait_until_cached(&self, blob: &Blob) {
        wait_until(&format!("{blob:?} to be cached"), || self.has_cached(blob));
    }

    /// What the files under the cap take up, in whole 4 KiB blocks. Exact only while nothing is written.
    pub fn cache_usage(&self) -> usize {
        let metadata = self.files("cache").into_iter().filter_map(|file| fs::metadata(file).ok());
        metadata.map(|file| file.len().min(file.blocks() * 512).next_multiple_of(4096) as usize).sum()
    }
}
