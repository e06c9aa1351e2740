//! Reads from a tier that stores content, for when no upstream is to be asked.

use std::sync::Arc;

use super::{Outcome, Proxy, RequestContext};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName};
use crate::routing::Permit;
use crate::storage::StorageError;

use crate::tiers::{SharedCache, Source, When};

impl Proxy {
    pub fn shared_cache(&self) -> Option<&dyn SharedCache> {
        self.downloads.tiers.shared_cache()
    }

    /// It is waited for only where nothing else could answer.
    fn shared_cache_for(&self, name: &RemoteName) -> Option<(&dyn SharedCache, When)> {
        let cache = self.shared_cache()?;
        let is_only = self.router.is_offline && self.router.pushed_stand_ins(name).is_empty();
        Some((cache, if is_only { When::Only } else { When::BeforeUpstream }))
    }

    pub async fn shared_blob_size(
        &self,
        permit: &Permit,
        digest: &Digest,
    ) -> Result<Option<u64>, StorageError> {
        let name = permit.name();
        let Some((cache, when)) = self.shared_cache_for(name) else { return Ok(None) };
        cache.blob_size(name, digest, when).await
    }

    pub(super) async fn shared_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        let Some((cache, when)) = self.shared_cache_for(name) else { return Ok(None) };
        let Some((manifest, place)) = cache.stored_manifest(name, digest, when).await? else {
            return Ok(None);
        };
        let manifest = Arc::new(manifest);
        self.cache.put_manifest(name, &manifest, Source::Tier(place).supplier()).await;
        Ok(Some(manifest))
    }

    pub(super) async fn shared_tag(
        &self,
        request: &mut RequestContext,
        name: &RemoteName,
        mutable_ref: &MutableRef,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        let Some((cache, when)) = self.shared_cache_for(name) else { return Ok(None) };
        let Some(record) = cache.stored_tag(name, mutable_ref, when).await? else { return Ok(None) };
        let Some(manifest) = self.shared_manifest(name, &record.digest).await? else { return Ok(None) };
        self.cache.put_tag(name, mutable_ref, record, None).await;
        request.trace.outcome = Some(Outcome::Miss);
        Ok(Some(manifest))
    }
}
