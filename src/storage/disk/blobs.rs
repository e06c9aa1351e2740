//! Content by its digest: opening it, and taking what is damaged out of use.

mod areas;
mod links;
mod lookup;

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use dashmap::DashMap;

pub use self::lookup::Lease;
use super::data_dir::DataDir;
use super::in_use::InUse;
use super::layout::Area;
use super::pin_index::PinIndex;
use super::record::{MAX_RECORD_BYTES, Record, Stamp};
use super::scan::{Listing, joined};
use super::space::Space;
use super::usage_index::{EvictionGuard, Item, Moment, on_disk};
use crate::oci::{Digest, Hasher, MAX_MANIFEST_BYTES, Manifest, RemoteName};
use crate::telemetry::metrics::METRICS;
use crate::util::files::{self, Durability, present};

/// An open, verified file. It is not evicted while this lives.
#[derive(Clone)]
pub struct StoredBlob {
    pub file: Arc<File>,
    pub size: u64,
    pub(super) area: Area,
    pub(super) record: Arc<Record>,
    _guard: Option<Arc<EvictionGuard>>,
}

impl StoredBlob {
    pub fn is_linked_to(&self, name: &RemoteName) -> bool {
        self.record.repositories.contains(&name.to_string())
    }

    /// Whether it was fetched as a manifest.
    pub fn is_manifest(&self) -> bool {
        self.record.media_type.is_some()
    }

    /// Whether the supplier has shown that it has these bytes, so that its word about them counts.
    pub fn came_from(&self, supplier: &str) -> bool {
        self.record.suppliers.iter().any(|known| known == supplier)
    }

    pub fn first_supplier(&self) -> Option<String> {
        self.record.suppliers.first().cloned()
    }
}

/// A manifest or config, unless it is too large for one or is not what `digest` says.
pub(super) fn read_document(file: &File, digest: &Digest) -> Option<Bytes> {
    let size = Some(file.metadata().ok()?.len()).filter(|&size| size <= MAX_MANIFEST_BYTES as u64)?;
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, 0).ok()?;
    digest.matches(&bytes).then(|| bytes.into())
}

fn has_digest(mut file: &File, digest: &Digest) -> io::Result<bool> {
    let mut hasher = Hasher::new(digest.algorithm());
    file.rewind()?;
    hasher.update_from(file)?;
    Ok(hasher.digest() == *digest)
}

pub struct Blobs {
    pub(super) dir: Arc<DataDir>,
    pub(super) space: Arc<Space>,
    pub(super) in_use: Arc<InUse>,
    pub(super) pins: Arc<PinIndex>,
    /// When durable blobs were last used, which is their place in line if they go back to the cache.
    durable_uses: DashMap<Digest, Moment, ahash::RandomState>,
    /// In a read-only directory, what hashing found: a sound file's stamp, or `None` for a damaged one.
    /// Copying a directory changes its files' times, and each would otherwise be hashed at every read.
    hashed: Option<DashMap<Digest, Option<Stamp>>>,
}

impl Blobs {
    pub(super) fn new(dir: &Arc<DataDir>, space: &Arc<Space>, pins: &Arc<PinIndex>) -> Self {
        Self {
            dir: dir.clone(),
            space: space.clone(),
            in_use: Arc::default(),
            pins: pins.clone(),
            durable_uses: DashMap::default(),
            hashed: dir.is_read_only().then(DashMap::new),
        }
    }

    /// Reads directories and file sizes only: no file is opened.
    pub(super) fn load(&self) -> io::Result<()> {
        let records = std::thread::scope(|scope| {
            let records = scope.spawn(|| Listing::of(&self.dir.layout.records(Area::Cache)));
            Listing::of(&self.dir.layout.blobs(Area::Cache))?.stat_all(|digest, size, _| {
                // A crash can leave a copy here of a blob that was pushed. Evicting it costs nothing.
                self.space.usage_index.set(Item::Blob(digest.clone()), on_disk(size), Moment::default());
                Ok(())
            })?;
            joined(records)
        })?;
        records.stat_all(|digest, size, modified| {
            match self.space.usage_index.bytes(&Item::Blob(digest.clone())) {
                Some(bytes) => self.space.count_blob(digest, bytes + on_disk(size), modified.into()),
                None if self.dir.is_read_only() => {}
                None => fs::remove_file(self.dir.layout.record(Area::Cache, digest))?,
            }
            Ok(())
        })
    }

    /// Opens a blob, whoever it belongs to. One that has been altered is removed, and counts as missing.
    pub fn find(&self, digest: &Digest) -> io::Result<Option<StoredBlob>> {
        let guard = self.space.usage_index.guard(Item::Blob(digest.clone())).map(Arc::new);
        let found = match self.open(digest)? {
            Some((blob, true)) => Some(blob),
            None if guard.is_none() => None,
            _ => self.recheck(digest, false)?,
        };
        if found
            .as_ref()
            .is_some_and(|blob| blob.area == Area::Durable && !blob.record.repositories.is_empty())
        {
            self.durable_uses.insert(digest.clone(), Moment::now());
        }
        Ok(found.map(|blob| StoredBlob { _guard: guard, ..blob }))
    }

    /// Whether `find` would probably succeed for this name. Does not count as a use.
    pub fn contains(&self, name: &RemoteName, digest: &Digest) -> bool {
        matches!(self.open(digest), Ok(Some((blob, _))) if self.serves(name, digest, &blob))
    }

    /// The blob, and whether it is unchanged since it was verified.
    pub(super) fn open(&self, digest: &Digest) -> io::Result<Option<(StoredBlob, bool)>> {
        // Blobs move between the areas in both directions, and none may slip past.
        for area in [Area::Cache, Area::Durable, Area::Cache] {
            let Some(file) = present(File::open(self.dir.layout.blob(area, digest)))? else { continue };
            let stamp = Stamp::from(&file.metadata()?);
            let record = self.record(area, digest)?;
            let unchanged = match self.hashed.as_ref().and_then(|it| it.get(digest).map(|it| *it)) {
                Some(None) => return Ok(None),
                Some(Some(verified)) => verified == stamp,
                None => record.verified == stamp,
            };
            let blob = StoredBlob {
                file: Arc::new(file),
                size: stamp.size,
                area,
                record: Arc::new(record),
                _guard: None,
            };
            return Ok(Some((blob, unchanged)));
        }
        Ok(None)
    }

    /// Settles a doubt about a blob, by hashing it if it has changed or is `suspect`.
    pub fn recheck(&self, digest: &Digest, suspect: bool) -> io::Result<Option<StoredBlob>> {
        let _lock = self.dir.lock_blob(digest);
        match self.open(digest)? {
            Some((blob, true)) if !suspect => return Ok(Some(blob)),
            Some((blob, _)) => {
                let verified = Stamp::from(&blob.file.metadata()?);
                // EIO is damage too. Anything else, such as a lack of memory, may pass.
                let intact = has_digest(&blob.file, digest).or_else(|error| {
                    if error.raw_os_error() == Some(libc::EIO) { Ok(false) } else { Err(error) }
                })?;
                if let Some(hashed) = &self.hashed {
                    hashed.insert(digest.clone(), intact.then_some(verified));
                }
                if intact {
                    // If this fails the blob is only hashed again next time.
                    let _ = self.write_record(
                        blob.area,
                        digest,
                        Record { verified, ..Record::clone(&blob.record) },
                        MAX_RECORD_BYTES,
                    );
                    return Ok(Some(blob));
                }
                METRICS
                    .damaged_blobs
                    .get_or_create(&[("tier", if blob.area == Area::Durable { "kept" } else { "cache" })])
                    .inc();
                if self.dir.is_read_only() {
                    tracing::error!(%digest, "content is damaged and will not be served; the data directory is read-only");
                } else if blob.area == Area::Durable {
                    tracing::error!(%digest, "pushed content is damaged and was set aside; push it again, or import or pin its image again");
                    files::rename(
                        &self.dir.layout.blob(Area::Durable, digest),
                        &self.dir.layout.damaged(digest),
                        Durability::Promised,
                    )?;
                    files::remove(&self.dir.layout.record(Area::Durable, digest))?;
                } else {
                    tracing::warn!(%digest, "cached content is damaged and will be fetched again");
                }
            }
            None => {}
        }
        self.space.discard(&Item::Blob(digest.clone()))?;
        Ok(None)
    }

    pub fn cached_manifest(&self, name: &RemoteName, digest: &Digest) -> io::Result<Option<Manifest>> {
        match self.find(digest)?.filter(|blob| blob.is_linked_to(name) && blob.record.media_type.is_some()) {
            Some(blob) => self.read_manifest(&blob, digest, blob.record.media_type.as_deref()),
            None => Ok(None),
        }
    }

    /// `None` if it is not pinned for this repository, or is damaged.
    pub fn pinned_manifest(&self, name: &RemoteName, digest: &Digest) -> io::Result<Option<Manifest>> {
        let (Some(image), Some(blob)) = (self.pins.image_with(name, digest), self.find(digest)?) else {
            return Ok(None);
        };
        self.read_manifest(&blob, digest, image.manifests.get(digest).map(String::as_str))
    }

    /// Manifests are small, so they are hashed whenever they are read.
    pub(super) fn read_manifest(
        &self,
        blob: &StoredBlob,
        digest: &Digest,
        media_type: Option<&str>,
    ) -> io::Result<Option<Manifest>> {
        let mut bytes = vec![0; (blob.size as usize).min(MAX_MANIFEST_BYTES)];
        blob.file.read_exact_at(&mut bytes, 0)?;
        if !digest.matches(&bytes) {
            return self.recheck(digest, true).map(|_| None);
        }
        Ok(Manifest::parse(Bytes::from(bytes), digest.clone(), media_type).ok())
    }

    /// Notes a use of content served from memory. Does not wait for the disk.
    pub fn touch(&self, digest: &Digest) {
        if !self.space.usage_index.touch(&Item::Blob(digest.clone())) {
            self.durable_uses.alter(digest, |_, _| Moment::now());
        }
    }
}
