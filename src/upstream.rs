//! The registry client: logins, redirects, retries and the health of endpoints.

mod access;
mod blobs;
mod challenge;
mod credentials;
pub mod docker;
mod endpoint_client;
mod examine;
mod failover;
mod failure;
mod files;
mod health;
mod incidents;
mod listings;
mod loops;
mod manifests;
mod push;
mod rate_limits;
mod reply;
mod report;
mod requester;
mod slots;
mod stall;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::time::Instant;

pub use self::access::Readable;
pub use self::blobs::{BlobBody, BlobRequest};
pub use self::endpoint_client::EndpointClient;
use self::endpoint_client::auth::Logins;
pub use self::examine::is_pullgate;
pub use self::failure::{Cause, Failure, Failures};
use self::health::Health;
pub use self::incidents::Subject;
pub use self::loops::{LOOP_HEADER, Loops, Passage};
pub use self::push::PushClient;
pub use self::report::EndpointReport;
pub use self::requester::{ClientLogin, LoginId, Requester};
pub use self::slots::{Demand, DemandGuard};
#[cfg(any(test, fuzzing))]
pub use self::{
    blobs::parse_content_range, challenge::Challenge, endpoint_client::token::parse as parse_token,
    listings::next_link, reply::summarise,
};
use crate::config::{Endpoint, Watched};
use crate::net::outbound::{Dialer, Proxies};
use crate::routing::{Resolver, Route};
use crate::util::memo::Memo;
use crate::util::task::Tasks;

/// How long a tag check may take while a cached copy could be served instead.
pub const CHECK_DEADLINE: Duration = Duration::from_secs(2);
/// How long a client that may be about to push waits to hear whether the upstream has a blob.
pub const PROBE_DEADLINE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(150);
/// Clients can name any number of registries.
const MAX_REMEMBERED_ENDPOINTS: usize = 1024;

/// The longest wait for a fetch to begin: one endpoint's time-out, and the last one's double.
pub fn client_time_limit(upstream_timeout: Duration) -> Duration {
    upstream_timeout * 5 / 2
}

/// The endpoints to ask for one repository, in order, and on whose behalf.
#[derive(Clone, Debug)]
pub struct UpstreamChain {
    pub routes: Vec<Route>,
    pub requester: Requester,
}

impl UpstreamChain {
    /// The chain's endpoints after `route`.
    pub fn after(&self, route: &Route) -> Self {
        let later = self.routes.iter().skip_while(|other| *other != route).skip(1);
        Self { routes: later.cloned().collect(), requester: self.requester.clone() }
    }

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
    /// A cached copy will do, so endpoints that are down are left alone.
    Check,
    /// "Not found" will do, so only endpoints that are likely to answer at once are asked.
    Probe,
}

pub struct Upstreams {
    routing: Arc<Watched<Resolver>>,
    dialer: Dialer,
    tasks: Tasks,
    logins: Logins,
    helpers: credentials::Helpers,
    health: Cache<Endpoint, Arc<Health>>,
    pub loops: Loops,
    /// How long an upstream may make no progress.
    pub timeout: Duration,
}

impl Upstreams {
    pub fn new(routing: Arc<Watched<Resolver>>, timeout: Duration, tasks: &Tasks) -> anyhow::Result<Self> {
        Ok(Self {
            routing,
            helpers: credentials::Helpers::default(),
            dialer: Dialer::new(Proxies::from_env()?, timeout),
            tasks: tasks.clone(),
            logins: Logins::default(),
            health: Cache::new(MAX_REMEMBERED_ENDPOINTS),
            loops: Loops::default(),
            timeout,
        })
    }

    pub fn client_time_limit(&self) -> Duration {
        client_time_limit(self.timeout)
    }

    /// For requests that no client has caused.
    pub fn own_requester(&self) -> Requester {
        Requester::new(self.loops.own_via())
    }

    pub fn client(self: &Arc<Self>, route: &Route, requester: &Requester) -> EndpointClient {
        let health = self.health.get_or_make(&route.endpoint, || Arc::new(Health::new(&route.endpoint)));
        EndpointClient {
            upstreams: self.clone(),
            route: route.clone(),
            requester: requester.clone(),
            health,
            time_limit: self.timeout,
            is_last_resort: false,
            access: Default::default(),
        }
    }

    /// Asks whether the chain's login, or else pullgate's own, may read `readable` now.
    pub async fn check_access(
        self: &Arc<Self>,
        chain: &UpstreamChain,
        need: Need,
        readable: &Readable,
    ) -> Result<(), Failures> {
        if let Some(login) = chain.requester.login_id() {
            chain.routes.iter().for_each(|route| self.logins.forget_token(route, login));
        }
        let check = |client: EndpointClient| async move { client.check_access(readable).await };
        self.first_success(chain, need, &readable.subject(), check).await.map(drop)
    }

    /// Whether any of the chain's endpoints has sent a reply lately.
    pub fn has_answered_within(&self, chain: &UpstreamChain, time: Duration) -> bool {
        chain
            .routes
            .iter()
            .filter_map(|route| self.health.get(&route.endpoint))
            .any(|it| it.answered_within(time))
    }

    /// Whether any of the chain's endpoints has shown a sign of life, even if only to a ping.
    pub fn has_had_contact_since(&self, chain: &UpstreamChain, since: Instant) -> bool {
        let mut known = chain.routes.iter().filter_map(|route| self.health.get(&route.endpoint));
        known.any(|health| health.has_had_contact_since(since))
    }

    /// Counts as wanting them, so that they are pinged until they are back.
    pub fn are_all_down(&self, chain: &UpstreamChain) -> bool {
        let is_down = |health: Arc<Health>| {
            health.note_wanted();
            health.down().is_some()
        };
        chain.routes.iter().all(|route| self.health.get(&route.endpoint).is_some_and(is_down))
    }
}
