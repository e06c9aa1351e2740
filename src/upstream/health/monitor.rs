//! Learns an endpoint's health from its requests, and from pings.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use url::Url;

use super::MARGIN;
use crate::upstream::endpoint_client::EndpointClient;
use crate::upstream::failure::{Cause, Failure};
use crate::upstream::incidents::{Kind, Scope, Subject};
use crate::upstream::transport::UpstreamRequest;
use crate::upstream::{CHECK_DEADLINE, Need, PROBE_DEADLINE, RETRY_PAUSE, reply};

const MIN_PING_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PING_INTERVAL: Duration = Duration::from_secs(8);
/// Pinging stops when no request has wanted the endpoint for this long.
const INTEREST_TIME: Duration = Duration::from_secs(300);
/// An endpoint that answers neither a miss nor a ping in this time is down. The miss goes on.
const SILENT_MISS: Duration = Duration::from_secs(3);

impl EndpointClient {
    /// Runs an operation at this endpoint, and learns from how it goes.
    pub(in crate::upstream) async fn watch<T>(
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
