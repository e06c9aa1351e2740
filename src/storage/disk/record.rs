//! The record beside each blob: when it was verified, and who may have it.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::oci::RemoteName;
use crate::util::files;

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
    pub fn encode(&mut self, room: usize) -> io::Result<Vec<u8>> {
        loop {
            let bytes = files::to_json(self)?;
            if bytes.len() <= room || self.repositories.len() <= 1 {
                return Ok(bytes);
            }
            self.repositories.remove(0);
        }
    }
}
