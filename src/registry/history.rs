//! Which of the clients' requests go into the store's record of pulls and misses.

use std::sync::Arc;

use super::Reader;
use crate::oci::{Digest, ImageName, Manifest, Reference};
use crate::proxy::{Outcome, RequestContext};
use crate::routing::{ChosenBy, Permit, Remote};

impl Reader {
    /// Records how a client's request for a manifest ended. Never waits.
    pub(super) fn note_manifest(
        &self,
        request: &RequestContext,
        remote: &Remote,
        permit: &Permit,
        reference: &Reference,
        is_head: bool,
        given: Option<&Arc<Manifest>>,
    ) {
        let history = &self.store.history;
        let image = ImageName { name: remote.name.clone(), reference: reference.clone() };
        match given {
            Some(_) if request.trace.outcome == Some(Outcome::Local) => drop(history.forget_miss(&image)),
            Some(manifest) => {
                let (is_new, mentions) = (history.note_pull(image, &manifest.digest), &self.proxy.mentions);
                if (is_new || mentions.completes_images()) && !self.router.is_offline {
                    mentions.link_skipped_parts(permit, manifest, &request.requester, is_head);
                }
            }
            // Clients ask these before a push, and to learn that there are no referrers.
            None if is_head && remote.chosen_by == ChosenBy::Default => {}
            None if image.is_referrers_tag() => {}
            None => history.note_miss(image),
        }
    }

    /// Records a refused blob as a miss of the image that needs it. Never waits.
    pub(super) fn note_missing_blob(&self, permit: &Permit, digest: &Digest) {
        let served = self.proxy.manifests.recently_served(permit);
        let cached = served.iter().find(|it| it.blobs().any(|part| part.digest == *digest && !part.foreign));
        let pinned = self.store.pins.image_with(permit, digest);
        if let Some(manifest) = cached.map(|it| &it.digest).or(pinned.as_ref().map(|it| &it.digest)) {
            self.store.history.note_miss(ImageName::by_digest(permit, manifest));
        }
    }
}
