//! Imported and pinned content, which is served without asking the upstream.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::Puller;
use crate::oci::{Digest, Manifest, Reference, RemoteName};

const MANIFEST_MEMORY_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub struct BySize;

impl Weighter<Digest, Arc<Manifest>> for BySize {
    fn weight(&self, _: &Digest, manifest: &Arc<Manifest>) -> u64 {
        2 * manifest.bytes.len() as u64 + 1536
    }
}

/// The store says who may have them.
pub struct KeptManifests(pub Cache<Digest, Arc<Manifest>, BySize>);

impl Default for KeptManifests {
    fn default() -> Self {
        Self(Cache::with_weighter(32, MANIFEST_MEMORY_BYTES, BySize))
    }
}

impl Puller {
    /// What is kept needs no endpoint, but it obeys `--allow` and `--deny`.
    pub(super) fn permits(&self, name: &RemoteName) -> bool {
        self.resolver.get().permit(name).is_ok()
    }

    /// Whether an image that may be served under this name has the manifest or blob.
    pub(super) fn is_kept(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.store.kept().holder(name, digest).is_some() && self.permits(name)
    }

    /// The kept manifest that `reference` stands for, if it may be served.
    pub(super) fn kept_digest(&self, name: &RemoteName, reference: &Reference) -> Option<Digest> {
        self.store.kept().resolve(name, reference).filter(|_| self.permits(name))
    }

    /// The upstream is not asked about what is kept. A store that cannot be read makes a miss.
    pub(super) async fn kept_manifest(
        &self,
        name: &RemoteName,
        reference: &Reference,
    ) -> Option<Arc<Manifest>> {
        let digest = self.kept_digest(name, reference)?;
        if let Some(manifest) = self.kept_manifests.0.get(&digest) {
            return Some(manifest);
        }
        if self.bucket().is_some_and(|bucket| bucket.trouble().is_none()) {
            return Box::pin(self.kept_in_bucket(name, &digest)).await.ok();
        }
        let name = name.clone();
        let read = Box::pin(self.store.run(move |store| store.kept_manifest(&name, &digest)));
        let manifest = Arc::new(read.await.ok()??);
        self.kept_manifests.0.insert(manifest.digest.clone(), manifest.clone());
        Some(manifest)
    }
}
