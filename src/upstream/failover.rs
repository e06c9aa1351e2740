//! Tries a chain's endpoints in turn.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::endpoint_client::EndpointClient;
use super::failure::{Cause, Failure, Failures};
use super::health::Condition;
use super::incidents::{Scope, Subject};
use super::{CHECK_DEADLINE, Need, RETRY_PAUSE, UpstreamChain, Upstreams};
use crate::routing::Route;

/// containerd ignores `Retry-After`, so a short one is better waited out here.
const MAX_INLINE_WAIT: Duration = Duration::from_secs(3);
/// How long a cached tag waits for a check where such checks have just timed out.
const SUSPECT_CHECK_DEADLINE: Duration = Duration::from_millis(500);

impl Upstreams {
    /// Runs `operation` at each endpoint in turn, until it succeeds.
    pub async fn first_success<T, F>(
        self: &Arc<Self>,
        chain: &UpstreamChain,
        need: Need,
        subject: &Subject,
        operation: impl Fn(EndpointClient) -> F,
    ) -> Result<(T, Route), Failures>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (queue, skipped) = self.in_order(chain, need, subject);
        let mut failures: Vec<_> = skipped.into_iter().map(|failure| (failure, None)).collect();
        // Boxed, since a request's state is large and every caller would carry it.
        let operation = |client: &EndpointClient| Box::pin(operation(client.clone()));
        for (client, condition) in queue {
            match client.watch(need, subject, operation(&client)).await {
                Ok(value) => {
                    if chain.routes.first().is_some_and(|first| first.endpoint != client.route.endpoint) {
                        client.report_fallback(failures.iter().map(|(failure, _)| failure));
                    }
                    return Ok((value, client.route));
                }
                Err(failure) if matches!(failure.cause, Cause::Loop | Cause::Preempted) => {
                    return Err(failure.into());
                }
                Err(failure) => {
                    let may_retry = need == Need::Miss && !matches!(condition, Condition::Down(_));
                    failures.push((failure, may_retry.then_some(client)));
                }
            }
        }

        // Try again where the failure looks momentary: once after an error, and for a while after a 429.
        let give_up = Instant::now() + MAX_INLINE_WAIT;
        for (failure, client) in &mut failures {
            let Some(client) = client else { continue };
            let mut may_retry_error = true;
            loop {
                match failure.cause {
                    Cause::Broken if std::mem::take(&mut may_retry_error) => sleep(RETRY_PAUSE).await,
                    Cause::Throttled { until } if until <= give_up => sleep_until(until).await,
                    _ => break,
                }
                match client.watch(need, subject, operation(client)).await {
                    Ok(value) => return Ok((value, client.route.clone())),
                    Err(again) => *failure = again,
                }
            }
        }
        Err(Failures(failures.into_iter().map(|(failure, _)| failure).collect()))
    }

    /// The endpoints to ask, the most promising first, and why the others are not asked.
    fn in_order(
        self: &Arc<Self>,
        chain: &UpstreamChain,
        need: Need,
        subject: &Subject,
    ) -> (Vec<(EndpointClient, Condition)>, Vec<Failure>) {
        let (mut queue, mut skipped) = (Vec::new(), Vec::new());
        for client in chain.routes.iter().map(|route| self.client(route, &chain.requester)) {
            match (client.health.condition_for(&Scope::new(&client.route, subject.clone())), need) {
                (down @ Condition::Down(_), Need::Check) if client.health.take_trial() => {
                    queue.push((client, down))
                }
                (Condition::Down(cause), Need::Check | Need::Probe) => skipped.push(client.skipped(cause)),
                (condition, Need::Probe) if condition == Condition::Suspect || client.health.is_overdue() => {
                    skipped.push(client.skipped(Cause::Silent))
                }
                (condition, _) => queue.push((client, condition)),
            }
        }
        queue.sort_by_key(|(_, condition)| {
            (matches!(condition, Condition::Down(_)), *condition != Condition::Up)
        });
        if let Some((last, _)) = queue.last_mut() {
            (last.time_limit, last.is_last_resort) = (last.time_limit * 2, true);
        }
        // Checks that nobody waits for must not pile up. One at a time has its full time, for a slow registry.
        for (client, _) in queue.iter_mut().filter(|(_, it)| *it == Condition::Suspect && need == Need::Check)
        {
            if !client.health.begin_long_check(Scope::new(&client.route, subject.clone()), client.time_limit)
            {
                client.time_limit = client.time_limit.min(2 * CHECK_DEADLINE);
            }
        }
        (queue, skipped)
    }

    /// How long to wait for a check while a cached copy could be served instead.
    pub fn check_deadline(&self, chain: &UpstreamChain, subject: &Subject) -> Duration {
        let is_up = |route: &Route| {
            let scope = Scope::new(route, subject.clone());
            self.health.get(&route.endpoint).is_none_or(|it| it.condition_for(&scope) == Condition::Up)
        };
        if chain.routes.iter().any(is_up) { CHECK_DEADLINE } else { SUSPECT_CHECK_DEADLINE }
    }
}
