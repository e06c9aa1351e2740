//! Content from upstreams: from the cache if it is there and current, else from a tier or the upstream.

mod blob;
mod blob_head;
mod blobs;
mod context;
pub mod download;
mod error;
mod linker;
mod manifest_cache;
mod manifests;
mod mentions;
mod parts;
mod prefetch;
mod recent;
mod referrers;
mod router;
mod shared_cache;
pub mod single_flight;
mod tag_lists;
mod tags;
mod waiting;

use std::sync::Arc;

pub use self::blob::{Blob, BlobSource, Intent};
use self::blob_head::BlobHeads;
use self::blobs::Blobs;
pub use self::context::{Guard, Offer, Outcome, RequestContext, Trace};
use self::download::Downloads;
pub use self::error::{Denial, PullError};
use self::linker::Linker;
use self::manifest_cache::ManifestCache;
use self::manifests::Manifests;
use self::mentions::{MAX_BATCHES, Mentions};
pub use self::parts::ProxyOptions;
use self::parts::ProxyParts;
use self::prefetch::Prefetcher;
pub use self::router::Router;
use self::shared_cache::SharedReads;
use self::tag_lists::TagLists;
pub use self::tag_lists::merged;
use self::tags::Tags;
use crate::oci::{Manifest, MutableRef, Reference};
use crate::routing::Permit;
use crate::storage::disk::Store;
use crate::tiers::Tiers;
use crate::upstream::Upstreams;
use crate::util::task::Tasks;

/// Puts the components together. Each owns its state, and uses only those listed before it.
pub struct Proxy {
    pub cache: Arc<ManifestCache>,
    pub shared: Arc<SharedReads>,
    pub mentions: Arc<Mentions>,
    pub prefetcher: Arc<Prefetcher>,
    pub manifests: Arc<Manifests>,
    pub tags: Arc<Tags>,
    pub tag_lists: Arc<TagLists>,
    pub blobs: Blobs,
    pub blob_heads: BlobHeads,
}

impl Proxy {
    pub fn new(
        store: &Arc<Store>,
        upstreams: &Arc<Upstreams>,
        router: &Arc<Router>,
        tiers: Tiers,
        options: ProxyOptions,
        tasks: &Tasks,
    ) -> Self {
        let downloads = Downloads::new(store.clone(), upstreams.clone(), tiers, options.downloads, tasks);
        let parts = &ProxyParts {
            store: store.clone(),
            upstreams: upstreams.clone(),
            downloads: Arc::new(downloads),
            router: router.clone(),
            cache: Arc::new(ManifestCache::new(store.clone())),
            options,
            tasks: tasks.clone(),
        };
        let (to_linker, batches) = tokio::sync::mpsc::channel(MAX_BATCHES);
        // A larger image could evict its own beginning.
        let completion_limit = options.complete_images.then(|| store.space.cache_size() / 2);
        let (shared, mentions) =
            (Arc::new(SharedReads::new(parts)), Arc::new(Mentions::new(to_linker, completion_limit)));
        let prefetcher = Arc::new(Prefetcher::new(parts, &mentions));
        let manifests = Arc::new(Manifests::new(parts, &shared, &mentions, &prefetcher));
        let tags = Arc::new(Tags::new(parts, &shared, &manifests));
        parts
            .tasks
            .spawn("linker", Arc::new(Linker::new(parts, &shared, &mentions, &manifests)).run(batches));
        Self {
            cache: parts.cache.clone(),
            tag_lists: Arc::new(TagLists::new(parts, &shared, &tags)),
            blobs: Blobs::new(parts, &mentions, &prefetcher),
            blob_heads: BlobHeads::new(parts),
            shared,
            mentions,
            prefetcher,
            manifests,
            tags,
        }
    }

    /// `is_probe` says that the client may be about to push, and must not wait for a silent upstream.
    pub async fn manifest(
        &self,
        request: &mut RequestContext,
        permit: &Permit,
        reference: &Reference,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        match reference {
            Reference::Digest(digest) => self.manifests.by_digest(request, permit, digest, is_probe).await,
            Reference::Tag(tag) => {
                self.tags.current(request, permit, MutableRef::Tag(tag.clone()), is_probe).await
            }
        }
    }
}
