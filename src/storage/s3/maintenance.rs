//! The bucket's housekeeping, done in the background.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::collect::{Collected, collect};
use super::{Bucket, now};
use crate::config::Size;
use crate::storage::disk::collection_interval;
use crate::telemetry::metrics::{METRICS, level};

/// Saving the state takes at most one part in this many of the time.
const SAVING_RARITY: u32 = 10;

impl Bucket {
    /// Saves the state, repairs damaged objects and collects garbage, for ever.
    pub async fn maintain(self: Arc<Self>) {
        tokio::join!(self.save_and_repair(), self.collect_periodically());
    }

    async fn save_and_repair(&self) {
        let mut changes = self.follower.changes();
        loop {
            let began = Instant::now();
            self.saved.save_state().await;
            let bytes = self.journal.state().objects.values().map(|object| object.size).sum();
            METRICS.bucket_kept_bytes.get_or_create(&[]).set(level(bytes));
            sleep(began.elapsed() * SAVING_RARITY).await;
            if let Err(error) = self.objects.repair().await {
                tracing::warn!(%error, "cannot replace damaged content in the bucket");
            }
            let _ = changes.changed().await;
        }
    }

    async fn collect_periodically(&self) {
        loop {
            sleep(collection_interval(self.repositories.grace)).await;
            match collect(&self.journal, now().saturating_sub(self.repositories.grace.as_millis() as u64))
                .await
            {
                Ok(collected) if collected == Default::default() => {}
                Ok(Collected { objects, bytes, uploads }) => {
                    tracing::info!(objects, uploads, freed = %Size(bytes), "collected in the bucket");
                }
                Err(error) => tracing::warn!(%error, "cannot collect in the bucket"),
            }
        }
    }
}
