//! Which upstream repositories a blob may be served under.

use std::io;

use super::Blobs;
use crate::oci::{Digest, RemoteName};
use crate::storage::disk::layout::Area;
use crate::storage::disk::record::{MAX_RECORD_BYTES, Provenance, Record};
use crate::storage::disk::usage_index::{BLOCK, Item, Moment, on_disk};
use crate::util::files::{self, Durability};

impl Blobs {
    pub(in crate::storage) fn record(&self, area: Area, digest: &Digest) -> io::Result<Record> {
        Ok(files::read_json(&self.dir.layout.record(area, digest))?.unwrap_or_default())
    }

    /// Returns the space that the record takes.
    pub(in crate::storage) fn write_record(
        &self,
        area: Area,
        digest: &Digest,
        mut record: Record,
        room: usize,
    ) -> io::Result<u64> {
        let bytes = record.encode(room)?;
        self.dir.write_file(&self.dir.layout.record(area, digest), &bytes, Durability::Cache)?;
        Ok(on_disk(bytes.len() as u64))
    }

    /// Lets a stored blob be served under another repository.
    pub fn link(&self, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        // With no room for the record to grow, it drops an old link instead.
        let growth = self.space.reserve(BLOCK);
        let _lock = self.dir.lock_blob(digest);
        let Some((blob, _)) = self.open(digest)? else { return Ok(()) };
        let mut record = Record::clone(&blob.record);
        let taken = on_disk(files::to_json(&record)?.len() as u64);
        record.add(provenance);
        if record != *blob.record {
            let room = taken + growth.as_ref().map_or(0, |space| space.bytes());
            let taken = self.write_record(blob.area, digest, record, MAX_RECORD_BYTES.min(room as usize))?;
            if blob.area == Area::Cache {
                self.space.usage_index.set(
                    Item::Blob(digest.clone()),
                    on_disk(blob.size) + taken,
                    Moment::now(),
                );
            }
        }
        Ok(())
    }

    /// Takes a link away. A cached blob goes with its last one, or is left to eviction if a command has a lease on it.
    pub fn unlink(&self, name: &RemoteName, digest: &Digest) -> io::Result<()> {
        let spared = self.in_use.spared();
        let _lock = self.dir.lock_blob(digest);
        let Some((blob, _)) = self.open(digest)?.filter(|(blob, _)| blob.is_linked_to(name)) else {
            return Ok(());
        };
        let mut record = Record::clone(&blob.record);
        record.repositories.retain(|linked| *linked != name.to_string());
        if blob.area == Area::Cache && record.repositories.is_empty() && !spared.is_claimed(digest) {
            return self.space.discard(&Item::Blob(digest.clone()));
        }
        self.write_record(blob.area, digest, record, MAX_RECORD_BYTES).map(drop)
    }

    /// The repositories that have this as a cached manifest.
    pub(in crate::storage) fn manifest_links(&self, digest: &Digest) -> io::Result<Vec<RemoteName>> {
        let found = self.open(digest)?.filter(|(blob, _)| blob.record.media_type.is_some());
        Ok(found.iter().flat_map(|(blob, _)| &blob.record.repositories).flat_map(|it| it.parse()).collect())
    }
}
