//! How long a pull waits for the bucket, and how a write comes to be seen by every replica.
//!
//! A replica answers from its copy of the state for [`LEASE`] after it began to read the journal. A
//! writer waits that long before it acknowledges. So no pull of a busy replica waits for the bucket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{Bucket, BucketError, Result};
use crate::telemetry::metrics::METRICS;
use crate::upstream::CHECK_DEADLINE;

/// Part of the format: replicas of different releases must agree on it.
const LEASE: Duration = Duration::from_millis(250);
/// From this age on, a request has the journal read again in the background.
pub const RENEWAL_AGE: Duration = Duration::from_millis(125);
/// For clocks that run at different rates.
const MARGIN: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Health {
    /// It is failing, or too slow for pulls to wait for.
    is_passed_over: AtomicBool,
    /// So is the journal itself. Only that excuses answering from an old state.
    is_journal_passed_over: AtomicBool,
    /// Why, and whether it answers at all.
    outage: Mutex<Option<(String, bool)>>,
    /// Asks for the journal to be read before the lease runs out.
    pub renewal: Notify,
}

impl Health {
    pub fn is_good(&self) -> bool {
        !self.is_passed_over.load(SeqCst)
    }

    pub fn needs_probe(&self) -> bool {
        !self.is_good() || self.is_journal_passed_over.load(SeqCst)
    }

    pub fn answers(&self) -> bool {
        self.outage.lock().as_ref().is_none_or(|(_, answers)| *answers)
    }

    pub fn outage(&self) -> Option<String> {
        self.outage.lock().as_ref().map(|(why, _)| why.clone())
    }

    fn set(&self, now: Option<(String, bool)>) {
        let mut outage = self.outage.lock();
        match (&*outage, &now) {
            (None, Some((error, _))) => tracing::warn!(error, "pulls go on without the bucket"),
            (Some(_), None) => tracing::info!("the bucket is back"),
            _ => {}
        }
        METRICS.bucket_up.get_or_create(&[]).set(now.is_none().into());
        self.is_passed_over.store(now.is_some(), SeqCst);
        *outage = now;
    }
}

fn too_slow() -> BucketError {
    BucketError::Unavailable(format!("no answer in {CHECK_DEADLINE:?}"))
}

impl Bucket {
    /// Whether the state may be answered from as it is. Never waits.
    pub fn is_current(&self) -> bool {
        let age = self.journal.read_at().map_or(Duration::MAX, |read_at| read_at.elapsed());
        if (RENEWAL_AGE..LEASE).contains(&age) {
            self.health.renewal.notify_one();
        }
        age < LEASE || self.health.is_journal_passed_over.load(SeqCst)
    }

    /// Brings in every write that has been acknowledged, unless the bucket is being passed over.
    pub async fn catch_up(&self) {
        let now = Instant::now();
        self.read_journal_if_prompt(now.checked_sub(LEASE).unwrap_or(now)).await;
    }

    /// Brings in every commit, for an answer that must not be "not found" by mistake.
    pub async fn refresh(&self) -> Result<()> {
        let time_limit = self.client.time_limit;
        let refreshed = timeout(time_limit, self.journal.refresh(Instant::now())).await;
        refreshed.map_err(|_| BucketError::Unavailable(format!("no answer in {time_limit:?}")))?
    }

    /// Like [`Self::refresh`], where there is an upstream to turn to.
    pub async fn refresh_if_prompt(&self) {
        self.read_journal_if_prompt(Instant::now()).await;
    }

    async fn read_journal_if_prompt(&self, since: Instant) {
        let is_passed_over = &self.health.is_journal_passed_over;
        if !is_passed_over.load(SeqCst) && self.judged(self.journal.refresh(since)).await.is_none() {
            is_passed_over.store(true, SeqCst);
        }
    }

    /// Waits until every replica that can reach the bucket answers with what has been committed.
    pub async fn settle(&self) {
        sleep(LEASE + MARGIN).await;
    }

    /// Runs `read` for a pull that has other places to go. One that fails spares the next its wait.
    pub async fn if_prompt<T>(&self, read: impl Future<Output = Result<T>>) -> Option<T> {
        if self.health.is_good() { self.judged(read).await } else { None }
    }

    async fn judged<T>(&self, read: impl Future<Output = Result<T>>) -> Option<T> {
        let (error, answers) = match timeout(CHECK_DEADLINE, read).await {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => (error, false),
            Err(_) => (too_slow(), true),
        };
        self.health.set(Some((error.cause(), answers)));
        None
    }

    /// Reads the journal, however long that takes, and judges the bucket by it.
    pub(super) async fn probe(self: &Arc<Self>) -> Result<()> {
        let began = Instant::now();
        let result = self.journal.refresh(began).await;
        let outage = match &result {
            Err(error) => Some((error.cause(), matches!(error, BucketError::Damaged(_)))),
            Ok(()) if began.elapsed() > CHECK_DEADLINE => Some((too_slow().cause(), true)),
            Ok(()) => None,
        };
        self.health.is_journal_passed_over.store(outage.is_some(), SeqCst);
        self.health.set(outage);
        result
    }
}
