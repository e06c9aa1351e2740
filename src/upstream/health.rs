//! What is known about one endpoint: whether it is up, which requests fail there, and its habits.

mod monitor;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;
use url::{Origin, Url};

use super::PROBE_DEADLINE;
use super::failure::Cause;
use super::incidents::{Incidents, REPOSITORIES_FOR_REGISTRY, Scope};
use super::rate_limits::RateLimits;
use super::slots::Slots;
use crate::config::Endpoint;
use crate::oci::Host;

/// A mark is set this long before the client's own wait ends, so that its next request finds it.
const MARGIN: Duration = Duration::from_millis(100);
/// How long a time-out counts against requests like the one that had it.
const SUSPECT_TIME: Duration = Duration::from_secs(30);
const TIMEOUTS_FOR_REPOSITORY: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Up,
    /// The endpoint is up, but requests like this one have timed out.
    Suspect,
    /// It does not answer a ping either.
    Down(Cause),
}

pub struct Health {
    /// Its scheme, host and port. A client can name a host that no URL can have.
    pub home: Option<Origin>,
    state: Mutex<State>,
    pub rate_limits: Mutex<RateLimits>,
    pub slots: Arc<Slots>,
    pub wants_basic: AtomicBool,
    /// The values of `ns` that it answers with 400.
    pub refused_namespaces: Cache<Host, ()>,
    pub refuses_blob_head: AtomicBool,
    /// When the check that has its full time, although its scope is suspect, runs out.
    long_checks: Cache<Scope, Instant>,
}

#[derive(Default)]
struct State {
    down: Option<Cause>,
    timeouts: Incidents,
    /// Outages since a real request last succeeded.
    strikes: u32,
    /// A task is finding out whether it is down.
    is_diagnosing: bool,
    /// A task is waiting for it to come back.
    is_awaiting_recovery: bool,
    /// One real check may be sent although it is down, since some registries fail every ping.
    may_try: bool,
    /// How many operations are under way, and since when there have been any.
    operations: (usize, Option<Instant>),
    last_up: Option<Instant>,
    last_recovery: Option<Instant>,
    last_diagnosis: Option<Instant>,
    /// To a real request.
    last_answer: Option<Instant>,
    /// Any byte at all, a ping's answer included.
    last_contact: Option<Instant>,
    last_wanted: Option<Instant>,
}

/// Counts an operation as under way.
struct Operation<'a>(&'a Health);

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        self.0.state.lock().operations.0 -= 1;
    }
}

impl Health {
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            home: endpoint.as_str().parse().ok().map(|url: Url| url.origin()),
            state: Mutex::default(),
            rate_limits: Mutex::default(),
            slots: Arc::default(),
            wants_basic: AtomicBool::new(false),
            refused_namespaces: Cache::new(16),
            refuses_blob_head: AtomicBool::new(false),
            long_checks: Cache::new(256),
        }
    }

    /// Why the whole endpoint is down, if it is.
    pub fn down(&self) -> Option<Cause> {
        self.state.lock().down
    }

    /// Keeps an endpoint that is down being pinged.
    pub fn note_wanted(&self) {
        self.state.lock().last_wanted = Some(Instant::now());
    }

    /// Counts as wanting the endpoint.
    pub fn condition_for(&self, scope: &Scope) -> Condition {
        let (now, mut state) = (Instant::now(), self.state.lock());
        state.last_wanted = Some(now);
        let timeouts = &mut state.timeouts;
        let is_suspect = timeouts.own(scope, now).is_some_and(|own| now < own.until)
            || timeouts.against_repository(scope, now) >= TIMEOUTS_FOR_REPOSITORY
            || timeouts.against_registry(scope, now).len() >= REPOSITORIES_FOR_REGISTRY;
        match state.down {
            Some(cause) => Condition::Down(cause),
            None if is_suspect => Condition::Suspect,
            None => Condition::Up,
        }
    }

    /// False if another check of this scope is still within its `time`.
    pub fn begin_long_check(&self, scope: Scope, time: Duration) -> bool {
        let is_free = self.long_checks.get(&scope).is_none_or(|end| end <= Instant::now());
        if is_free {
            self.long_checks.insert(scope, Instant::now() + time);
        }
        is_free
    }

    pub fn take_trial(&self) -> bool {
        std::mem::take(&mut self.state.lock().may_try)
    }

    /// Whether it has already left requests unanswered for as long as a probe would wait.
    pub fn is_overdue(&self) -> bool {
        let State { operations: (count, since), last_contact, .. } = *self.state.lock();
        count > 0 && last_contact < since && since.is_some_and(|it| it.elapsed() >= PROBE_DEADLINE - MARGIN)
    }

    pub fn note_contact(&self) {
        self.state.lock().last_contact = Some(Instant::now());
    }

    pub fn has_had_contact_since(&self, since: Instant) -> bool {
        self.state.lock().last_contact >= Some(since)
    }

    pub fn note_answer(&self) {
        self.state.lock().last_answer = Some(Instant::now());
    }

    pub fn answered_within(&self, time: Duration) -> bool {
        self.state.lock().last_answer.is_some_and(|answered| answered.elapsed() < time)
    }

    pub fn note_timeout(&self, scope: &Scope, sent: Instant) {
        let mut state = self.state.lock();
        // An outage of the whole endpoint explains it, and is over when the endpoint is back.
        if state.down.is_none() && state.last_recovery < Some(sent) {
            state.timeouts.record(scope, SUSPECT_TIME, Instant::now());
        }
    }

    pub fn note_delivery(&self, scope: &Scope, sent: Instant) {
        self.long_checks.remove(scope);
        let timeouts = &mut self.state.lock().timeouts;
        timeouts.record_success(scope, sent);
        // It may have been noted as slow while it ran.
        timeouts.remove(scope);
    }

    fn begin_operation(&self) -> Operation<'_> {
        let (count, since) = &mut self.state.lock().operations;
        if *count == 0 {
            *since = Some(Instant::now());
        }
        *count += 1;
        Operation(self)
    }
}
