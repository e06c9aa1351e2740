//! Content from upstreams: from the cache if it is there and current, else from a tier or the upstream.

mod blob_head;
mod blobs;
mod context;
pub mod download;
mod error;
mod manifest_cache;
mod manifests;
mod prefetch;
mod recent;
mod referrers;
mod router;
mod shared_cache;
mod single_flight;
mod skipped;
mod tag_lists;
mod tags;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

pub use self::blobs::{Blob, BlobSource, Intent};
pub use self::context::{Outcome, RequestContext, Trace};
pub use self::error::PullError;
pub use self::router::Router;
pub use self::tag_lists::merged;
use crate::hosted::Forget;
use crate::oci::Digest;
use crate::proxy::download::{DownloadReport, Downloads};
use crate::routing::Route;
use crate::storage::disk::Store;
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
    downloads: Arc<Downloads>,
    router: Arc<Router>,
    options: Options,
    cache: manifest_cache::ManifestCache,
    manifest_fetches: single_flight::SingleFlight<manifests::Wanted, manifests::Fetched>,
    size_probes: single_flight::SingleFlight<Digest, (Option<u64>, Route)>,
    tag_lists: tag_lists::TagLists,
    prefetcher: prefetch::Prefetcher,
    skipped: skipped::SkippedParts,
}

impl Proxy {
    pub fn new(
        store: Arc<Store>,
        upstreams: Arc<Upstreams>,
        downloads: Arc<Downloads>,
        router: Arc<Router>,
        options: Options,
    ) -> Self {
        Self {
            cache: manifest_cache::ManifestCache::new(store.clone()),
            manifest_fetches: single_flight::SingleFlight::default(),
            tag_lists: tag_lists::TagLists::default(),
            prefetcher: prefetch::Prefetcher::default(),
            size_probes: single_flight::SingleFlight::default(),
            skipped: skipped::SkippedParts::default(),
            store,
            upstreams,
            downloads,
            router,
            options,
        }
    }

    pub fn downloads(&self) -> Vec<DownloadReport> {
        self.downloads.report()
    }

    /// The cached manifests and tags, for removing some.
    pub fn cache(&self) -> &dyn Forget {
        &self.cache
    }

    /// What HEADs have told clients that may be pushing.
    pub fn recent(&self) -> &recent::Recent {
        &self.cache.recent
    }
}
