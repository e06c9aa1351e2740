//! The registry that clients, peers and commands see.
//!
//! [`Reader`] resolves the name, checks the policy, and looks in hosted content before it asks the proxy.
//! [`writer::Writer`] takes pushes and deletes.

mod admission;
mod blobs;
pub mod builds;
mod for_peer;
mod history;
mod lists;
mod manifests;
mod operator;
mod private;
mod refusals;
mod rights;
#[cfg(test)]
mod tests;
pub mod transfers;
pub mod writer;

use std::sync::Arc;

use self::admission::Admission;
pub use self::admission::{Consequence, PolicyOptions};
use self::builds::Builds;
pub use self::for_peer::ForPeer;
pub use self::operator::Answer;
use self::private::AccessChecks;
pub use self::private::AccessOptions;
use self::refusals::RecentRefusals;
use self::transfers::Transfers;
use crate::config::Watched;
use crate::hosted::HostedStore;
use crate::oci::{Name, RemoteName};
use crate::proxy::{Proxy, ProxyOptions, PullError, RequestContext, Router};
use crate::routing::Resolver;
use crate::routing::{Caller, RequestedName};
use crate::storage::disk::Store;
use crate::tiers::Tiers;
use crate::upstream::Upstreams;
use crate::util::task::Tasks;

pub struct Reader {
    store: Arc<Store>,
    pub upstreams: Arc<Upstreams>,
    pub hosted: Arc<dyn HostedStore>,
    pub router: Arc<Router>,
    pub proxy: Proxy,
    pub admission: Arc<Admission>,
    pub transfers: Arc<Transfers>,
    /// `--docker-socket`
    pub builds: Option<Builds>,
    access_checks: Option<Arc<AccessChecks>>,
    refusals: RecentRefusals,
}

impl Reader {
    pub fn new(
        store: &Arc<Store>,
        hosted: Arc<dyn HostedStore>,
        tiers: Tiers,
        resolver: &Arc<Watched<Resolver>>,
        policy: PolicyOptions,
        options: ProxyOptions,
        tasks: &Tasks,
    ) -> anyhow::Result<Self> {
        let upstreams = Arc::new(Upstreams::new(resolver.clone(), options.upstream_timeout, tasks)?);
        let router =
            Arc::new(Router::new(resolver.clone(), upstreams.clone(), hosted.clone(), options.offline));
        let admission = Arc::new(Admission::new(store, tiers.clone(), policy));
        let proxy = Proxy::new(store, &upstreams, &router, tiers, options, tasks);
        let refusals = RecentRefusals::default();
        Ok(Self {
            store: store.clone(),
            upstreams,
            hosted,
            router,
            proxy,
            admission,
            transfers: Arc::default(),
            builds: None,
            access_checks: None,
            refusals,
        })
    }

    /// Lets clients read private repositories with their own logins.
    pub fn forward_credentials(&mut self, options: AccessOptions, tasks: &Tasks) -> anyhow::Result<()> {
        let checks = AccessChecks::new(&self.store, &self.router, &self.upstreams, options, tasks)?;
        self.access_checks = Some(Arc::new(checks));
        Ok(())
    }

    /// Takes in what other replicas have written and removed.
    pub async fn catch_up(&self) {
        self.hosted.catch_up(&*self.proxy.cache).await;
    }

    fn own_request(&self, caller: Caller, name: &RemoteName) -> RequestContext {
        let asked = RequestedName {
            name: Name::Plain(name.repository.clone()),
            namespace: Some(name.registry.clone()),
            host: None,
        };
        let requester = self.upstreams.own_requester();
        RequestContext { is_private: name.is_private, ..RequestContext::new(caller, asked, requester) }
    }

    /// The error for an offline miss that no pushed repository stands in for.
    async fn offline_miss(&self, name: RemoteName) -> PullError {
        let absence = match self.router.pushed_equivalents(&name).is_empty() {
            true => self.hosted.confirm_absence().await,
            // For their sake the shared cache was not waited for, so it is not waited for now.
            false => self.hosted.check_outage(),
        };
        absence.map_or_else(PullError::from, |()| PullError::Offline(name))
    }
}
