//! Merges concurrent fetches of the same thing into one task, which no client owns.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, Entry};
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::PullError;
use crate::oci::RemoteName;
use crate::routing::Route;
use crate::upstream::{Cause, Failure, Failures, LoginId, UpstreamChain};
use crate::util::task::Tasks;

/// Each may hold a connection and a document.
const MAX_FLIGHTS: usize = 1024;

type Answer<V> = Option<Result<V, Failures>>;

/// It holds the routes, so that no request joins a fetch that began under an earlier configuration,
/// and the login, so that none gets another client's refusal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct FlightKey<K>(RemoteName, Vec<Route>, Option<LoginId>, K);

impl<K> FlightKey<K> {
    pub fn new(name: &RemoteName, chain: &UpstreamChain, wanted: K) -> Self {
        Self(name.clone(), chain.routes.clone(), chain.requester.login_id(), wanted)
    }
}

pub struct SingleFlight<K, V> {
    running: Arc<DashMap<FlightKey<K>, Flight<V>>>,
    slots: Arc<Semaphore>,
    tasks: Tasks,
}

#[derive(Clone)]
pub struct Flight<V> {
    pub began: Instant,
    pub joined: bool,
    answer: watch::Receiver<Answer<V>>,
}

impl<K, V> SingleFlight<K, V>
where
    K: Clone + Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    pub fn new(tasks: &Tasks) -> Self {
        Self { running: Arc::default(), slots: Arc::new(Semaphore::new(MAX_FLIGHTS)), tasks: tasks.clone() }
    }

    /// Joins the flight for `key` if it is younger than `max_age`, and else starts `fetch` as a new one.
    pub fn join<F>(&self, key: FlightKey<K>, max_age: Duration, fetch: F) -> Result<Flight<V>, PullError>
    where
        F: Future<Output = Result<V, Failures>> + Send + 'static,
    {
        let entry = self.running.entry(key.clone());
        if let Entry::Occupied(flight) = &entry
            && flight.get().began.elapsed() < max_age
        {
            return Ok(Flight { joined: true, ..flight.get().clone() });
        }
        let slot = self.slots.clone().try_acquire_owned().map_err(|_| PullError::Busy)?;
        let (sender, answer) = watch::channel(None);
        let flight = entry.insert(Flight { began: Instant::now(), joined: false, answer }).clone();
        let (running, own) = (self.running.clone(), flight.answer.clone());
        self.tasks.spawn("shared fetch", async move {
            let result = fetch.await;
            // Forgotten first, so that whoever has seen this answer can ask for a newer one.
            running.remove_if(&key, |_, flight| flight.answer.same_channel(&own));
            sender.send_replace(Some(result));
            drop(slot);
        });
        Ok(flight)
    }
}

impl<V: Clone> Flight<V> {
    pub async fn answer(&mut self) -> Result<V, Failures> {
        let answer = self.answer.wait_for(Option::is_some).await.ok().and_then(|answer| answer.clone());
        answer
            .unwrap_or_else(|| Err(Failure::new(Cause::Broken, "pullgate", "the fetch was abandoned").into()))
    }
}
