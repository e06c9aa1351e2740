//! What clients have lately been told about each repository.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::oci::{Digest, Manifest, RemoteName};
use crate::util::memo::Memo;

/// A client that has had a manifest for longer than this is not pulling its image.
pub const PULL_TIME: Duration = Duration::from_secs(600);
const MAX_REPOSITORIES: usize = 1024;
const MAX_MANIFESTS_PER_REPOSITORY: usize = 32;
const MAX_BLOBS: usize = 4096;
/// Long enough for the layers of one push.
const DENIAL_MEMORY: Duration = Duration::from_secs(30);
/// Long enough for a refused push to be tried again. After it, HEAD agrees with GET once more.
const WITHDRAWAL_MEMORY: Duration = Duration::from_secs(300);

type Served = Arc<Mutex<VecDeque<(Digest, Instant)>>>;

pub struct Recent {
    served: Cache<RemoteName, Served>,
    /// Content that a push relied on and that could not be had.
    withdrawn: Cache<(RemoteName, Digest), Instant>,
    /// Blobs that a HEAD found upstream, and that a push may therefore leave out.
    reported: Cache<(RemoteName, Digest), ()>,
    /// Repositories that the upstream denied to such a HEAD, as Docker Hub does for names that it does not know.
    denied: Cache<RemoteName, Instant>,
}

impl Default for Recent {
    fn default() -> Self {
        Self {
            served: Cache::new(MAX_REPOSITORIES),
            withdrawn: Cache::new(MAX_BLOBS),
            reported: Cache::new(MAX_BLOBS),
            denied: Cache::new(MAX_REPOSITORIES),
        }
    }
}

impl Recent {
    pub fn note(&self, name: &RemoteName, manifest: &Manifest) {
        if manifest.blobs().next().is_some() {
            let served = self.served.get_or_make(name, Served::default);
            let mut served = served.lock();
            served.retain(|(digest, _)| *digest != manifest.digest);
            served.truncate(MAX_MANIFESTS_PER_REPOSITORY - 1);
            served.push_front((manifest.digest.clone(), Instant::now()));
        }
    }

    /// The manifests with blobs that were served `within` that time, newest first.
    pub fn list(&self, name: &RemoteName, within: Duration) -> Vec<Digest> {
        let Some(served) = self.served.get(name) else { return Vec::new() };
        served
            .lock()
            .iter()
            .filter(|(_, when)| when.elapsed() < within)
            .map(|(digest, _)| digest.clone())
            .collect()
    }

    pub fn has_served(&self, name: &RemoteName) -> bool {
        self.served.contains_key(name)
    }

    pub fn note_denied(&self, name: &RemoteName) {
        self.denied.insert(name.clone(), Instant::now());
    }

    pub fn was_denied(&self, name: &RemoteName) -> bool {
        self.denied.get(name).is_some_and(|when| when.elapsed() < DENIAL_MEMORY) && !self.has_served(name)
    }

    pub fn note_reported(&self, name: &RemoteName, digest: &Digest) {
        self.reported.insert((name.clone(), digest.clone()), ());
    }

    pub fn was_reported(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.reported.contains_key(&(name.clone(), digest.clone()))
    }

    pub fn withdraw(&self, name: &RemoteName, digest: &Digest) {
        self.withdrawn.insert((name.clone(), digest.clone()), Instant::now());
    }

    pub fn is_withdrawn(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.withdrawn
            .get(&(name.clone(), digest.clone()))
            .is_some_and(|when| when.elapsed() < WITHDRAWAL_MEMORY)
    }
}
