//! The tags that are waiting, and the former images that stand in for them, which must stay in the cache.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::config::Watched;
use crate::oci::{Digest, ImageName, Manifest, Reference};
use crate::policy::{PolicyFile, Standing, Waiting};
use crate::storage::disk::{Lease, Store};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// Of one image.
const MAX_MANIFESTS: usize = 256;

#[derive(Default)]
struct Review {
    /// Of the policy and of the record.
    versions: Option<(u64, u64)>,
    waiting: Arc<[Waiting]>,
    /// Keeps the former images' manifests from eviction.
    leases: Vec<Lease>,
}

pub struct StandIns {
    store: Arc<Store>,
    policy: Arc<Watched<PolicyFile>>,
    review: Arc<Mutex<Review>>,
    has_news: Notify,
}

impl StandIns {
    pub fn new(store: &Arc<Store>, policy: &Arc<Watched<PolicyFile>>) -> Self {
        Self { store: store.clone(), policy: policy.clone(), review: Arc::default(), has_news: Notify::new() }
    }

    /// A tag has begun to wait.
    pub(super) fn wake(&self) {
        self.has_news.notify_one();
    }

    pub(super) async fn until_next_review(&self) {
        sleep(SHORTEST_INTERVAL).await;
        let _ = timeout(LONGEST_INTERVAL, self.has_news.notified()).await;
    }

    /// Those that have waited longest come first. Also protects what has been cached of their former images since
    /// the last call.
    pub async fn review(&self) -> Arc<[Waiting]> {
        let (policy, review) = (self.policy.snapshot(), self.review.clone());
        self.store
            .run(move |store| {
                let mut review = review.lock();
                let versions = Some((policy.generation, store.policy_record.version()));
                if review.versions != versions {
                    (review.versions, review.waiting) = (versions, find_waiting(store, &policy).into());
                }
                review.leases = protect(store, &review.waiting);
                review.waiting.clone()
            })
            .await
    }
}

fn find_waiting(store: &Store, policy: &PolicyFile) -> Vec<Waiting> {
    let record = &store.policy_record;
    let standing = Standing { policy, records: &|name, digest| record.digest(name, digest) };
    let mut rules = HashMap::new();
    let waiting = |image: ImageName| {
        let Reference::Tag(tag) = &image.reference else { return None };
        let is_pinned = store.pins.image(&image).is_some();
        let rule = *rules.entry(image.name.clone()).or_insert_with(|| policy.rule_for(&image.name));
        standing.of(rule, &image.name, tag, &record.history(&image)).filter(|_| !is_pinned)
    };
    let doubtful = record.doubtful_tags(|digest| policy.denial_of_digest(digest).is_some());
    let mut found: Vec<_> = doubtful.into_iter().filter_map(waiting).collect();
    found.sort_by_cached_key(|it| (it.since, it.name.to_string(), it.tag.clone()));
    found
}

fn protect(store: &Store, waiting: &[Waiting]) -> Vec<Lease> {
    let (mut leases, mut blobs) = (Vec::new(), HashSet::new());
    let cached = |digest: &Digest| Manifest::parse(store.blobs.document(digest)?, digest.clone(), None).ok();
    for Waiting { former, .. } in waiting {
        let mut digests = Vec::from_iter(former.clone());
        for _ in 0..MAX_MANIFESTS {
            let Some(digest) = digests.pop() else { break };
            if let Some(manifest) = cached(&digest) {
                leases.extend(store.blobs.lease(&digest));
                digests.extend(manifest.children.iter().map(|child| child.digest.clone()));
                blobs.extend(manifest.blobs().map(|blob| blob.digest.clone()));
            }
        }
    }
    // The bucket evicts by the replicas' last use.
    blobs.iter().for_each(|blob| store.blobs.touch(blob));
    store.space.evict_last(blobs);
    leases
}
