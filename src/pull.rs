//! Content from upstreams: from the cache if it is there and current, else from a tier or the upstream.

mod blob_head;
mod blobs;
mod context;
mod error;
mod flights;
mod held;
mod listings;
mod manifests;
mod pointers;
mod prefetch;
mod recent;
mod referrers;
mod router;
mod shared_cache;
mod skipped;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

pub use self::blobs::{Blob, BlobSource, Intent};
pub use self::context::{Call, Outcome, Trace};
pub use self::error::PullError;
pub use self::listings::merged;
pub use self::router::Router;
use crate::fill::{DownloadReport, Fills};
use crate::hosted::Forget;
use crate::oci::Digest;
use crate::resolve::Route;
use crate::store::Store;
use crate::upstream::Upstreams;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub tag_ttl: Duration,
    pub strict_tags: bool,
    pub prefetch: bool,
}

pub struct Proxy {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    fills: Arc<Fills>,
    router: Arc<Router>,
    options: Options,
    held: held::Held,
    manifest_fetches: flights::Flights<manifests::Wanted, manifests::Fetched>,
    size_probes: flights::Flights<Digest, (Option<u64>, Route)>,
    tag_lists: listings::TagLists,
    prefetcher: prefetch::Prefetcher,
    skipped: skipped::SkippedParts,
}

impl Proxy {
    pub fn new(
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        fills: Arc<Fills>,
        router: Arc<Router>,
        options: Options,
    ) -> Self {
        Self {
            held: held::Held::new(store.clone()),
            manifest_fetches: flights::Flights::default(),
            tag_lists: listings::TagLists::default(),
            prefetcher: prefetch::Prefetcher::default(),
            size_probes: flights::Flights::default(),
            skipped: skipped::SkippedParts::default(),
            store,
            upstreams,
            fills,
            router,
            options,
        }
    }

    pub fn downloads(&self) -> Vec<DownloadReport> {
        self.fills.report()
    }

    /// The cached manifests and tags, for removing some.
    pub fn cache(&self) -> &dyn Forget {
        &self.held
    }

    /// What HEADs have told clients that may be pushing.
    pub fn recent(&self) -> &recent::Recent {
        &self.held.recent
    }
}
