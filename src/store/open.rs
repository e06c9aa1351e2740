//! Opens a data directory: locks it, checks its format, and rebuilds the index.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::layout::{Area, Layout};
use super::read_only::ReadOnly;
use super::scan::{Listing, joined};
use super::usage_index::{Item, Moment, on_disk};
use super::{Limits, Store, advice_on_directory};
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

fn open_lock(root: &Path) -> io::Result<(File, Option<ReadOnly>)> {
    let path = root.join("lock");
    let writable = rustix::fs::access(root, rustix::fs::Access::WRITE_OK).map_err(io::Error::from);
    let error = match writable.and_then(|()| File::options().create(true).append(true).open(&path)) {
        Ok(lock) => return Ok((lock, None)),
        Err(error) => error,
    };
    let read_only = ReadOnly::because_of(&error).filter(|_| Store::exists(root)).ok_or(error)?;
    // A backup has no lock file.
    Ok((File::open(path).or_else(|_| File::open(root.join("format")))?, Some(read_only)))
}

impl Store {
    /// A store that cannot be written to is opened for reading. See [`Self::require_writable`].
    pub fn open(directory: &Path, limits: Limits) -> Result<Arc<Self>, OpenError> {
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
        let store = Self { read_only, ..Self::unindexed(root, limits, lock) };
        store.prepare(found.is_empty()).map_err(unusable)?;
        Ok(Arc::new(store))
    }

    pub(super) fn unindexed(root: PathBuf, limits: Limits, lock: File) -> Self {
        Self {
            layout: Layout(root),
            limits,
            read_only: None,
            usage_index: Arc::default(),
            eviction: Default::default(),
            incomplete: Default::default(),
            staged_downloads: Default::default(),
            kept_uses: Default::default(),
            blob_locks: std::array::from_fn(|_| Default::default()),
            pushed: Default::default(),
            listings: Default::default(),
            pushing: Default::default(),
            spared: Default::default(),
            collecting: Default::default(),
            kept: Default::default(),
            history: Default::default(),
            uploads: Default::default(),
            _lock: lock,
        }
    }

    /// Whether `directory` has ever been a store.
    pub fn exists(directory: &Path) -> bool {
        directory.join("format").exists()
    }

    fn prepare(&self, is_new: bool) -> io::Result<()> {
        let root = self.layout.root();
        if is_new {
            self.write_file(&root.join("format"), format!("{FORMAT}\n").as_bytes(), Durability::Promised)?;
        }
        if !self.is_read_only() {
            files::each_entry(&self.layout.staging(), |name, entry| {
                if name.starts_with(STAGED_PREFIX) { fs::remove_file(entry.path()) } else { Ok(()) }
            })?;
            self.index_partials()?;
            self.index_uploads()?;
        }
        std::thread::scope(|scope| {
            let tags = scope.spawn(|| self.index_tags());
            self.index_blobs().and(joined(tags))
        })?;
        self.index_repositories()?;
        self.index_kept()?;
        self.load_history()?;
        self.enforce_limits()
    }

    /// Reads directories and file sizes only: no file is opened.
    fn index_blobs(&self) -> io::Result<()> {
        let records = std::thread::scope(|scope| {
            let records = scope.spawn(|| Listing::of(&self.layout.records(Area::Cache)));
            Listing::of(&self.layout.blobs(Area::Cache))?.stat_all(|digest, size, _| {
                // A crash can leave a copy here of a blob that was pushed. Evicting it costs nothing.
                self.usage_index.set(Item::Blob(digest.clone()), on_disk(size), Moment::default());
                Ok(())
            })?;
            joined(records)
        })?;
        records.stat_all(|digest, size, modified| {
            match self.usage_index.bytes(&Item::Blob(digest.clone())) {
                Some(bytes) => self.enlist(digest, bytes + on_disk(size), modified.into()),
                None if self.is_read_only() => {}
                None => fs::remove_file(self.layout.record(Area::Cache, digest))?,
            }
            Ok(())
        })
    }
}
