//! Which pushed images are being pulled, so that pruning leaves them alone.
//!
//! A pull is many requests, and nothing marks its end. It counts as over once each blob has been asked for as often as
//! the manifest, or, since a client skips the layers that it has, after [`QUIET`] without progress.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::Instant;

use crate::oci::{Digest, Manifest, Reference, Repository};
use crate::proxy::Guard;
use crate::util::clock::milliseconds_now;

pub const QUIET: Duration = Duration::from_secs(30);
/// From the HEAD for a tag to the next request of that pull. Many clients send one before a push too.
pub const RESOLVE_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Transfers {
    gates: [RwLock<()>; 32],
    repositories: Mutex<HashMap<Repository, Activity>>,
}

#[derive(Default)]
struct Activity {
    pulls: HashMap<Digest, Pull>,
    /// The pulls that the store has not been told of, in milliseconds since 1970.
    unrecorded: HashMap<Digest, u64>,
    /// Requests of pushes that have not been answered.
    pushes: u32,
}

impl Activity {
    /// A client that copies every platform asks for the next as soon as it has one.
    fn await_other_platforms(&mut self) {
        let last_request = |index: &Pull| {
            let begun = index.fetched.iter().filter(|(_, count)| **count > 0);
            let children = begun.filter_map(|(digest, _)| self.pulls.get(digest));
            children.map(|it| if it.is_under_way() { Instant::now() } else { it.progressed }).max()
        };
        let indexes = self.pulls.iter().filter(|(_, it)| it.is_index && it.has_unfetched_parts());
        let times: Vec<_> = indexes.map(|(digest, it)| (digest.clone(), last_request(it))).collect();
        for (digest, time) in times {
            self.pulls.entry(digest).and_modify(|it| it.resolved = it.resolved.max(time));
        }
    }
}

/// All pulls of one manifest.
struct Pull {
    is_index: bool,
    gets: u32,
    /// How many of the pulls have asked for each blob or child.
    fetched: HashMap<Digest, u32>,
    /// Replies that are being sent.
    open: u32,
    progressed: Instant,
    resolved: Option<Instant>,
    /// After a HEAD by digest a client may leave it out of a push, so requests of pushes renew this.
    probed: Option<Instant>,
}

impl Pull {
    fn new(manifest: &Manifest) -> Self {
        let parts = manifest.blobs().chain(&manifest.children).filter(|part| !part.foreign);
        Self {
            is_index: manifest.children.iter().any(|child| child.is_manifest),
            gets: 0,
            fetched: parts.map(|part| (part.digest.clone(), 0)).collect(),
            open: 0,
            progressed: Instant::now(),
            resolved: None,
            probed: None,
        }
    }

    fn is_complete(&self) -> bool {
        match self.is_index {
            true => self.fetched.values().sum::<u32>() >= self.gets,
            false => !self.has_unfetched_parts(),
        }
    }

    fn has_unfetched_parts(&self) -> bool {
        self.fetched.values().any(|&count| count < self.gets)
    }

    fn is_under_way(&self) -> bool {
        self.open > 0
            || (!self.is_complete() && self.progressed.elapsed() < QUIET)
            || self.probed.is_some_and(|at| at.elapsed() < QUIET)
    }

    fn may_begin(&self) -> bool {
        self.resolved.is_some_and(|at| at.elapsed() < RESOLVE_TIME)
    }

    /// False if no pull is waiting for this part.
    fn fetch(&mut self, part: &Digest, is_whole: bool) -> bool {
        let is_first = self.gets == 0 && self.may_begin() && !self.is_index;
        let Some(count) = self.fetched.get_mut(part) else { return false };
        // A client that has the manifest already goes from the HEAD to the blobs.
        self.gets += u32::from(is_first);
        let is_awaited = *count < self.gets;
        if is_awaited {
            (*count, self.progressed) = (*count + u32::from(is_whole), Instant::now());
        }
        is_awaited
    }
}

/// A request that keeps manifests in use until it is dropped.
pub struct OpenRequest {
    transfers: Arc<Transfers>,
    repository: Repository,
    manifests: Vec<Digest>,
    is_push: bool,
    /// The blob that this request has been counted for.
    counted: Option<Digest>,
}

impl fmt::Debug for OpenRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.manifests.fmt(f)
    }
}

impl Guard for OpenRequest {
    /// The client will ask again.
    fn note_cut_off(&mut self) {
        let mut repositories = self.transfers.repositories.lock();
        let (Some(activity), Some(blob)) = (repositories.get_mut(&self.repository), self.counted.take())
        else {
            return;
        };
        for digest in &self.manifests {
            let count = activity.pulls.get_mut(digest).and_then(|pull| pull.fetched.get_mut(&blob));
            count.into_iter().for_each(|count| *count = count.saturating_sub(1));
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut repositories = self.transfers.repositories.lock();
        let Some(activity) = repositories.get_mut(&self.repository) else { return };
        activity.pushes -= u32::from(self.is_push);
        for digest in &self.manifests {
            let Some(pull) = activity.pulls.get_mut(digest) else { continue };
            pull.open -= 1;
            match self.is_push {
                true => pull.probed = pull.probed.map(|_| Instant::now()),
                false => pull.progressed = Instant::now(),
            }
        }
    }
}

/// The manifests of one repository that clients are using.
#[derive(Debug, Default)]
pub struct InUse {
    pub being_pulled: HashSet<Digest>,
    /// Those whose tags have just been resolved.
    pub resolved: HashSet<Digest>,
    /// Those with pulls that the store has not been told of.
    pub unrecorded: HashSet<Digest>,
    pub is_being_pushed_to: bool,
}

impl Transfers {
    /// Shared from the reading of a manifest until its pull is noted, and held alone by pruning. Repositories have
    /// different ones, or a bucket that is slow to prune one would hold up all.
    pub fn gate(&self, repository: &Repository) -> &RwLock<()> {
        &self.gates[crc32fast::hash(repository.as_str().as_bytes()) as usize % self.gates.len()]
    }

    pub(super) fn note_manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
        manifest: &Manifest,
        is_head: bool,
    ) {
        let mut repositories = self.repositories.lock();
        let Activity { pulls, unrecorded, .. } = repositories.entry(repository.clone()).or_default();
        unrecorded.insert(manifest.digest.clone(), milliseconds_now());
        if !is_head && reference.digest().is_some() {
            pulls.values_mut().filter(|it| it.is_index).for_each(|it| _ = it.fetch(&manifest.digest, true));
        }
        let pull = pulls.entry(manifest.digest.clone()).or_insert_with(|| Pull::new(manifest));
        match (is_head, reference) {
            (true, Reference::Tag(_)) => pull.resolved = Some(Instant::now()),
            (true, Reference::Digest(_)) => pull.probed = Some(Instant::now()),
            (false, _) => (pull.gets, pull.progressed) = (pull.gets + 1, Instant::now()),
        }
    }

    pub(super) fn open_blob(
        self: &Arc<Self>,
        repository: &Repository,
        blob: &Digest,
        is_whole: bool,
    ) -> Option<OpenRequest> {
        let mut open = self.open(repository, false, |pull| pull.fetch(blob, is_whole))?;
        open.counted = is_whole.then(|| blob.clone());
        Some(open)
    }

    pub(super) fn open_push(self: &Arc<Self>, repository: &Repository) -> Option<OpenRequest> {
        self.open(repository, true, |pull| pull.probed.is_some() && pull.is_under_way())
    }

    /// A push has ended, and its manifests name what it relied on.
    pub(super) fn note_pushed(&self, repository: &Repository, manifest: &Manifest) {
        if let Some(activity) = self.repositories.lock().get_mut(repository) {
            for digest in manifest.children.iter().map(|child| &child.digest).chain([&manifest.digest]) {
                activity.pulls.get_mut(digest).into_iter().for_each(|pull| pull.probed = None);
            }
        }
    }

    fn open(
        self: &Arc<Self>,
        repository: &Repository,
        is_push: bool,
        mut is_affected: impl FnMut(&mut Pull) -> bool,
    ) -> Option<OpenRequest> {
        let (mut manifests, mut repositories) = (Vec::new(), self.repositories.lock());
        let activity = match is_push {
            true => repositories.entry(repository.clone()).or_default(),
            false => repositories.get_mut(repository)?,
        };
        activity.pushes += u32::from(is_push);
        for (digest, pull) in &mut activity.pulls {
            if is_affected(pull) {
                pull.open += 1;
                manifests.push(digest.clone());
            }
        }
        let (transfers, repository) = (self.clone(), repository.clone());
        Some(OpenRequest { transfers, repository, manifests, is_push, counted: None })
    }

    pub fn in_use(&self, repository: &Repository) -> InUse {
        let mut repositories = self.repositories.lock();
        let Some(activity) = repositories.get_mut(repository) else { return InUse::default() };
        activity.await_other_platforms();
        let Activity { pulls, unrecorded, pushes } = &*activity;
        let those = |is_wanted: fn(&Pull) -> bool| {
            pulls.iter().filter(|(_, pull)| is_wanted(pull)).map(|(digest, _)| digest.clone()).collect()
        };
        InUse {
            being_pulled: those(Pull::is_under_way),
            resolved: those(Pull::may_begin),
            unrecorded: unrecorded.keys().cloned().collect(),
            is_being_pushed_to: *pushes > 0,
        }
    }

    /// Forgets the pulls that are over. Returns the repositories in use, each with its unrecorded pulls.
    pub fn tidy(&self) -> Vec<(Repository, HashMap<Digest, u64>)> {
        let mut repositories = self.repositories.lock();
        repositories.retain(|_, activity| {
            activity.await_other_platforms();
            activity.pulls.retain(|_, pull| pull.is_under_way() || pull.may_begin());
            activity.pushes > 0 || !(activity.pulls.is_empty() && activity.unrecorded.is_empty())
        });
        repositories.iter().map(|(name, activity)| (name.clone(), activity.unrecorded.clone())).collect()
    }

    pub fn note_recorded(&self, repository: &Repository, pulls: &HashMap<Digest, u64>) {
        if let Some(activity) = self.repositories.lock().get_mut(repository) {
            activity.unrecorded.retain(|digest, time| pulls.get(digest) != Some(time));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::time::advance;

    use super::*;
    use crate::oci::{Algorithm, IMAGE};

    fn digest(text: &str) -> Digest {
        Digest::of(Algorithm::Sha256, text.as_bytes())
    }

    struct Watch(Arc<Transfers>, Repository, Manifest);

    impl Watch {
        fn new() -> Self {
            let part = |text| json!({"digest": digest(text)});
            let text = json!({"schemaVersion": 2, "config": part("config"), "layers": [part("layer")]});
            let manifest = Manifest::parse(text.to_string().into(), digest("image"), Some(IMAGE)).unwrap();
            Self(Arc::default(), "app".parse().unwrap(), manifest)
        }

        fn manifest(&self, reference: &str, is_head: bool) {
            self.0.note_manifest(&self.1, &reference.parse().unwrap(), &self.2, is_head);
        }

        fn blob(&self, name: &str) -> Option<OpenRequest> {
            self.0.open_blob(&self.1, &digest(name), true)
        }

        fn is_busy(&self) -> bool {
            self.0.tidy();
            !self.0.in_use(&self.1).being_pulled.is_empty()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_image_is_in_use_until_every_client_has_asked_for_every_blob() {
        let watch = Watch::new();
        (0..2).for_each(|_| watch.manifest("dev", false));
        for blob in ["config", "layer", "config"] {
            watch.blob(blob);
            assert!(watch.is_busy());
        }
        let slow = watch.blob("layer");
        advance(10 * QUIET).await;
        assert!(watch.is_busy());
        drop(slow);
        assert!(!watch.is_busy());
    }

    #[tokio::test(start_paused = true)]
    async fn a_blob_that_was_cut_off_is_still_awaited() {
        let watch = Watch::new();
        watch.manifest("dev", false);
        watch.blob("config");
        watch.blob("layer").unwrap().note_cut_off();
        assert!(watch.is_busy());
        watch.blob("layer");
        assert!(!watch.is_busy());
    }

    #[tokio::test(start_paused = true)]
    async fn pulls_of_another_image_with_the_same_layer_do_not_keep_an_abandoned_one_in_use() {
        let watch = Watch::new();
        watch.manifest("dev", false);
        for is_busy in [true, true, false] {
            watch.blob("layer");
            assert_eq!(watch.is_busy(), is_busy);
            advance(QUIET * 2 / 3).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_manifest_that_a_push_has_asked_about_is_in_use_for_as_long_as_the_push() {
        let watch = Watch::new();
        watch.manifest(&watch.2.digest.to_string(), true);
        let upload = watch.0.open_push(&watch.1);
        advance(10 * QUIET).await;
        drop(upload);
        assert!(watch.is_busy());
        advance(QUIET).await;
        assert!(!watch.is_busy());
    }
}
