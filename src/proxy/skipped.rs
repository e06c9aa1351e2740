//! Completes an image whose client skips what it already has from another repository.
//!
//! Those bytes are cached, but not for this repository, so the image could not be pulled in an outage. They are
//! fetched for it as if the client had asked: confirmed by the endpoint that supplied them, or else downloaded.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashSet;
use futures_util::future::join_all;
use http::HeaderValue;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::prefetch::PULL_TIME;
use super::{Proxy, PullError};
use crate::oci::{Digest, Manifest, Part, RemoteName};
use crate::proxy::download::Order;
use crate::routing::Permit;
use crate::upstream::{Cause, Failure, Failures};
use crate::util::memo::Memo;
use crate::util::task::spawn;

/// A manifest is looked into at most this often, so that hits stay cheap.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
/// Requests to a bucket cost money.
const SHARED_CACHE_INTERVAL: Duration = Duration::from_secs(60);
/// Time for the client to ask for the part itself, and for other replicas to write what they have fetched.
const SHARED_CACHE_DELAY: Duration = Duration::from_secs(2);
const MAX_REVIEWS: usize = 256;
const MAX_CONCURRENT_FETCHES: usize = 8;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_TURN: Duration = Duration::from_secs(1);
/// More than any real image has, with all its platforms.
const MAX_PARTS: usize = 512;
const MAX_REPOSITORIES_PER_PART: usize = 64;
const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(10), Duration::from_secs(60)];

/// A part of an image that was lately served.
#[derive(Clone)]
struct Mention {
    name: RemoteName,
    part: Part,
    via: HeaderValue,
    at: Instant,
}

pub struct SkippedParts {
    reviewed: Cache<(RemoteName, Digest), Instant>,
    /// For content that arrives only after the manifest, as when a client pulls two images at once.
    mentions: Cache<Digest, Arc<Mutex<Vec<Mention>>>>,
    /// For a part that the upstream refuses or the disk does not save: when it was last asked for, and the wait.
    backoff: Cache<(RemoteName, Digest), (Instant, Duration)>,
    asked_shared_cache: Cache<(RemoteName, Digest), Instant>,
    /// Parts for which a task is already waiting on a download.
    awaited: DashSet<(RemoteName, Digest)>,
    tasks: Arc<Semaphore>,
    retries: Semaphore,
    fetches: Semaphore,
}

impl Default for SkippedParts {
    fn default() -> Self {
        Self {
            reviewed: Cache::new(1024),
            mentions: Cache::new(4096),
            backoff: Cache::new(4096),
            tasks: Arc::new(Semaphore::new(MAX_REVIEWS)),
            asked_shared_cache: Cache::new(4096),
            awaited: DashSet::new(),
            retries: Semaphore::new(MAX_REVIEWS),
            fetches: Semaphore::new(MAX_CONCURRENT_FETCHES),
        }
    }
}

impl SkippedParts {
    fn note(&self, mention: &Mention) {
        let mentions = self.mentions.get_or_make(&mention.part.digest, Arc::default);
        let mut mentions = mentions.lock();
        mentions.retain(|other| other.name != mention.name && other.at.elapsed() < PULL_TIME);
        mentions.truncate(MAX_REPOSITORIES_PER_PART - 1);
        mentions.insert(0, mention.clone());
    }
}

impl Proxy {
    /// A client has been given `manifest`. Never waits.
    pub fn link_skipped_parts(
        self: &Arc<Self>,
        permit: &Permit,
        manifest: &Arc<Manifest>,
        via: &HeaderValue,
    ) {
        let name = permit.name();
        let key = (name.clone(), manifest.digest.clone());
        if !self.router.is_offline
            && self.skipped.reviewed.get(&key).is_none_or(|at| at.elapsed() > REVIEW_INTERVAL)
        {
            self.skipped.reviewed.insert(key, Instant::now());
            self.complete_in_background(mentions_in(manifest, name, via).collect());
        }
    }

    /// `digest` is being fetched for `name`. Other repositories' images may be waiting for it. Never waits.
    pub(super) fn link_for_others(self: &Arc<Self>, name: &RemoteName, digest: &Digest) {
        let Some(mentions) = self.skipped.mentions.get(digest) else { return };
        let is_waiting = |other: &&Mention| other.name != *name && other.at.elapsed() < PULL_TIME;
        let others = mentions.lock().iter().filter(is_waiting).cloned().collect();
        self.complete_in_background(others);
    }

    fn complete_in_background(self: &Arc<Self>, mentions: Vec<Mention>) {
        if !mentions.is_empty()
            && let Ok(place) = self.skipped.tasks.clone().try_acquire_owned()
        {
            let proxy = self.clone();
            spawn("linking", async move {
                let mut failed = proxy.complete(mentions).await;
                drop(place);
                let Ok(_place) = proxy.skipped.retries.try_acquire() else { return };
                for pause in RETRY_PAUSES {
                    if !failed.is_empty() {
                        sleep(pause).await;
                        failed = proxy.complete(failed).await;
                    }
                }
            });
        }
    }

    /// Links each part whose bytes are here, and in turn the parts of each child. Returns those worth another try.
    async fn complete(self: &Arc<Self>, mut mentions: Vec<Mention>) -> Vec<Mention> {
        let (mut failed, mut budget) = (Vec::new(), MAX_PARTS);
        while !mentions.is_empty() {
            mentions.truncate(budget);
            budget -= mentions.len();
            // Noted first, so that a download which begins after the look finds it.
            mentions.iter().for_each(|mention| self.skipped.note(mention));
            let link = async |mention: Mention| (self.link_if_stored(&mention).await, mention);
            for (result, mention) in join_all(mentions.split_off(0).into_iter().map(link)).await {
                match result {
                    Ok(Some(child)) => mentions.extend(mentions_in(&child, &mention.name, &mention.via)),
                    Ok(None) => {}
                    Err(error) if error.is_absence() => {}
                    Err(_) => failed.push(mention),
                }
            }
        }
        failed
    }

    /// Returns the part, if it is a manifest that the repository now has.
    async fn link_if_stored(self: &Arc<Self>, mention: &Mention) -> Result<Option<Arc<Manifest>>, PullError> {
        let Mention { name, part: Part { digest, is_manifest, .. }, .. } = mention;
        let key = (name.clone(), digest.clone());
        if self.downloads.is_running(digest) {
            if !self.skipped.awaited.insert(key.clone()) {
                return Ok(None);
            }
            self.downloads.wait_for_all(digest).await;
            self.skipped.awaited.remove(&key);
        }
        // Finding it counts as a use, so the parts of an image are evicted together.
        let own = key.clone();
        let look = self.store.run(move |store| {
            store.blobs.find(&own.1).map(|found| found.map(|blob| store.blobs.serves(&own.0, &own.1, &blob)))
        });
        match look.await {
            Ok(Some(true)) => {
                self.skipped.backoff.remove(&key);
                return Ok(if *is_manifest { self.cache.manifest(name, digest).await } else { None });
            }
            Ok(Some(false)) => {}
            Ok(None) if self.is_shared_for_others(name, digest).await => {}
            _ => return Ok(None),
        }
        let backoff = self.skipped.backoff.get(&key);
        match backoff.map(|(at, wait)| wait.saturating_sub(at.elapsed())) {
            Some(left) if left > MIN_BACKOFF => return Ok(None),
            Some(left) => sleep(left).await,
            None => {}
        }
        // Set first, because this fetch links for other repositories, whose fetches would link for this one.
        let wait = backoff.map_or(MIN_BACKOFF, |(_, wait)| (2 * wait).min(PULL_TIME));
        self.skipped.backoff.insert(key.clone(), (Instant::now(), wait));
        let turn = self.skipped.fetches.acquire().await;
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
            self.skipped.backoff.remove(&key);
        }
        result
    }

    /// The client may have had the bytes from another replica.
    async fn is_shared_for_others(&self, name: &RemoteName, digest: &Digest) -> bool {
        let (Some(cache), key) = (self.shared_cache(), (name.clone(), digest.clone())) else { return false };
        if self.skipped.asked_shared_cache.get(&key).is_some_and(|at| at.elapsed() < SHARED_CACHE_INTERVAL) {
            return false;
        }
        self.skipped.asked_shared_cache.insert(key.clone(), Instant::now());
        sleep(SHARED_CACHE_DELAY).await;
        let is_there = cache.has_only_for_others(name, digest).await;
        if is_there {
            // So that a retry asks again.
            self.skipped.asked_shared_cache.remove(&key);
        }
        is_there
    }

    async fn fetch_part(self: &Arc<Self>, mention: &Mention) -> Result<Option<Arc<Manifest>>, PullError> {
        let Mention { name, part: Part { digest, is_manifest, .. }, via, .. } = mention;
        let chain = self.router.chain(name, via)?;
        if self.upstreams.are_all_down(&chain) {
            return Err(Failures::from(Failure::new(Cause::Broken, name, "its endpoints are down")).into());
        }
        if *is_manifest {
            return Ok(Some(self.fetch_manifest(&chain, name, digest)?.answer().await?.manifest));
        }
        let order = Order::new(name, digest, chain, self.described_size(name, digest));
        let (download, _) = self.downloads.join(order).map_err(|_| PullError::Busy)?;
        Ok(download.outcome().await.map(|()| None)?)
    }
}

fn mentions_in(manifest: &Manifest, name: &RemoteName, via: &HeaderValue) -> impl Iterator<Item = Mention> {
    let parts = manifest.distinct_parts().map(|(part, _)| part).filter(|part| !part.foreign).take(MAX_PARTS);
    parts.map(|part| Mention { name: name.clone(), part, via: via.clone(), at: Instant::now() })
}
