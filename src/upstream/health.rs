//! What is known about one endpoint: whether it is up, and its habits.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::StatusCode;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::{MutexGuard, Semaphore};
use tokio::time::{Instant, sleep};
use url::{Origin, Url};

use super::failure::{Cause, Failure};
use super::transport::Request;
use super::visit::Visit;
use super::{CHECK_DEADLINE, Need, reply};
use crate::config::Endpoint;
use crate::oci::Host;

/// Blob downloads at once from one endpoint.
pub const MAX_DOWNLOADS: usize = 64;
const FIRST_PROBE_DELAY: Duration = Duration::from_secs(1);
const MAX_PROBE_DELAY: Duration = Duration::from_secs(8);
/// Probing stops when no request has wanted the endpoint for this long.
const INTEREST_TIME: Duration = Duration::from_secs(300);
/// Ends just before the client's own wait, so that its next request finds the endpoint marked.
const SLOW_CHECK: Duration = CHECK_DEADLINE.saturating_sub(Duration::from_millis(100));

pub enum Condition {
    Up,
    Down(Cause),
    /// It asked us to wait.
    Waiting(Cause),
}

pub struct Health {
    /// Its scheme, host and port. A client can name a host that no URL can have.
    pub home: Option<Origin>,
    state: Mutex<State>,
    turn: tokio::sync::Mutex<()>,
    pub downloads: Arc<Semaphore>,
    pub wants_basic: AtomicBool,
    /// The values of `ns` that it answers with 400.
    pub refused_namespaces: Cache<Host, ()>,
    pub refuses_blob_head: AtomicBool,
}

#[derive(Default)]
struct State {
    down: Option<Cause>,
    wait_until: Option<Instant>,
    /// Outages since a real request last succeeded.
    strikes: u32,
    probing: bool,
    last_up: Option<Instant>,
    last_answer: Option<Instant>,
    last_wanted: Option<Instant>,
}

impl Health {
    pub fn new(endpoint: &Endpoint) -> Self {
        Self {
            home: endpoint.as_str().parse().ok().map(|url: Url| url.origin()),
            state: Mutex::default(),
            turn: Default::default(),
            downloads: Arc::new(Semaphore::new(MAX_DOWNLOADS)),
            wants_basic: AtomicBool::new(false),
            refused_namespaces: Cache::new(16),
            refuses_blob_head: AtomicBool::new(false),
        }
    }

    pub fn condition(&self) -> Condition {
        self.state.lock().last_wanted = Some(Instant::now());
        self.peek()
    }

    /// The condition, without counting as a reason to keep probing.
    pub fn peek(&self) -> Condition {
        let (now, state) = (Instant::now(), self.state.lock());
        match (state.wait_until, state.down) {
            (Some(until), _) if now < until => Condition::Waiting(Cause::Throttled { until }),
            (_, Some(cause)) => Condition::Down(cause),
            _ => Condition::Up,
        }
    }

    /// The right to be the first to ask after a wait, or `None` once someone has been answered.
    pub async fn turn_after_wait(&self) -> Option<MutexGuard<'_, ()>> {
        let turn = self.turn.lock().await;
        let state = self.state.lock();
        (state.last_up < state.wait_until).then_some(turn)
    }

    pub fn note_answer(&self) {
        self.state.lock().last_answer = Some(Instant::now());
    }

    pub fn answered_within(&self, time: Duration) -> bool {
        self.state.lock().last_answer.is_some_and(|answered| answered.elapsed() < time)
    }
}

impl Visit {
    /// Runs an operation at this endpoint, and learns from how it goes.
    pub(super) async fn watch<T>(
        &self,
        need: Need,
        operation: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let began = Instant::now();
        let mut operation = Box::pin(operation);
        let result = tokio::select! {
            result = &mut operation => result,
            () = sleep(SLOW_CHECK), if need == Need::Check => {
                self.mark_down(began, &Failure::new(Cause::Silent, &self.route.endpoint, "no answer to a tag check"));
                operation.await
            }
        };
        self.count_result(result.as_ref().err());
        match &result {
            Err(Failure { cause: Cause::Throttled { until }, .. }) => self.mark_waiting(*until),
            Err(failure) if failure.cause.is_endpoint_down() => self.mark_down(began, failure),
            Err(Failure { cause: Cause::Crowded, .. }) => {}
            _ => {
                self.health.state.lock().strikes = 0;
                self.mark_up();
            }
        }
        result
    }

    /// Stands for a request that was not sent.
    pub(super) fn skipped(&self, cause: Cause) -> Failure {
        let why = match cause {
            Cause::Throttled { .. } => {
                "not asked, because it answered 429 Too Many Requests and the wait is not over"
            }
            _ => "not asked, because it is down",
        };
        Failure::new(cause, format!("{}/{}", self.route.endpoint, self.route.repository), why)
    }

    fn mark_up(&self) {
        let mut state = self.health.state.lock();
        state.last_up = Some(Instant::now());
        if state.down.take().is_some() {
            tracing::info!(endpoint = %self.route.endpoint, "endpoint is back in use");
        }
    }

    fn mark_waiting(&self, until: Instant) {
        let mut state = self.health.state.lock();
        let now = Instant::now();
        if state.wait_until.is_none_or(|earlier| earlier <= now) {
            tracing::warn!(endpoint = %self.route.endpoint, seconds = (until - now).as_secs(), "endpoint asked us to wait");
        }
        state.wait_until = state.wait_until.max(Some(until));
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
        if !std::mem::replace(&mut state.probing, true) {
            let delay = (FIRST_PROBE_DELAY * (1 << (state.strikes.clamp(1, 4) - 1))).min(MAX_PROBE_DELAY);
            tokio::spawn(self.clone().probe_until_up(delay));
        }
    }

    async fn probe_until_up(mut self, mut delay: Duration) {
        loop {
            sleep(delay).await;
            {
                let mut state = self.health.state.lock();
                let forgotten = self.upstreams.health.peek(&self.route.endpoint).is_none();
                if forgotten || state.last_wanted.is_none_or(|wanted| wanted.elapsed() > INTEREST_TIME) {
                    state.down = None;
                }
                if state.down.is_none() {
                    state.probing = false;
                    return;
                }
                if state.wait_until > Some(Instant::now()) {
                    continue;
                }
            }
            // Short at first, since a probe that hangs delays the next.
            self.patience = self.upstreams.timeout.min(CHECK_DEADLINE + delay);
            if self.ping().await {
                self.mark_up();
            }
            delay = (delay * 2).min(MAX_PROBE_DELAY);
        }
    }

    /// Whether something like a registry answers. Also finds out if the endpoint is this process.
    pub async fn ping(&self) -> bool {
        let Ok(url) = self.route.endpoint.ping_url().parse() else { return false };
        let Ok(mut response) = self.send_once(Request::get(url)).await else { return false };
        reply::drain(&mut response).await;
        let status = response.status();
        let login_page = status.is_success() && reply::is_html(response.headers());
        !(self.is_loop(&response)
            || status.is_server_error()
            || status == StatusCode::TOO_MANY_REQUESTS
            || login_page)
    }
}
