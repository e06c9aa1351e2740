//! Hosted manifests in memory, by digest. It says nothing about who may have them.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::oci::{Digest, Manifest, RemoteName};
use crate::storage::disk::Store;

const MEMORY_BYTES: u64 = 8 << 20;

#[derive(Clone)]
struct BySize;

impl Weighter<Digest, Arc<Manifest>> for BySize {
    fn weight(&self, _: &Digest, manifest: &Arc<Manifest>) -> u64 {
        2 * manifest.bytes.len() as u64 + 1536
    }
}

pub struct ManifestMemory(Cache<Digest, Arc<Manifest>, BySize>);

impl Default for ManifestMemory {
    fn default() -> Self {
        Self(Cache::with_weighter(32, MEMORY_BYTES, BySize))
    }
}

impl ManifestMemory {
    pub fn get(&self, digest: &Digest) -> Option<Arc<Manifest>> {
        self.0.get(digest)
    }

    pub fn insert(&self, manifest: Manifest) -> Arc<Manifest> {
        let manifest = Arc::new(manifest);
        self.0.insert(manifest.digest.clone(), manifest.clone());
        manifest
    }

    /// A manifest of an imported or pinned image, from memory or the disk.
    pub async fn get_or_read(
        &self,
        store: &Arc<Store>,
        name: &RemoteName,
        digest: &Digest,
    ) -> Option<Arc<Manifest>> {
        if let Some(manifest) = self.get(digest) {
            return Some(manifest);
        }
        let (name, digest) = (name.clone(), digest.clone());
        Some(self.insert(store.run(move |store| store.blobs.pinned_manifest(&name, &digest)).await.ok()??))
    }
}
