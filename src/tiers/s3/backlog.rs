//! The queue of writes to the bucket's cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use quick_cache::sync::Cache;
use tokio::sync::{Mutex, mpsc};

use super::cache::CachedTag;
use crate::oci::{Digest, Manifest, MutableRef, RemoteName};
use crate::storage::disk::TagRecord;
use crate::storage::s3::now;
use crate::telemetry::metrics::METRICS;

const MAX_QUEUED: usize = 4096;
/// A tag that has not moved is written again this often, in case another replica has replaced it.
const TAG_REWRITE_INTERVAL: Duration = Duration::from_secs(3600);

pub enum Write {
    Blob { name: RemoteName, digest: Digest, supplier: Option<String> },
    Manifest { name: RemoteName, manifest: Arc<Manifest>, supplier: Option<String> },
    Tag { name: RemoteName, mutable_ref: MutableRef, tag: Option<(CachedTag, Arc<Manifest>)> },
}

#[derive(Clone)]
struct WrittenTag {
    digest: Digest,
    at: Instant,
    last_removal: u64,
}

pub struct Backlog {
    sender: mpsc::Sender<(u64, Write)>,
    receiver: Mutex<mpsc::Receiver<(u64, Write)>>,
    pending: AtomicUsize,
    /// Something did not reach the bucket.
    has_lost: AtomicBool,
    /// Tags are confirmed on every pull, which must not cost a write each time.
    written_tags: Cache<(RemoteName, MutableRef), WrittenTag>,
}

impl Default for Backlog {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MAX_QUEUED);
        Self {
            sender,
            receiver: Mutex::new(receiver),
            pending: 0.into(),
            has_lost: false.into(),
            written_tags: Cache::new(4096),
        }
    }
}

impl Backlog {
    pub fn add(&self, write: Write) {
        self.count(1);
        if self.sender.try_send((now(), write)).is_err() {
            self.finish(false);
        }
    }

    /// `last_removal` is the time of the last `rm`, after which every tag is written again.
    pub fn add_tag(
        &self,
        name: &RemoteName,
        mutable_ref: &MutableRef,
        tag: Option<(&TagRecord, &Arc<Manifest>)>,
        last_removal: u64,
    ) {
        let key = (name.clone(), mutable_ref.clone());
        if let Some((TagRecord { digest, .. }, _)) = tag {
            let is_current = |written: WrittenTag| {
                (&written.digest, written.last_removal) == (digest, last_removal)
                    && written.at.elapsed() < TAG_REWRITE_INTERVAL
            };
            if self.written_tags.get(&key).is_some_and(is_current) {
                return;
            }
            self.written_tags
                .insert(key.clone(), WrittenTag { digest: digest.clone(), at: Instant::now(), last_removal });
        } else {
            self.written_tags.remove(&key);
        }
        let tag =
            tag.map(|(record, it)| (CachedTag { record: record.clone(), confirmed: now() }, it.clone()));
        self.add(Write::Tag { name: key.0, mutable_ref: key.1, tag });
    }

    /// Gives each write to `perform` with the time it was queued, for ever. That says whether it succeeded.
    pub async fn drain<F: Future<Output = bool>>(&self, at_once: usize, perform: impl Fn(u64, Write) -> F) {
        let mut receiver = self.receiver.lock().await;
        let writes = stream::poll_fn(|context| receiver.poll_recv(context));
        let mut results = writes.map(|(queued, write)| perform(queued, write)).buffer_unordered(at_once);
        while let Some(is_written) = results.next().await {
            self.finish(is_written);
        }
    }

    /// Waits for the queue to empty. False if something has not reached the bucket.
    pub async fn flush(&self) -> bool {
        while self.pending.load(SeqCst) > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        !self.has_lost.load(SeqCst)
    }

    pub fn note_lost(&self) {
        self.has_lost.store(true, SeqCst);
    }

    /// Whether a write has been lost since this was last asked.
    pub fn take_lost(&self) -> bool {
        self.has_lost.swap(false, SeqCst)
    }

    fn finish(&self, is_written: bool) {
        if !is_written {
            self.note_lost();
            self.written_tags.clear();
        }
        self.count(-1);
    }

    fn count(&self, change: isize) {
        self.pending.fetch_add(change as usize, SeqCst);
        METRICS.bucket_backlog.get_or_create(&[]).inc_by(change as i64);
    }
}
