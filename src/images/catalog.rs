//! `ls`, `missing` and `inventory`: the store's content as images. Nothing here dials an upstream.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::tree::{Image, Tree};
use super::{CommandContext, Inventory};
use crate::oci::MutableRef;
use crate::oci::{Digest, ImageName, Index, Manifest, Platform, Reference, RemoteName};
use crate::storage::disk::{PinReason, PrivateContent};

/// An image whose top manifest is here, with those of its platforms whose manifests are.
pub struct CatalogEntry {
    pub image: Image,
    pub pinned: Option<PinReason>,
    pub source: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedImage {
    pub name: String,
    pub digest: Digest,
    /// Of what is stored.
    pub size: u64,
    pub platforms: BTreeSet<Platform>,
    pub complete: bool,
    #[serde(rename = "kept")]
    pub pinned: Option<PinReason>,
    /// It was fetched with a client's login, and is served only to clients whom its registry accepts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub private: bool,
    pub last_pull: Option<String>,
    pub source: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Miss {
    pub name: String,
    pub last_asked: String,
}

pub fn timestamp(seconds: u64) -> String {
    const YEAR_9999: u64 = 253_370_764_800;
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(YEAR_9999));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// The cache holds such a list as if it were an index.
fn is_list_of_referrers(manifest: &Manifest) -> bool {
    serde_json::from_slice::<Index>(&manifest.bytes).is_ok_and(|list| list.to_bytes() == manifest.bytes)
}

/// Drops each image that is named by a digest which another image of its repository has.
pub fn drop_contained<T>(items: &mut Vec<T>, image: impl Fn(&T) -> Option<&Image>) {
    let mut contained = HashSet::new();
    for Image { name, tree } in items.iter().filter_map(&image) {
        let own = usize::from(matches!(name.reference, Reference::Digest(_)));
        contained.extend(tree.manifests[own..].iter().map(|it| ImageName::by_digest(&name.name, &it.digest)));
    }
    items.retain(|item| image(item).is_none_or(|image| !contained.contains(&image.name)));
}

impl CommandContext<'_> {
    pub(super) fn peek_manifest(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Manifest>> {
        Manifest::parse(self.peek(name, digest)?, digest.clone(), None).ok().map(Arc::new)
    }

    pub(super) fn stored(&self, image: &ImageName) -> Option<CatalogEntry> {
        let (name, pinned) = (&image.name, self.store.pins.image(image));
        let (digest, source) = match (&pinned, &image.reference) {
            (Some(pinned), _) => (pinned.digest.clone(), pinned.source.clone()),
            (None, Reference::Digest(digest)) => (digest.clone(), String::new()),
            (None, Reference::Tag(tag)) => {
                let record = self.store.tags.get(name, &MutableRef::Tag(tag.clone())).ok()??;
                (record.digest, record.source)
            }
        };
        let root = self.peek_manifest(name, &digest)?;
        let tree = Tree::walk(root, &mut |child| Ok(self.peek_manifest(name, &child.digest))).ok()?;
        Some(CatalogEntry {
            image: Image { name: image.clone(), tree },
            pinned: pinned.map(|it| it.reason),
            source,
        })
    }

    /// What a command means by a name: the private image, if that is stored and no public one is.
    pub(super) fn meaning_of(&self, name: &ImageName) -> ImageName {
        let private = name.private();
        if self.stored(&private).is_some() && self.stored(name).is_none() { private } else { name.clone() }
    }

    /// Attachments included, sorted by name.
    pub(super) fn catalog(&self) -> Result<Vec<CatalogEntry>> {
        let pinned = self.store.pins.images().into_iter().map(|(name, _)| name);
        let names: HashSet<ImageName> = pinned.chain(self.store.cached_names()?).collect();
        let mut catalog: Vec<CatalogEntry> = names.iter().filter_map(|name| self.stored(name)).collect();
        catalog.retain(|CatalogEntry { image, pinned, .. }| {
            let is_named = pinned.is_some() || matches!(image.name.reference, Reference::Tag(_));
            is_named || !is_list_of_referrers(image.tree.root())
        });
        let by_digest = |stored: &CatalogEntry| matches!(stored.image.name.reference, Reference::Digest(_));
        let pinned_by_digest = catalog.iter().filter(|stored| stored.pinned.is_some() && by_digest(stored));
        let pinned_by_digest: HashSet<_> = pinned_by_digest.map(|stored| stored.image.name.clone()).collect();
        drop_contained(&mut catalog, |stored| Some(&stored.image));
        // What is pinned is always shown, or nobody would know to remove it.
        let shown: HashSet<_> = catalog.iter().map(|stored| stored.image.name.clone()).collect();
        catalog.extend(pinned_by_digest.difference(&shown).filter_map(|name| self.stored(name)));
        catalog.sort_by_cached_key(|it| (it.image.name.public().to_string(), it.image.name.name.is_private));
        Ok(catalog)
    }

    pub(super) fn is_complete(&self, Image { name, tree }: &Image) -> bool {
        !tree.is_hollow() && tree.blobs().keys().all(|it| self.stored_size(&name.name, it).is_some())
    }

    /// Those on offer, each with its manifest.
    pub(super) fn platforms(&self, Image { name, tree }: &Image) -> Vec<(Platform, Digest)> {
        tree.platforms(|config| self.peek(&name.name, config))
    }

    pub(super) fn platforms_taken(&self, image: &Image) -> BTreeSet<Platform> {
        let taken = self.platforms(image).into_iter().filter(|(_, digest)| image.tree.contains(digest));
        taken.map(|(platform, _)| platform).collect()
    }

    /// When a client last had this image, under its name or by its digest.
    pub(super) fn last_pull(&self, Image { name, tree }: &Image) -> Option<u64> {
        let digest = &tree.root().digest;
        let names = [name, &ImageName::by_digest(&name.name, digest)];
        let pulls = names.into_iter().filter_map(|name| self.store.history.last_pull(name));
        pulls.filter(|pull| pull.digest == *digest).map(|pull| pull.time).max()
    }

    pub fn list(&self) -> Result<Vec<ListedImage>> {
        let describe = |CatalogEntry { image, pinned, source }: CatalogEntry| {
            let content: HashSet<&Digest> = image.tree.content().collect();
            ListedImage {
                name: image.name.public().to_string(),
                private: image.name.name.is_private,
                digest: image.tree.root().digest.clone(),
                size: content.iter().filter_map(|digest| self.stored_size(&image.name.name, digest)).sum(),
                platforms: self.platforms_taken(&image),
                complete: self.is_complete(&image),
                pinned,
                last_pull: self.last_pull(&image).map(timestamp),
                source: Some(source).filter(|source| !source.is_empty()),
            }
        };
        Ok(self
            .catalog()?
            .into_iter()
            .filter(|stored| stored.image.subject().is_none())
            .map(describe)
            .collect())
    }

    /// What has arrived since it was asked for is left out.
    pub fn missing(&self) -> Vec<Miss> {
        let mut misses = self.store.history.misses();
        let is_whole =
            |name: &ImageName| self.stored(name).is_some_and(|stored| self.is_complete(&stored.image));
        // A private image is first asked for, and refused, without a login.
        misses.retain(|(name, _)| !is_whole(name) && !is_whole(&name.private()));
        misses.iter_mut().for_each(|(name, _)| *name = name.public());
        misses.sort_by_cached_key(|(name, time)| (name.to_string(), Reverse(*time)));
        misses.dedup_by(|(one, _), (other, _)| one == other);
        misses
            .iter()
            .map(|(name, time)| Miss { name: name.to_string(), last_asked: timestamp(*time) })
            .collect()
    }

    /// The site's platforms are those that its clients have asked for, or until then those that it holds.
    pub fn inventory(&self) -> Result<Inventory> {
        let (mut asked, mut stored) = (BTreeSet::new(), BTreeSet::new());
        for CatalogEntry { image, .. } in
            self.catalog()?.iter().filter(|stored| stored.image.subject().is_none())
        {
            stored.extend(self.platforms_taken(image));
            for (platform, digest) in self.platforms(image) {
                let is_asked = match digest == image.tree.root().digest {
                    true => self.last_pull(image).is_some(),
                    false => {
                        self.store.history.was_asked_for(&ImageName::by_digest(&image.name.name, &digest))
                    }
                };
                asked.extend(is_asked.then_some(platform));
            }
        }
        let mut digests = self.store.blobs.digests()?;
        digests.extend(self.reader.hosted.remote_digests());
        let private = PrivateContent::of(self.store);
        digests.retain(|digest| !private.contains(digest));
        Ok(Inventory::new(if asked.is_empty() { stored } else { asked }, &digests))
    }
}
