//! The limit on blob connections to one endpoint. Downloads that a client waits for go first.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::failure::Cause;
use crate::routing::Route;

pub const MAX_DOWNLOADS: usize = 64;
/// How often a waiting download looks whether another's readers have left.
const RECHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A download without readers leaves the queue after this long. Its client may only be reconnecting.
const MAX_UNWANTED_WAIT: Duration = Duration::from_secs(1);

/// Counts the readers of a download.
#[derive(Clone, Debug, Default)]
pub struct Demand(Arc<AtomicUsize>);

/// One reader, for as long as it lives.
pub struct DemandGuard(Demand);

impl Demand {
    pub fn add_reader(&self) -> DemandGuard {
        self.0.fetch_add(1, Relaxed);
        DemandGuard(self.clone())
    }

    pub fn is_wanted(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl Drop for DemandGuard {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

pub struct Slots {
    ordinary: Arc<Semaphore>,
    /// One each for repositories that have no other, so that one repository cannot shut out the rest.
    reserve: Arc<Semaphore>,
    holders: Mutex<Vec<Holder>>,
}

struct Holder {
    permit: OwnedSemaphorePermit,
    route: Route,
    demand: Demand,
    preempted: Arc<CancellationToken>,
}

/// The right to one connection.
pub struct Slot {
    slots: Arc<Slots>,
    preempted: Arc<CancellationToken>,
}

impl Default for Slots {
    fn default() -> Self {
        let permits = || Arc::new(Semaphore::new(MAX_DOWNLOADS));
        Self { ordinary: permits(), reserve: permits(), holders: Mutex::default() }
    }
}

impl Slots {
    /// Fails with `Crowded` after `limit`, or with `Preempted` if nobody is waiting for the download.
    pub async fn acquire(
        self: &Arc<Self>,
        route: &Route,
        demand: &Demand,
        limit: Duration,
    ) -> Result<Slot, Cause> {
        let (began, mut last_wanted) = (Instant::now(), Instant::now());
        let mut queued = pin!(self.ordinary.clone().acquire_owned());
        let mut permit = self.ordinary.clone().try_acquire_owned().ok();
        loop {
            {
                let mut holders = self.holders.lock();
                if permit.is_none() && demand.is_wanted() {
                    last_wanted = Instant::now();
                    permit = preempt(&mut holders).or_else(|| self.first_of_repository(&holders, route));
                }
                if let Some(permit) = permit {
                    let preempted = Arc::<CancellationToken>::default();
                    let (route, demand) = (route.clone(), demand.clone());
                    holders.push(Holder { permit, route, demand, preempted: preempted.clone() });
                    return Ok(Slot { slots: self.clone(), preempted });
                }
            }
            if last_wanted.elapsed() >= MAX_UNWANTED_WAIT {
                return Err(Cause::Preempted);
            } else if began.elapsed() >= limit {
                return Err(Cause::Crowded);
            }
            permit = timeout(RECHECK_INTERVAL, &mut queued).await.ok().and_then(Result::ok);
        }
    }

    fn first_of_repository(&self, holders: &[Holder], route: &Route) -> Option<OwnedSemaphorePermit> {
        let has_none = holders.iter().all(|holder| holder.route != *route);
        has_none.then(|| self.reserve.clone().try_acquire_owned().ok())?
    }

    /// Whether more connections for one download would still leave plenty for others.
    pub fn has_spare(&self) -> bool {
        self.ordinary.available_permits() > MAX_DOWNLOADS / 2
    }
}

/// Takes the slot of the newest download that has no reader.
fn preempt(holders: &mut Vec<Holder>) -> Option<OwnedSemaphorePermit> {
    let holder = holders.remove(holders.iter().rposition(|holder| !holder.demand.is_wanted())?);
    holder.preempted.cancel();
    Some(holder.permit)
}

impl Slot {
    /// The outcome of `work`, unless the slot goes to another download first.
    pub async fn unless_preempted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.preempted.run_until_cancelled(work).await
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.holders.lock().retain(|holder| !Arc::ptr_eq(&holder.preempted, &self.preempted));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Endpoint, Scheme};

    const LIMIT: Duration = Duration::from_secs(25);

    fn route(repository: &str) -> Route {
        let endpoint = Endpoint::of_registry(&"r.test".parse().unwrap(), Scheme::Https);
        Route { endpoint, repository: repository.parse().unwrap(), namespace: None, guarded: false }
    }

    async fn all_taken(demand: &Demand) -> (Arc<Slots>, Vec<Slot>) {
        let (slots, mut taken) = (Arc::<Slots>::default(), Vec::new());
        for _ in 0..MAX_DOWNLOADS {
            taken.push(slots.acquire(&route("busy"), demand, LIMIT).await.unwrap());
        }
        (slots, taken)
    }

    #[tokio::test(start_paused = true)]
    async fn a_wanted_download_takes_the_slot_of_one_whose_reader_leaves() {
        let (theirs, ours, busy) = (Demand::default(), Demand::default(), route("busy"));
        let (their_reader, _our_reader) = (theirs.add_reader(), ours.add_reader());
        let (slots, taken) = all_taken(&theirs).await;
        assert_eq!(slots.acquire(&busy, &ours, LIMIT).await.err(), Some(Cause::Crowded));

        let leave = async {
            tokio::time::sleep(LIMIT / 2).await;
            drop(their_reader);
        };
        assert!(tokio::join!(slots.acquire(&busy, &ours, LIMIT), leave).0.is_ok());
        assert_eq!(taken.iter().filter(|slot| slot.preempted.is_cancelled()).count(), 1);
        drop(taken);
        assert_eq!(slots.ordinary.available_permits(), MAX_DOWNLOADS);
    }

    #[tokio::test(start_paused = true)]
    async fn a_download_without_readers_takes_no_slot_from_another() {
        let (slots, _taken) = all_taken(&Demand::default()).await;
        let refusal = slots.acquire(&route("other"), &Demand::default(), LIMIT).await.err();
        assert_eq!(refusal, Some(Cause::Preempted));
    }

    #[tokio::test(start_paused = true)]
    async fn every_other_repository_gets_one_connection() {
        let demand = Demand::default();
        let _reader = demand.add_reader();
        let (slots, _taken) = all_taken(&demand).await;
        let first = slots.acquire(&route("other"), &demand, LIMIT).await;
        assert!(first.is_ok());
        assert_eq!(slots.acquire(&route("other"), &demand, LIMIT).await.err(), Some(Cause::Crowded));
    }
}
