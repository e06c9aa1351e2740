//! Fetches an image's config and later layers before the client asks for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;
use tokio::sync::Semaphore;

use super::blob::Intent;
use super::download::Downloads;
use super::manifest_cache::ManifestCache;
use super::mentions::Mentions;
use super::parts::ProxyOptions;
use super::parts::ProxyParts;
use super::recent::PULL_TIME;
use super::router::Router;
use crate::oci::{Digest, Manifest, Part, RemoteName};
use crate::proxy::download::DownloadSpec;
use crate::storage::disk::Store;
use crate::upstream::Requester;
use crate::upstream::UpstreamChain;
use crate::util::task::Tasks;

/// A quarter of an endpoint's connections, so that asked-for blobs never queue behind these.
const MAX_RUNNING: usize = 16;
const MAX_WAITING_IMAGES: usize = 256;
/// A blob is considered at most once in this time, so that hits stay cheap.
const RECONSIDER_AFTER: Duration = Duration::from_secs(5);
/// An image's config is a few kilobytes. An artifact's could be anything.
const MAX_CONFIG_BYTES: u64 = 1 << 20;

pub struct Prefetcher {
    store: Arc<Store>,
    downloads: Arc<Downloads>,
    router: Arc<Router>,
    cache: Arc<ManifestCache>,
    options: ProxyOptions,
    tasks: Tasks,
    mentions: Arc<Mentions>,
    running: Arc<Semaphore>,
    waiting: Arc<Semaphore>,
    considered: Cache<(RemoteName, Digest), Instant>,
    /// Started, and not asked for since.
    unclaimed: Cache<(RemoteName, Digest), ()>,
}

impl Prefetcher {
    pub(super) fn new(parts: &ProxyParts, mentions: &Arc<Mentions>) -> Self {
        Self {
            store: parts.store.clone(),
            downloads: parts.downloads.clone(),
            router: parts.router.clone(),
            cache: parts.cache.clone(),
            options: parts.options,
            tasks: parts.tasks.clone(),
            mentions: mentions.clone(),
            running: Arc::new(Semaphore::new(MAX_RUNNING)),
            waiting: Arc::new(Semaphore::new(MAX_WAITING_IMAGES)),
            considered: Cache::new(2048),
            unclaimed: Cache::new(2048),
        }
    }

    /// Whether the blob was fetched ahead of this request.
    pub fn claim(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.unclaimed.remove(&(name.clone(), digest.clone())).is_some()
    }

    pub(super) fn config_of(self: &Arc<Self>, chain: &UpstreamChain, name: &RemoteName, manifest: &Manifest) {
        let config = manifest
            .config
            .iter()
            .filter(|config| manifest.is_container_image() && config.size <= MAX_CONFIG_BYTES);
        self.start(name, &chain.requester, config.cloned().collect());
    }

    /// A client has asked for `layer`.
    pub fn layers_after(
        self: &Arc<Self>,
        name: &RemoteName,
        layer: &Digest,
        requester: &Requester,
        intent: Intent,
    ) {
        if !(intent.is_head || intent.is_partial) {
            self.start(
                name,
                requester,
                following_layers(layer, &self.cache.recently_served(name, PULL_TIME)),
            );
        }
    }

    fn start(self: &Arc<Self>, name: &RemoteName, requester: &Requester, mut parts: Vec<Part>) {
        if !self.options.prefetch {
            return;
        }
        // More than this could evict the image's own beginning before the client has read it.
        let mut room = self.store.space.cache_size() / 2;
        parts.retain(|part| {
            room = room.saturating_sub(part.size);
            let key = (name.clone(), part.digest.clone());
            let is_due = self.considered.get(&key).is_none_or(|when| when.elapsed() > RECONSIDER_AFTER);
            let is_wanted = room > 0 && !part.foreign && is_due;
            if is_wanted {
                self.considered.insert(key, Instant::now());
            }
            is_wanted
        });
        if !parts.is_empty()
            && let Ok(chain) = self.router.chain(name, requester)
            && let Ok(place) = self.waiting.clone().try_acquire_owned()
        {
            let (prefetcher, name) = (self.clone(), name.clone());
            self.tasks.spawn("prefetch", async move {
                prefetcher.start_in_order(chain, name, parts).await;
                drop(place);
            });
        }
    }

    async fn start_in_order(&self, chain: UpstreamChain, name: RemoteName, mut parts: Vec<Part>) {
        let key = name.clone();
        let lacking = self.store.run(move |store| {
            parts.retain(|part| !store.blobs.contains(&key, &part.digest));
            parts
        });
        for part in lacking.await {
            // The download starts only once it may run. Until then, a client that asks starts its own at once.
            let Ok(turn) = self.running.clone().acquire_owned().await else { return };
            let described_size = self.cache.described_size(&name, &part.digest);
            let spec = DownloadSpec::new(&name, &part.digest, chain.clone(), described_size);
            let Ok((download, joined)) = self.downloads.join(spec) else { return };
            if !joined {
                self.mentions.link_for_others(&name, &part.digest);
                self.unclaimed.insert((name.clone(), part.digest), ());
            }
            self.tasks.spawn("prefetch", async move {
                download.retired().await;
                drop(turn);
            });
        }
    }
}

/// The layers that follow `layer` in every image that has it. Where images share a base, it is not
/// yet known which is being pulled and which was only inspected.
fn following_layers(layer: &Digest, manifests: &[Arc<Manifest>]) -> Vec<Part> {
    let images = manifests.iter().filter(|manifest| manifest.is_container_image());
    let tails = images.filter_map(|image| {
        Some(&image.layers[image.layers.iter().position(|it| it.digest == *layer)? + 1..])
    });
    let common = tails.reduce(|common, tail| {
        &common[..common.iter().zip(tail).take_while(|(a, b)| a.digest == b.digest).count()]
    });
    common.unwrap_or_default().to_vec()
}
