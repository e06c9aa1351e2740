//! What commands ask about the store's content. Only [`Store::hold`] and [`Store::document`] count as a use.

use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::blobs::read_document;
use super::collect::Claim;
use super::layout::{Area, each_digest};
use super::usage_index::{BLOCK, Item, Lease, on_disk};
use super::{Store, StoredBlob};
use crate::oci::{Digest, ImageName, RemoteName};

/// Keeps a blob from eviction, collection and `rm` without keeping its file open.
pub struct Hold {
    pub size: u64,
    pub is_kept: bool,
    _lease: Option<Lease>,
    _claim: Claim,
}

/// What a blob of `size` bytes counts for against the cap.
pub fn cache_cost(size: u64) -> u64 {
    on_disk(size.min(1 << 50)) + BLOCK
}

impl Store {
    pub fn hold(self: &Arc<Self>, digest: &Digest) -> Option<Hold> {
        // First, so that what is found cannot be on its way out.
        let claim = Claim::new(self, digest);
        let blob = self.find(digest).ok()??;
        let lease = self.usage_index.lease(Item::Blob(digest.clone()));
        Some(Hold { size: blob.size, is_kept: blob.area == Area::Kept, _lease: lease, _claim: claim })
    }

    /// Whether the blob may be served under this name.
    pub fn serves(&self, name: &RemoteName, digest: &Digest, blob: &StoredBlob) -> bool {
        blob.is_linked_to(name) || self.kept.holder(name, digest).is_some()
    }

    fn served(&self, name: &RemoteName, digest: &Digest) -> Option<StoredBlob> {
        Some(self.open_blob(digest).ok()??.0).filter(|blob| self.serves(name, digest, blob))
    }

    /// The size of what is held for this name, cached or kept.
    pub fn held_size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        self.served(name, digest).map(|blob| blob.size)
    }

    /// The verified bytes of a manifest or config that is held for this name.
    pub fn peek(&self, name: &RemoteName, digest: &Digest) -> Option<Bytes> {
        read_document(&self.served(name, digest)?.file, digest)
    }

    /// The same, whoever it belongs to.
    pub fn document(&self, digest: &Digest) -> Option<Bytes> {
        read_document(&self.find(digest).ok()??.file, digest)
    }

    /// Sets aside a blob that was read and found wrong, if it is wrong still.
    pub fn suspect(&self, digest: &Digest) -> io::Result<()> {
        self.recheck(digest, true).map(drop)
    }

    /// Of every blob in either area.
    pub fn digests(&self) -> io::Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for area in [Area::Cache, Area::Kept] {
            each_digest(&self.layout.blobs(area), |digest, _| {
                digests.push(digest);
                Ok(())
            })?;
        }
        Ok(digests)
    }

    /// Every tag in the cache, and every cached manifest by its digest.
    pub fn cached_names(&self) -> io::Result<Vec<ImageName>> {
        let mut names = Vec::new();
        for (name, tags) in self.tag_names()? {
            names.extend(tags.into_iter().map(|tag| ImageName::tagged(&name, tag)));
        }
        for digest in self.digests()? {
            let links = self.manifest_links(&digest)?;
            names.extend(links.iter().map(|name| ImageName::by_digest(name, &digest)));
        }
        Ok(names)
    }
}
