//! The bucket's housekeeping, done in the background.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Bucket, now};
use crate::config::Size;
use crate::storage::disk::collection_interval;
use crate::telemetry::metrics::{METRICS, level};
use crate::util::task::spawn;

/// So an idle replica knows of a push before the bucket fails, and soon notices that it is back.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const SHARING_INTERVAL: Duration = Duration::from_secs(3600);
const RETRY_PAUSES: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(300);
/// The file with the time up to which the disk's use has been passed on.
const SHARED: &str = "shared";
/// Saving the state takes at most one part in this many of the time.
const SAVING_RARITY: u32 = 10;

impl Bucket {
    /// What any process that uses the bucket needs. It runs until the runtime ends.
    pub fn start(self: &Arc<Self>) {
        let bucket = self.clone();
        spawn("bucket upkeep", async move { tokio::join!(bucket.follow_journal(), bucket.write_behind()) });
    }

    /// What a server does besides, for ever.
    pub async fn keep_up(self: Arc<Self>) {
        tokio::join!(self.keep_state(), self.keep_cache(), self.keep_collecting());
    }

    /// Wakes when the state changes.
    pub fn changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.journal.changed.subscribe()
    }

    async fn follow_journal(self: &Arc<Self>) {
        loop {
            let _ = timeout(PROBE_INTERVAL, self.health.renewal.notified()).await;
            if self.journal.read_at().is_none_or(|at| at.elapsed() > super::health::RENEWAL_AGE)
                || self.health.needs_probe()
            {
                let _ = self.probe().await;
            }
        }
    }

    async fn keep_state(self: &Arc<Self>) {
        let mut changes = self.changes();
        loop {
            let began = Instant::now();
            self.save_state().await;
            let bytes = self.journal.state().objects.values().map(|object| object.size).sum();
            METRICS.bucket_kept_bytes.get_or_create(&[]).set(level(bytes));
            sleep(began.elapsed() * SAVING_RARITY).await;
            if let Err(error) = self.mend().await {
                tracing::warn!(%error, "cannot replace damaged content in the bucket");
            }
            let _ = changes.changed().await;
        }
    }

    async fn keep_cache(&self) {
        let mut shared_until: u64 = self.load(SHARED).await.unwrap_or(0);
        let (mut due, mut pause) = (Instant::now(), RETRY_PAUSES.start);
        loop {
            sleep(pause).await;
            // The disk must not pass on what it has yet to remove.
            if !self.health.is_good() || self.applied_removal().await < self.last_removal() {
                continue;
            }
            let (began, is_due) =
                (now(), self.backlog.is_behind.swap(false, SeqCst) || due <= Instant::now());
            let pass = async {
                if is_due {
                    self.share_disk(shared_until).await?;
                }
                self.trim_if_due(is_due).await
            };
            if let Err(error) = pass.await {
                tracing::warn!(%error, "cannot write to the bucket's cache");
                self.backlog.is_behind.store(true, SeqCst);
                pause = (pause * 2).min(RETRY_PAUSES.end);
                continue;
            }
            pause = RETRY_PAUSES.start;
            if is_due {
                (shared_until, due) = (began, Instant::now() + SHARING_INTERVAL);
                self.save(SHARED, &shared_until).await;
            }
        }
    }

    async fn keep_collecting(&self) {
        loop {
            sleep(collection_interval(self.grace)).await;
            match self.collect(now().saturating_sub(self.grace.as_millis() as u64)).await {
                Ok(collected) if collected == Default::default() => {}
                Ok(super::collect::Collected { objects, bytes, uploads }) => {
                    tracing::info!(objects, uploads, freed = %Size(bytes), "collected in the bucket");
                }
                Err(error) => tracing::warn!(%error, "cannot collect in the bucket"),
            }
        }
    }
}
