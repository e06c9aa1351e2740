//! The record beside each blob: when it was verified, and who may have it.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use super::Store;
use super::layout::Area;
use super::usage_index::{BLOCK, Item, Moment, on_disk};
use crate::oci::{Digest, RemoteName};
use crate::util::files::{self, Durability};

/// A base layer can be in a thousand repositories. Beyond that the oldest links are dropped.
pub const MAX_RECORD_BYTES: usize = 64 << 10;
const MAX_SUPPLIERS: usize = 8;

/// On what grounds content is linked to a repository.
#[derive(Clone, Debug)]
pub struct Provenance {
    pub name: RemoteName,
    /// Who supplied the bytes, when they have just been fetched.
    pub supplier: Option<String>,
    /// Set for a manifest.
    pub media_type: Option<String>,
}

/// A file's size and time when its content was last verified. Any ordinary write changes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    modified: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub verified: Stamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
    /// The upstream repositories that it may be served under, oldest first.
    #[serde(default)]
    pub repositories: Vec<String>,
    /// Who has supplied these bytes.
    #[serde(default)]
    pub suppliers: Vec<String>,
}

impl Record {
    pub fn add(&mut self, provenance: &Provenance) {
        fn push_new(list: &mut Vec<String>, entry: String) {
            if !list.contains(&entry) {
                list.push(entry);
            }
        }
        push_new(&mut self.repositories, provenance.name.to_string());
        if let Some(supplier) = provenance.supplier.clone().filter(|_| self.suppliers.len() < MAX_SUPPLIERS) {
            push_new(&mut self.suppliers, supplier);
        }
        self.media_type = self.media_type.take().or_else(|| provenance.media_type.clone());
    }

    /// As JSON, in at most `room` bytes.
    fn encode(&mut self, room: usize) -> io::Result<Vec<u8>> {
        loop {
            let bytes = files::to_json(self)?;
            if bytes.len() <= room || self.repositories.len() <= 1 {
                return Ok(bytes);
            }
            self.repositories.remove(0);
        }
    }
}

impl Store {
    pub(super) fn record(&self, area: Area, digest: &Digest) -> io::Result<Record> {
        Ok(files::read_json(&self.layout.record(area, digest))?.unwrap_or_default())
    }

    /// Returns the space that the record takes.
    pub(super) fn write_record(
        &self,
        area: Area,
        digest: &Digest,
        mut record: Record,
        room: usize,
    ) -> io::Result<u64> {
        let bytes = record.encode(room)?;
        self.write_file(&self.layout.record(area, digest), &bytes, Durability::Cache)?;
        Ok(on_disk(bytes.len() as u64))
    }

    /// Lets a held blob be served under another repository.
    pub fn link(&self, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        // With no room for the record to grow, it drops an old link instead.
        let growth = self.reserve(BLOCK);
        let _lock = self.lock_blob(digest);
        let Some((blob, _)) = self.open_blob(digest)? else { return Ok(()) };
        let mut record = Record::clone(&blob.record);
        let taken = on_disk(files::to_json(&record)?.len() as u64);
        record.add(provenance);
        if record != *blob.record {
            let room = taken + growth.as_ref().map_or(0, |space| space.bytes());
            let taken = self.write_record(blob.area, digest, record, MAX_RECORD_BYTES.min(room as usize))?;
            if blob.area == Area::Cache {
                self.usage_index.set(Item::Blob(digest.clone()), on_disk(blob.size) + taken, Moment::now());
            }
        }
        Ok(())
    }

    /// Takes a link away. A cached blob goes with its last one, or is left to eviction if a command holds it.
    pub fn unlink(&self, name: &RemoteName, digest: &Digest) -> io::Result<()> {
        let spared = self.spared.lock();
        let _lock = self.lock_blob(digest);
        let Some((blob, _)) = self.open_blob(digest)?.filter(|(blob, _)| blob.is_linked_to(name)) else {
            return Ok(());
        };
        let mut record = Record::clone(&blob.record);
        record.repositories.retain(|linked| *linked != name.to_string());
        if blob.area == Area::Cache && record.repositories.is_empty() && !spared.is_claimed(digest) {
            return self.discard(&Item::Blob(digest.clone()));
        }
        self.write_record(blob.area, digest, record, MAX_RECORD_BYTES).map(drop)
    }

    /// The repositories that have this as a cached manifest.
    pub(super) fn manifest_links(&self, digest: &Digest) -> io::Result<Vec<RemoteName>> {
        let found = self.open_blob(digest)?.filter(|(blob, _)| blob.record.media_type.is_some());
        Ok(found.iter().flat_map(|(blob, _)| &blob.record.repositories).flat_map(|it| it.parse()).collect())
    }
}
