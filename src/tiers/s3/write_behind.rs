//! Copies what was fetched from upstreams to the bucket, in the background.
//!
//! A queue brings it there at once. What the queue loses, to an outage or a restart, is made up for
//! by comparing the disk with the bucket, which also tells the bucket what the disk still serves.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::backlog::{Backlog, Write};
use super::cache::{BucketCache, CachedTag, Link};
use super::quota::Quota;
use crate::oci::{Digest, Manifest, MutableRef, RemoteName};
use crate::storage::disk::{Store, Used};
use crate::storage::hosted_name;
use crate::storage::s3::layout::{self, CACHE};
use crate::storage::s3::{Bucket, BucketError, Result, now, seal};

const WRITES_AT_ONCE: usize = 8;
/// The bucket's record of a use on this disk may lag by this much.
const RECENCY_MILLISECONDS: u64 = 6 * 3600 * 1000;
/// What a link or tag counts for until the cache is next listed.
const SMALL_OBJECT_BYTES: u64 = 512;
const SHARING_INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_PAUSES: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(300);
/// The file with the time up to which the disk's use has been passed on.
const SHARED: &str = "shared";

pub struct CacheWriter {
    bucket: Arc<Bucket>,
    store: Arc<Store>,
    cache: Arc<BucketCache>,
    quota: Quota,
    pub(super) backlog: Backlog,
}

impl CacheWriter {
    pub(super) fn new(cache: Arc<BucketCache>, bound: u64) -> Self {
        let (bucket, store) = (cache.bucket.clone(), cache.store.clone());
        Self {
            quota: Quota::new(bucket.client.clone(), bound),
            backlog: Backlog::default(),
            bucket,
            store,
            cache,
        }
    }

    /// Works through the queue for ever.
    pub async fn run(self: Arc<Self>) {
        let write = |queued, write| {
            let writer = &*self;
            async move {
                let failed = |error| tracing::debug!(%error, "cannot write to the bucket's cache");
                writer.bucket.health.answers() && writer.perform(queued, write).await.map_err(failed).is_ok()
            }
        };
        self.backlog.drain(WRITES_AT_ONCE, write).await;
    }

    /// Makes up for what the queue has lost, and keeps the cache under its bound, for ever.
    pub async fn reconcile(self: Arc<Self>) {
        let mut shared_until: u64 = self.bucket.saved.load(SHARED).await.unwrap_or(0);
        let (mut due, mut pause) = (Instant::now(), RETRY_PAUSES.start);
        loop {
            sleep(pause).await;
            // The disk must not pass on what it has yet to remove.
            if !self.bucket.health.is_good() || self.bucket.removals.are_pending() {
                continue;
            }
            let (began, is_due) = (now(), self.backlog.take_lost() || due <= Instant::now());
            let pass = async {
                if is_due {
                    self.share_disk(shared_until).await?;
                }
                self.quota.trim_if_due(is_due).await
            };
            if let Err(error) = pass.await {
                tracing::warn!(%error, "cannot write to the bucket's cache");
                self.backlog.note_lost();
                pause = (pause * 2).min(RETRY_PAUSES.end);
                continue;
            }
            pause = RETRY_PAUSES.start;
            if is_due {
                (shared_until, due) = (began, Instant::now() + SHARING_INTERVAL);
                self.bucket.saved.save(SHARED, &shared_until).await;
            }
        }
    }

    async fn perform(&self, queued: u64, write: Write) -> Result<()> {
        let (Write::Blob { name, .. } | Write::Manifest { name, .. } | Write::Tag { name, .. }) = &write;
        let name = name.clone();
        match write {
            Write::Blob { digest, supplier, .. } => self.share(&name, &digest, None, supplier).await?,
            Write::Manifest { manifest, supplier, .. } => {
                self.share_manifest(&name, &manifest, supplier).await?
            }
            Write::Tag { mutable_ref, tag: Some((tag, manifest)), .. } => {
                if self.cache.link(&name, &manifest.digest).await?.is_none() {
                    self.share_manifest(&name, &manifest, None).await?;
                }
                self.share_tag(&name, &mutable_ref, tag).await?;
            }
            Write::Tag { mutable_ref, tag: None, .. } => {
                self.bucket.client.delete(vec![layout::cached_mutable_ref(&name, &mutable_ref)]).await?
            }
        }
        self.undo_removed(&name, queued).await
    }

    /// `rm` may have overtaken a write of what was on this disk at the time `seen`.
    async fn undo_removed(&self, name: &RemoteName, seen: u64) -> Result<()> {
        self.bucket.follower.catch_up().await;
        let overtaken = self.bucket.removals.after(seen).into_iter().filter(|removal| removal.name == *name);
        self.bucket.client.delete(overtaken.flat_map(|removal| removal.keys()).collect()).await
    }

    /// Writes content from the disk, unless the journal has it for this name.
    async fn share(
        &self,
        name: &RemoteName,
        digest: &Digest,
        media_type: Option<String>,
        supplier: Option<String>,
    ) -> Result<()> {
        if *name == hosted_name() || self.store.pins.image_with(name, digest).is_some() {
            return Ok(());
        }
        let key = digest.clone();
        let Some((file, size)) = self.store.run(move |store| store.blobs.peek_file(&key)).await else {
            return Ok(());
        };
        let is_manifest = media_type.is_some();
        let link = Link { name: name.clone(), digest: digest.clone(), size, media_type, supplier };
        self.write_content(link, std::future::ready(Ok(file))).await?;
        if is_manifest && let Some((manifest, _)) = self.cache.manifest(name, digest).await? {
            self.cache_shared_parts(name, &manifest).await?;
        }
        Ok(())
    }

    /// Writes the link, and before it the bytes if the cache lacks them. Only then is `file` awaited.
    async fn write_content(&self, link: Link, file: impl Future<Output = Result<Arc<File>>>) -> Result<()> {
        if self.cache.lacks(&link.digest, link.size).await? {
            let Some(_room) = self.quota.make_room(link.size + SMALL_OBJECT_BYTES).await? else {
                return Ok(());
            };
            self.bucket.client.send_file(&layout::cached_blob(&link.digest), file.await?, link.size).await?;
        }
        self.write_link(link).await
    }

    async fn share_manifest(
        &self,
        name: &RemoteName,
        manifest: &Manifest,
        supplier: Option<String>,
    ) -> Result<()> {
        let (digest, size) = (manifest.digest.clone(), manifest.bytes.len() as u64);
        if self.cache.lacks(&digest, size).await? {
            let Some(_room) = self.quota.make_room(size + SMALL_OBJECT_BYTES).await? else { return Ok(()) };
            self.bucket.client.write(&layout::cached_blob(&digest), manifest.bytes.clone()).await?;
        }
        let media_type = Some(manifest.media_type.clone());
        self.write_link(Link { name: name.clone(), digest, size, media_type, supplier }).await?;
        self.cache_shared_parts(name, manifest).await
    }

    /// Gives the cache its own copy of what a cached image shares with an imported or pinned one. Those
    /// parts are served from `kept/`, where collection deletes them once the other image is gone.
    async fn cache_shared_parts(&self, name: &RemoteName, manifest: &Manifest) -> Result<()> {
        let pins = &self.store.pins;
        if pins.image_with(name, &manifest.digest).is_some() {
            return Ok(());
        }
        let parts = |manifest: &Manifest| manifest.distinct_parts().map(|it| it.0.digest).collect::<Vec<_>>();
        let (mut waiting, mut seen) = (parts(manifest), HashSet::new());
        while let Some(digest) = waiting.pop() {
            let Some((image, size)) = pins.image_with(name, &digest).zip(self.bucket.objects.size(&digest))
            else {
                continue;
            };
            if !seen.insert(digest.clone()) {
                continue;
            }
            let media_type = image.manifests.get(&digest).cloned();
            if let Some(media_type) = &media_type {
                waiting.extend(parts(&self.bucket.objects.manifest(&digest, media_type).await?));
            }
            let link = Link { name: name.clone(), digest: digest.clone(), size, media_type, supplier: None };
            match self.write_content(link, self.bucket.objects.file(&digest)).await {
                Err(BucketError::Lost(_)) => {}
                result => result?,
            }
        }
        Ok(())
    }

    async fn write_link(&self, link: Link) -> Result<()> {
        self.bucket.client.write(&layout::cached_link(&link.name, &link.digest), seal(&link)?).await
    }

    /// Of two replicas' words on a tag, the later one stands.
    async fn share_tag(&self, name: &RemoteName, mutable_ref: &MutableRef, mut tag: CachedTag) -> Result<()> {
        let key = layout::cached_mutable_ref(name, mutable_ref);
        let Some(_room) = self.quota.make_room(SMALL_OBJECT_BYTES).await? else { return Ok(()) };
        for _ in 0..3 {
            let (stored, version) = self.bucket.client.read_sealed::<CachedTag>(&key).await?.unzip();
            match stored.flatten().filter(|stored| stored.confirmed > tag.confirmed) {
                Some(later) if later.record.digest != tag.record.digest => break,
                later => tag.confirmed = later.map_or(tag.confirmed, |later| later.confirmed),
            }
            if self.bucket.client.replace(&key, version.as_ref(), seal(&tag)?).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Gives the bucket what the disk has had use for since `since`, as much of it as fits.
    async fn share_disk(&self, since: u64) -> Result<()> {
        let (bound, seen) = (self.quota.bound, self.bucket.removals.applied());
        let used = self.store.run(move |store| store.used_since(Duration::from_millis(since), bound)).await?;
        if used.is_empty() {
            return Ok(());
        }
        let listed = self.bucket.client.list(CACHE).await?.into_iter();
        let written: HashMap<_, _> = listed.map(|it| (format!("{CACHE}/{}", it.name), it.written)).collect();
        let is_recent = |key: String| written.get(&key).is_some_and(|at| at + RECENCY_MILLISECONDS > now());
        let share = |used: Used| async {
            match used {
                Used::Content { digest, names, media_type, supplier } => {
                    let is_there = written.contains_key(&layout::cached_blob(&digest));
                    for name in
                        names.iter().filter(|it| !is_there || !is_recent(layout::cached_link(it, &digest)))
                    {
                        self.share(name, &digest, media_type.clone(), supplier.clone()).await?;
                        self.undo_removed(name, seen).await?;
                    }
                    Ok(())
                }
                Used::Tag { name, mutable_ref, record } => {
                    let (key, confirmed) =
                        (layout::cached_mutable_ref(&name, &mutable_ref), record.since.saturating_mul(1000));
                    if written.get(&key).is_some_and(|at| *at > confirmed + 1000) && is_recent(key) {
                        return Ok(());
                    }
                    self.share_tag(&name, &mutable_ref, CachedTag { record, confirmed }).await?;
                    self.undo_removed(&name, seen).await
                }
            }
        };
        stream::iter(used).map(share).buffer_unordered(WRITES_AT_ONCE).try_collect().await
    }
}
