//! Puts verified content into the cache or the kept area, and moves it between them.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use super::Store;
use super::layout::Area;
use super::records::{MAX_RECORD_BYTES, Provenance, Record, Stamp};
use super::usage_index::{BLOCK, Item, Lease, Moment, on_disk};
use crate::oci::{Digest, Manifest};
use crate::util::files::{self, Durability, present};

impl Store {
    pub fn cache_manifest(&self, manifest: &Manifest, provenance: &Provenance) -> io::Result<()> {
        self.cache_bytes(&manifest.bytes, &manifest.digest, provenance)
    }

    /// The caller has checked `bytes` against `digest`.
    pub fn cache_bytes(&self, bytes: &[u8], digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        if let Some(blob) = self.find(digest)? {
            let has_type = blob.record.media_type.is_some() || provenance.media_type.is_none();
            let is_recorded = blob.is_linked_to(&provenance.name) && has_type;
            return if is_recorded { Ok(()) } else { self.link(digest, provenance) };
        }
        let _space = self.reserve(on_disk(bytes.len() as u64) + BLOCK)?;
        let staged = self.stage(bytes)?;
        self.admit(staged.path(), &staged.as_file().metadata()?, digest, provenance).map(drop)
    }

    /// Moves a verified, synced file into the cache, unless its content is here already.
    pub(super) fn cache_file(&self, path: &Path, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        if self.find(digest)?.is_some() {
            return self.link(digest, provenance);
        }
        let verified = fs::metadata(path)?;
        let size = on_disk(verified.len());
        let _space = self.reserve_partly_written(size + BLOCK, size)?;
        self.admit(path, &verified, digest, provenance).map(drop)
    }

    /// Moves a verified, synced file into the cache. The caller has reserved its size and a block.
    pub(super) fn admit(
        &self,
        path: &Path,
        verified: &Metadata,
        digest: &Digest,
        provenance: &Provenance,
    ) -> io::Result<Option<Lease>> {
        let _lock = self.lock_blob(digest);
        let kept = self.layout.blob(Area::Kept, digest);
        let area = if kept.try_exists()? { Area::Kept } else { Area::Cache };
        let mut record = Record { verified: verified.into(), ..self.record(area, digest)? };
        record.add(provenance);
        // The record goes first. Without its blob it links nothing, and a crash here leaves a whole
        // download that is resumed with no upstream.
        let taken = self.write_record(area, digest, record, MAX_RECORD_BYTES)?;
        if area == Area::Kept {
            return files::rename(path, &kept, Durability::Promised).map(|()| None);
        }
        files::rename(path, &self.layout.blob(Area::Cache, digest), Durability::Cache)?;
        self.usage_index.set(Item::Blob(digest.clone()), on_disk(verified.len()) + taken, Moment::now());
        Ok(self.usage_index.lease(Item::Blob(digest.clone())))
    }

    /// Moves a verified, synced file into the kept area, in place of any other copy.
    pub(super) fn admit_kept(&self, path: &Path, digest: &Digest) -> io::Result<()> {
        self.make_room_for_files();
        let _lock = self.lock_blob(digest);
        self.move_to_kept(path, fs::metadata(path).map(|metadata| Stamp::from(&metadata))?, digest)
    }

    /// The caller holds the blob's lock.
    fn move_to_kept(&self, path: &Path, verified: Stamp, digest: &Digest) -> io::Result<()> {
        let links = self.open_blob(digest)?.map(|(earlier, _)| Record::clone(&earlier.record));
        self.write_record(
            Area::Kept,
            digest,
            Record { verified, ..links.unwrap_or_default() },
            MAX_RECORD_BYTES,
        )?;
        files::rename(path, &self.layout.blob(Area::Kept, digest), Durability::Promised)?;
        self.discard(&Item::Blob(digest.clone()))?;
        files::remove(&self.layout.damaged(digest)).map(drop)
    }

    /// Takes a held blob out of eviction's reach. False if it is not held.
    pub(super) fn keep(&self, digest: &Digest) -> io::Result<bool> {
        let Some(verified) = self.find(digest)? else { return Ok(false) };
        if verified.area == Area::Cache {
            self.make_room_for_files();
        }
        let _lock = self.lock_blob(digest);
        match self.open_blob(digest)? {
            Some((blob, _)) if blob.area == Area::Cache => {
                self.move_to_kept(&self.layout.blob(Area::Cache, digest), blob.record.verified, digest)?;
                Ok(true)
            }
            found => Ok(found.is_some()),
        }
    }

    /// Moves a kept blob that nothing needs to the cache, or removes it if no repository links to it there.
    /// Returns the bytes that this frees. The caller then calls [`Self::enforce_limits_afresh`].
    pub(super) fn stop_keeping(&self, digest: &Digest) -> io::Result<u64> {
        let _lock = self.lock_blob(digest);
        let (kept, kept_record) =
            (self.layout.blob(Area::Kept, digest), self.layout.record(Area::Kept, digest));
        let last_read = self.kept_uses.remove(digest).map(|(_, used)| used);
        let Some(size) = present(fs::metadata(&kept))?.map(|metadata| metadata.len()) else { return Ok(0) };
        let record = self.record(Area::Kept, digest)?;
        if record.repositories.is_empty() || self.layout.blob(Area::Cache, digest).try_exists()? {
            files::remove(&kept)?;
            return files::remove(&kept_record).map(|_| size);
        }
        let written = fs::metadata(&kept_record)?;
        let used = Moment::from(written.modified()?).max(last_read.unwrap_or_default());
        // A link and a rename need no space, and it may be a full disk that this is to relieve. Where
        // there are no hard links, the record is copied.
        let cached_record = self.layout.record(Area::Cache, digest);
        files::remove(&cached_record)?;
        if files::in_parent(&cached_record, Durability::Cache, || fs::hard_link(&kept_record, &cached_record))
            .is_err()
        {
            self.write_record(Area::Cache, digest, record, MAX_RECORD_BYTES)?;
        }
        let _ = files::set_modified(&cached_record, used.time());
        files::rename(&kept, &self.layout.blob(Area::Cache, digest), Durability::Cache)?;
        self.enlist(digest, on_disk(size) + on_disk(written.len()), used);
        files::remove(&kept_record).map(|_| 0)
    }
}
