//! What is known about one endpoint: whether it is up, which requests fail there, and its habits.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep, sleep_until};
use url::{Origin, Url};

use super::endpoint_client::EndpointClient;
use super::failover::RETRY_PAUSE;
use super::failure::{Cause, Failure};
use super::incidents::{Incidents, Kind, REPOSITORIES_FOR_REGISTRY, Scope, Subject};
use super::rate_limits::RateLimits;
use super::slots::Slots;
use super::transport::UpstreamRequest;
use super::{CHECK_DEADLINE, Need, PROBE_DEADLINE, reply};
use crate::config::Endpoint;
use crate::oci::Host;

const MIN_PING_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PING_INTERVAL: Duration = Duration::from_secs(8);
/// Pinging stops when no request has wanted the endpoint for this long.
const INTEREST_TIME: Duration = Duration::from_secs(300);
/// A mark is set this long before the client's own wait ends, so that its next request finds it.
const MARGIN: Duration = Duration::from_millis(100);
/// An endpoint that answers neither a miss nor a ping in this time is down. The miss goes on.
const SILENT_MISS: Duration = Duration::from_secs(3);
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

impl EndpointClient {
    /// Runs an operation at this endpoint, and learns from how it goes.
    pub(super) async fn watch<T>(
        &self,
        need: Need,
        subject: &Subject,
        mut operation: impl Future<Output = Result<T, Failure>> + Unpin,
    ) -> Result<T, Failure> {
        let (began, scope) = (Instant::now(), Scope::new(&self.route, subject.clone()));
        let _counted = self.health.begin_operation();
        let result = tokio::select! {
            result = &mut operation => result,
            () = self.watch_for_silence(need, &scope, began) => operation.await,
        };
        let failure = result.as_ref().err();
        self.count_result(failure);
        match failure.map(|failure| failure.cause) {
            Some(Cause::Throttled { .. } | Cause::Crowded | Cause::Preempted) => {}
            Some(cause) if cause.is_endpoint_down() => {
                if cause == Cause::Silent {
                    self.health.note_timeout(&scope, began);
                }
                // Late enough for a retry that succeeds to make it needless.
                self.diagnose_after(2 * RETRY_PAUSE);
            }
            cause => {
                self.health.state.lock().strikes = 0;
                self.mark_up();
                // A blob's headers prove little: its body reports for itself.
                if cause.is_some() || subject.kind != Kind::BlobGet {
                    self.health.note_delivery(&scope, began);
                }
            }
        }
        result
    }

    /// Tells an endpoint that is silent from a request that is slow, by a ping beside the request.
    async fn watch_for_silence(&self, need: Need, scope: &Scope, began: Instant) {
        let limit = if need == Need::Miss { SILENT_MISS } else { CHECK_DEADLINE - MARGIN };
        let limit = limit.min(self.upstreams.timeout * 9 / 10);
        // Early enough for the answer to come before the endpoint counts as overdue.
        sleep((limit / 2).min(PROBE_DEADLINE * 2 / 3)).await;
        if !self.health.has_had_contact_since(began) {
            self.diagnose_after(Duration::ZERO);
        }
        sleep_until(began + limit).await;
        if !self.health.has_had_contact_since(began) {
            let result = format!("no answer to a request or a ping in {limit:?}");
            self.mark_down(began, &Failure::new(Cause::Silent, &self.route.endpoint, result));
        } else if need != Need::Miss {
            self.health.note_timeout(scope, began);
        }
    }

    /// Finds out in the background whether the whole endpoint is down, unless a request succeeds first.
    fn diagnose_after(&self, delay: Duration) {
        let (now, mut state) = (Instant::now(), self.health.state.lock());
        if state.down.is_some() || std::mem::replace(&mut state.is_diagnosing, true) {
            return;
        }
        let earliest = state.last_diagnosis.filter(|_| !delay.is_zero()).map(|it| it + MIN_PING_INTERVAL);
        let due = earliest.unwrap_or(now).max(now + delay);
        let client =
            EndpointClient { time_limit: self.upstreams.timeout.min(MAX_PING_INTERVAL), ..self.clone() };
        self.upstreams.tasks.spawn("endpoint diagnosis", async move {
            sleep_until(due).await;
            if client.health.state.lock().last_up < Some(now) {
                match client.try_ping().await {
                    Ok(()) => client.mark_up(),
                    Err(failure) if failure.cause.is_endpoint_down() => client.mark_down(due, &failure),
                    Err(_) => {}
                }
            }
            let mut state = client.health.state.lock();
            (state.is_diagnosing, state.last_diagnosis) = (false, Some(due));
        });
    }

    /// Stands for a request that was not sent.
    pub(super) fn skipped(&self, cause: Cause) -> Failure {
        let why = match cause {
            Cause::Throttled { .. } => {
                "not asked, because it answered 429 Too Many Requests and the wait is not over"
            }
            _ => "not asked, because it is down",
        };
        Failure::new(cause, format!("{}/{}", self.route.endpoint, self.route.repository), why).unsent()
    }

    fn mark_up(&self) {
        let mut state = self.health.state.lock();
        state.last_up = Some(Instant::now());
        if state.down.take().is_some() {
            state.last_recovery = state.last_up;
            state.timeouts.clear();
            tracing::info!(endpoint = %self.route.endpoint, "endpoint is back in use");
        }
    }

    fn mark_down(&self, began: Instant, failure: &Failure) {
        let mut state = self.health.state.lock();
        // An old request's failure says nothing against a newer success.
        if state.last_up > Some(began) {
            return;
        }
        if state.down.replace(failure.cause).is_none() {
            state.strikes += 1;
            tracing::warn!(endpoint = %self.route.endpoint, error = %failure, "endpoint is down");
        }
        if !std::mem::replace(&mut state.is_awaiting_recovery, true) {
            let delay = (MIN_PING_INTERVAL * (1 << (state.strikes.clamp(1, 4) - 1))).min(MAX_PING_INTERVAL);
            self.upstreams.tasks.spawn("endpoint recovery", self.clone().ping_until_up(delay));
        }
    }

    async fn ping_until_up(mut self, mut delay: Duration) {
        loop {
            sleep(delay).await;
            {
                let mut state = self.health.state.lock();
                let forgotten = self.upstreams.health.peek(&self.route.endpoint).is_none();
                if forgotten || state.last_wanted.is_none_or(|wanted| wanted.elapsed() > INTEREST_TIME) {
                    state.down = None;
                }
                if state.down.is_none() {
                    state.is_awaiting_recovery = false;
                    return;
                }
            }
            // Short at first, since a ping that hangs delays the next.
            self.time_limit = self.upstreams.timeout.min(CHECK_DEADLINE + delay);
            let sent = Instant::now();
            match self.ping().await {
                true => self.mark_up(),
                false => {
                    let is_answered = self.health.has_had_contact_since(sent);
                    self.health.state.lock().may_try = is_answered;
                }
            }
            delay = (delay * 2).min(MAX_PING_INTERVAL);
        }
    }

    /// Whether something like a registry answers. Also finds out if the endpoint is this process.
    pub async fn ping(&self) -> bool {
        self.try_ping().await.is_ok()
    }

    async fn try_ping(&self) -> Result<(), Failure> {
        let text = self.route.endpoint.ping_url();
        let url: Url = text.parse().map_err(|error| Failure::new(Cause::NotFound, &text, error))?;
        let mut response = self.transmit(UpstreamRequest::get(url.clone())).await?;
        if self.is_loop(&response) {
            return Err(Failure::at(&url, Cause::Loop, "it leads back to this pullgate"));
        } else if response.status().is_server_error() {
            return Err(reply::failure(response, &[]).await);
        }
        reply::drain(&mut response).await;
        match response.status().is_success() && reply::is_html(response.headers()) {
            true => Err(Failure::at(&url, Cause::Nonsense, "a web page (text/html), perhaps a login")),
            false => Ok(()),
        }
    }
}
