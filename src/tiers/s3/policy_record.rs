//! The policy's record in the bucket, which replicas share. It lies outside `cache/`, so it is never evicted.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::cache::BucketCache;
use crate::oci::{Digest, ImageName, MutableRef, RemoteName, Tag};
use crate::policy::{DigestRecord, TagHistory};
use crate::storage::s3::{BucketError, PULL_TIMEOUT, Result, Version, layout, seal};
use crate::tiers::{SharedHistory, SharedRecord, Sharing};
use crate::util::clock::seconds_now;

const MAX_ENTRIES_PER_SHARD: usize = 1024;
const WRITES_AT_ONCE: usize = 16;

/// The oldest first.
type Shard<T> = Vec<(ImageName, T)>;

pub struct BucketRecord {
    cache: Arc<BucketCache>,
    began: OnceCell<u64>,
}

impl BucketRecord {
    pub fn new(cache: Arc<BucketCache>) -> Self {
        Self { cache, began: OnceCell::new() }
    }

    /// A damaged shard counts as empty. The replicas fill it again from their own records.
    async fn shard<T: DeserializeOwned>(&self, image: &ImageName) -> Result<(Shard<T>, Option<Version>)> {
        let found = self.cache.bucket.client.read_sealed(&layout::policy_shard(image)).await?;
        Ok(found.map_or((Vec::new(), None), |(shard, version)| (shard.unwrap_or_default(), Some(version))))
    }

    async fn entry<T: DeserializeOwned>(&self, image: &ImageName) -> Result<Option<T>> {
        Ok(self.shard(image).await?.0.into_iter().find(|(name, _)| name == image).map(|(_, entry)| entry))
    }

    /// Repeats `change` until no other replica has written in between. `make_room` says whether an entry may be added.
    async fn update<T: Clone + Default + PartialEq + Serialize + DeserializeOwned>(
        &self,
        image: &ImageName,
        make_room: impl Fn(&mut Shard<T>) -> bool,
        change: impl Fn(&mut T),
    ) -> Sharing {
        let attempts = async {
            loop {
                let (mut shard, version) = self.shard::<T>(image).await?;
                let before = shard.iter().position(|(name, _)| name == image).map(|at| shard.remove(at).1);
                let mut entry = before.clone().unwrap_or_default();
                change(&mut entry);
                if before.is_none() && !make_room(&mut shard) {
                    return Ok(Sharing::Full);
                } else if before.as_ref() == Some(&entry) {
                    return Ok(Sharing::Done);
                }
                shard.push((image.clone(), entry));
                let key = layout::policy_shard(image);
                if self.cache.bucket.client.replace(&key, version.as_ref(), seal(&shard)?).await?.is_some() {
                    return Ok::<_, BucketError>(Sharing::Done);
                }
            }
        };
        match self.cache.bucket.health.is_good() {
            true => {
                timeout(PULL_TIMEOUT, attempts).await.ok().and_then(Result::ok).unwrap_or(Sharing::Failed)
            }
            false => Sharing::Failed,
        }
    }

    /// A tag that was cached before there was a policy has been served. One cached since may have been refused.
    async fn seed(&self, name: &RemoteName, tag: &Tag) -> Result<TagHistory> {
        let (client, tag) = (&self.cache.bucket.client, MutableRef::Tag(tag.clone()));
        let began = self.began.get_or_try_init(async || {
            if client.size_of(layout::POLICY_BEGAN).await?.is_none() {
                // Replicas that only read may not write it.
                let _ = client.replace(layout::POLICY_BEGAN, None, seal(&seconds_now())?).await;
            }
            let stored = client.read_sealed(layout::POLICY_BEGAN).await?;
            Ok::<_, BucketError>(stored.and_then(|(time, _)| time).unwrap_or(0))
        });
        let (began, private) = (*began.await?, name.private());
        let (public, private) = tokio::try_join!(self.cache.tag(name, &tag), self.cache.tag(&private, &tag))?;
        let seed = private.or(public).map(|it| TagHistory::seeded(it.digest, it.since, it.since < began));
        Ok(seed.unwrap_or_default())
    }
}

#[async_trait]
impl SharedRecord for BucketRecord {
    async fn history(&self, name: &RemoteName, tag: &Tag) -> SharedHistory {
        let read = async {
            match self.entry(&ImageName::tagged(&name.in_policy(), tag.clone())).await? {
                Some(history) => Ok(history),
                None => self.seed(name, tag).await,
            }
        };
        let history = self.cache.bucket.health.if_prompt(read).await;
        SharedHistory { is_complete: history.is_some(), history: history.unwrap_or_default() }
    }

    async fn share_history(
        &self,
        name: &RemoteName,
        tag: &Tag,
        history: &TagHistory,
        has_rule: bool,
    ) -> Sharing {
        let limit = MAX_ENTRIES_PER_SHARD / if has_rule { 1 } else { 2 };
        let merge = |stored: &mut TagHistory| stored.merge(history);
        self.update(&ImageName::tagged(&name.in_policy(), tag.clone()), |shard| shard.len() < limit, merge)
            .await
    }

    async fn parents(&self, name: &RemoteName, part: &Digest) -> Vec<Digest> {
        let image = ImageName::by_digest(&name.in_policy(), part);
        let record = self.cache.bucket.health.if_prompt(self.entry::<DigestRecord>(&image)).await;
        record.flatten().unwrap_or_default().parents
    }

    async fn share_parent(&self, name: &RemoteName, parent: &Digest, parts: &[Digest]) -> Sharing {
        let make_room = |shard: &mut Shard<DigestRecord>| {
            shard.drain(..(shard.len() + 1).saturating_sub(MAX_ENTRIES_PER_SHARD));
            true
        };
        let add = |part: Digest| async move {
            self.update(&ImageName::by_digest(&name.in_policy(), &part), make_room, |record| {
                record.add_parent(parent)
            })
            .await
        };
        let results = stream::iter(parts.to_vec()).map(add).buffer_unordered(WRITES_AT_ONCE);
        if results.all(async |it| it == Sharing::Done).await { Sharing::Done } else { Sharing::Failed }
    }
}
