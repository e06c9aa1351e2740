//! Puts verified content into the cache or the durable area, and moves it between them.

use std::fs::{self, Metadata};
use std::io;
use std::path::Path;

use super::Blobs;
use crate::oci::{Digest, Manifest};
use crate::storage::disk::layout::Area;
use crate::storage::disk::record::{MAX_RECORD_BYTES, Provenance, Record, Stamp};
use crate::storage::disk::usage_index::{BLOCK, EvictionGuard, Item, Moment, on_disk};
use crate::util::files::{self, Durability, present};

impl Blobs {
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
        let _space = self.space.reserve(on_disk(bytes.len() as u64) + BLOCK)?;
        let staged = self.dir.stage(bytes)?;
        self.add_cached(staged.path(), &staged.as_file().metadata()?, digest, provenance).map(drop)
    }

    /// Moves a verified, synced file into the cache, unless its content is here already.
    pub(in crate::storage) fn cache_file(
        &self,
        path: &Path,
        digest: &Digest,
        provenance: &Provenance,
    ) -> io::Result<()> {
        if self.find(digest)?.is_some() {
            return self.link(digest, provenance);
        }
        let verified = fs::metadata(path)?;
        let size = on_disk(verified.len());
        let _space = self.space.reserve_partly_written(size + BLOCK, size)?;
        self.add_cached(path, &verified, digest, provenance).map(drop)
    }

    /// Moves a verified, synced file into the cache. The caller has reserved its size and a block.
    pub(in crate::storage) fn add_cached(
        &self,
        path: &Path,
        verified: &Metadata,
        digest: &Digest,
        provenance: &Provenance,
    ) -> io::Result<Option<EvictionGuard>> {
        let _lock = self.dir.lock_blob(digest);
        let durable = self.dir.layout.blob(Area::Durable, digest);
        let area = if durable.try_exists()? { Area::Durable } else { Area::Cache };
        let mut record = Record { verified: verified.into(), ..self.record(area, digest)? };
        record.add(provenance);
        // The record goes first. Without its blob it links nothing, and a crash here leaves a whole
        // download that is resumed with no upstream.
        let taken = self.write_record(area, digest, record, MAX_RECORD_BYTES)?;
        if area == Area::Durable {
            return files::rename(path, &durable, Durability::Promised).map(|()| None);
        }
        files::rename(path, &self.dir.layout.blob(Area::Cache, digest), Durability::Cache)?;
        self.space.usage_index.set(
            Item::Blob(digest.clone()),
            on_disk(verified.len()) + taken,
            Moment::now(),
        );
        Ok(self.space.usage_index.guard(Item::Blob(digest.clone())))
    }

    /// Moves a verified, synced file into the durable area, in place of any other copy.
    pub(in crate::storage) fn add_durable(&self, path: &Path, digest: &Digest) -> io::Result<()> {
        self.space.make_room_for_files();
        let _lock = self.dir.lock_blob(digest);
        self.move_to_durable(path, fs::metadata(path).map(|metadata| Stamp::from(&metadata))?, digest)
    }

    /// The caller holds the blob's lock.
    fn move_to_durable(&self, path: &Path, verified: Stamp, digest: &Digest) -> io::Result<()> {
        let links = self.open(digest)?.map(|(earlier, _)| Record::clone(&earlier.record));
        self.write_record(
            Area::Durable,
            digest,
            Record { verified, ..links.unwrap_or_default() },
            MAX_RECORD_BYTES,
        )?;
        files::rename(path, &self.dir.layout.blob(Area::Durable, digest), Durability::Promised)?;
        self.space.discard(&Item::Blob(digest.clone()))?;
        files::remove(&self.dir.layout.damaged(digest)).map(drop)
    }

    /// Takes a stored blob out of eviction's reach. False if it is not stored.
    pub(in crate::storage) fn make_durable(&self, digest: &Digest) -> io::Result<bool> {
        let Some(verified) = self.find(digest)? else { return Ok(false) };
        if verified.area == Area::Cache {
            self.space.make_room_for_files();
        }
        let _lock = self.dir.lock_blob(digest);
        match self.open(digest)? {
            Some((blob, _)) if blob.area == Area::Cache => {
                self.move_to_durable(
                    &self.dir.layout.blob(Area::Cache, digest),
                    blob.record.verified,
                    digest,
                )?;
                Ok(true)
            }
            found => Ok(found.is_some()),
        }
    }

    /// Moves a durable blob that nothing needs to the cache, or removes it if no repository links to it there.
    /// Returns the bytes that this frees. The caller then calls `Space::enforce_limits_afresh`.
    pub(in crate::storage) fn make_evictable(&self, digest: &Digest) -> io::Result<u64> {
        let _lock = self.dir.lock_blob(digest);
        let (durable, durable_record) =
            (self.dir.layout.blob(Area::Durable, digest), self.dir.layout.record(Area::Durable, digest));
        let last_read = self.durable_uses.remove(digest).map(|(_, used)| used);
        let Some(size) = present(fs::metadata(&durable))?.map(|metadata| metadata.len()) else {
            return Ok(0);
        };
        let record = self.record(Area::Durable, digest)?;
        if record.repositories.is_empty() || self.dir.layout.blob(Area::Cache, digest).try_exists()? {
            files::remove(&durable)?;
            return files::remove(&durable_record).map(|_| size);
        }
        let written = fs::metadata(&durable_record)?;
        let used = Moment::from(written.modified()?).max(last_read.unwrap_or_default());
        // A link and a rename need no space, and it may be a full disk that this is to relieve. Where
        // there are no hard links, the record is copied.
        let cached_record = self.dir.layout.record(Area::Cache, digest);
        files::remove(&cached_record)?;
        if files::in_parent(&cached_record, Durability::Cache, || {
            fs::hard_link(&durable_record, &cached_record)
        })
        .is_err()
        {
            self.write_record(Area::Cache, digest, record, MAX_RECORD_BYTES)?;
        }
        let _ = files::set_modified(&cached_record, used.time());
        files::rename(&durable, &self.dir.layout.blob(Area::Cache, digest), Durability::Cache)?;
        self.space.count_blob(digest, on_disk(size) + on_disk(written.len()), used);
        files::remove(&durable_record).map(|_| 0)
    }
}
