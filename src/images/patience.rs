//! Waits and asks again when a registry throttles or stumbles. A pod cannot wait, but a command can.

use std::time::{Duration, Instant};

use dashmap::DashMap;

use super::{CommandContext, Notice};
use crate::oci::Host;
use crate::proxy::PullError;
use crate::registry::Answer;
use crate::upstream::{Cause, Failure, Failures};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// In all, for one request that is throttled.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// In a row, while the registry answers no other request either.
const MAX_THROTTLED_TRIES: u32 = 12;
/// A longer wait gets a warning.
const NOTABLE_WAIT: Duration = Duration::from_secs(5);

/// How each registry has treated this command.
#[derive(Default)]
pub struct Patience(DashMap<Host, Standing>);

#[derive(Clone, Copy, Default)]
struct Standing {
    answers: u64,
    /// Asking again has not helped, and there has been no answer since. So an outage is waited for only once.
    is_down: bool,
    has_warned: bool,
}

enum Attempt {
    Answered,
    /// The registry was not asked.
    Unneeded,
    Failed(Failures),
}

/// Whether one endpoint has said that there is no such thing, and the others cannot even be reached. That is how
/// a mirror answers at a site from which the registry itself is closed off.
pub fn is_absent_from_mirror(failures: &Failures) -> bool {
    let is_unreachable =
        |it: &Failure| it.reply.is_none() && matches!(it.cause, Cause::Broken | Cause::Silent);
    failures.any(Cause::NotFound) && failures.0.iter().all(|it| it.cause.is_verdict() || is_unreachable(it))
}

/// How many more tries these failures are worth, apart from throttling.
fn retries(failures: &Failures) -> u32 {
    let worth = |failure: &Failure| match failure.cause {
        Cause::Broken if failure.reply.is_some() => 5,
        Cause::Broken | Cause::Crowded | Cause::Preempted => 2,
        Cause::Silent => 1,
        _ => 0,
    };
    failures.0.iter().map(worth).max().unwrap_or(0)
}

/// Whether another try later could end otherwise.
pub fn may_pass(failures: &Failures) -> bool {
    !is_absent_from_mirror(failures) && (failures.retry_after().is_some() || retries(failures) > 0)
}

impl Patience {
    fn standing(&self, registry: &Host) -> Standing {
        self.0.get(registry).map(|it| *it).unwrap_or_default()
    }

    pub fn has_answered(&self, registry: &Host) -> bool {
        self.standing(registry).answers > 0
    }
}

impl CommandContext<'_> {
    /// A stale copy is taken only after the same tries as a failure.
    pub(super) fn read_patiently<T, F>(
        &self,
        registry: &Host,
        read: impl Fn() -> F,
    ) -> Result<Answer<T>, PullError>
    where
        F: Future<Output = Result<Answer<T>, PullError>>,
    {
        let judge = |result: &Result<Answer<T>, PullError>| match result {
            Ok(Answer { outage: Some(failures), .. }) => Attempt::Failed((**failures).clone()),
            Ok(Answer { is_fresh: true, .. }) => Attempt::Answered,
            Err(PullError::Upstream(failures)) => Attempt::Failed(failures.clone()),
            _ => Attempt::Unneeded,
        };
        self.retry(registry, || self.runtime.block_on(read()), judge)
    }

    /// For requests that go to one host, and not through the cache.
    pub(super) fn ask_patiently<T>(
        &self,
        host: &Host,
        ask: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failures> {
        let judge = |result: &Result<T, Failure>| {
            result
                .as_ref()
                .map_or_else(|failure| Attempt::Failed(failure.clone().into()), |_| Attempt::Answered)
        };
        Ok(self.retry(host, ask, judge)?)
    }

    fn retry<T>(&self, registry: &Host, mut attempt: impl FnMut() -> T, judge: impl Fn(&T) -> Attempt) -> T {
        let (before, began) = (self.patience.standing(registry), Instant::now());
        let (mut errors, mut throttles, mut answers) = (0, 0, before.answers);
        loop {
            let result = attempt();
            let failures = match judge(&result) {
                Attempt::Unneeded => return result,
                Attempt::Failed(failures) if may_pass(&failures) => failures,
                _ => {
                    let mut standing = self.patience.0.entry(registry.clone()).or_default();
                    (standing.answers, standing.is_down) = (standing.answers + 1, false);
                    return result;
                }
            };
            let now = self.patience.standing(registry);
            let pause = match failures.retry_after() {
                Some(wait) => {
                    throttles = if std::mem::replace(&mut answers, now.answers) == now.answers {
                        throttles + 1
                    } else {
                        0
                    };
                    (throttles <= MAX_THROTTLED_TRIES && began.elapsed() + wait <= MAX_WAIT).then_some(wait)
                }
                None => {
                    errors += 1;
                    (errors <= retries(&failures)).then(|| FIRST_PAUSE * (1 << (errors - 1)))
                }
            };
            if (before.is_down && now.is_down)
                || !pause.is_some_and(|pause| self.wait(registry, pause, &failures))
            {
                let mut standing = self.patience.0.entry(registry.clone()).or_default();
                standing.is_down |= standing.answers == before.answers;
                return result;
            }
        }
    }

    /// False if the command has been abandoned.
    fn wait(&self, registry: &Host, pause: Duration, why: &Failures) -> bool {
        let is_news =
            || !std::mem::replace(&mut self.patience.0.entry(registry.clone()).or_default().has_warned, true);
        if pause > NOTABLE_WAIT && is_news() {
            self.warn(format_args!("waiting {} s for {registry}: {why}", pause.as_secs()));
        }
        let end = Instant::now() + pause;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            if (self.notify)(Notice::Status(format!("waiting for {registry}"))).is_err() {
                return false;
            }
            std::thread::sleep(left.min(Duration::from_secs(1)));
        }
        true
    }
}
