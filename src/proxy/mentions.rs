//! Which repositories' images name each blob and child manifest. It finds the work for the `Linker`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::sync::mpsc;

use super::recent::PULL_TIME;
use crate::oci::{Digest, Manifest, Part, RemoteName};
use crate::routing::Permit;
use crate::upstream::Requester;
use crate::util::memo::Memo;

/// A manifest is looked into at most this often, so that hits stay cheap.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
pub const MAX_BATCHES: usize = 256;
/// More than any real image has, with all its platforms.
pub const MAX_PARTS: usize = 512;
const MAX_REPOSITORIES_PER_PART: usize = 64;

/// A part of an image that was lately served.
#[derive(Clone)]
pub struct Mention {
    pub name: RemoteName,
    pub part: Part,
    pub requester: Requester,
    pub at: Instant,
    /// It is downloaded even if no other repository has brought its bytes.
    pub is_required: bool,
}

pub struct Mentions {
    reviewed: Cache<(RemoteName, Digest, bool), Instant>,
    /// For content that arrives only after the manifest, as when a client pulls two images at once.
    by_digest: Cache<Digest, Arc<Mutex<Vec<Mention>>>>,
    linker: mpsc::Sender<Vec<Mention>>,
    /// With `--complete-images`, the size of the largest image that is completed.
    completion_limit: Option<u64>,
}

impl Mentions {
    pub(super) fn new(linker: mpsc::Sender<Vec<Mention>>, completion_limit: Option<u64>) -> Self {
        Self { reviewed: Cache::new(1024), by_digest: Cache::new(4096), linker, completion_limit }
    }

    pub fn completes_images(&self) -> bool {
        self.completion_limit.is_some()
    }

    pub(super) fn note(&self, mention: &Mention) {
        let mentions = self.by_digest.get_or_make(&mention.part.digest, Arc::default);
        let mut mentions = mentions.lock();
        mentions.retain(|other| other.name != mention.name && other.at.elapsed() < PULL_TIME);
        mentions.truncate(MAX_REPOSITORIES_PER_PART - 1);
        mentions.insert(0, mention.clone());
    }

    /// A client has been given `manifest`, or with `is_head` only its digest. Never waits.
    pub fn link_skipped_parts(
        &self,
        permit: &Permit,
        manifest: &Manifest,
        requester: &Requester,
        is_head: bool,
    ) {
        let may_complete = self.completion_limit.filter(|_| !is_head);
        let key = (permit.name().clone(), manifest.digest.clone(), may_complete.is_some());
        if self.reviewed.get(&key).is_none_or(|at| at.elapsed() > REVIEW_INTERVAL) {
            self.reviewed.insert(key, Instant::now());
            let size = manifest.blobs().fold(0_u64, |sum, part| sum.saturating_add(part.size));
            let is_required =
                manifest.is_container_image() && may_complete.is_some_and(|limit| size <= limit);
            self.link(
                mentions_in(manifest, permit, requester).map(|it| Mention { is_required, ..it }).collect(),
            );
        }
    }

    /// `digest` is being fetched for `name`. Other repositories' images may be waiting for it. Never waits.
    pub(super) fn link_for_others(&self, name: &RemoteName, digest: &Digest) {
        let Some(mentions) = self.by_digest.get(digest) else { return };
        let is_waiting = |other: &&Mention| other.name != *name && other.at.elapsed() < PULL_TIME;
        let others = mentions.lock().iter().filter(is_waiting).cloned().collect();
        self.link(others);
    }

    /// A batch that finds the queue full is dropped. The next pull of the image makes it again.
    fn link(&self, mentions: Vec<Mention>) {
        if !mentions.is_empty() {
            let _ = self.linker.try_send(mentions);
        }
    }
}

pub fn mentions_in(
    manifest: &Manifest,
    name: &RemoteName,
    requester: &Requester,
) -> impl Iterator<Item = Mention> {
    let parts = manifest.distinct_parts().map(|(part, _)| part).filter(|part| !part.foreign).take(MAX_PARTS);
    parts.map(|part| Mention {
        name: name.clone(),
        part,
        requester: requester.clone(),
        at: Instant::now(),
        is_required: false,
    })
}
