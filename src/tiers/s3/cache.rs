//! Reads what replicas have fetched from upstreams. Anything missing or damaged is a miss.

use std::sync::Arc;

use bytes::Bytes;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use crate::oci::MutableRef;
use crate::oci::{Digest, MAX_MANIFEST_BYTES, Manifest, RemoteName, Tag};
use crate::storage::disk::Store;
use crate::storage::disk::TagRecord;
use crate::storage::s3::{Bucket, BucketError, Result, layout};
use crate::telemetry::metrics::METRICS;
use crate::tiers::{TierSource, When};

/// Says that content may be served under a name. The object's time is that of the last use.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    pub name: RemoteName,
    pub digest: Digest,
    pub size: u64,
    /// Set for a manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub media_type: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub supplier: Option<String>,
}

impl Link {
    pub(super) fn is_blob(&self) -> bool {
        self.media_type.is_none()
    }
}

#[derive(Serialize, Deserialize)]
pub struct CachedTag {
    #[serde(flatten)]
    pub record: TagRecord,
    /// When the upstream is known to have said so, in milliseconds since 1970.
    pub confirmed: u64,
}

pub fn place(supplier: Option<String>) -> TierSource {
    TierSource { label: "bucket".into(), supplier }
}

pub struct BucketCache {
    pub bucket: Arc<Bucket>,
    pub store: Arc<Store>,
    /// Cached blobs whose bytes in the bucket were wrong.
    damaged: Cache<Digest, ()>,
}

impl BucketCache {
    pub fn new(bucket: Arc<Bucket>, store: Arc<Store>) -> Self {
        Self { bucket, store, damaged: Cache::new(1024) }
    }

    pub(super) fn mark_damaged(&self, digest: &Digest) {
        METRICS.damaged_blobs.get_or_create(&[("tier", "bucket")]).inc();
        tracing::warn!(%digest, "cached content in the bucket is damaged, and will be replaced");
        self.damaged.insert(digest.clone(), ());
    }

    /// Whether the blob's bytes are still to be written.
    pub async fn lacks(&self, digest: &Digest, size: u64) -> Result<bool> {
        let is_damaged = self.damaged.remove(digest).is_some();
        Ok(is_damaged || self.bucket.client.size_of(&layout::cached_blob(digest)).await? != Some(size))
    }

    /// Waits longer for a slow bucket if the upstream is no better.
    pub(super) async fn attempt<T>(&self, when: When, read: impl Future<Output = Result<T>>) -> Option<T> {
        match when {
            When::BeforeUpstream => self.bucket.health.if_prompt(read).await,
            When::InOutage if self.bucket.health.answers() => read.await.ok(),
            When::InOutage => None,
            When::NoUpstream => read.await.ok(),
        }
    }

    pub(super) async fn link(&self, name: &RemoteName, digest: &Digest) -> Result<Option<Link>> {
        let link = self.bucket.client.read_sealed::<Link>(&layout::cached_link(name, digest)).await?;
        Ok(link.and_then(|(link, _)| link).filter(|link| link.name == *name && link.digest == *digest))
    }

    /// The size of a blob that the bucket has for this name, pinned or cached.
    pub async fn size_of(&self, name: &RemoteName, digest: &Digest) -> Result<Option<u64>> {
        Ok(match self.store.pins.image_with(name, digest) {
            Some(image) => self.bucket.objects.size(digest).filter(|_| image.blobs.contains(digest)),
            None => self.link(name, digest).await?.filter(Link::is_blob).map(|link| link.size),
        })
    }

    /// Whether the bucket has these bytes, but not for this name.
    pub async fn has_only_for_others(&self, name: &RemoteName, digest: &Digest) -> Result<bool> {
        let has_bytes = self.bucket.objects.size(digest).is_some()
            || self.bucket.client.size_of(&layout::cached_blob(digest)).await?.is_some();
        Ok(has_bytes
            && self.store.pins.image_with(name, digest).is_none()
            && self.link(name, digest).await?.is_none())
    }

    /// A cached manifest or config, verified.
    pub async fn document(&self, name: &RemoteName, digest: &Digest) -> Result<Option<(Bytes, Link)>> {
        let key = layout::cached_blob(digest);
        let (link, bytes) =
            tokio::join!(self.link(name, digest), self.bucket.client.read(&key, MAX_MANIFEST_BYTES as u64));
        let (Some(link), false) = (link?, matches!(bytes, Err(BucketError::Damaged(_)))) else {
            return Ok(None);
        };
        let Some((bytes, _)) = bytes? else { return Ok(None) };
        if !digest.matches(&bytes) {
            self.mark_damaged(digest);
            return Ok(None);
        }
        Ok(Some((bytes, link)))
    }

    pub async fn manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<(Manifest, TierSource)>> {
        Ok(self.document(name, digest).await?.and_then(|(bytes, link)| {
            let manifest = Manifest::parse(bytes, digest.clone(), Some(&link.media_type?)).ok()?;
            Some((manifest, place(link.supplier)))
        }))
    }

    pub async fn tag(&self, name: &RemoteName, mutable_ref: &MutableRef) -> Result<Option<TagRecord>> {
        let tag = self
            .bucket
            .client
            .read_sealed::<CachedTag>(&layout::cached_mutable_ref(name, mutable_ref))
            .await?;
        Ok(tag.and_then(|(tag, _)| tag).map(|tag| tag.record))
    }

    pub async fn tags(&self, name: &RemoteName) -> Result<Vec<Tag>> {
        Ok(self
            .bucket
            .client
            .list(&layout::cached_tags(name))
            .await?
            .iter()
            .flat_map(|it| it.name.parse())
            .collect())
    }
}
