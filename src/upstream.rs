//! The registry client: logins, redirects, retries and the health of endpoints.

mod auth;
mod blobs;
mod challenge;
mod credentials;
mod dns;
mod examine;
mod failure;
mod guard;
mod health;
mod listings;
mod loops;
mod manifests;
mod proxy;
mod reply;
mod report;
mod tls;
mod token;
mod transport;
mod visit;

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep, sleep_until};

pub use self::blobs::BlobBody;
pub use self::dns::Dns;
pub use self::examine::is_pullgate;
pub use self::failure::{Cause, Failure, Failures, chain};
use self::health::{Condition, Health};
pub use self::loops::{LOOP_HEADER, Loops, Passage};
pub use self::proxy::Proxies;
pub use self::report::EndpointReport;
pub use self::transport::Transport;
pub use self::visit::Visit;
#[cfg(any(test, fuzzing))]
pub use self::{
    blobs::parse_content_range, challenge::Challenge, listings::next_link, proxy::NoProxy, reply::summarise,
    token::parse as parse_token,
};
use crate::config::{Endpoint, Watched};
use crate::memo::Memo;
use crate::resolve::{Resolver, Route};

/// How long a tag check may take while a held copy could be served instead.
pub const CHECK_DEADLINE: Duration = Duration::from_secs(2);
/// containerd ignores `Retry-After`, so a short one is better waited out here.
const MAX_INLINE_WAIT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(150);
/// Clients can name any number of registries.
const MAX_REMEMBERED_ENDPOINTS: usize = 1024;

/// The longest that a client waits for headers. By default just under containerd's 30 s.
pub fn client_patience(upstream_timeout: Duration) -> Duration {
    upstream_timeout * 5 / 2
}

/// Where to ask for one repository, on behalf of which chain of proxies.
#[derive(Clone, Debug)]
pub struct Plan {
    pub routes: Vec<Route>,
    pub via: HeaderValue,
}

impl Plan {
    /// For a wait that was given up on while the endpoints were still being asked.
    pub fn unanswered(&self, waited: Duration) -> Failures {
        let urls: Vec<_> =
            self.routes.iter().map(|route| format!("{}/{}", route.endpoint, route.repository)).collect();
        Failure::new(Cause::Silent, urls.join(", "), format!("no answer in {waited:?}")).into()
    }
}

/// How hard to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// There is nothing else to give the client.
    Miss,
    /// A held copy will do, so endpoints that are down are left alone.
    Check,
}

pub struct Upstreams {
    routing: Arc<Watched<Resolver>>,
    transport: transport::Transport,
    logins: auth::Logins,
    helpers: credentials::Helpers,
    health: Cache<Endpoint, Arc<Health>>,
    pub loops: Loops,
    /// How long an upstream may make no progress.
    pub timeout: Duration,
}

impl Upstreams {
    pub fn new(routing: Arc<Watched<Resolver>>, timeout: Duration) -> anyhow::Result<Self> {
        Ok(Self {
            routing,
            helpers: credentials::Helpers::default(),
            transport: transport::Transport::new(proxy::Proxies::from_env()?, timeout),
            logins: auth::Logins::default(),
            health: Cache::new(MAX_REMEMBERED_ENDPOINTS),
            loops: Loops::default(),
            timeout,
        })
    }

    pub fn client_patience(&self) -> Duration {
        client_patience(self.timeout)
    }

    pub fn visit(self: &Arc<Self>, route: &Route, via: &HeaderValue) -> Visit {
        let health = self.health.get_or_make(&route.endpoint, || Arc::new(Health::new(&route.endpoint)));
        Visit {
            upstreams: self.clone(),
            route: route.clone(),
            via: via.clone(),
            health,
            patience: self.timeout,
        }
    }

    /// Whether any of the plan's endpoints has sent a reply lately.
    pub fn has_answered_within(&self, plan: &Plan, time: Duration) -> bool {
        plan.routes
            .iter()
            .filter_map(|route| self.health.get(&route.endpoint))
            .any(|it| it.answered_within(time))
    }

    /// Counts as wanting them, so that they are probed until they are back.
    pub fn are_all_down(&self, plan: &Plan) -> bool {
        let is_down = |health: Arc<Health>| !matches!(health.condition(), Condition::Up);
        plan.routes.iter().all(|route| self.health.get(&route.endpoint).is_some_and(is_down))
    }

    /// Runs `operation` at each endpoint in turn, until it succeeds.
    pub async fn first_success<T, F>(
        self: &Arc<Self>,
        plan: &Plan,
        need: Need,
        operation: impl Fn(Visit) -> F,
    ) -> Result<(T, Route), Failures>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut failures = Vec::new();
        let (mut queue, mut down) = (Vec::new(), Vec::new());
        for visit in plan.routes.iter().map(|route| self.visit(route, &plan.via)) {
            match (visit.health.condition(), need) {
                (Condition::Up, _) => queue.push(visit),
                (Condition::Down(_), Need::Miss) => down.push(visit),
                (Condition::Down(cause), _) => failures.push((visit.skipped(cause), None)),
                (Condition::Waiting(cause), _) => failures.push((visit.skipped(cause), Some(visit))),
            }
        }
        let trusted = queue.len();
        queue.append(&mut down);

        let count = queue.len();
        for (index, mut visit) in queue.into_iter().enumerate() {
            if index + 1 == count {
                visit.patience *= 2;
            }
            match visit.watch(need, operation(visit.clone())).await {
                Ok(value) => {
                    if plan.routes.first().is_some_and(|first| first.endpoint != visit.route.endpoint) {
                        visit.report_fallback(failures.iter().map(|(failure, _)| failure));
                    }
                    return Ok((value, visit.route));
                }
                Err(failure) if failure.cause == Cause::Loop => return Err(Failures(vec![failure])),
                Err(failure) => failures.push((failure, (index < trusted).then_some(visit))),
            }
        }

        // One more try where the trouble looks momentary, but not at an endpoint known to be down.
        for (failure, visit) in &mut failures {
            let (Need::Miss, Some(visit)) = (need, visit) else { continue };
            match failure.cause {
                Cause::Broken => sleep(RETRY_PAUSE).await,
                Cause::Throttled { until } if until <= Instant::now() + MAX_INLINE_WAIT => {
                    sleep_until(until).await
                }
                _ => continue,
            }
            // Those who waited go one at a time, so that a second 429 stops the rest.
            let _turn = match failure.cause {
                Cause::Throttled { .. } => visit.health.turn_after_wait().await,
                _ => None,
            };
            if let Condition::Waiting(cause) = visit.health.condition() {
                *failure = visit.skipped(cause);
                continue;
            }
            match visit.watch(need, operation(visit.clone())).await {
                Ok(value) => return Ok((value, visit.route.clone())),
                Err(again) => *failure = again,
            }
        }
        Err(Failures(failures.into_iter().map(|(failure, _)| failure).collect()))
    }
}
