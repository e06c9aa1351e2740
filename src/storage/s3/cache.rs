//! Reads what replicas have fetched from upstreams. Anything missing or damaged is a miss.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Bucket, BucketError, Result, layout};
use crate::oci::MutableRef;
use crate::oci::{Digest, MAX_MANIFEST_BYTES, Manifest, RemoteName, Tag};
use crate::storage::disk::TagRecord;
use crate::tiers::{Place, When};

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

pub fn place(supplier: Option<String>) -> Place {
    Place { label: "bucket".into(), supplier }
}

impl Bucket {
    /// Waits longer for a slow bucket if the upstream is no better.
    pub(super) async fn attempt<T>(&self, when: When, read: impl Future<Output = Result<T>>) -> Option<T> {
        match when {
            When::BeforeUpstream => self.if_prompt(read).await,
            When::InOutage if self.health.answers() => read.await.ok(),
            When::InOutage => None,
            When::Only => read.await.ok(),
        }
    }

    pub(super) async fn link(&self, name: &RemoteName, digest: &Digest) -> Result<Option<Link>> {
        let link = self.client.read_sealed::<Link>(&layout::cached_link(name, digest)).await?;
        Ok(link.and_then(|(link, _)| link).filter(|link| link.name == *name && link.digest == *digest))
    }

    /// The size of a blob that the bucket has for this name, kept or cached.
    pub async fn size_of(&self, name: &RemoteName, digest: &Digest) -> Result<Option<u64>> {
        Ok(match self.store.pins.image_with(name, digest) {
            Some(image) => self.kept_size(digest).filter(|_| image.blobs.contains(digest)),
            None => self.link(name, digest).await?.filter(Link::is_blob).map(|link| link.size),
        })
    }

    /// Whether the bucket has these bytes, but not for this name.
    pub async fn has_only_for_others(&self, name: &RemoteName, digest: &Digest) -> Result<bool> {
        let has_bytes = self.kept_size(digest).is_some()
            || self.client.size_of(&layout::cached_blob(digest)).await?.is_some();
        Ok(has_bytes
            && self.store.pins.image_with(name, digest).is_none()
            && self.link(name, digest).await?.is_none())
    }

    /// A cached manifest or config, verified.
    pub async fn cached_document(&self, name: &RemoteName, digest: &Digest) -> Result<Option<(Bytes, Link)>> {
        let key = layout::cached_blob(digest);
        let (link, bytes) =
            tokio::join!(self.link(name, digest), self.client.read(&key, MAX_MANIFEST_BYTES as u64));
        let (Some(link), false) = (link?, matches!(bytes, Err(BucketError::Damaged(_)))) else {
            return Ok(None);
        };
        let Some((bytes, _)) = bytes? else { return Ok(None) };
        if !digest.matches(&bytes) {
            self.suspect_cached(digest);
            return Ok(None);
        }
        Ok(Some((bytes, link)))
    }

    pub async fn cached_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<(Manifest, Place)>> {
        Ok(self.cached_document(name, digest).await?.and_then(|(bytes, link)| {
            let manifest = Manifest::parse(bytes, digest.clone(), Some(&link.media_type?)).ok()?;
            Some((manifest, place(link.supplier)))
        }))
    }

    pub async fn cached_tag(&self, name: &RemoteName, mutable_ref: &MutableRef) -> Result<Option<TagRecord>> {
        let tag =
            self.client.read_sealed::<CachedTag>(&layout::cached_mutable_ref(name, mutable_ref)).await?;
        Ok(tag.and_then(|(tag, _)| tag).map(|tag| tag.record))
    }

    pub async fn cached_tags(&self, name: &RemoteName) -> Result<Vec<Tag>> {
        Ok(self
            .client
            .list(&layout::cached_tags(name))
            .await?
            .iter()
            .flat_map(|it| it.name.parse())
            .collect())
    }
}
