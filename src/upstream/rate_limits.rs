//! Which requests are not sent because the endpoint has answered 429.

use std::ops::RangeInclusive;
use std::time::Duration;

use tokio::time::Instant;

use super::incidents::{Incidents, REPOSITORIES_FOR_REGISTRY, Scope};

/// After a 429 without `Retry-After`, doubling while they go on. ghcr.io's can be over in microseconds.
pub const BACKOFF: RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(5);
/// For a whole registry, doubling with each further repository. A miss waits out the first, and is then sent.
const REGISTRY_BACKOFF: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(60);
/// Requests that waited go this far apart, so that another 429 stops the rest.
const TRIAL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct RateLimits(Incidents);

impl RateLimits {
    /// When the request may be sent, if not now.
    pub fn blocked_until(&mut self, scope: &Scope, now: Instant) -> Option<Instant> {
        let own_wait = self.0.own(scope, now).map(|own| own.until);
        let until = own_wait.max(self.registry_wait(scope, now)).filter(|&until| now < until);
        if until.is_none()
            && let Some(own) = self.0.own(scope, now).filter(|own| now < own.until + TRIAL_INTERVAL)
        {
            own.until = now + TRIAL_INTERVAL;
        }
        until
    }

    /// It runs from the last new repository's 429, so a few that are always limited cannot starve the others.
    fn registry_wait(&self, scope: &Scope, now: Instant) -> Option<Instant> {
        let limited = self.0.against_registry(scope, now);
        let doublings = limited.len().checked_sub(REPOSITORIES_FOR_REGISTRY)?.min(8);
        let wait = (*REGISTRY_BACKOFF.start() * (1 << doublings)).min(*REGISTRY_BACKOFF.end());
        limited.last().map(|newest| newest.until.min(newest.first_seen + wait))
    }

    /// Returns when the wait ends.
    pub fn record(
        &mut self,
        scope: &Scope,
        retry_after: Option<Duration>,
        sent: Instant,
        now: Instant,
    ) -> Instant {
        // Requests that were under way together meet one limit, not several.
        let last = self.0.own(scope, now).map(|own| own.wait * if own.last_seen <= sent { 2 } else { 1 });
        let backoff = last.unwrap_or_default().clamp(*BACKOFF.start(), *BACKOFF.end());
        self.0.record(scope, retry_after.unwrap_or(backoff), now)
    }

    pub fn record_success(&mut self, scope: &Scope, sent: Instant) {
        self.0.record_success(scope, sent);
    }

    pub fn has_record(&mut self, scope: &Scope, now: Instant) -> bool {
        self.0.own(scope, now).is_some()
    }

    pub fn is_any_open(&self) -> bool {
        self.0.is_any_open(Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::super::incidents::tests::scope;
    use super::super::incidents::{Kind, Subject};
    use super::*;

    const LONG: Option<Duration> = Some(Duration::from_secs(600));

    fn gets(name: &str) -> Scope {
        scope(name, Subject::any(Kind::ManifestGet))
    }

    fn wait(limits: &mut RateLimits, scope: &Scope, now: Instant) -> Option<Duration> {
        limits.blocked_until(scope, now).map(|until| until - now)
    }

    #[test]
    fn one_429_covers_one_kind_of_request_in_one_repository() {
        let (mut limits, now) = (RateLimits::default(), Instant::now());
        limits.record(&gets("r.test/a"), LONG, now, now);
        assert_eq!(wait(&mut limits, &gets("r.test/a"), now), LONG);
        for other in [gets("r.test/b"), gets("s.test/a"), scope("r.test/a", Subject::any(Kind::ManifestHead))]
        {
            assert_eq!(wait(&mut limits, &other, now), None, "{other:?}");
        }
    }

    #[test]
    fn the_registry_waits_longer_with_each_limited_repository_until_one_is_served() {
        let (mut limits, now) = (RateLimits::default(), Instant::now());
        let waits = ["a", "b", "c", "d", "e"].map(|name| {
            limits.record(&gets(&format!("r.test/{name}")), LONG, now, now);
            wait(&mut limits, &gets("r.test/other"), now).map(|wait| wait.as_secs())
        });
        assert_eq!(waits, [None, None, Some(2), Some(4), Some(8)]);
        assert_eq!(wait(&mut limits, &gets("s.test/other"), now), None);

        limits.0.record_success(&gets("r.test/other"), now);
        for name in ["a", "b", "c"] {
            limits.record(&gets(&format!("r.test/{name}")), LONG, now, now);
        }
        assert_eq!(wait(&mut limits, &gets("r.test/other"), now), None);
        assert_eq!(wait(&mut limits, &gets("r.test/a"), now), LONG);
    }

    #[test]
    fn without_retry_after_the_wait_doubles_once_a_round() {
        let (mut limits, mut now) = (RateLimits::default(), Instant::now());
        let waits = [(); 7].map(|()| {
            let (sent, answered) = (now, now + Duration::from_millis(1));
            limits.record(&gets("r.test/a"), None, sent, answered);
            now = limits.record(&gets("r.test/a"), None, sent, answered);
            (now - answered).as_millis()
        });
        assert_eq!(waits, [250, 500, 1000, 2000, 4000, 5000, 5000]);
    }

    #[test]
    fn requests_that_waited_go_one_at_a_time_until_one_succeeds() {
        let (mut limits, start, scope) = (RateLimits::default(), Instant::now(), gets("r.test/a"));
        let now = limits.record(&scope, LONG, start, start);
        assert_eq!([(); 2].map(|()| wait(&mut limits, &scope, now)), [None, Some(TRIAL_INTERVAL)]);
        limits.0.record_success(&scope, now);
        assert_eq!([(); 2].map(|()| wait(&mut limits, &scope, now)), [None, None]);
    }
}
