//! How `--sync` is doing, for the status page, the metrics and the log.

use std::time::Instant;

use parking_lot::Mutex;

use crate::images::CommandReport;
use crate::telemetry::metrics::{METRICS, level};
use crate::util::clock::seconds_now;

#[derive(Clone, Default)]
pub struct SyncState {
    pub is_running: bool,
    /// `None` until the first pass has ended.
    pub last_pass: Option<Instant>,
    pub warm: usize,
    /// Each entry or image, and why it is not warm.
    pub failures: Vec<(String, String)>,
}

pub struct SyncStatus(Mutex<SyncState>);

impl SyncStatus {
    pub fn new() -> Self {
        // So that a set that has never been warm can be alerted on.
        drop(METRICS.sync_last_success_timestamp_seconds.get_or_create(&[]));
        Self(Mutex::default())
    }

    pub fn begin_pass(&self) {
        self.0.lock().is_running = true;
    }

    /// Whether the whole set is warm.
    pub fn end_pass(&self, report: anyhow::Result<CommandReport>) -> bool {
        let report = report.unwrap_or_else(|error| CommandReport {
            error: Some(format!("{error:#}")),
            ..Default::default()
        });
        let warm = report.images.len() - report.failures();
        let images = report.images.into_iter().filter_map(|image| Some((image.name, image.error?)));
        let failures: Vec<_> =
            report.error.map(|error| ("the set".to_owned(), error)).into_iter().chain(images).collect();
        failures.iter().for_each(|(image, error)| tracing::warn!(image, error, "cannot sync"));
        let is_complete = failures.is_empty();
        for (state, count) in [("warm", warm), ("failed", failures.len())] {
            METRICS.sync_images.get_or_create(&[("state", state)]).set(level(count as u64));
        }
        METRICS.sync_passes.get_or_create(&[("result", if is_complete { "ok" } else { "error" })]).inc();
        if is_complete {
            METRICS.sync_last_success_timestamp_seconds.get_or_create(&[]).set(level(seconds_now()));
        }
        let failed = failures.len();
        *self.0.lock() = SyncState { is_running: false, last_pass: Some(Instant::now()), warm, failures };
        tracing::info!(warm, failed, "synced");
        is_complete
    }

    pub fn state(&self) -> SyncState {
        self.0.lock().clone()
    }
}
