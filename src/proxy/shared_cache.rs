//! Reads from a tier that stores content, for when no upstream is to be asked.

use std::sync::Arc;

use super::manifest_cache::ManifestCache;
use super::parts::ProxyParts;
use super::router::Router;
use super::{Outcome, RequestContext};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName};
use crate::routing::Permit;
use crate::storage::StorageError;
use crate::tiers::Tiers;

use crate::tiers::{SharedCache, Source, When};

pub struct SharedReads {
    tiers: Tiers,
    router: Arc<Router>,
    cache: Arc<ManifestCache>,
}

impl SharedReads {
    pub(super) fn new(parts: &ProxyParts) -> Self {
        Self {
            tiers: parts.downloads.tiers.clone(),
            router: parts.router.clone(),
            cache: parts.cache.clone(),
        }
    }

    pub fn tier(&self) -> Option<&dyn SharedCache> {
        self.tiers.shared_cache()
    }

    /// It is waited for only where nothing else could answer.
    fn tier_for(&self, name: &RemoteName) -> Option<(&dyn SharedCache, When)> {
        let cache = self.tier()?;
        let is_only = self.router.is_offline && self.router.pushed_equivalents(name).is_empty();
        Some((cache, if is_only { When::NoUpstream } else { When::BeforeUpstream }))
    }

    pub async fn blob_size(&self, permit: &Permit, digest: &Digest) -> Result<Option<u64>, StorageError> {
        let name = permit.name();
        let Some((cache, when)) = self.tier_for(name) else { return Ok(None) };
        cache.blob_size(name, digest, when).await
    }

    pub(super) async fn manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        let Some((cache, when)) = self.tier_for(name) else { return Ok(None) };
        let Some((manifest, place)) = cache.stored_manifest(name, digest, when).await? else {
            return Ok(None);
        };
        let manifest = Arc::new(manifest);
        self.cache.put_manifest(name, &manifest, Source::Tier(place).supplier()).await;
        Ok(Some(manifest))
    }

    pub(super) async fn tag(
        &self,
        request: &mut RequestContext,
        name: &RemoteName,
        mutable_ref: &MutableRef,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        let Some((cache, when)) = self.tier_for(name) else { return Ok(None) };
        let Some(record) = cache.stored_tag(name, mutable_ref, when).await? else { return Ok(None) };
        let Some(manifest) = self.manifest(name, &record.digest).await? else { return Ok(None) };
        self.cache.put_tag(name, mutable_ref, record, None).await;
        request.trace.outcome = Some(Outcome::Miss);
        Ok(Some(manifest))
    }
}
