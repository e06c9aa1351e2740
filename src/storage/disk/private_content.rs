//! Tells which stored content only private images have. An import must not make that public by naming it.

use std::collections::HashSet;
use std::sync::Arc;

use super::Store;
use super::blobs::Blobs;
use crate::oci::{Digest, RemoteName};

pub struct PrivateContent {
    blobs: Arc<Blobs>,
    in_public_pins: HashSet<Digest>,
    in_private_pins: HashSet<Digest>,
}

impl PrivateContent {
    pub fn of(store: &Store) -> Self {
        let (mut in_public_pins, mut in_private_pins) = (HashSet::new(), HashSet::new());
        for (image, pinned) in store.pins.images() {
            let set = if image.name.is_private { &mut in_private_pins } else { &mut in_public_pins };
            set.extend(pinned.content().cloned());
        }
        Self { blobs: store.blobs.clone(), in_public_pins, in_private_pins }
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        if self.in_public_pins.contains(digest) {
            return false;
        }
        let blob = self.blobs.open(digest).ok().flatten();
        match blob.as_ref().map_or(&[][..], |(blob, _)| &blob.record.repositories) {
            [] => self.in_private_pins.contains(digest),
            links => links.iter().all(|link| RemoteName::is_private_spelling(link)),
        }
    }
}
