//! Where commands find and keep images: in the store, or in the bucket if there is one.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;

use super::Job;
use super::tree::{Image, Tree};
use crate::oci::{Digest, ImageName, Manifest, Reference, RemoteName};
use crate::store::{Arrivals, KeptImage, Pointer};

impl Job<'_> {
    pub(super) fn arrivals(&self) -> Arrivals {
        let bucket = self.puller.bucket().cloned();
        Arrivals::new(self.store, Box::new(move |digest| bucket.as_ref()?.kept_size(digest)))
    }

    pub(super) fn keep_image(&self, name: &ImageName, image: &KeptImage, arrivals: &Arrivals) -> Result<()> {
        match self.puller.bucket() {
            Some(bucket) => Ok(self.runtime.block_on(bucket.keep_image(name, image, arrivals))?),
            None => Ok(self.store.keep_image(name, image, arrivals)?),
        }
    }

    pub(super) fn drop_images(&self, names: &[ImageName]) -> Result<()> {
        match self.puller.bucket() {
            Some(bucket) => Ok(self.runtime.block_on(bucket.drop_images(names))?),
            None => Ok(names.iter().try_for_each(|name| self.store.drop_image(name))?),
        }
    }

    /// The size of what is held for this name.
    pub(super) fn held_size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let in_bucket =
            || self.store.kept().holder(name, digest).and(self.puller.bucket())?.kept_size(digest);
        self.store.held_size(name, digest).or_else(in_bucket)
    }

    /// The verified bytes of a manifest or config that is held for this name.
    pub(super) fn peek(&self, name: &RemoteName, digest: &Digest) -> Option<Bytes> {
        self.store.peek(name, digest).or_else(|| {
            let bucket = self.store.kept().holder(name, digest).and(self.puller.bucket())?;
            self.runtime.block_on(bucket.kept_document(digest)).ok()
        })
    }

    /// What other replicas have cached of these images, and under any tag of their repositories.
    pub(super) fn cached_in_bucket(&self, names: &[ImageName]) -> Result<Vec<Image>> {
        let Some(bucket) = self.puller.bucket() else { return Ok(Vec::new()) };
        let mut wanted: HashSet<ImageName> = names.iter().cloned().collect();
        for name in names.iter().map(|image| &image.name).collect::<HashSet<_>>() {
            let tags = self.runtime.block_on(bucket.cached_tags(name))?;
            wanted.extend(tags.into_iter().map(|tag| ImageName::tagged(name, tag)));
        }
        let load = |name: &RemoteName, digest: &Digest| -> Result<Option<Arc<Manifest>>> {
            Ok(self.runtime.block_on(bucket.cached_manifest(name, digest))?.map(|(it, _)| Arc::new(it)))
        };
        let mut images = Vec::new();
        for image in wanted {
            let digest = match &image.reference {
                Reference::Digest(digest) => Some(digest.clone()),
                Reference::Tag(tag) => {
                    let pointer = Pointer::Tag(tag.clone());
                    self.runtime.block_on(bucket.cached_tag(&image.name, &pointer))?.map(|tag| tag.digest)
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
