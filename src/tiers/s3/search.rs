//! Reads a blob from the bucket, and remembers what was tried.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::cache::{BucketCache, place};
use crate::oci::{Digest, RemoteName};
use crate::storage::hosted_name;
use crate::storage::s3::{Reading, Result, layout};
use crate::tiers::{Search, Supply, TierSource, When};

/// Connections in a row that may bring no byte.
const FRUITLESS_TRIES: usize = 2;

pub struct BucketSearch {
    cache: Arc<BucketCache>,
    name: RemoteName,
    digest: Digest,
    /// Whether the journal names the blob, as opposed to the cache having it.
    is_hosted: bool,
    /// Where the last connection began, and how many have begun there.
    tried: Option<(u64, usize)>,
    has_supplied: bool,
    is_exhausted: bool,
}

impl BucketSearch {
    pub fn new(cache: Arc<BucketCache>, name: &RemoteName, digest: &Digest) -> Self {
        Self {
            is_hosted: *name == hosted_name()
                || cache
                    .store
                    .pins
                    .image_with(name, digest)
                    .is_some_and(|image| image.blobs.contains(digest)),
            cache,
            name: name.clone(),
            digest: digest.clone(),
            tried: None,
            has_supplied: false,
            is_exhausted: false,
        }
    }

    async fn open_hosted(&self, offset: u64) -> Result<Option<(Reading, TierSource)>> {
        let (bucket, mut tried) = (&self.cache.bucket, None);
        // Another upload may have replaced the object since the journal was read.
        while let Some(object) = bucket.objects.get(&self.digest).filter(|object| tried != Some(object.id)) {
            match bucket.client.open(&object.id.key(), offset).await? {
                Some(reading) if reading.size == object.size => return Ok(Some((reading, place(None)))),
                _ => tried = Some(object.id),
            }
            bucket.follower.refresh().await?;
        }
        self.check_hosted();
        Ok(None)
    }

    fn check_hosted(&self) {
        let (bucket, digest) = (self.cache.bucket.clone(), self.digest.clone());
        if bucket.objects.size(&digest).is_some() {
            self.cache
                .bucket
                .client
                .tasks
                .spawn("bucket object check", async move { bucket.objects.check(&digest).await });
        }
    }

    async fn open_cached(&self, offset: u64) -> Result<Option<(Reading, TierSource)>> {
        let (bucket, key) = (&self.cache.bucket, layout::cached_blob(&self.digest));
        let (link, reading) =
            tokio::try_join!(self.cache.link(&self.name, &self.digest), bucket.client.open(&key, offset))?;
        let found = reading.zip(link).filter(|(reading, link)| link.is_blob() && reading.size == link.size);
        Ok(found.map(|(reading, link)| (reading, place(link.supplier))))
    }
}

#[async_trait]
impl Search for BucketSearch {
    async fn open(&mut self, offset: u64, when: When) -> Option<(Supply, TierSource)> {
        let tries = self.tried.filter(|(earlier, _)| *earlier == offset).map_or(0, |(_, tries)| tries);
        // Once its bytes have broken off, the upstream is the better bet.
        if self.is_exhausted
            || tries >= FRUITLESS_TRIES
            || (when == When::BeforeUpstream && self.has_supplied)
        {
            return None;
        }
        self.tried = Some((offset, tries + 1));
        let found = match (self.is_hosted, when) {
            (true, When::InOutage) => self.open_hosted(offset).await.ok()?,
            (true, _) => self.cache.bucket.health.if_prompt(self.open_hosted(offset)).await?,
            (false, _) => self.cache.attempt(when, self.open_cached(offset)).await?,
        };
        self.is_exhausted = found.is_none();
        let (reading, place) = found?;
        self.has_supplied = true;
        // The lock is never contended. It only makes the stream `Sync`.
        let chunks = Mutex::new(reading.chunks.map_err(io::Error::other));
        let chunks = stream::poll_fn(move |context| chunks.lock().poll_next_unpin(context));
        Some((Supply { size: Some(reading.size), chunks: Box::pin(chunks) }, place))
    }

    fn blame(&mut self) {
        if std::mem::take(&mut self.has_supplied) {
            self.is_exhausted = true;
            if self.is_hosted { self.check_hosted() } else { self.cache.mark_damaged(&self.digest) }
        }
    }
}
