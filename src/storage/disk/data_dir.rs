//! The data directory itself: its lock and format, whether it can be written to, and the writing of files.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::{Mutex, MutexGuard};
use tempfile::NamedTempFile;

use super::advice::advice_on_directory;
use super::layout::{Layout, is_data_dir};
use crate::oci::{Algorithm, Digest};
use crate::util::files::{self, Durability, STAGED_PREFIX, present};

const FORMAT: &str = "pullgate store 1";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("the data directory {} is in use by another pullgate; stop that one, or pass another --data-dir", .0.display())]
    InUse(PathBuf),
    #[error(
        "the data directory {} has the format {found:?}, and this pullgate reads {FORMAT:?}; use a newer \
         pullgate, or pass another --data-dir", path.display()
    )]
    Format { path: PathBuf, found: String },
    #[error("cannot use the data directory {}: {error}; {}", path.display(), advice_on_directory(path, error))]
    Unusable { path: PathBuf, error: io::Error },
}

pub struct DataDir {
    pub(super) layout: Layout,
    /// The error number that a write got, if the directory cannot be written to. It is then served as it is.
    read_only: Option<i32>,
    /// One is held while a blob, its record, a tag or an unfinished download changes.
    file_locks: [Mutex<()>; 256],
    _lock: File,
}

fn open_lock(root: &Path) -> io::Result<(File, Option<i32>)> {
    let path = root.join("lock");
    let writable = rustix::fs::access(root, rustix::fs::Access::WRITE_OK).map_err(io::Error::from);
    let error = match writable.and_then(|()| File::options().create(true).append(true).open(&path)) {
        Ok(lock) => return Ok((lock, None)),
        Err(error) => error,
    };
    let is_refusal = matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied);
    let read_only = error.raw_os_error().filter(|_| is_refusal && is_data_dir(root)).ok_or(error)?;
    // A backup has no lock file.
    Ok((File::open(path).or_else(|_| File::open(root.join("format")))?, Some(read_only)))
}

impl DataDir {
    /// One that cannot be written to is opened for reading. See [`Self::require_writable`].
    pub(super) fn open(directory: &Path) -> Result<Self, OpenError> {
        let path = || directory.to_owned();
        let unusable = |error| OpenError::Unusable { path: path(), error };
        let root = std::path::absolute(directory).map_err(unusable)?;
        // Private images end up here.
        DirBuilder::new().recursive(true).mode(0o750).create(&root).map_err(unusable)?;
        let (lock, read_only) = open_lock(&root).map_err(unusable)?;
        // Readers keep a writer out, who may reach the directory by another mount, but not each other.
        match if read_only.is_some() { lock.try_lock_shared() } else { lock.try_lock() } {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(OpenError::InUse(path())),
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
        }
        let format = present(fs::read(root.join("format"))).map_err(unusable)?.unwrap_or_default();
        let found = String::from_utf8_lossy(&format).trim().to_owned();
        if !found.is_empty() && found != FORMAT {
            return Err(OpenError::Format { path: path(), found: crate::oci::excerpt(&found) });
        }
        let dir = Self { read_only, ..Self::unchecked(root, lock) };
        dir.prepare(found.is_empty()).map_err(unusable)?;
        Ok(dir)
    }

    /// Neither locks nor changes anything.
    pub(super) fn unchecked(root: PathBuf, lock: File) -> Self {
        let file_locks = std::array::from_fn(|_| Mutex::default());
        Self { layout: Layout(root), read_only: None, file_locks, _lock: lock }
    }

    fn prepare(&self, is_new: bool) -> io::Result<()> {
        if is_new {
            self.write_file(
                &self.path().join("format"),
                format!("{FORMAT}\n").as_bytes(),
                Durability::Promised,
            )?;
        }
        if self.is_read_only() {
            return Ok(());
        }
        files::each_entry(&self.layout.staging(), |name, entry| {
            if name.starts_with(STAGED_PREFIX) { fs::remove_file(entry.path()) } else { Ok(()) }
        })
    }

    pub fn path(&self) -> &Path {
        self.layout.root()
    }

    /// Does not wait for the disk.
    pub fn is_read_only(&self) -> bool {
        self.read_only.is_some()
    }

    /// For a server or command that has to write. The error says how to make that possible.
    pub fn require_writable(&self) -> Result<(), OpenError> {
        self.check_writable().map_err(|error| OpenError::Unusable { path: self.path().into(), error })
    }

    pub(super) fn check_writable(&self) -> io::Result<()> {
        self.read_only.map_or(Ok(()), |cause| Err(io::Error::from_raw_os_error(cause)))
    }

    pub(super) fn stage(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        self.check_writable()?;
        files::stage_in(&self.layout.staging(), bytes, 0o666)
    }

    pub(super) fn write_file(&self, path: &Path, bytes: &[u8], durability: Durability) -> io::Result<()> {
        files::install(self.stage(bytes)?, path, durability)
    }

    /// Which clients' logins the upstreams have accepted. A damaged file counts as missing.
    pub fn read_grants<T: serde::de::DeserializeOwned>(&self) -> io::Result<Option<T>> {
        files::read_json(&self.layout.grants())
    }

    /// If the file cannot be written it is deleted, so that a revoked grant does not come back at the next start.
    pub fn write_grants(&self, grants: &impl serde::Serialize) -> io::Result<()> {
        self.check_writable()?;
        let path = self.layout.grants();
        let staged =
            files::to_json(grants).and_then(|it| files::stage_in(&self.layout.staging(), &it, 0o600));
        let written = staged.and_then(|staged| files::install(staged, &path, Durability::Promised));
        written.inspect_err(|_| drop(files::remove_durably(&path)))
    }

    pub(super) fn lock_blob(&self, digest: &Digest) -> MutexGuard<'_, ()> {
        self.file_locks[usize::from(digest.as_bytes()[0])].lock()
    }

    pub(super) fn lock_path(&self, path: &Path) -> MutexGuard<'_, ()> {
        self.lock_blob(&Digest::of(Algorithm::Sha256, path.as_os_str().as_encoded_bytes()))
    }
}
