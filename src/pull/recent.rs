//! What clients have lately been told about each repository.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use crate::memo::Memo;
use crate::oci::{Digest, Manifest, RemoteName};

const MAX_REPOSITORIES: usize = 1024;
const MAX_MANIFESTS_PER_REPOSITORY: usize = 32;
const MAX_WITHDRAWN: usize = 4096;

type Served = Arc<Mutex<VecDeque<(Digest, Instant)>>>;

pub struct Recent {
    served: Cache<RemoteName, Served>,
    /// Content that a push relied on and that could not be had.
    withdrawn: Cache<(RemoteName, Digest), ()>,
}

impl Default for Recent {
    fn default() -> Self {
        Self { served: Cache::new(MAX_REPOSITORIES), withdrawn: Cache::new(MAX_WITHDRAWN) }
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

    pub fn withdraw(&self, name: &RemoteName, digest: &Digest) {
        self.withdrawn.insert((name.clone(), digest.clone()), ());
    }

    pub fn is_withdrawn(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.withdrawn.contains_key(&(name.clone(), digest.clone()))
    }
}
