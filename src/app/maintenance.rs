//! The store's housekeeping, done in the background while serving.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::config::Size;
use crate::storage::disk::{Store, collection_interval};
use crate::util::task::Tasks;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Slow enough to go unnoticed on a spinning disk, and still over a terabyte a day.
const SCRUB_BYTES_PER_SECOND: f64 = (16 << 20) as f64;

pub fn start(store: &Arc<Store>, gc_grace: Duration, scrub_interval: Duration, tasks: &Tasks) {
    let (store, stopping) = (store.clone(), tasks.stopping().clone());
    tasks.spawn("store maintenance", async move {
        tokio::join!(keep_up(&store), collect(&store, gc_grace), scrub(&store, scrub_interval, stopping));
    });
}

async fn keep_up(store: &Arc<Store>) {
    loop {
        sleep(UPKEEP_INTERVAL).await;
        store.run(|store| store.space.save_recency()).await;
        store.run(|store| store.history.save(&store.dir, false)).await;
        store.run(|store| store.uploads.count_idle()).await;
        if let Err(error) = store.run(|store| store.space.enforce_limits()).await {
            tracing::warn!(%error, "cannot measure the disk");
        }
    }
}

async fn collect(store: &Arc<Store>, grace: Duration) {
    while !store.dir.is_read_only() {
        sleep(collection_interval(grace)).await;
        match store.run(move |store| store.collector.collect(grace)).await {
            Ok(collected) if collected == Default::default() => {}
            Ok(collected) => {
                let freed = Size(collected.bytes);
                tracing::info!(blobs = collected.blobs, uploads = collected.uploads, %freed, "collected unreferenced pushes");
            }
            Err(error) => tracing::warn!(%error, "cannot collect unreferenced pushes"),
        }
    }
}

async fn scrub(store: &Arc<Store>, interval: Duration, stopping: CancellationToken) {
    if interval.is_zero() {
        return;
    }
    let mut wait = interval.saturating_sub(store.run(|store| store.time_since_verified()).await);
    loop {
        sleep(std::mem::replace(&mut wait, interval)).await;
        let stopping = stopping.clone();
        let pace = move |bytes| {
            std::thread::sleep(Duration::from_secs_f64(bytes as f64 / SCRUB_BYTES_PER_SECOND));
            if stopping.is_cancelled() { Err(io::Error::other("shutting down")) } else { Ok(()) }
        };
        match store.run(|store| store.verify(pace)).await {
            Ok(report) => {
                report.lost.iter().for_each(|content| {
                    tracing::error!(content, "pushed content is damaged or missing; push it again")
                });
                report.broken.iter().for_each(|image| {
                    tracing::error!(image, "an image is damaged or missing; import or pin it again")
                });
                tracing::info!(
                    blobs = report.blobs,
                    removed = report.removed.len(),
                    lost = report.lost.len(),
                    "checked the store"
                );
            }
            Err(error) => tracing::warn!(%error, "cannot check the store"),
        }
    }
}
