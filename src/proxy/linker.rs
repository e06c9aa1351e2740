//! Completes an image whose client skips what it already has from another repository.
//!
//! Those bytes are cached, but not for this repository, so the image could not be pulled in an outage. They are
//! fetched for it as if the client had asked: confirmed by the endpoint that supplied them, or else downloaded.
//! With `--complete-images`, so are the layers that the client had from elsewhere, which are not cached at all.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashSet;
use futures_util::future::join_all;
use quick_cache::sync::Cache;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use super::PullError;
use super::download::Downloads;
use super::manifest_cache::ManifestCache;
use super::manifests::Manifests;
use super::mentions::Mentions;
use super::mentions::{MAX_BATCHES, MAX_PARTS, Mention, mentions_in};
use super::parts::ProxyParts;
use super::recent::PULL_TIME;
use super::router::Router;
use super::shared_cache::SharedReads;
use crate::oci::{Digest, Manifest, Part, RemoteName};
use crate::proxy::download::DownloadSpec;
use crate::storage::disk::Store;
use crate::upstream::Upstreams;
use crate::upstream::{Cause, Failure, Failures};
use crate::util::task::Tasks;

/// Requests to a bucket cost money.
const SHARED_CACHE_INTERVAL: Duration = Duration::from_secs(60);
/// Time for the client to ask for the part itself, and for other replicas to write what they have fetched.
const SHARED_CACHE_DELAY: Duration = Duration::from_secs(2);
/// Time for the client to ask for the layers that it needs, so that those come first.
const COMPLETION_DELAY: Duration = Duration::from_secs(2);
const MAX_CONCURRENT_FETCHES: usize = 8;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_TURN: Duration = Duration::from_secs(1);
const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(10), Duration::from_secs(60)];

pub struct Linker {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    downloads: Arc<Downloads>,
    router: Arc<Router>,
    cache: Arc<ManifestCache>,
    tasks: Tasks,
    shared: Arc<SharedReads>,
    mentions: Arc<Mentions>,
    manifests: Arc<Manifests>,
    /// For a part that the upstream refuses or the disk does not save: when it was last asked for, and the wait.
    backoff: Cache<(RemoteName, Digest), (Instant, Duration)>,
    asked_shared_cache: Cache<(RemoteName, Digest), Instant>,
    /// Parts for which a task is already waiting on a download.
    awaited: DashSet<(RemoteName, Digest)>,
    batches: Arc<Semaphore>,
    retries: Semaphore,
    fetches: Semaphore,
}

impl Linker {
    pub(super) fn new(
        parts: &ProxyParts,
        shared: &Arc<SharedReads>,
        mentions: &Arc<Mentions>,
        manifests: &Arc<Manifests>,
    ) -> Self {
        Self {
            store: parts.store.clone(),
            upstreams: parts.upstreams.clone(),
            downloads: parts.downloads.clone(),
            router: parts.router.clone(),
            cache: parts.cache.clone(),
            tasks: parts.tasks.clone(),
            shared: shared.clone(),
            mentions: mentions.clone(),
            manifests: manifests.clone(),
            backoff: Cache::new(4096),
            asked_shared_cache: Cache::new(4096),
            awaited: DashSet::new(),
            batches: Arc::new(Semaphore::new(MAX_BATCHES)),
            retries: Semaphore::new(MAX_BATCHES),
            fetches: Semaphore::new(MAX_CONCURRENT_FETCHES),
        }
    }

    /// Starts on each batch that [`Mentions`] hands over, for ever.
    pub(super) async fn run(self: Arc<Self>, mut batches: mpsc::Receiver<Vec<Mention>>) {
        while let Some(mentions) = batches.recv().await {
            self.link_in_background(mentions);
        }
    }

    fn link_in_background(self: &Arc<Self>, mentions: Vec<Mention>) {
        if let Ok(place) = self.batches.clone().try_acquire_owned() {
            let linker = self.clone();
            self.tasks.spawn("linking", async move {
                let mut failed = linker.complete(mentions).await;
                drop(place);
                let Ok(_place) = linker.retries.try_acquire() else { return };
                for pause in RETRY_PAUSES {
                    if !failed.is_empty() {
                        sleep(pause).await;
                        failed = linker.complete(failed).await;
                    }
                }
            });
        }
    }

    /// Links each part whose bytes are here, and in turn the parts of each child. Returns those worth another try.
    async fn complete(&self, mut mentions: Vec<Mention>) -> Vec<Mention> {
        let (mut failed, mut budget) = (Vec::new(), MAX_PARTS);
        while !mentions.is_empty() {
            mentions.truncate(budget);
            budget -= mentions.len();
            // Noted first, so that a download which begins after the look finds it.
            mentions.iter().for_each(|mention| self.mentions.note(mention));
            let link = async |mention: Mention| (self.link_if_stored(&mention).await, mention);
            for (result, mention) in join_all(mentions.split_off(0).into_iter().map(link)).await {
                match result {
                    Ok(Some(child)) => {
                        mentions.extend(mentions_in(&child, &mention.name, &mention.requester))
                    }
                    Ok(None) => {}
                    Err(error) if error.is_absence() => {}
                    Err(_) => failed.push(mention),
                }
            }
        }
        failed
    }

    /// Returns the part, if it is a manifest that the repository now has.
    async fn link_if_stored(&self, mention: &Mention) -> Result<Option<Arc<Manifest>>, PullError> {
        let Mention { name, part: Part { digest, is_manifest, .. }, .. } = mention;
        let key = (name.clone(), digest.clone());
        if self.downloads.is_running(digest) {
            if !self.awaited.insert(key.clone()) {
                return Ok(None);
            }
            self.downloads.wait_for_all(digest).await;
            self.awaited.remove(&key);
        }
        // Finding it counts as a use, so the parts of an image are evicted together.
        let own = key.clone();
        let look = self.store.run(move |store| {
            store.blobs.find(&own.1).map(|found| found.map(|blob| store.blobs.serves(&own.0, &own.1, &blob)))
        });
        match look.await {
            Ok(Some(true)) => {
                self.backoff.remove(&key);
                return Ok(if *is_manifest { self.cache.manifest(name, digest).await } else { None });
            }
            Ok(Some(false)) => {}
            Ok(None) if mention.is_required => sleep(COMPLETION_DELAY).await,
            Ok(None) if self.is_shared_for_others(name, digest).await => {}
            _ => return Ok(None),
        }
        let backoff = self.backoff.get(&key);
        match backoff.map(|(at, wait)| wait.saturating_sub(at.elapsed())) {
            Some(left) if left > MIN_BACKOFF => return Ok(None),
            Some(left) => sleep(left).await,
            None => {}
        }
        // Set first, because this fetch links for other repositories, whose fetches would link for this one.
        let wait = backoff.map_or(MIN_BACKOFF, |(_, wait)| (2 * wait).min(PULL_TIME));
        self.backoff.insert(key.clone(), (Instant::now(), wait));
        let turn = self.fetches.acquire().await;
        let mut fetch = pin!(self.fetch_part(mention));
        // A long download must not hold up the confirmations behind it.
        let quick = timeout(MAX_TURN, &mut fetch).await;
        drop(turn);
        let result = match quick {
            Ok(result) => result,
            Err(_) => fetch.await,
        };
        // An outage has its own retries, and must not delay the link once it is over.
        if result.as_ref().is_err_and(|error| !error.is_absence()) {
            self.backoff.remove(&key);
        }
        result
    }

    /// The client may have had the bytes from another replica.
    async fn is_shared_for_others(&self, name: &RemoteName, digest: &Digest) -> bool {
        let (Some(cache), key) = (self.shared.tier(), (name.clone(), digest.clone())) else { return false };
        if self.asked_shared_cache.get(&key).is_some_and(|at| at.elapsed() < SHARED_CACHE_INTERVAL) {
            return false;
        }
        self.asked_shared_cache.insert(key.clone(), Instant::now());
        sleep(SHARED_CACHE_DELAY).await;
        let is_there = cache.has_only_for_others(name, digest).await;
        if is_there {
            // So that a retry asks again.
            self.asked_shared_cache.remove(&key);
        }
        is_there
    }

    async fn fetch_part(&self, mention: &Mention) -> Result<Option<Arc<Manifest>>, PullError> {
        let Mention { name, part: Part { digest, is_manifest, .. }, requester, .. } = mention;
        let chain = self.router.chain(name, requester)?;
        if self.upstreams.are_all_down(&chain) {
            return Err(Failures::from(Failure::new(Cause::Broken, name, "its endpoints are down")).into());
        }
        if *is_manifest {
            return Ok(Some(self.manifests.fetch(&chain, name, digest)?.answer().await?.manifest));
        }
        let spec = DownloadSpec::new(name, digest, chain, self.cache.described_size(name, digest));
        let (download, _) = self.downloads.join(spec).map_err(|_| PullError::Busy)?;
        Ok(download.outcome().await.map(|()| None)?)
    }
}
