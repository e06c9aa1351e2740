//! Imported and pinned manifests, and the record of what clients get.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::{Call, Outcome, Puller};
use crate::oci::{Digest, ImageName, Manifest, Reference, RemoteName, Tag};
use crate::resolve::{ChosenBy, Target};

const MANIFEST_MEMORY_BYTES: u64 = 8 << 20;

#[derive(Clone)]
pub struct BySize;

impl Weighter<Digest, Arc<Manifest>> for BySize {
    fn weight(&self, _: &Digest, manifest: &Arc<Manifest>) -> u64 {
        2 * manifest.bytes.len() as u64 + 1536
    }
}

/// The store says who may have them.
pub struct KeptManifests(pub Cache<Digest, Arc<Manifest>, BySize>);

impl Default for KeptManifests {
    fn default() -> Self {
        Self(Cache::with_weighter(32, MANIFEST_MEMORY_BYTES, BySize))
    }
}

impl Puller {
    /// What is kept needs no endpoint, but it obeys `--allow` and `--deny`.
    pub(super) fn permits(&self, name: &RemoteName) -> bool {
        self.resolver.get().permit(name).is_ok()
    }

    /// The upstream is not asked about what is kept. A store that cannot be read makes a miss.
    pub(super) async fn kept_manifest(
        &self,
        name: &RemoteName,
        reference: &Reference,
    ) -> Option<Arc<Manifest>> {
        let digest = self.store.kept().resolve(name, reference).filter(|_| self.permits(name))?;
        if let Some(manifest) = self.kept_manifests.0.get(&digest) {
            return Some(manifest);
        }
        if self.bucket().is_some_and(|bucket| bucket.trouble().is_none()) {
            return Box::pin(self.kept_in_bucket(name, &digest)).await.ok();
        }
        let name = name.clone();
        let read = Box::pin(self.store.run(move |store| store.kept_manifest(&name, &digest)));
        let manifest = Arc::new(read.await.ok()??);
        self.kept_manifests.0.insert(manifest.digest.clone(), manifest.clone());
        Some(manifest)
    }

    /// Records how a client's request for a manifest ended. Never waits.
    pub fn note_manifest(&self, call: &Call, reference: &Reference, is_head: bool, given: Option<&Digest>) {
        let Some(Target::Remote(remote)) = &call.trace.target else { return };
        let history = self.store.history();
        let image = ImageName { name: remote.name.clone(), reference: reference.clone() };
        let is_referrers_tag = |subject| *reference == Reference::Tag(Tag::for_referrers_of(&subject));
        match given {
            Some(_) if call.trace.outcome == Some(Outcome::Local) => drop(history.forget_miss(&image)),
            Some(digest) => history.note_pull(image, digest),
            // Clients ask these before a push, and to learn that there are no referrers.
            None if is_head && remote.chosen_by == ChosenBy::Default => {}
            None if image.attached_to().is_some_and(is_referrers_tag) => {}
            None if !self.permits(&remote.name) => {}
            None => history.note_miss(image),
        }
    }

    /// Records a refused blob as a miss of the image that needs it. Never waits.
    pub fn note_missing_blob(&self, call: &Call, digest: &Digest) {
        let Some(Target::Remote(remote)) = &call.trace.target else { return };
        let served = self.held.recently_served(&remote.name, Duration::MAX);
        let cached = served.iter().find(|it| it.blobs().any(|part| part.digest == *digest && !part.foreign));
        let kept = self.store.kept().holder(&remote.name, digest);
        if let Some(manifest) = cached.map(|it| &it.digest).or(kept.as_ref().map(|it| &it.digest))
            && self.permits(&remote.name)
        {
            self.store.history().note_miss(ImageName::by_digest(&remote.name, manifest));
        }
    }
}
