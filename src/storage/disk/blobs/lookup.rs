//! Questions about blobs. Only [`Blobs::guard`] and [`Blobs::document`] count as a use.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::{Blobs, StoredBlob, read_document};
use crate::oci::{Digest, RemoteName};
use crate::storage::disk::in_use::Claim;
use crate::storage::disk::layout::{Area, each_digest};
use crate::storage::disk::usage_index::{EvictionGuard, Item};

/// Keeps a blob from eviction, collection and `rm` without keeping its file open.
pub struct Lease {
    pub size: u64,
    pub is_durable: bool,
    _guard: Option<EvictionGuard>,
    _claim: Claim,
}

impl Blobs {
    pub fn lease(&self, digest: &Digest) -> Option<Lease> {
        // First, so that what is found cannot be on its way out.
        let claim = self.in_use.claim(digest);
        let blob = self.find(digest).ok()??;
        let guard = self.space.usage_index.guard(Item::Blob(digest.clone()));
        Some(Lease { size: blob.size, is_durable: blob.area == Area::Durable, _guard: guard, _claim: claim })
    }

    /// Whether the blob may be served under this name.
    pub fn serves(&self, name: &RemoteName, digest: &Digest, blob: &StoredBlob) -> bool {
        blob.is_linked_to(name) || self.pins.image_with(name, digest).is_some()
    }

    fn served(&self, name: &RemoteName, digest: &Digest) -> Option<StoredBlob> {
        Some(self.open(digest).ok()??.0).filter(|blob| self.serves(name, digest, blob))
    }

    /// The size of what is stored for this name, cached or pinned.
    pub fn size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        self.served(name, digest).map(|blob| blob.size)
    }

    /// The size of a blob that is outside the cache, whoever it belongs to.
    pub fn durable_size(&self, digest: &Digest) -> Option<u64> {
        Some(self.dir.layout.blob(Area::Durable, digest).metadata().ok()?.len())
    }

    /// The verified bytes of a manifest or config that is stored for this name.
    pub fn peek(&self, name: &RemoteName, digest: &Digest) -> Option<Bytes> {
        read_document(&self.served(name, digest)?.file, digest)
    }

    /// The same, whoever it belongs to.
    pub fn document(&self, digest: &Digest) -> Option<Bytes> {
        read_document(&self.find(digest).ok()??.file, digest)
    }

    /// Sets aside a blob that was read and found wrong, if it is wrong still.
    pub fn rehash(&self, digest: &Digest) -> io::Result<()> {
        self.recheck(digest, true).map(drop)
    }

    /// Of every blob in either area.
    pub fn digests(&self) -> io::Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for area in [Area::Cache, Area::Durable] {
            each_digest(&self.dir.layout.blobs(area), |digest, _| {
                digests.push(digest);
                Ok(())
            })?;
        }
        Ok(digests)
    }

    /// A blob's file and size, if it is unchanged since it was verified.
    pub fn peek_file(&self, digest: &Digest) -> Option<(Arc<File>, u64)> {
        let (blob, is_unchanged) = self.open(digest).ok()??;
        is_unchanged.then_some((blob.file, blob.size))
    }
}
