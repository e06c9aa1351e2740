//! The data directory. `docs/storage.md` gives the format.
//!
//! Calls wait for the disk unless they say otherwise, so async code makes them through
//! [`Store::run`].

mod advice;
mod areas;
mod arrivals;
mod blobs;
mod collect;
mod error;
mod eviction;
mod handover;
mod history;
mod inodes;
mod inspect;
mod intake;
mod kept;
mod layout;
mod listings;
mod open;
mod overdraft;
mod partial;
mod pushed;
mod read;
mod read_only;
mod records;
mod scan;
mod scrub;
mod space;
mod survey;
mod tags;
mod uploads;
mod usage_index;

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use dashmap::{DashMap, DashSet};
use parking_lot::{Mutex, MutexGuard, RwLock};
use tempfile::NamedTempFile;

pub use self::advice::advice_on_directory;
pub use self::arrivals::Arrivals;
pub use self::blobs::StoredBlob;
pub use self::collect::collection_interval;
pub use self::error::StorageError;
pub use self::handover::Used;
pub use self::inodes::Inodes;
pub use self::inspect::{Holding, Inspection, Share};
pub use self::intake::Intake;
pub use self::kept::{Keeping, KeptImage, Referrer};
pub use self::layout::fingerprint;
pub use self::open::OpenError;
pub use self::partial::{Partial, Spool};
pub use self::pushed::PutError;
pub use self::read::read_chunk;
pub use self::records::Provenance;
pub use self::scrub::Verification;
pub use self::space::{Limits, disk_space};
pub use self::survey::{Hold, cache_cost};
pub use self::tags::{MutableRef, TagRecord};
pub use self::uploads::{Upload, UploadError};
use crate::oci::{Digest, Repository};
use crate::util::files::{self, Durability};

pub struct Store {
    layout: layout::Layout,
    limits: Limits,
    read_only: Option<read_only::ReadOnly>,
    usage_index: Arc<usage_index::UsageIndex>,
    /// Held while space is counted and made. Taken before a blob's lock, never after.
    eviction: Mutex<eviction::Candidates>,
    /// The bytes of writes that may turn out not to fit.
    incomplete: overdraft::Account,
    /// The cost of the downloads of unknown size that have outgrown the cache's free room.
    staged_downloads: overdraft::Account,
    /// When kept blobs were last used, which is their place in line if they go back to the cache.
    kept_uses: DashMap<Digest, usage_index::Moment, ahash::RandomState>,
    /// One is held while a blob's file or record changes.
    blob_locks: [Mutex<()>; 256],
    /// Repositories that have had a manifest pushed.
    pushed: DashSet<Repository, ahash::RandomState>,
    listings: listings::Listings,
    /// Held shared while pushed content changes, and alone by collection for a moment at a time.
    pushing: RwLock<()>,
    /// Taken before a blob's lock, never after.
    spared: Mutex<collect::Spared>,
    /// Held while collection runs.
    collecting: Mutex<()>,
    kept: kept::KeptIndex,
    history: history::History,
    uploads: DashMap<uuid::Uuid, uploads::Session>,
    _lock: File,
}

impl Store {
    /// Runs store calls on a thread that may wait.
    pub fn run<T, F>(self: &Arc<Self>, work: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> T + Send + 'static,
    {
        let store = self.clone();
        crate::util::task::blocking(move || work(&store))
    }

    pub fn directory(&self) -> &Path {
        self.layout.root()
    }

    fn stage(&self, bytes: &[u8]) -> io::Result<NamedTempFile> {
        self.check_writable()?;
        files::stage_in(&self.layout.staging(), bytes, 0o666)
    }

    fn write_file(&self, path: &Path, bytes: &[u8], durability: Durability) -> io::Result<()> {
        files::install(self.stage(bytes)?, path, durability)
    }

    fn lock_blob(&self, digest: &Digest) -> MutexGuard<'_, ()> {
        self.blob_locks[usize::from(digest.as_bytes()[0])].lock()
    }
}

#[cfg(test)]
mod tests;
