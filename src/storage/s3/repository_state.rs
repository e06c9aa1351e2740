//! One pushed repository in the state, indexed so that no request looks at all its tags or manifests.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::oci::{Descriptor, Digest, Manifest, Tag};
use crate::storage::disk::Referrer;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub struct RepositoryState {
    /// With when each was last uploaded, asked about, or named by a manifest that was deleted.
    pub blobs: BTreeMap<Digest, u64>,
    manifests: BTreeMap<Digest, PushedManifest>,
    tags: BTreeMap<Tag, Digest>,
    /// When a manifest was last deleted.
    pub deleted: Option<u64>,
    /// No manifest was pushed later.
    #[serde(skip)]
    pub last_push: u64,
    #[serde(skip)]
    tags_by_target: Index<Tag>,
    #[serde(skip)]
    referrers_by_subject: Index<Digest>,
}

/// The indexes are no part of the format.
#[derive(Deserialize)]
struct Stored {
    blobs: BTreeMap<Digest, u64>,
    manifests: BTreeMap<Digest, PushedManifest>,
    tags: BTreeMap<Tag, Digest>,
    deleted: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushedManifest {
    pub media_type: String,
    pub parts: Vec<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub referrer: Option<Referrer>,
    /// An older release writes none, and drops it from a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub times: Option<Times>,
}

/// See [`ManifestEntry`](crate::storage::pushed::ManifestEntry).
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Times {
    pub pushed: u64,
    pub was_tagged: bool,
    pub used: u64,
    pub pulled: Option<u64>,
    pub leased_until: u64,
}

/// Sorted pairs take less memory than a set for each digest. No item is `None`: that is where a
/// digest's range begins.
type Index<T> = BTreeSet<(Digest, Option<T>)>;

fn items<'a, T: Ord>(index: &'a Index<T>, key: &'a Digest) -> impl Iterator<Item = &'a T> {
    index.range((key.clone(), None)..).take_while(move |(it, _)| it == key).flat_map(|(_, item)| item)
}

impl RepositoryState {
    pub fn manifests(&self) -> &BTreeMap<Digest, PushedManifest> {
        &self.manifests
    }

    pub fn tags(&self) -> &BTreeMap<Tag, Digest> {
        &self.tags
    }

    pub fn tags_of(&self, digest: &Digest) -> Vec<Tag> {
        items(&self.tags_by_target, digest).cloned().collect()
    }

    /// Sorted by digest.
    pub fn referrers<'a>(&'a self, subject: &'a Digest) -> impl Iterator<Item = &'a Descriptor> {
        items(&self.referrers_by_subject, subject)
            .filter_map(|digest| Some(&self.manifests.get(digest)?.referrer.as_ref()?.descriptor))
    }

    pub fn set_tag(&mut self, tag: &Tag, target: Option<Digest>) {
        if let Some(former) = self.tags.remove(tag) {
            self.tags_by_target.remove(&(former, Some(tag.clone())));
        }
        if let Some(target) = target {
            self.tags_by_target.insert((target.clone(), Some(tag.clone())));
            self.tags.insert(tag.clone(), target);
        }
    }

    /// Returns the one that was there.
    pub fn set_manifest(
        &mut self,
        digest: &Digest,
        manifest: Option<PushedManifest>,
    ) -> Option<PushedManifest> {
        let pair = |it: &PushedManifest| Some((it.referrer.as_ref()?.subject.clone(), Some(digest.clone())));
        let former = self.manifests.remove(digest);
        if let Some(pair) = former.as_ref().and_then(pair) {
            self.referrers_by_subject.remove(&pair);
        }
        if let Some(manifest) = manifest {
            self.last_push = self.last_push.max(manifest.times.map_or(0, |it| it.pushed));
            self.referrers_by_subject.extend(pair(&manifest));
            self.manifests.insert(digest.clone(), manifest);
        }
        former
    }

    /// Its tags go with it.
    pub fn delete_manifest(&mut self, digest: &Digest, at: u64) {
        for part in self.set_manifest(digest, None).iter().flat_map(|manifest| &manifest.parts) {
            self.blobs.entry(part.clone()).and_modify(|used| *used = at);
        }
        self.tags_of(digest).iter().for_each(|tag| self.set_tag(tag, None));
        self.deleted = Some(at);
    }
}

impl From<Stored> for RepositoryState {
    fn from(Stored { blobs, manifests, tags, deleted }: Stored) -> Self {
        let mut pushed = Self { blobs, deleted, ..Default::default() };
        manifests.into_iter().for_each(|(digest, manifest)| _ = pushed.set_manifest(&digest, Some(manifest)));
        tags.into_iter().for_each(|(tag, target)| pushed.set_tag(&tag, Some(target)));
        pushed
    }
}

impl From<&Manifest> for PushedManifest {
    fn from(manifest: &Manifest) -> Self {
        Self {
            media_type: manifest.media_type.clone(),
            parts: manifest.distinct_parts().map(|(part, _)| part.digest).collect(),
            referrer: manifest
                .subject
                .clone()
                .map(|subject| Referrer { subject, descriptor: manifest.descriptor() }),
            times: None,
        }
    }
}
