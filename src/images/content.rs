//! Finds an image's content for a command, on this disk or in storage that replicas share.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;

use super::CommandContext;
use super::selection::Place;
use super::tree::{Image, Tree};
use crate::oci::MutableRef;
use crate::oci::{Digest, ImageName, Manifest, Reference, RemoteName};
use crate::storage::disk::StagedContent;
use crate::tiers::When;

impl CommandContext<'_> {
    pub(super) fn staged(&self) -> StagedContent {
        let hosted = self.reader.hosted.clone();
        StagedContent::new(&self.store.blobs, Box::new(move |digest| hosted.remote_size(digest)))
    }

    /// The size of what is stored for this name.
    pub(super) fn stored_size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let remote = || self.store.pins.image_with(name, digest).and(self.reader.hosted.remote_size(digest));
        self.store.blobs.size(name, digest).or_else(remote)
    }

    /// The verified bytes of a manifest or config that is stored for this name.
    pub(super) fn peek(&self, name: &RemoteName, digest: &Digest) -> Option<Bytes> {
        if self.places.of(digest) != Place::Upstream {
            return self.read_config(name, digest);
        }
        self.store.blobs.peek(name, digest).or_else(|| {
            self.store.pins.image_with(name, digest)?;
            self.runtime.block_on(self.reader.hosted.remote_document(digest))
        })
    }

    /// What other replicas have cached of these images, and under any tag of their repositories.
    pub(super) fn in_shared_cache(&self, names: &[ImageName]) -> Result<Vec<Image>> {
        let Some(cache) = self.reader.proxy.shared.tier() else { return Ok(Vec::new()) };
        let mut wanted: HashSet<ImageName> = names.iter().cloned().collect();
        for name in names.iter().map(|image| &image.name).collect::<HashSet<_>>() {
            let tags = self.runtime.block_on(cache.stored_tags(name, When::NoUpstream))?;
            wanted.extend(tags.into_iter().map(|tag| ImageName::tagged(name, tag)));
        }
        let load = |name: &RemoteName, digest: &Digest| -> Result<Option<Arc<Manifest>>> {
            Ok(self
                .runtime
                .block_on(cache.stored_manifest(name, digest, When::NoUpstream))?
                .map(|(it, _)| Arc::new(it)))
        };
        let mut images = Vec::new();
        for image in wanted {
            let digest = match &image.reference {
                Reference::Digest(digest) => Some(digest.clone()),
                Reference::Tag(tag) => {
                    let mutable_ref = MutableRef::Tag(tag.clone());
                    self.runtime
                        .block_on(cache.stored_tag(&image.name, &mutable_ref, When::NoUpstream))?
                        .map(|tag| tag.digest)
                }
            };
            if let Some(root) = digest.map(|digest| load(&image.name, &digest)).transpose()?.flatten() {
                let tree = Tree::walk(root, &mut |child| load(&image.name, &child.digest))?;
                images.push(Image { name: image, tree });
            }
        }
        super::catalog::drop_contained(&mut images, |image| Some(image));
        Ok(images)
    }
}
