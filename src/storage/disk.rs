//! The data directory. `docs/storage.md` gives the format.
//!
//! [`Store`] only puts the parts together. Each owns its state, and uses only those listed before it.
//! Calls wait for the disk unless they say otherwise, so async code makes them through [`Store::run`].

mod advice;
mod blobs;
mod collect;
mod data_dir;
mod exports;
mod handover;
mod history;
mod in_use;
mod inspect;
mod layout;
mod partials;
mod pieces;
mod pin_files;
mod pin_index;
mod policy_record;
mod private_content;
mod read;
mod record;
mod repositories;
mod scan;
mod scratch_file;
mod scrub;
mod space;
mod staged_blob;
mod staged_content;
mod tags;
mod uploads;
mod usage_index;

use std::io;
use std::path::Path;
use std::sync::Arc;

pub use self::advice::advice_on_directory;
use self::blobs::Blobs;
pub use self::blobs::{Lease, StoredBlob};
use self::collect::Collector;
pub use self::collect::collection_interval;
use self::data_dir::DataDir;
pub use self::data_dir::OpenError;
pub use self::exports::LayerList;
pub use self::handover::Used;
use self::history::History;
pub use self::inspect::{Inspection, Share, StoredImage};
pub use self::layout::{fingerprint, is_data_dir};
use self::partials::Partials;
pub use self::partials::{Partial, Spool};
pub use self::pieces::{DamagedPiece, Mark, Piece, PieceTable, piece_size};
use self::pin_files::PinFiles;
pub use self::pin_index::{PinIndex, PinReason, PinnedImage, Referrer};
pub use self::policy_record::PolicyRecord;
pub use self::private_content::PrivateContent;
pub use self::read::read_chunk;
pub use self::record::Provenance;
pub use self::repositories::PutError;
use self::repositories::Repositories;
pub use self::scratch_file::ScratchFile;
pub use self::scrub::Verification;
use self::space::Space;
pub use self::space::{Inodes, Limits, cache_cost, disk_space};
pub use self::staged_blob::StagedBlob;
pub use self::staged_content::StagedContent;
pub use self::tags::TagRecord;
use self::tags::Tags;
use self::uploads::Uploads;
pub use self::uploads::{Upload, UploadError};
use crate::oci::ImageName;

pub struct Store {
    pub dir: Arc<DataDir>,
    pub space: Arc<Space>,
    pub pins: Arc<PinIndex>,
    pub blobs: Arc<Blobs>,
    pub partials: Arc<Partials>,
    pub tags: Tags,
    pub repositories: Arc<Repositories>,
    pub uploads: Arc<Uploads>,
    pub pin_files: Arc<PinFiles>,
    pub collector: Collector,
    pub history: History,
    pub policy_record: PolicyRecord,
}

impl Store {
    /// Locks the directory, checks its format, and builds the indexes.
    pub fn open(directory: &Path, limits: Limits) -> Result<Arc<Self>, OpenError> {
        let store = Self::unindexed(DataDir::open(directory)?, limits);
        store.load().map_err(|error| OpenError::Unusable { path: directory.into(), error })?;
        Ok(Arc::new(store))
    }

    fn unindexed(dir: DataDir, limits: Limits) -> Self {
        let (dir, pins) = (Arc::new(dir), Arc::default());
        let space = Arc::new(Space::new(&dir, limits));
        let blobs = Arc::new(Blobs::new(&dir, &space, &pins));
        let repositories = Arc::new(Repositories::new(&blobs));
        let uploads = Arc::new(Uploads::new(&blobs, &repositories));
        let pin_files = Arc::new(PinFiles::new(&blobs));
        Self {
            partials: Arc::new(Partials::new(&blobs)),
            tags: Tags::new(&blobs),
            collector: Collector::new(&blobs, &repositories, &pin_files, &uploads),
            history: History::default(),
            policy_record: PolicyRecord::default(),
            dir,
            space,
            pins,
            blobs,
            repositories,
            uploads,
            pin_files,
        }
    }

    fn load(&self) -> io::Result<()> {
        if !self.dir.is_read_only() {
            self.partials.load()?;
            self.uploads.load()?;
        }
        std::thread::scope(|scope| {
            let tags = scope.spawn(|| self.tags.load());
            self.blobs.load().and(scan::joined(tags))
        })?;
        self.repositories.load()?;
        self.pin_files.load()?;
        self.history.load(&self.dir)?;
        self.policy_record.load(&self.dir)?;
        self.space.enforce_limits()
    }

    /// Runs store calls on a thread that may wait.
    pub fn run<T, F>(self: &Arc<Self>, work: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Arc<Self>) -> T + Send + 'static,
    {
        let store = self.clone();
        crate::util::task::blocking(move || work(&store))
    }

    /// Every tag in the cache, and every cached manifest by its digest.
    pub fn cached_names(&self) -> io::Result<Vec<ImageName>> {
        let mut names = Vec::new();
        for (name, tags) in self.tags.list_all()? {
            names.extend(tags.into_iter().map(|tag| ImageName::tagged(&name, tag)));
        }
        for digest in self.blobs.digests()? {
            let links = self.blobs.manifest_links(&digest)?;
            names.extend(links.iter().map(|name| ImageName::by_digest(name, &digest)));
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests;
