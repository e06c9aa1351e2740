//! Imported and pinned images, under their upstream names.
//!
//! An image is one file that lists all its content, so it appears whole or not at all. Memory holds
//! a copy of these files.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::layout::{Area, each_name, reference_from_file};
use super::{Arrivals, Provenance, PutError, Store};
use crate::oci::{Descriptor, Digest, ImageName, Manifest, Reference, RemoteName, Tag};
use crate::util::files::{self, Durability::Promised};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Keeping {
    Imported,
    Pinned,
}

impl Keeping {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Imported => "imported",
            Self::Pinned => "pinned",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeptImage {
    pub digest: Digest,
    pub reason: Keeping,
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

impl KeptImage {
    pub fn content(&self) -> impl Iterator<Item = &Digest> {
        self.manifests.keys().chain(&self.blobs)
    }

    /// The entries to write so that this is kept as `name`, given those that are `held`.
    pub fn entries(
        &self,
        name: &ImageName,
        held: impl Fn(&ImageName) -> Option<Arc<Self>>,
    ) -> Vec<(ImageName, Self)> {
        // Nodes may still be running what the tag stood for, and a later delta may build on it.
        let former =
            held(name).filter(|former| former.digest != self.digest && former.subject(name).is_none());
        let former =
            former.map(|former| (ImageName::by_digest(&name.name, &former.digest), (*former).clone()));
        // Platforms that the same image already has are not lost.
        let merge = |(name, mut image): (ImageName, Self)| {
            if let Some(held) = held(&name).filter(|held| held.digest == image.digest) {
                image.manifests.extend(held.manifests.clone());
                image.blobs.extend(held.blobs.clone());
                if held.reason == Keeping::Imported {
                    (image.reason, image.source) = (held.reason, held.source.clone());
                }
            }
            (name, image)
        };
        former.into_iter().chain([(name.clone(), self.clone())]).map(merge).collect()
    }

    /// The manifest that this is a signature or the like of, when it is kept as `name`.
    pub fn subject(&self, name: &ImageName) -> Option<Digest> {
        self.referrer.as_ref().map(|it| it.subject.clone()).or_else(|| name.attached_to())
    }
}

#[derive(Default)]
pub struct KeptIndex {
    repositories: RwLock<HashMap<RemoteName, KeptRepository>>,
    /// Files that could not be read when the store was opened.
    unreadable: Mutex<Vec<PathBuf>>,
    /// Held while an image's file changes.
    changing: Mutex<()>,
    /// The images are a bucket's, and what this disk has of them is only cached.
    follows_bucket: AtomicBool,
}

#[derive(Default)]
struct KeptRepository {
    images: HashMap<Reference, Arc<KeptImage>>,
    /// For each manifest and blob, the images that have it.
    content: ImagesByDigest,
    /// For each subject, the images that refer to it.
    referrers: ImagesByDigest,
}

#[derive(Default)]
struct ImagesByDigest(HashMap<Digest, Vec<Arc<KeptImage>>>);

impl ImagesByDigest {
    fn get(&self, digest: &Digest) -> &[Arc<KeptImage>] {
        self.0.get(digest).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, digest: &Digest, image: &Arc<KeptImage>) {
        self.0.entry(digest.clone()).or_insert_with(|| Vec::with_capacity(1)).push(image.clone());
    }

    fn remove(&mut self, digest: &Digest, image: &Arc<KeptImage>) {
        let Some(images) = self.0.get_mut(digest) else { return };
        images.iter().position(|it| Arc::ptr_eq(it, image)).map(|place| images.remove(place));
        if images.is_empty() {
            self.0.remove(digest);
        }
    }
}

impl KeptIndex {
    pub fn follow_bucket(&self) {
        self.follows_bucket.store(true, Relaxed);
    }

    pub fn replace_all(&self, images: &HashMap<ImageName, Arc<KeptImage>>) {
        let fresh = Self::default();
        images.iter().for_each(|(name, image)| fresh.set(name, Some(image.clone())));
        *self.repositories.write() = fresh.repositories.into_inner();
    }

    /// Changes memory alone.
    pub fn set(&self, name: &ImageName, image: Option<Arc<KeptImage>>) {
        let mut repositories = self.repositories.write();
        let KeptRepository { images, content, referrers } =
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

    fn with<T>(&self, name: &RemoteName, look: impl FnOnce(&KeptRepository) -> Option<T>) -> Option<T> {
        self.repositories.read().get(name).and_then(look)
    }

    pub fn image(&self, name: &ImageName) -> Option<Arc<KeptImage>> {
        self.with(&name.name, |it| it.images.get(&name.reference).cloned())
    }

    /// An image of this repository that has the manifest or blob.
    pub fn holder(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<KeptImage>> {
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

    pub fn images_of(&self, name: &RemoteName) -> Vec<(ImageName, Arc<KeptImage>)> {
        let named = |(reference, image): (&Reference, &Arc<KeptImage>)| {
            (ImageName { name: name.clone(), reference: reference.clone() }, image.clone())
        };
        self.with(name, |it| Some(it.images.iter().map(named).collect())).unwrap_or_default()
    }

    pub fn images(&self) -> Vec<(ImageName, Arc<KeptImage>)> {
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
        let find = |repository: &KeptRepository| {
            let referrers =
                repository.referrers.get(subject).iter().filter_map(|image| image.referrer.as_ref());
            let sorted: BTreeMap<_, _> =
                referrers.map(|it| (&it.descriptor.digest, &it.descriptor)).collect();
            Some(sorted.into_values().cloned().collect())
        };
        self.with(name, find).unwrap_or_default()
    }
}

fn read_image(path: &Path) -> io::Result<Option<KeptImage>> {
    files::read_json(path)
}

impl Store {
    /// Does not wait for the disk, and nor do its methods.
    pub fn kept(&self) -> &KeptIndex {
        &self.kept
    }

    pub(super) fn index_kept(&self) -> io::Result<()> {
        each_name(&self.layout.kept_images(), |name, file, entry| {
            let Some(reference) = reference_from_file(file) else { return Ok(()) };
            match read_image(&entry.path())? {
                Some(image) => {
                    self.kept.set(&ImageName { name: name.clone(), reference }, Some(image.into()))
                }
                None => self.kept.unreadable.lock().push(entry.path()),
            }
            Ok(())
        })
    }

    /// `None` if it is not kept for this repository, or is damaged.
    pub fn kept_manifest(&self, name: &RemoteName, digest: &Digest) -> io::Result<Option<Manifest>> {
        let (Some(image), Some(blob)) = (self.kept.holder(name, digest), self.find(digest)?) else {
            return Ok(None);
        };
        self.read_manifest(&blob, digest, image.manifests.get(digest).map(String::as_str))
    }

    /// Publishes an image whose content is in `arrivals` or in the store. Returns once it is on stable storage.
    pub fn keep_image(
        &self,
        name: &ImageName,
        image: &KeptImage,
        arrivals: &Arrivals,
    ) -> Result<(), PutError> {
        let _changing = self.kept.changing.lock();
        let _using = self.using(image.content());
        for digest in image.content() {
            match arrivals.take(digest) {
                Some(staged) => self.admit_kept(&staged, digest)?,
                None if self.keep(digest)? => {}
                None => return Err(PutError::Missing(digest.clone())),
            }
        }
        for (name, image) in image.entries(name, |name| self.kept.image(name)) {
            self.write_file(&self.layout.kept_image(&name), &files::to_json(&image)?, Promised)?;
            self.kept.set(&name, Some(Arc::new(image)));
        }
        Ok(())
    }

    /// Unpublishes an image. Its content stays until [`Self::release`] or collection.
    pub fn drop_image(&self, name: &ImageName) -> io::Result<()> {
        let _changing = self.kept.changing.lock();
        let path = self.layout.kept_image(name);
        files::remove_durably(&path)?;
        let _ = path.ancestors().skip(1).take(2).try_for_each(std::fs::remove_dir);
        self.kept.set(name, None);
        Ok(())
    }

    /// Links those of a kept image's manifests and blobs that are `needed` to its repository, as if they had
    /// been downloaded for it. While the image is kept they are served without a link.
    pub fn link_kept(&self, name: &ImageName, needed: impl Fn(&Digest) -> bool) -> io::Result<()> {
        let Some(image) = self.kept.image(name) else { return Ok(()) };
        image.content().filter(|digest| needed(digest)).try_for_each(|digest| {
            let media_type = image.manifests.get(digest).cloned();
            self.link(digest, &Provenance { name: name.name.clone(), supplier: None, media_type })
        })
    }

    /// Of `digests`, those that nothing keeps any more go back to the cache, or away if they were never in it.
    pub fn release(&self, digests: &HashSet<Digest>) -> io::Result<()> {
        self.with_live(Duration::MAX, |live| {
            let release =
                |digest| self.unless_spared(digest, || self.stop_keeping(digest).map(|_| true)).map(drop);
            digests.difference(live).try_for_each(release)
        })?;
        self.enforce_limits_afresh()
    }

    /// Fails if an image's file is damaged, since any blob might then be one of its.
    pub(super) fn kept_content(&self) -> io::Result<HashSet<Digest>> {
        if let Some(path) = self.unreadable_images().first() {
            let message = format!("{path} is damaged; import or pin that image again, or delete the file");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(self.kept.repositories.read().values().flat_map(|it| it.content.0.keys().cloned()).collect())
    }

    pub fn unreadable_images(&self) -> Vec<String> {
        let mut paths = self.kept.unreadable.lock();
        paths.retain(|path| path.exists() && !matches!(read_image(path), Ok(Some(_))));
        paths.iter().map(|path| path.display().to_string()).collect()
    }

    /// The images that lack something, sorted.
    pub(super) fn broken_images(&self) -> io::Result<Vec<String>> {
        if self.kept.follows_bucket.load(Relaxed) {
            return Ok(Vec::new());
        }
        let mut broken = self.unreadable_images();
        for (name, image) in self.kept.images() {
            for digest in image.content() {
                let is_lost = if self.is_read_only() {
                    self.open_blob(digest)?.is_none()
                } else if self.layout.blob(Area::Kept, digest).try_exists()? {
                    false
                } else {
                    // A pull may have fetched a lost blob again, into the cache.
                    let _using = self.using([digest]);
                    self.kept.holder(&name.name, digest).is_some() && !self.keep(digest)?
                };
                if is_lost {
                    broken.push(name.to_string());
                    break;
                }
            }
        }
        broken.sort();
        Ok(broken)
    }
}
