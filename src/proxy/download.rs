//! One download per blob, in a task that no client owns. Every client reads behind it.

mod bandwidth;
mod connection;
mod hashing;
mod overflow;
mod parallel;
mod progress;
mod reader;
mod request;
mod suspicions;
mod task;
mod transfer;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use self::bandwidth::Bandwidth;
pub use self::progress::Origin;
use self::progress::{End, Progress};
pub use self::reader::DownloadReader;
use crate::oci::{Digest, RemoteName};
use crate::storage::disk::Store;
use crate::tiers::Tiers;
use crate::upstream::{Demand, DemandGuard, Failures, UpstreamChain, Upstreams};
use crate::util::task::Tasks;

/// Running or waiting for a connection.
const MAX_DOWNLOADS: usize = 1024;

/// What to fetch, and where.
#[derive(Debug)]
pub struct DownloadSpec {
    pub name: RemoteName,
    pub digest: Digest,
    pub chain: UpstreamChain,
    /// What a manifest said the size is.
    pub described_size: Option<u64>,
    /// False for a prefetch that no client has caught up with.
    asked_for: AtomicBool,
    /// Who is reading it now.
    demand: Demand,
}

impl DownloadSpec {
    pub fn new(
        name: &RemoteName,
        digest: &Digest,
        chain: UpstreamChain,
        described_size: Option<u64>,
    ) -> Self {
        let (name, digest) = (name.clone(), digest.clone());
        Self { name, digest, chain, described_size, asked_for: false.into(), demand: Demand::default() }
    }

    fn add_reader(&self) -> DemandGuard {
        self.asked_for.store(true, Relaxed);
        self.demand.add_reader()
    }
}

pub struct Download {
    spec: Arc<DownloadSpec>,
    progress: watch::Sender<Progress>,
    retired: CancellationToken,
    /// Of ranges that did not wait for it.
    forwarded_bytes: AtomicU64,
}

impl Download {
    /// Waits until the blob has been committed, or the download has ended some other way.
    pub async fn retired(&self) {
        self.retired.cancelled().await;
    }

    /// As [`Self::retired`], with the reason if it failed.
    pub async fn outcome(&self) -> Result<(), Failures> {
        self.retired().await;
        match &self.progress.borrow().end {
            Some(End::Failed(failures)) => Err(failures.clone()),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DownloadOptions {
    pub bytes_per_second: Option<u64>,
    pub parallel_ranges: bool,
    /// False under `--verify-ranges`.
    pub forwards_ranges: bool,
}

pub struct Downloads {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    pub tiers: Tiers,
    /// For each digest, a download per repository, oldest first. A later one follows an earlier one if
    /// it can show that its repository has the same bytes.
    running: DashMap<Digest, Vec<Arc<Download>>>,
    slots: Arc<Semaphore>,
    suspicions: suspicions::Suspicions,
    bandwidth: Option<Bandwidth>,
    options: DownloadOptions,
    tasks: Tasks,
}

pub struct DownloadReport {
    pub name: RemoteName,
    pub digest: Digest,
    pub received: u64,
    pub size: Option<u64>,
    pub readers: usize,
    pub is_prefetch: bool,
}

/// [`MAX_DOWNLOADS`] has been reached.
#[derive(Debug)]
pub struct Busy;

impl Downloads {
    pub fn new(
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        tiers: Tiers,
        options: DownloadOptions,
        tasks: &Tasks,
    ) -> Self {
        Self {
            store,
            upstreams,
            tiers,
            running: DashMap::new(),
            slots: Arc::new(Semaphore::new(MAX_DOWNLOADS)),
            suspicions: suspicions::Suspicions::default(),
            bandwidth: options.bytes_per_second.map(Bandwidth::new),
            options,
            tasks: tasks.clone(),
        }
    }

    /// Follows the blob's download, starting it if there is none.
    pub fn read(self: &Arc<Self>, spec: DownloadSpec) -> Result<DownloadReader, Busy> {
        let (download, joined) = self.join(spec)?;
        Ok(DownloadReader::new(self.clone(), download, joined))
    }

    /// Follows the blob's download if there is one.
    pub fn read_running(self: &Arc<Self>, name: &RemoteName, digest: &Digest) -> Option<DownloadReader> {
        self.running_for(name, digest).map(|download| DownloadReader::new(self.clone(), download, true))
    }

    pub fn report(&self) -> Vec<DownloadReport> {
        let downloads: Vec<Arc<Download>> =
            self.running.iter().flat_map(|downloads| downloads.clone()).collect();
        let report = |download: &Arc<Download>| {
            let progress = download.progress.borrow();
            DownloadReport {
                name: download.spec.name.clone(),
                digest: download.spec.digest.clone(),
                received: progress.readable,
                size: progress
                    .attempt
                    .as_ref()
                    .and_then(|attempt| attempt.size)
                    .or(download.spec.described_size),
                readers: download.progress.receiver_count(),
                is_prefetch: !download.spec.asked_for.load(Relaxed),
            }
        };
        let mut reports: Vec<_> = downloads.iter().map(report).collect();
        reports.sort_by_cached_key(|report| {
            (report.is_prefetch, report.name.to_string(), report.digest.clone())
        });
        reports
    }

    pub fn running_for(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Download>> {
        self.running.get(digest)?.iter().find(|download| download.spec.name == *name).cloned()
    }

    /// For any repository.
    pub fn is_running(&self, digest: &Digest) -> bool {
        self.running.contains_key(digest)
    }

    /// Waits until the digest is not being fetched for any repository.
    pub async fn wait_for_all(&self, digest: &Digest) {
        while let Some(download) = self.running.get(digest).and_then(|downloads| downloads.first().cloned()) {
            download.retired().await;
        }
    }

    /// The size of a blob that is being downloaded for this repository.
    pub fn size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let download = self.running_for(name, digest)?;
        let progress = download.progress.borrow();
        progress.attempt.as_ref().filter(|_| progress.is_ready())?.size
    }

    /// The blob's download, and whether it was under way already.
    pub fn join(self: &Arc<Self>, spec: DownloadSpec) -> Result<(Arc<Download>, bool), Busy> {
        let entry = self.running.entry(spec.digest.clone());
        if let dashmap::Entry::Occupied(downloads) = &entry
            && let Some(download) = downloads.get().iter().find(|download| download.spec.name == spec.name)
        {
            return Ok((download.clone(), true));
        }
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| Busy)?;
        let download = Arc::new(Download {
            spec: Arc::new(spec),
            progress: watch::Sender::default(),
            retired: CancellationToken::new(),
            forwarded_bytes: AtomicU64::new(0),
        });
        let earlier = {
            let mut downloads = entry.or_default();
            let earlier = downloads.clone();
            downloads.push(download.clone());
            earlier
        };
        self.tasks
            .spawn("download", task::DownloadTask::new(self.clone(), download.clone(), slot).run(earlier));
        Ok((download, false))
    }

    /// Ends a download. It is forgotten first, so that a client which sees it fail can start another.
    fn finish(&self, download: &Arc<Download>, end: End) {
        self.running.remove_if_mut(&download.spec.digest, |_, downloads| {
            downloads.retain(|other| !Arc::ptr_eq(other, download));
            downloads.is_empty()
        });
        download.progress.send_modify(|progress| progress.end = Some(end));
        download.retired.cancel();
    }
}
