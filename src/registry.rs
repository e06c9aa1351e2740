//! The registry that clients, peers and commands see.
//!
//! [`Reader`] resolves the name, checks the policy, and looks in hosted content before it asks the proxy.
//! [`writer::Writer`] takes pushes and deletes.

mod blobs;
mod for_peer;
mod history;
mod lists;
mod manifests;
mod operator;
#[cfg(test)]
mod tests;
pub mod writer;

use std::sync::Arc;

pub use self::for_peer::ForPeer;
use crate::config::Watched;
use crate::hosted::HostedStore;
use crate::oci::{Name, RemoteName};
use crate::proxy::download::Downloads;
use crate::proxy::{Options, Proxy, PullError, RequestContext, Router};
use crate::routing::{Asked, Caller, Resolver};
use crate::storage::disk::Store;
use crate::upstream::Upstreams;

pub struct Reader {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    pub hosted: Arc<dyn HostedStore>,
    pub router: Arc<Router>,
    pub proxy: Arc<Proxy>,
}

impl Reader {
    pub fn new(
        store: Arc<Store>,
        hosted: Arc<dyn HostedStore>,
        upstreams: Arc<Upstreams>,
        downloads: Arc<Downloads>,
        resolver: Arc<Watched<Resolver>>,
        options: Options,
        is_offline: bool,
    ) -> Self {
        let router = Arc::new(Router::new(resolver, upstreams.clone(), hosted.clone(), is_offline));
        let proxy =
            Arc::new(Proxy::new(store.clone(), upstreams.clone(), downloads, router.clone(), options));
        Self { store, upstreams, hosted, router, proxy }
    }

    /// Takes in what other replicas have written and removed.
    pub async fn catch_up(&self) {
        self.hosted.catch_up(self.proxy.cache()).await;
    }

    fn own_request(&self, caller: Caller, name: &RemoteName) -> RequestContext {
        let asked = Asked {
            name: Name::Plain(name.repository.clone()),
            namespace: Some(name.registry.clone()),
            host: None,
        };
        RequestContext::new(caller, asked, self.upstreams.loops.own_via())
    }

    /// The error for an offline miss that no pushed repository stands in for.
    async fn offline_miss(&self, name: RemoteName) -> PullError {
        let absence = match self.router.pushed_stand_ins(&name).is_empty() {
            true => self.hosted.confirm_absence().await,
            // For their sake the shared cache was not waited for, so it is not waited for now.
            false => self.hosted.check_outage(),
        };
        absence.map_or_else(PullError::from, |()| PullError::Offline(name))
    }
}
