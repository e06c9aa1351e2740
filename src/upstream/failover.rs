//! Tries a plan's endpoints in turn.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use super::failure::{Cause, Failure, Failures};
use super::health::Condition;
use super::incidents::{Scope, Subject};
use super::visit::Visit;
use super::{CHECK_DEADLINE, Need, Plan, Upstreams};
use crate::resolve::Route;

/// containerd ignores `Retry-After`, so a short one is better waited out here.
const MAX_INLINE_WAIT: Duration = Duration::from_secs(3);
pub const RETRY_PAUSE: Duration = Duration::from_millis(150);
/// How long a cached tag waits for a check where such checks have just timed out.
const SUSPECT_CHECK_DEADLINE: Duration = Duration::from_millis(500);

impl Upstreams {
    /// Runs `operation` at each endpoint in turn, until it succeeds.
    pub async fn first_success<T, F>(
        self: &Arc<Self>,
        plan: &Plan,
        need: Need,
        subject: &Subject,
        operation: impl Fn(Visit) -> F,
    ) -> Result<(T, Route), Failures>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let (queue, skipped) = self.in_order(plan, need, subject);
        let mut failures: Vec<_> = skipped.into_iter().map(|failure| (failure, None)).collect();
        // Boxed, since a request's state is large and every caller would carry it.
        let operation = |visit: &Visit| Box::pin(operation(visit.clone()));
        for (visit, condition) in queue {
            match visit.watch(need, subject, operation(&visit)).await {
                Ok(value) => {
                    if plan.routes.first().is_some_and(|first| first.endpoint != visit.route.endpoint) {
                        visit.report_fallback(failures.iter().map(|(failure, _)| failure));
                    }
                    return Ok((value, visit.route));
                }
                Err(failure) if matches!(failure.cause, Cause::Loop | Cause::Preempted) => {
                    return Err(failure.into());
                }
                Err(failure) => {
                    let may_retry = need == Need::Miss && !matches!(condition, Condition::Down(_));
                    failures.push((failure, may_retry.then_some(visit)));
                }
            }
        }

        // Try again where the failure looks momentary: once after an error, and for a while after a 429.
        let give_up = Instant::now() + MAX_INLINE_WAIT;
        for (failure, visit) in &mut failures {
            let Some(visit) = visit else { continue };
            let mut may_retry_error = true;
            loop {
                match failure.cause {
                    Cause::Broken if std::mem::take(&mut may_retry_error) => sleep(RETRY_PAUSE).await,
                    Cause::Throttled { until } if until <= give_up => sleep_until(until).await,
                    _ => break,
                }
                match visit.watch(need, subject, operation(visit)).await {
                    Ok(value) => return Ok((value, visit.route.clone())),
                    Err(again) => *failure = again,
                }
            }
        }
        Err(Failures(failures.into_iter().map(|(failure, _)| failure).collect()))
    }

    /// The endpoints to ask, the most promising first, and why the others are not asked.
    fn in_order(
        self: &Arc<Self>,
        plan: &Plan,
        need: Need,
        subject: &Subject,
    ) -> (Vec<(Visit, Condition)>, Vec<Failure>) {
        let (mut queue, mut skipped) = (Vec::new(), Vec::new());
        for visit in plan.routes.iter().map(|route| self.visit(route, &plan.via)) {
            match (visit.health.condition_for(&Scope::new(&visit.route, subject.clone())), need) {
                (down @ Condition::Down(_), Need::Check) if visit.health.take_trial() => {
                    queue.push((visit, down))
                }
                (Condition::Down(cause), Need::Check | Need::Probe) => skipped.push(visit.skipped(cause)),
                (condition, Need::Probe) if condition == Condition::Suspect || visit.health.is_overdue() => {
                    skipped.push(visit.skipped(Cause::Silent))
                }
                (condition, _) => queue.push((visit, condition)),
            }
        }
        queue.sort_by_key(|(_, condition)| {
            (matches!(condition, Condition::Down(_)), *condition != Condition::Up)
        });
        if let Some((last, _)) = queue.last_mut() {
            (last.patience, last.is_last_resort) = (last.patience * 2, true);
        }
        // Checks that nobody waits for must not pile up. One at a time has its full time, for a slow registry.
        for (visit, _) in queue.iter_mut().filter(|(_, it)| *it == Condition::Suspect && need == Need::Check)
        {
            if !visit.health.begin_long_check(Scope::new(&visit.route, subject.clone()), visit.patience) {
                visit.patience = visit.patience.min(2 * CHECK_DEADLINE);
            }
        }
        (queue, skipped)
    }

    /// How long to wait for a check while a cached copy could be served instead.
    pub fn check_deadline(&self, plan: &Plan, subject: &Subject) -> Duration {
        let is_up = |route: &Route| {
            let scope = Scope::new(route, subject.clone());
            self.health.get(&route.endpoint).is_none_or(|it| it.condition_for(&scope) == Condition::Up)
        };
        if plan.routes.iter().any(is_up) { CHECK_DEADLINE } else { SUSPECT_CHECK_DEADLINE }
    }
}
