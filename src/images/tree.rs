//! An image as the manifests that make it up.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::oci::{Descriptor, Digest, ImageName, Index, Manifest, Part, Platform, PlatformFields};
use crate::storage::disk::{PinReason, PinnedImage, Referrer};

/// Real indexes nest once or twice.
const MAX_DEPTH: usize = 8;

/// An entry of an index.
pub struct Child {
    pub digest: Digest,
    pub media_type: String,
    pub platform: Option<Platform>,
    /// The sibling that this is BuildKit's attestation for.
    attests: Option<Digest>,
}

pub fn children_of(index: &Manifest) -> Vec<Child> {
    if index.children.is_empty() {
        return Vec::new();
    }
    #[derive(Deserialize)]
    struct Platforms {
        manifests: Vec<ArchiveEntry>,
    }
    #[derive(Deserialize)]
    struct ArchiveEntry {
        platform: Option<PlatformFields>,
    }
    // Apart, so that a malformed platform costs no entry.
    let entries = serde_json::from_slice::<Index>(&index.bytes).unwrap_or_default().manifests;
    let platforms = serde_json::from_slice::<Platforms>(&index.bytes).map(|it| it.manifests);
    let mut platforms = platforms.unwrap_or_default().into_iter();
    let child = |entry: Descriptor| {
        let attests = entry.annotation("vnd.docker.reference.digest").and_then(|digest| digest.parse().ok());
        let platform =
            platforms.next().and_then(|it| Platform::of(it.platform?)).filter(|_| attests.is_none());
        Child { digest: entry.digest, media_type: entry.media_type, platform, attests }
    };
    entries.into_iter().map(child).collect()
}

/// Loads an entry of an index, or leaves it out.
pub type Load<'a> = dyn FnMut(&Child) -> Result<Option<Arc<Manifest>>> + 'a;

pub struct Tree {
    /// The root first.
    pub manifests: Vec<Arc<Manifest>>,
    /// BuildKit's cache is an index whose entries are blobs.
    loose: Vec<Part>,
}

impl Tree {
    pub fn walk(root: Arc<Manifest>, load: &mut Load<'_>) -> Result<Self> {
        let mut tree = Self { manifests: Vec::new(), loose: Vec::new() };
        tree.add(root, load, &mut HashSet::new(), 0)?;
        Ok(tree)
    }

    fn add(
        &mut self,
        manifest: Arc<Manifest>,
        load: &mut Load<'_>,
        taken: &mut HashSet<Digest>,
        depth: usize,
    ) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, "its indexes are nested more than {MAX_DEPTH} deep");
        taken.insert(manifest.digest.clone());
        self.manifests.push(manifest.clone());
        let mut children: Vec<_> = children_of(&manifest).into_iter().zip(&manifest.children).collect();
        children.sort_by_key(|(child, _)| child.attests.is_some());
        for (child, part) in children {
            if [".layer.", ".cacheconfig."].iter().any(|word| child.media_type.contains(word)) {
                self.loose.push(part.clone());
            } else if !taken.contains(&child.digest)
                && child.attests.as_ref().is_none_or(|sibling| taken.contains(sibling))
                && let Some(manifest) = load(&child)?
            {
                self.add(manifest, load, taken, depth + 1)?;
            }
        }
        Ok(())
    }

    pub fn root(&self) -> &Manifest {
        &self.manifests[0]
    }

    /// Whether this is an index that has had all its images left out.
    pub fn is_hollow(&self) -> bool {
        self.loose.is_empty() && self.manifests.iter().all(|manifest| !manifest.children.is_empty())
    }

    pub fn contains(&self, digest: &Digest) -> bool {
        self.manifests.iter().any(|manifest| manifest.digest == *digest)
    }

    /// Configs and layers, foreign ones too.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.manifests.iter().flat_map(|manifest| manifest.blobs()).chain(&self.loose)
    }

    /// The configs and layers that a registry serves, with their sizes.
    pub fn blobs(&self) -> BTreeMap<&Digest, u64> {
        self.parts().filter(|part| !part.foreign).map(|part| (&part.digest, part.size)).collect()
    }

    /// Manifests, configs and layers.
    pub fn content(&self) -> impl Iterator<Item = &Digest> {
        self.manifests.iter().map(|it| &it.digest).chain(self.parts().map(|part| &part.digest))
    }

    /// Every platform that is on offer, taken or not, with its manifest. `read` supplies a config.
    pub fn platforms(&self, read: impl Fn(&Digest) -> Option<bytes::Bytes>) -> Vec<(Platform, Digest)> {
        let root = self.root();
        let config = root.config.as_ref().filter(|_| root.is_container_image());
        let own = config.and_then(|it| Platform::of(serde_json::from_slice(&read(&it.digest)?).ok()?));
        let children = self.manifests.iter().flat_map(|manifest| children_of(manifest));
        let listed = children.filter_map(|child| Some((child.platform?, child.digest)));
        own.map(|platform| (platform, root.digest.clone())).into_iter().chain(listed).collect()
    }

    pub fn to_pinned(&self, reason: PinReason, source: &str) -> PinnedImage {
        let root = self.root();
        PinnedImage {
            digest: root.digest.clone(),
            reason,
            source: source.into(),
            manifests: self.manifests.iter().map(|it| (it.digest.clone(), it.media_type.clone())).collect(),
            blobs: self.blobs().into_keys().cloned().collect(),
            referrer: root.subject.clone().map(|subject| Referrer { subject, descriptor: root.descriptor() }),
        }
    }
}

pub struct Image {
    pub name: ImageName,
    pub tree: Tree,
}

impl Image {
    /// The manifest that this is a signature, an attestation or the like of.
    pub fn subject(&self) -> Option<Digest> {
        self.tree.root().subject.clone().or_else(|| self.name.attached_to())
    }
}
