//! Opens content by its digest, and takes what is damaged out of use.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::Store;
use super::layout::Area;
use super::records::{MAX_RECORD_BYTES, Record, Stamp};
use super::usage_index::{Item, Lease, Moment};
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
    _lease: Option<Arc<Lease>>,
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

    pub(super) fn as_used(&self, digest: Digest) -> super::Used {
        let names = self.record.repositories.iter().flat_map(|name| name.parse()).collect();
        let media_type = self.record.media_type.clone();
        super::Used::Content { digest, names, media_type, supplier: self.first_supplier() }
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

impl Store {
    /// Opens a blob, whoever it belongs to. One that has been altered is removed, and counts as missing.
    pub fn find(&self, digest: &Digest) -> io::Result<Option<StoredBlob>> {
        let lease = self.usage_index.lease(Item::Blob(digest.clone())).map(Arc::new);
        let found = match self.open_blob(digest)? {
            Some((blob, true)) => Some(blob),
            None if lease.is_none() => None,
            _ => self.recheck(digest, false)?,
        };
        if found.as_ref().is_some_and(|blob| blob.area == Area::Kept && !blob.record.repositories.is_empty())
        {
            self.kept_uses.insert(digest.clone(), Moment::now());
        }
        Ok(found.map(|blob| StoredBlob { _lease: lease, ..blob }))
    }

    /// Whether `find` would probably succeed for this name. Does not count as a use.
    pub fn holds(&self, name: &RemoteName, digest: &Digest) -> bool {
        matches!(self.open_blob(digest), Ok(Some((blob, _))) if self.serves(name, digest, &blob))
    }

    /// The blob, and whether it is unchanged since it was verified.
    pub(super) fn open_blob(&self, digest: &Digest) -> io::Result<Option<(StoredBlob, bool)>> {
        // Blobs move between the areas in both directions, and none may slip past.
        for area in [Area::Cache, Area::Kept, Area::Cache] {
            let Some(file) = present(File::open(self.layout.blob(area, digest)))? else { continue };
            let stamp = Stamp::from(&file.metadata()?);
            let record = self.record(area, digest)?;
            let unchanged = match self.read_only.as_ref().and_then(|it| it.checked.get(digest).map(|it| *it))
            {
                Some(None) => return Ok(None),
                Some(Some(verified)) => verified == stamp,
                None => record.verified == stamp,
            };
            let blob = StoredBlob {
                file: Arc::new(file),
                size: stamp.size,
                area,
                record: Arc::new(record),
                _lease: None,
            };
            return Ok(Some((blob, unchanged)));
        }
        Ok(None)
    }

    /// Settles a doubt about a blob, by hashing it if it has changed or is `suspect`.
    pub fn recheck(&self, digest: &Digest, suspect: bool) -> io::Result<Option<StoredBlob>> {
        let _lock = self.lock_blob(digest);
        match self.open_blob(digest)? {
            Some((blob, true)) if !suspect => return Ok(Some(blob)),
            Some((blob, _)) => {
                let verified = Stamp::from(&blob.file.metadata()?);
                // EIO is damage too. Anything else, such as a lack of memory, may pass.
                let intact = has_digest(&blob.file, digest).or_else(|error| {
                    if error.raw_os_error() == Some(libc::EIO) { Ok(false) } else { Err(error) }
                })?;
                if let Some(read_only) = &self.read_only {
                    read_only.checked.insert(digest.clone(), intact.then_some(verified));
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
                    .get_or_create(&[("tier", if blob.area == Area::Kept { "kept" } else { "cache" })])
                    .inc();
                if self.is_read_only() {
                    tracing::error!(%digest, "content is damaged and will not be served; the data directory is read-only");
                } else if blob.area == Area::Kept {
                    tracing::error!(%digest, "pushed content is damaged and was set aside; push it again, or import or pin its image again");
                    files::rename(
                        &self.layout.blob(Area::Kept, digest),
                        &self.layout.damaged(digest),
                        Durability::Promised,
                    )?;
                    files::remove(&self.layout.record(Area::Kept, digest))?;
                } else {
                    tracing::warn!(%digest, "cached content is damaged and will be fetched again");
                }
            }
            None => {}
        }
        self.discard(&Item::Blob(digest.clone()))?;
        Ok(None)
    }

    pub fn cached_manifest(&self, name: &RemoteName, digest: &Digest) -> io::Result<Option<Manifest>> {
        match self.find(digest)?.filter(|blob| blob.is_linked_to(name) && blob.record.media_type.is_some()) {
            Some(blob) => self.read_manifest(&blob, digest, blob.record.media_type.as_deref()),
            None => Ok(None),
        }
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
        if !self.usage_index.touch(&Item::Blob(digest.clone())) {
            self.kept_uses.alter(digest, |_, _| Moment::now());
        }
    }
}
