//! Copies what was fetched from upstreams to the bucket, behind the clients' backs.
//!
//! A queue brings it there at once. What the queue loses, to an outage or a restart, is made up for
//! by comparing the disk with the bucket, which also tells the bucket what the disk still serves.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use quick_cache::sync::Cache;
use tokio::sync::{Mutex, mpsc};

use super::cache::{CachedTag, Link};
use super::client::seal;
use super::content::own_name;
use super::layout::{self, CACHE};
use super::{Bucket, Result, now};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName};
use crate::storage::disk::{TagRecord, Used};
use crate::telemetry::metrics::METRICS;

const MAX_QUEUED: usize = 4096;
const WRITES_AT_ONCE: usize = 8;
/// A tag that has not moved is written again this often, in case another replica's word has replaced it.
const TAG_REWRITE_INTERVAL: Duration = Duration::from_secs(3600);
/// The bucket's record of a use on this disk may lag by this much.
const RECENCY_MILLISECONDS: u64 = 6 * 3600 * 1000;
/// What a link or tag counts for until the cache is next listed.
const SMALL_OBJECT_BYTES: u64 = 512;

pub enum Task {
    Blob { name: RemoteName, digest: Digest, supplier: Option<String> },
    Manifest { name: RemoteName, manifest: Arc<Manifest>, supplier: Option<String> },
    Tag { name: RemoteName, mutable_ref: MutableRef, tag: Option<(CachedTag, Arc<Manifest>)> },
}

pub struct Backlog {
    sender: mpsc::Sender<(u64, Task)>,
    receiver: Mutex<mpsc::Receiver<(u64, Task)>>,
    pending: AtomicUsize,
    /// Something did not reach the bucket.
    pub is_behind: AtomicBool,
    /// Tags are confirmed on every pull.
    tags_written: Cache<(RemoteName, MutableRef), (Digest, Instant)>,
    /// Cached blobs whose bytes in the bucket were wrong.
    suspects: Cache<Digest, ()>,
}

impl Default for Backlog {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        Self {
            sender,
            receiver: Mutex::new(receiver),
            pending: 0.into(),
            is_behind: false.into(),
            tags_written: Cache::new(4096),
            suspects: Cache::new(1024),
        }
    }
}

impl Backlog {
    pub fn add(&self, task: Task) {
        self.count(1);
        if self.sender.try_send((now(), task)).is_err() {
            self.fall_behind();
            self.count(-1);
        }
    }

    pub fn add_tag(
        &self,
        name: &RemoteName,
        mutable_ref: &MutableRef,
        tag: Option<(&TagRecord, &Arc<Manifest>)>,
    ) {
        let key = (name.clone(), mutable_ref.clone());
        match (tag, self.tags_written.get(&key)) {
            (Some((it, _)), Some((digest, at)))
                if it.digest == digest && at.elapsed() < TAG_REWRITE_INTERVAL =>
            {
                return;
            }
            (Some((record, _)), _) => {
                self.tags_written.insert(key.clone(), (record.digest.clone(), Instant::now()))
            }
            (None, _) => drop(self.tags_written.remove(&key)),
        }
        let tag =
            tag.map(|(record, it)| (CachedTag { record: record.clone(), confirmed: now() }, it.clone()));
        self.add(Task::Tag { name: key.0, mutable_ref: key.1, tag });
    }

    /// Each is written again when it is next confirmed.
    pub fn forget_tags(&self) {
        self.tags_written.clear();
    }

    fn fall_behind(&self) {
        self.is_behind.store(true, SeqCst);
        self.forget_tags();
    }

    fn count(&self, change: isize) {
        self.pending.fetch_add(change as usize, SeqCst);
        METRICS.bucket_backlog.get_or_create(&[]).inc_by(change as i64);
    }
}

impl Bucket {
    pub(super) fn suspect_cached(&self, digest: &Digest) {
        METRICS.damaged_blobs.get_or_create(&[("tier", "bucket")]).inc();
        tracing::warn!(%digest, "cached content in the bucket is damaged, and will be replaced");
        self.backlog.suspects.insert(digest.clone(), ());
    }

    /// Works through the queue for ever.
    pub(super) async fn write_behind(&self) {
        let mut receiver = self.backlog.receiver.lock().await;
        let write = |(noted, task)| async move {
            if !self.health.answers() {
                self.backlog.fall_behind();
            } else if let Err(error) = self.perform(noted, task).await {
                tracing::debug!(%error, "cannot write to the bucket's cache");
                self.backlog.fall_behind();
            }
            self.backlog.count(-1);
        };
        stream::poll_fn(|context| receiver.poll_recv(context))
            .for_each_concurrent(WRITES_AT_ONCE, write)
            .await;
    }

    /// Waits for the queue to empty. False if something has not reached the bucket.
    pub async fn flush(&self) -> bool {
        while self.backlog.pending.load(SeqCst) > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        !self.backlog.is_behind.load(SeqCst)
    }

    async fn perform(&self, noted: u64, task: Task) -> Result<()> {
        let (Task::Blob { name, .. } | Task::Manifest { name, .. } | Task::Tag { name, .. }) = &task;
        let name = name.clone();
        match task {
            Task::Blob { digest, supplier, .. } => self.share(&name, &digest, None, supplier).await?,
            Task::Manifest { manifest, supplier, .. } => {
                self.share_manifest(&name, &manifest, supplier).await?
            }
            Task::Tag { mutable_ref, tag: Some((tag, manifest)), .. } => {
                if self.link(&name, &manifest.digest).await?.is_none() {
                    self.share_manifest(&name, &manifest, None).await?;
                }
                self.share_tag(&name, &mutable_ref, tag).await?;
            }
            Task::Tag { mutable_ref, tag: None, .. } => {
                self.client.delete(vec![layout::cached_mutable_ref(&name, &mutable_ref)]).await?
            }
        }
        self.undo_removed(&name, noted).await
    }

    /// `rm` may have overtaken a write of what was on this disk at the time `seen`.
    async fn undo_removed(&self, name: &RemoteName, seen: u64) -> Result<()> {
        self.catch_up().await;
        let overtaken = self.removals_after(seen).into_iter().filter(|removal| removal.name == *name);
        self.client.delete(overtaken.flat_map(|removal| removal.keys()).collect()).await
    }

    /// Whether the blob's bytes are still to be written.
    async fn lacks(&self, digest: &Digest, size: u64) -> Result<bool> {
        let is_suspect = self.backlog.suspects.remove(digest).is_some();
        Ok(is_suspect || self.client.size_of(&layout::cached_blob(digest)).await? != Some(size))
    }

    /// Writes content from the disk, unless the journal has it for this name.
    async fn share(
        &self,
        name: &RemoteName,
        digest: &Digest,
        media_type: Option<String>,
        supplier: Option<String>,
    ) -> Result<()> {
        if *name == own_name() || self.store.pins.image_with(name, digest).is_some() {
            return Ok(());
        }
        let key = digest.clone();
        let Some((file, size)) = self.store.run(move |store| store.blobs.peek_file(&key)).await else {
            return Ok(());
        };
        let is_manifest = media_type.is_some();
        let link = Link { name: name.clone(), digest: digest.clone(), size, media_type, supplier };
        self.write_content(link, std::future::ready(Ok(file))).await?;
        if is_manifest && let Some((manifest, _)) = self.cached_manifest(name, digest).await? {
            self.cache_shared_parts(name, &manifest).await?;
        }
        Ok(())
    }

    /// Writes the link, and before it the bytes if the cache lacks them. Only then is `file` awaited.
    pub(super) async fn write_content(
        &self,
        link: Link,
        file: impl Future<Output = Result<Arc<File>>>,
    ) -> Result<()> {
        if self.lacks(&link.digest, link.size).await? {
            let Some(_room) = self.make_room(link.size + SMALL_OBJECT_BYTES).await? else { return Ok(()) };
            self.client.send_file(&layout::cached_blob(&link.digest), file.await?, link.size).await?;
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
        if self.lacks(&digest, size).await? {
            let Some(_room) = self.make_room(size + SMALL_OBJECT_BYTES).await? else { return Ok(()) };
            self.client.write(&layout::cached_blob(&digest), manifest.bytes.clone()).await?;
        }
        let media_type = Some(manifest.media_type.clone());
        self.write_link(Link { name: name.clone(), digest, size, media_type, supplier }).await?;
        self.cache_shared_parts(name, manifest).await
    }

    async fn write_link(&self, link: Link) -> Result<()> {
        self.client.write(&layout::cached_link(&link.name, &link.digest), seal(&link)?).await
    }

    /// Of two replicas' words on a tag, the later one stands.
    async fn share_tag(&self, name: &RemoteName, mutable_ref: &MutableRef, mut tag: CachedTag) -> Result<()> {
        let key = layout::cached_mutable_ref(name, mutable_ref);
        let Some(_room) = self.make_room(SMALL_OBJECT_BYTES).await? else { return Ok(()) };
        for _ in 0..3 {
            let (held, version) = self.client.read_sealed::<CachedTag>(&key).await?.unzip();
            match held.flatten().filter(|held| held.confirmed > tag.confirmed) {
                Some(later) if later.record.digest != tag.record.digest => break,
                later => tag.confirmed = later.map_or(tag.confirmed, |later| later.confirmed),
            }
            if self.client.replace(&key, version.as_ref(), seal(&tag)?).await?.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Gives the bucket what the disk has had use for since `since`, as much of it as fits.
    pub(super) async fn share_disk(&self, since: u64) -> Result<()> {
        let (bound, seen) = (self.space.bound, self.applied_removal().await);
        let used = self.store.run(move |store| store.used_since(Duration::from_millis(since), bound)).await?;
        if used.is_empty() {
            return Ok(());
        }
        let listed = self.client.list(CACHE).await?.into_iter();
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
