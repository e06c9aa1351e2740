//! One download per blob, in a task that no client owns. Every client reads behind it.

mod bandwidth;
mod connection;
mod doubts;
mod download;
mod job;
mod parallel;
mod progress;
mod reader;
mod request;
mod writer;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use dashmap::DashMap;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use self::bandwidth::Bandwidth;
pub use self::progress::Origin;
use self::progress::{End, Progress};
pub use self::reader::Reader;
use crate::oci::{Digest, RemoteName};
use crate::store::Store;
use crate::tiers::Tiers;
use crate::upstream::{Demand, DemandGuard, Failures, Plan, Upstreams};

/// Running or waiting for a connection.
pub const MAX_FILLS: usize = 1024;

/// What to fetch, and where.
#[derive(Debug)]
pub struct Order {
    pub name: RemoteName,
    pub digest: Digest,
    pub plan: Plan,
    /// What a manifest said the size is.
    pub described_size: Option<u64>,
    /// False for a prefetch that no client has caught up with.
    asked_for: AtomicBool,
    /// Who is reading it now.
    demand: Demand,
}

impl Order {
    pub fn new(name: &RemoteName, digest: &Digest, plan: Plan, described_size: Option<u64>) -> Self {
        let (name, digest) = (name.clone(), digest.clone());
        Self { name, digest, plan, described_size, asked_for: false.into(), demand: Demand::default() }
    }

    fn add_reader(&self) -> DemandGuard {
        self.asked_for.store(true, Relaxed);
        self.demand.add_reader()
    }
}

pub struct Fill {
    order: Arc<Order>,
    progress: watch::Sender<Progress>,
    retired: CancellationToken,
}

impl Fill {
    /// Waits until the blob has been filed, or the fill has ended some other way.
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

pub struct Fills {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    pub tiers: Tiers,
    /// For each digest, a fill per repository, oldest first. A later one follows an earlier one if
    /// it can show that its repository has the same bytes.
    running: DashMap<Digest, Vec<Arc<Fill>>>,
    slots: Arc<Semaphore>,
    doubts: doubts::Doubts,
    bandwidth: Option<Bandwidth>,
    parallel_ranges: bool,
}

pub struct DownloadReport {
    pub name: RemoteName,
    pub digest: Digest,
    pub received: u64,
    pub size: Option<u64>,
    pub readers: usize,
    pub is_prefetch: bool,
}

/// [`MAX_FILLS`] has been reached.
#[derive(Debug)]
pub struct Busy;

impl Fills {
    pub fn new(
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        tiers: Tiers,
        bytes_per_second: Option<u64>,
        parallel_ranges: bool,
    ) -> Self {
        Self {
            store,
            upstreams,
            tiers,
            running: DashMap::new(),
            slots: Arc::new(Semaphore::new(MAX_FILLS)),
            doubts: doubts::Doubts::default(),
            bandwidth: bytes_per_second.map(Bandwidth::new),
            parallel_ranges: parallel_ranges && bytes_per_second.is_none(),
        }
    }

    /// Follows the blob's fill, starting it if there is none.
    pub fn read(self: &Arc<Self>, order: Order) -> Result<Reader, Busy> {
        let (fill, joined) = self.join(order)?;
        Ok(Reader::new(self.clone(), fill, joined))
    }

    /// Follows the blob's fill if there is one.
    pub fn read_running(self: &Arc<Self>, name: &RemoteName, digest: &Digest) -> Option<Reader> {
        self.running_for(name, digest).map(|fill| Reader::new(self.clone(), fill, true))
    }

    pub fn report(&self) -> Vec<DownloadReport> {
        let fills: Vec<Arc<Fill>> = self.running.iter().flat_map(|fills| fills.clone()).collect();
        let report = |fill: &Arc<Fill>| {
            let progress = fill.progress.borrow();
            DownloadReport {
                name: fill.order.name.clone(),
                digest: fill.order.digest.clone(),
                received: progress.readable,
                size: progress
                    .attempt
                    .as_ref()
                    .and_then(|attempt| attempt.size)
                    .or(fill.order.described_size),
                readers: fill.progress.receiver_count(),
                is_prefetch: !fill.order.asked_for.load(Relaxed),
            }
        };
        let mut reports: Vec<_> = fills.iter().map(report).collect();
        reports.sort_by_cached_key(|report| {
            (report.is_prefetch, report.name.to_string(), report.digest.clone())
        });
        reports
    }

    pub fn running_for(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Fill>> {
        self.running.get(digest)?.iter().find(|fill| fill.order.name == *name).cloned()
    }

    /// For any repository.
    pub fn is_running(&self, digest: &Digest) -> bool {
        self.running.contains_key(digest)
    }

    /// Waits until the digest is not being fetched for any repository.
    pub async fn wait_for_all(&self, digest: &Digest) {
        while let Some(fill) = self.running.get(digest).and_then(|fills| fills.first().cloned()) {
            fill.retired().await;
        }
    }

    /// The size of a blob that is being downloaded for this repository.
    pub fn size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let fill = self.running_for(name, digest)?;
        let progress = fill.progress.borrow();
        progress.attempt.as_ref().filter(|_| progress.is_ready())?.size
    }

    /// The blob's fill, and whether it was under way already.
    pub fn join(self: &Arc<Self>, order: Order) -> Result<(Arc<Fill>, bool), Busy> {
        let entry = self.running.entry(order.digest.clone());
        if let dashmap::Entry::Occupied(fills) = &entry
            && let Some(fill) = fills.get().iter().find(|fill| fill.order.name == order.name)
        {
            return Ok((fill.clone(), true));
        }
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| Busy)?;
        let fill = Arc::new(Fill {
            order: Arc::new(order),
            progress: watch::Sender::default(),
            retired: CancellationToken::new(),
        });
        let earlier = {
            let mut fills = entry.or_default();
            let earlier = fills.clone();
            fills.push(fill.clone());
            earlier
        };
        tokio::spawn(job::Job::new(self.clone(), fill.clone(), slot).run(earlier));
        Ok((fill, false))
    }

    /// Ends a fill. It is forgotten first, so that a client which sees it fail can start another.
    fn finish(&self, fill: &Arc<Fill>, end: End) {
        self.running.remove_if_mut(&fill.order.digest, |_, fills| {
            fills.retain(|other| !Arc::ptr_eq(other, fill));
            fills.is_empty()
        });
        fill.progress.send_modify(|progress| progress.end = Some(end));
        fill.retired.cancel();
    }
}
