//! Keeps this replica's copy of the state current, so that every replica sees an acknowledged write.
//!
//! A replica answers from its copy of the state for [`LEASE`] after it began to read the journal. A
//! writer waits that long before it acknowledges. So no pull of a busy replica waits for the bucket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use super::health::{Health, Outage, PULL_TIMEOUT};
use super::journal::Journal;
use super::{BucketError, Result};

/// Part of the format: replicas of different releases must agree on it.
const LEASE: Duration = Duration::from_millis(250);
/// From this age on, a request has the journal read again in the background.
const RENEWAL_AGE: Duration = Duration::from_millis(125);
/// For clocks that run at different rates.
const MARGIN: Duration = Duration::from_millis(5);
/// So an idle replica knows of a push before the bucket fails, and soon notices that it is back.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Follower {
    journal: Arc<Journal>,
    health: Arc<Health>,
    /// The journal is failing or slow. Only that excuses answering from an old state.
    is_journal_bypassed: AtomicBool,
    /// Asks for the journal to be read before the lease runs out.
    renewal: Notify,
}

impl Follower {
    pub(super) fn new(journal: Arc<Journal>, health: Arc<Health>) -> Self {
        Self { journal, health, is_journal_bypassed: false.into(), renewal: Notify::new() }
    }

    /// Whether the journal has ever been read here.
    pub fn is_known(&self) -> bool {
        self.journal.view().last.is_some()
    }

    /// Whether the state may be answered from as it is. Never waits.
    pub fn is_current(&self) -> bool {
        let age = self.journal.read_at().map_or(Duration::MAX, |read_at| read_at.elapsed());
        if (RENEWAL_AGE..LEASE).contains(&age) {
            self.renewal.notify_one();
        }
        age < LEASE || self.is_journal_bypassed.load(SeqCst)
    }

    /// Wakes when the state changes.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.journal.changed.subscribe()
    }

    /// Brings in every write that has been acknowledged, unless the bucket is being bypassed.
    pub async fn catch_up(&self) {
        let now = Instant::now();
        self.read_if_prompt(now.checked_sub(LEASE).unwrap_or(now)).await;
    }

    /// Brings in every commit, for an answer that must not be "not found" by mistake.
    pub async fn refresh(&self) -> Result<()> {
        let time_limit = self.journal.client.time_limit;
        let refreshed = timeout(time_limit, self.journal.refresh(Instant::now())).await;
        refreshed.map_err(|_| BucketError::Unavailable(format!("no answer in {time_limit:?}")))?
    }

    /// Like [`Self::refresh`], where there is an upstream to turn to.
    pub async fn refresh_if_prompt(&self) {
        self.read_if_prompt(Instant::now()).await;
    }

    async fn read_if_prompt(&self, since: Instant) {
        let is_bypassed = &self.is_journal_bypassed;
        if !is_bypassed.load(SeqCst) && self.health.timed(self.journal.refresh(since)).await.is_none() {
            is_bypassed.store(true, SeqCst);
        }
    }

    /// Waits until every replica that can reach the bucket answers with what has been committed.
    pub async fn settle(&self) {
        sleep(LEASE + MARGIN).await;
    }

    /// Reads the journal, however long that takes, and sets the bucket's health by it.
    pub(super) async fn probe(&self) -> Result<()> {
        let began = Instant::now();
        let result = self.journal.refresh(began).await;
        let outage = match &result {
            Err(error) => {
                Some(Outage { cause: error.cause(), answers: matches!(error, BucketError::Damaged(_)) })
            }
            Ok(()) => (began.elapsed() > PULL_TIMEOUT).then(Outage::too_slow),
        };
        self.is_journal_bypassed.store(outage.is_some(), SeqCst);
        self.health.set(outage);
        result
    }

    /// Renews the lease for ever.
    pub async fn run(self: Arc<Self>) {
        loop {
            let _ = timeout(PROBE_INTERVAL, self.renewal.notified()).await;
            if self.journal.read_at().is_none_or(|at| at.elapsed() > RENEWAL_AGE)
                || !self.health.is_good()
                || self.is_journal_bypassed.load(SeqCst)
            {
                let _ = self.probe().await;
            }
        }
    }
}
