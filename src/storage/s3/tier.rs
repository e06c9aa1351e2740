//! The bucket's cache as a tier between the disk and the upstream.

use std::sync::Arc;

use async_trait::async_trait;

use super::search::BucketSearch;
use super::write_behind::Task;
use super::{Bucket, Result};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName, Repository, Tag};
use crate::storage::StorageError;
use crate::storage::disk::TagRecord;
use crate::tiers::{CacheTier, Content, Place, Search, SharedCache, Source, Tagged, When};

pub struct BucketTier(pub Arc<Bucket>);

impl BucketTier {
    async fn read<T: Default>(
        &self,
        when: When,
        read: impl Future<Output = Result<T>>,
    ) -> Result<T, StorageError> {
        match when {
            When::Only => Ok(read.await?),
            _ => Ok(self.0.attempt(when, read).await.unwrap_or_default()),
        }
    }
}

#[async_trait]
impl CacheTier for BucketTier {
    fn search(self: Arc<Self>, name: &RemoteName, digest: &Digest, _: Option<u64>) -> Box<dyn Search> {
        Box::new(BucketSearch::new(self.0.clone(), name, digest))
    }

    async fn manifest(&self, name: &RemoteName, digest: &Digest, when: When) -> Option<(Manifest, Place)> {
        self.stored_manifest(name, digest, when).await.ok()?
    }

    /// Only in an outage, since it cannot say whether a tag has moved.
    async fn tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, Place)> {
        if when == When::BeforeUpstream {
            return None;
        }
        let record =
            self.stored_tag(name, reference, when).await.ok()?.filter(|it| it.rewritten == *rewritten)?;
        let (manifest, place) = self.manifest(name, &record.digest, when).await?;
        Some((Tagged { manifest: Arc::new(manifest), record, confirmed_ago: None }, place))
    }

    fn note_content(&self, name: &RemoteName, content: Content<'_>, source: Option<&Source>) {
        let (name, supplier) = (name.clone(), source.and_then(Source::supplier));
        self.0.backlog.add(match content {
            Content::Blob(digest) => Task::Blob { name, digest: digest.clone(), supplier },
            Content::Manifest(manifest) => Task::Manifest { name, manifest: manifest.clone(), supplier },
        });
    }

    fn note_tag(&self, name: &RemoteName, reference: &MutableRef, tag: Option<(&TagRecord, &Arc<Manifest>)>) {
        self.0.backlog.add_tag(name, reference, tag);
    }

    fn shared_cache(&self) -> Option<&dyn SharedCache> {
        Some(self)
    }
}

#[async_trait]
impl SharedCache for BucketTier {
    async fn blob_size(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Result<Option<u64>, StorageError> {
        self.read(when, self.0.size_of(name, digest)).await
    }

    async fn stored_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Result<Option<(Manifest, Place)>, StorageError> {
        self.read(when, self.0.cached_manifest(name, digest)).await
    }

    async fn stored_tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        when: When,
    ) -> Result<Option<TagRecord>, StorageError> {
        self.read(when, self.0.cached_tag(name, reference)).await
    }

    async fn stored_tags(&self, name: &RemoteName, when: When) -> Result<Vec<Tag>, StorageError> {
        self.read(when, self.0.cached_tags(name)).await
    }

    async fn has_only_for_others(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.0.if_prompt(self.0.has_only_for_others(name, digest)).await == Some(true)
    }

    async fn flush(&self) -> bool {
        self.0.flush().await
    }
}
