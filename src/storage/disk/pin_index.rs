//! Imported and pinned images under their upstream names, in memory. Importing an image pins it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::oci::{Descriptor, Digest, ImageName, Reference, RemoteName, Tag};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PinReason {
    Imported,
    Pinned,
}

impl PinReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Imported => "imported",
            Self::Pinned => "pinned",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedImage {
    pub digest: Digest,
    pub reason: PinReason,
    /// The archive or endpoint that it came from.
    pub source: String,
    /// With their media types.
    pub manifests: BTreeMap<Digest, String>,
    pub blobs: BTreeSet<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub referrer: Option<Referrer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Referrer {
    pub subject: Digest,
    pub descriptor: Descriptor,
}

impl PinnedImage {
    pub fn content(&self) -> impl Iterator<Item = &Digest> {
        self.manifests.keys().chain(&self.blobs)
    }

    /// The entries to write so that this is pinned as `name`, given those that are `existing`.
    pub fn entries(
        &self,
        name: &ImageName,
        existing: impl Fn(&ImageName) -> Option<Arc<Self>>,
    ) -> Vec<(ImageName, Self)> {
        // Nodes may still be running what the tag stood for, and a later delta may build on it.
        let former =
            existing(name).filter(|former| former.digest != self.digest && former.subject(name).is_none());
        let former =
            former.map(|former| (ImageName::by_digest(&name.name, &former.digest), (*former).clone()));
        // Platforms that the same image already has are not lost.
        let merge = |(name, mut image): (ImageName, Self)| {
            if let Some(existing) = existing(&name).filter(|existing| existing.digest == image.digest) {
                image.manifests.extend(existing.manifests.clone());
                image.blobs.extend(existing.blobs.clone());
                if existing.reason == PinReason::Imported {
                    (image.reason, image.source) = (existing.reason, existing.source.clone());
                }
            }
            (name, image)
        };
        former.into_iter().chain([(name.clone(), self.clone())]).map(merge).collect()
    }

    /// The manifest that this is a signature or the like of, when it is pinned as `name`.
    pub fn subject(&self, name: &ImageName) -> Option<Digest> {
        self.referrer.as_ref().map(|it| it.subject.clone()).or_else(|| name.attached_to())
    }
}

/// Never waits for the disk.
#[derive(Default)]
pub struct PinIndex {
    repositories: RwLock<HashMap<RemoteName, PinnedRepository>>,
    /// The images are stored elsewhere, and what this disk has of them is only cached.
    content_is_remote: AtomicBool,
}

#[derive(Default)]
struct PinnedRepository {
    images: HashMap<Reference, Arc<PinnedImage>>,
    /// For each manifest and blob, the images that have it.
    content: ImagesByDigest,
    /// For each subject, the images that refer to it.
    referrers: ImagesByDigest,
}

#[derive(Default)]
struct ImagesByDigest(HashMap<Digest, Vec<Arc<PinnedImage>>>);

impl ImagesByDigest {
    fn get(&self, digest: &Digest) -> &[Arc<PinnedImage>] {
        self.0.get(digest).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, digest: &Digest, image: &Arc<PinnedImage>) {
        self.0.entry(digest.clone()).or_insert_with(|| Vec::with_capacity(1)).push(image.clone());
    }

    fn remove(&mut self, digest: &Digest, image: &Arc<PinnedImage>) {
        let Some(images) = self.0.get_mut(digest) else { return };
        images.iter().position(|it| Arc::ptr_eq(it, image)).map(|place| images.remove(place));
        if images.is_empty() {
            self.0.remove(digest);
        }
    }
}

impl PinIndex {
    pub fn mark_remote(&self) {
        self.content_is_remote.store(true, Relaxed);
    }

    pub(super) fn content_is_remote(&self) -> bool {
        self.content_is_remote.load(Relaxed)
    }

    /// The manifests and blobs of all images.
    pub fn content(&self) -> HashSet<Digest> {
        self.repositories.read().values().flat_map(|it| it.content.0.keys().cloned()).collect()
    }

    pub fn replace_all(&self, images: &HashMap<ImageName, Arc<PinnedImage>>) {
        let fresh = Self::default();
        images.iter().for_each(|(name, image)| fresh.set(name, Some(image.clone())));
        *self.repositories.write() = fresh.repositories.into_inner();
    }

    /// Changes memory alone.
    pub fn set(&self, name: &ImageName, image: Option<Arc<PinnedImage>>) {
        let mut repositories = self.repositories.write();
        let PinnedRepository { images, content, referrers } =
            repositories.entry(name.name.clone()).or_default();
        if let Some(former) = images.remove(&name.reference) {
            former.content().for_each(|digest| content.remove(digest, &former));
            former.referrer.iter().for_each(|it| referrers.remove(&it.subject, &former));
        }
        if let Some(image) = image {
            image.content().for_each(|digest| content.add(digest, &image));
            image.referrer.iter().for_each(|it| referrers.add(&it.subject, &image));
            images.insert(name.reference.clone(), image);
        }
        if images.is_empty() {
            repositories.remove(&name.name);
        }
    }

    fn with<T>(&self, name: &RemoteName, look: impl FnOnce(&PinnedRepository) -> Option<T>) -> Option<T> {
        self.repositories.read().get(name).and_then(look)
    }

    pub fn image(&self, name: &ImageName) -> Option<Arc<PinnedImage>> {
        self.with(&name.name, |it| it.images.get(&name.reference).cloned())
    }

    /// An image of this repository that has the manifest or blob.
    pub fn image_with(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<PinnedImage>> {
        self.with(name, |it| it.content.get(digest).last().cloned())
    }

    /// The digest of the manifest that `reference` stands for.
    pub fn resolve(&self, name: &RemoteName, reference: &Reference) -> Option<Digest> {
        self.with(name, |it| match reference {
            Reference::Tag(_) => it.images.get(reference).map(|image| image.digest.clone()),
            Reference::Digest(digest) => {
                it.content.get(digest).last()?.manifests.contains_key(digest).then(|| digest.clone())
            }
        })
    }

    pub fn images_of(&self, name: &RemoteName) -> Vec<(ImageName, Arc<PinnedImage>)> {
        let named = |(reference, image): (&Reference, &Arc<PinnedImage>)| {
            (ImageName { name: name.clone(), reference: reference.clone() }, image.clone())
        };
        self.with(name, |it| Some(it.images.iter().map(named).collect())).unwrap_or_default()
    }

    pub fn images(&self) -> Vec<(ImageName, Arc<PinnedImage>)> {
        let names: Vec<_> = self.repositories.read().keys().cloned().collect();
        names.iter().flat_map(|name| self.images_of(name)).collect()
    }

    pub fn tags(&self, name: &RemoteName) -> Vec<Tag> {
        let tag = |(name, _): (ImageName, _)| match name.reference {
            Reference::Tag(tag) => Some(tag),
            Reference::Digest(_) => None,
        };
        self.images_of(name).into_iter().filter_map(tag).collect()
    }

    /// Sorted by digest.
    pub fn referrers(&self, name: &RemoteName, subject: &Digest) -> Vec<Descriptor> {
        let find = |repository: &PinnedRepository| {
            let referrers =
                repository.referrers.get(subject).iter().filter_map(|image| image.referrer.as_ref());
            let sorted: BTreeMap<_, _> =
                referrers.map(|it| (&it.descriptor.digest, &it.descriptor)).collect();
            Some(sorted.into_values().cloned().collect())
        };
        self.with(name, find).unwrap_or_default()
    }
}
