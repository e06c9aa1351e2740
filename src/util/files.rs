//! File operations that survive a crash, and directories that vanish under them.

use std::fs::{self, DirEntry, File, Permissions};
use std::io::{self, ErrorKind, IoSlice, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

pub const STAGED_PREFIX: &str = "pullgate-";

/// How much must be true after a power cut. The file's content is never torn either way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// The file may be missing.
    Cache,
    /// The file is there.
    Promised,
}

/// Turns "not found" into `None`.
pub fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        result => result.map(Some),
    }
}

/// Whether there was a file to remove.
pub fn remove(path: &Path) -> io::Result<bool> {
    Ok(present(fs::remove_file(path))?.is_some())
}

pub fn remove_durably(path: &Path) -> io::Result<bool> {
    let removed = remove(path)?;
    if removed {
        sync_parent(path)?;
    }
    Ok(removed)
}

/// A file that is not what it should be counts as missing.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    Ok(present(fs::read(path))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

pub fn to_json(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(value)?;
    bytes.push(b'\n');
    Ok(bytes)
}

/// Calls `visit` with each entry and its name. A missing directory is empty.
pub fn each_entry(
    directory: &Path,
    mut visit: impl FnMut(&str, &DirEntry) -> io::Result<()>,
) -> io::Result<()> {
    for entry in present(fs::read_dir(directory))?.into_iter().flatten() {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str() {
            // The entry may be gone by the time it is looked at.
            present(visit(name, &entry))?;
        }
    }
    Ok(())
}

/// The entries whose names `parse` accepts.
pub fn list<T>(directory: &Path, parse: impl Fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
    let mut found = Vec::new();
    each_entry(directory, |name, _| {
        found.extend(parse(name));
        Ok(())
    })?;
    Ok(found)
}

pub fn age(metadata: &fs::Metadata) -> Duration {
    metadata.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

/// Unlike `File::set_modified`, setting the time to "now" needs no ownership of the file.
pub fn touch(path: &Path) -> io::Result<()> {
    let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let times = rustix::fs::Timestamps { last_access: now, last_modification: now };
    Ok(rustix::fs::utimensat(rustix::fs::CWD, path, &times, rustix::fs::AtFlags::empty())?)
}

pub fn set_modified(path: &Path, time: SystemTime) -> io::Result<()> {
    File::open(path)?.set_modified(time).or_else(|_| touch(path))
}

/// In one call where it can, since the file system's work per call outweighs the copying of small chunks.
pub fn write_chunks_at(file: &File, chunks: &[Bytes], mut offset: u64) -> io::Result<()> {
    let mut slices: Vec<_> =
        chunks.iter().filter(|chunk| !chunk.is_empty()).map(|chunk| IoSlice::new(chunk)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::pwritev(file, rest, offset))? {
            0 => return Err(ErrorKind::WriteZero.into()),
            written => {
                offset += written as u64;
                IoSlice::advance_slices(&mut rest, written);
            }
        }
    }
    Ok(())
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

pub fn create_directory(directory: &Path, durability: Durability) -> io::Result<()> {
    match in_parent(directory, durability, || fs::create_dir(directory)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ if durability == Durability::Promised => sync_parent(directory),
        _ => Ok(()),
    }
}

/// Runs `create`, making the directories above `path` if they turn out to be missing. Eviction
/// removes directories as they empty, so it may take more than one go.
pub fn in_parent<T>(
    path: &Path,
    durability: Durability,
    create: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    for _ in 0..3 {
        match (create(), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
                create_directory(parent, durability)?
            }
            (result, _) => return result,
        }
    }
    create()
}

/// Moves a file whose content has been synced.
pub fn rename(from: &Path, to: &Path, durability: Durability) -> io::Result<()> {
    in_parent(to, durability, || fs::rename(from, to))?;
    if durability == Durability::Promised { sync_parent(to) } else { Ok(()) }
}

/// A synced file that is deleted unless it is installed.
pub fn stage_in(directory: &Path, bytes: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let create = || {
        tempfile::Builder::new()
            .prefix(STAGED_PREFIX)
            .permissions(Permissions::from_mode(mode))
            .tempfile_in(directory)
    };
    let mut file = in_parent(&directory.join(STAGED_PREFIX), Durability::Cache, create)?;
    file.write_all(bytes)?;
    file.as_file().sync_data()?;
    Ok(file)
}

pub fn install(staged: NamedTempFile, path: &Path, durability: Durability) -> io::Result<()> {
    rename(staged.path(), path, durability)?;
    staged.into_temp_path().disable_cleanup(true);
    Ok(())
}

/// Writes a file that only its owner can read.
pub fn write_private(path: &Path, bytes: &[u8]) -> io::Result<()> {
    install(stage_in(path.parent().unwrap_or(path), bytes, 0o600)?, path, Durability::Promised)
}
