//! What to do for a read: serve what is held, check it, or fetch it.

mod blob_head;
mod blobs;
mod flights;
mod for_peer;
mod held;
mod history;
mod kept;
mod listings;
mod manifests;
mod operator;
mod pointers;
mod prefetch;
mod pushed;
mod recent;
mod referrers;
mod shared_cache;
mod skipped;
mod waiting;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

pub use self::blobs::{Blob, BlobSource, Intent};
pub use self::for_peer::ForPeer;
use crate::config::Watched;
use crate::fill::{DownloadReport, Fills};
use crate::hosted::HostedStore;
use crate::oci::{Digest, Host, Invalid, RemoteName, Repository};
use crate::resolve::{Asked, Facts, Remote, Resolver, Route, Target, Unroutable};
use crate::store::{StorageError, Store};
use crate::tiers::Source;
use crate::upstream::{Failures, Plan, Upstreams};

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub tag_ttl: Duration,
    pub strict_tags: bool,
    pub offline: bool,
    pub prefetch: bool,
}

/// One client request: what it asks, and then how it was answered.
#[derive(Debug)]
pub struct Call {
    pub asked: Asked,
    /// For requests made on its behalf.
    pub via: HeaderValue,
    /// When the client must have its headers, once it has had to wait.
    pub headers_due: Option<tokio::time::Instant>,
    pub trace: Trace,
}

impl Call {
    pub fn new(asked: Asked, via: HeaderValue) -> Self {
        Self { asked, via, headers_due: None, trace: Trace::default() }
    }
}

#[derive(Debug, Default)]
pub struct Trace {
    pub target: Option<Target>,
    pub outcome: Option<Outcome>,
    /// Who answered, if anyone was asked.
    pub source: Option<Source>,
    /// Why a stale copy was served.
    pub trouble: Option<String>,
    /// This is the first request for a blob that was fetched ahead of it.
    pub was_prefetched: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Hit,
    Miss,
    /// A miss that shared a fetch already under way.
    Collapsed,
    /// Held, and confirmed by the upstream.
    Revalidated,
    /// Held, and the upstream did not confirm it.
    Stale,
    /// Pushed to this registry. Stays last.
    Local,
}

impl Outcome {
    pub const COUNT: usize = Self::Local as usize + 1;

    fn of_fetch(joined: bool) -> Self {
        if joined { Self::Collapsed } else { Self::Miss }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error(transparent)]
    Name(#[from] Invalid),
    #[error(transparent)]
    Unroutable(#[from] Unroutable),
    #[error("{0}")]
    Unknown(String),
    #[error("nothing has been pushed to {0}")]
    UnknownRepository(Repository),
    #[error("pullgate is offline, and does not hold this from {0}")]
    Offline(RemoteName),
    #[error("no endpoint could supply it: {0}")]
    Upstream(#[from] Failures),
    #[error("too many fetches are in progress; try again shortly")]
    Busy,
    #[error(transparent)]
    Storage(#[from] StorageError),
}

impl From<io::Error> for PullError {
    fn from(error: io::Error) -> Self {
        Self::Storage(error.into())
    }
}

pub struct Puller {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    fills: Arc<Fills>,
    resolver: Arc<Watched<Resolver>>,
    policy: Policy,
    held: held::Held,
    pub hosted: Arc<dyn HostedStore>,
    /// The registries that running commands name.
    named: parking_lot::Mutex<Vec<Host>>,
    manifest_fetches: flights::Flights<manifests::Wanted, manifests::Fetched>,
    size_probes: flights::Flights<Digest, (Option<u64>, Route)>,
    tag_lists: listings::TagLists,
    prefetcher: prefetch::Prefetcher,
    skipped: skipped::SkippedParts,
}

impl Facts for Puller {
    fn is_pushed(&self, repository: &Repository) -> bool {
        self.hosted.has_repository(repository)
    }

    fn is_this_process(&self, endpoint: &crate::config::Endpoint) -> bool {
        self.upstreams.loops.is_this_process(endpoint)
    }

    fn is_named(&self, registry: &Host) -> bool {
        self.named.lock().contains(registry)
    }
}

impl Puller {
    pub fn new(
        store: Arc<Store>,
        hosted: Arc<dyn HostedStore>,
        upstreams: Arc<Upstreams>,
        fills: Arc<Fills>,
        resolver: Arc<Watched<Resolver>>,
        policy: Policy,
    ) -> Self {
        Self {
            held: held::Held::new(store.clone()),
            named: Default::default(),
            manifest_fetches: flights::Flights::default(),
            tag_lists: listings::TagLists::default(),
            prefetcher: prefetch::Prefetcher::default(),
            size_probes: flights::Flights::default(),
            skipped: skipped::SkippedParts::default(),
            hosted,
            store,
            upstreams,
            fills,
            resolver,
            policy,
        }
    }

    pub fn resolve(&self, call: &mut Call) -> Result<Target, Invalid> {
        let target = self.resolver.get().resolve(&call.asked, self)?;
        call.trace.target = Some(target.clone());
        Ok(target)
    }

    /// The pushed repository that answers for what `repository` lacks.
    pub fn fallback_for(&self, asked: &Asked, repository: &Repository) -> Option<Repository> {
        self.resolver.get().unprefixed(asked, self).filter(|other| other != repository)
    }

    /// A pushed repository that this name could be mistaken for.
    pub fn pushed_namesake(&self, name: &RemoteName) -> Option<Repository> {
        self.pushed_stand_ins(name).into_iter().next()
    }

    pub fn is_known_as(&self, host: &Host) -> bool {
        self.resolver.get().is_known_as(host)
    }

    pub fn downloads(&self) -> Vec<DownloadReport> {
        self.fills.report()
    }

    /// The upstream repository that the name would mean had nothing been pushed to it.
    pub fn remote_behind(&self, asked: &Asked) -> Option<Remote> {
        match self.resolver.get().resolve_ignoring_pushes(asked, self) {
            Ok(Target::Remote(remote)) if self.admit(&remote.name).is_ok() => Some(remote),
            _ => None,
        }
    }

    /// Finds out whether a listed registry's first endpoint leads back to this process.
    pub async fn look_for_loop(&self, name: &RemoteName, via: &HeaderValue) {
        if let Ok(plan) = self.plan(name, via)
            && self.resolver.get().registries.mirrors.contains_key(&name.registry)
            && !name.registry.is_docker_hub()
            && let Some(first) = plan.routes.first()
        {
            self.upstreams.visit(first, via).ping().await;
        }
    }

    /// Offline, nothing is dialled anyway, and whatever is held may be served.
    fn admit(&self, name: &RemoteName) -> Result<(), Unroutable> {
        let resolver = self.resolver.get();
        resolver.permit(name)?;
        if self.policy.offline { Ok(()) } else { resolver.admit(&name.registry) }
    }

    fn plan(&self, name: &RemoteName, via: &HeaderValue) -> Result<Plan, PullError> {
        if self.policy.offline {
            return Err(PullError::Offline(name.clone()));
        }
        Ok(Plan { routes: self.resolver.get().routes(name, self)?, via: via.clone() })
    }
}
