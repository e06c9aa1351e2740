//! The bucket's cache as a tier between the disk and the upstream.

mod backlog;
mod cache;
mod policy_record;
mod quota;
mod search;
mod write_behind;

use std::sync::Arc;

use async_trait::async_trait;

use self::backlog::Write;
use self::cache::BucketCache;
use self::policy_record::BucketRecord;
use self::search::BucketSearch;
use self::write_behind::CacheWriter;
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName, Repository, Tag};
use crate::storage::StorageError;
use crate::storage::disk::Store;
use crate::storage::disk::TagRecord;
use crate::storage::s3::{Bucket, Result};
use crate::tiers::{CacheTier, Content, Search, SharedCache, SharedRecord, Source, Tagged, TierSource, When};

pub struct BucketTier {
    cache: Arc<BucketCache>,
    record: BucketRecord,
    pub writer: Arc<CacheWriter>,
}

impl BucketTier {
    /// `bound` is the most bytes that the bucket's cache may have.
    pub fn new(bucket: Arc<Bucket>, store: Arc<Store>, bound: u64) -> Self {
        let cache = Arc::new(BucketCache::new(bucket, store));
        Self {
            writer: Arc::new(CacheWriter::new(cache.clone(), bound)),
            record: BucketRecord::new(cache.clone()),
            cache,
        }
    }

    async fn read<T: Default>(
        &self,
        when: When,
        read: impl Future<Output = Result<T>>,
    ) -> Result<T, StorageError> {
        match when {
            When::NoUpstream => Ok(read.await?),
            _ => Ok(self.cache.attempt(when, read).await.unwrap_or_default()),
        }
    }
}

#[async_trait]
impl CacheTier for BucketTier {
    fn search(self: Arc<Self>, name: &RemoteName, digest: &Digest, _: Option<u64>) -> Box<dyn Search> {
        Box::new(BucketSearch::new(self.cache.clone(), name, digest))
    }

    async fn manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Option<(Manifest, TierSource)> {
        self.stored_manifest(name, digest, when).await.ok()?
    }

    /// Only in an outage, since it cannot say whether a tag has moved.
    async fn tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, TierSource)> {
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
        self.writer.backlog.add(match content {
            Content::Blob(digest) => Write::Blob { name, digest: digest.clone(), supplier },
            Content::Manifest(manifest) => Write::Manifest { name, manifest: manifest.clone(), supplier },
        });
    }

    fn note_tag(&self, name: &RemoteName, reference: &MutableRef, tag: Option<(&TagRecord, &Arc<Manifest>)>) {
        self.writer.backlog.add_tag(name, reference, tag, self.cache.bucket.removals.applied());
    }

    fn shared_cache(&self) -> Option<&dyn SharedCache> {
        Some(self)
    }

    fn shared_record(&self) -> Option<&dyn SharedRecord> {
        Some(&self.record)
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
        self.read(when, self.cache.size_of(name, digest)).await
    }

    async fn stored_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Result<Option<(Manifest, TierSource)>, StorageError> {
        self.read(when, self.cache.manifest(name, digest)).await
    }

    async fn stored_tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        when: When,
    ) -> Result<Option<TagRecord>, StorageError> {
        self.read(when, self.cache.tag(name, reference)).await
    }

    async fn stored_tags(&self, name: &RemoteName, when: When) -> Result<Vec<Tag>, StorageError> {
        self.read(when, self.cache.tags(name)).await
    }

    async fn has_only_for_others(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.cache.bucket.health.if_prompt(self.cache.has_only_for_others(name, digest)).await == Some(true)
    }

    async fn flush(&self) -> bool {
        self.writer.backlog.flush().await
    }
}
