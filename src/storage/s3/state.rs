//! All that is pushed, imported and pinned, as the sum of the journal's changes. It does no I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::journal_names;
use super::layout::ObjectId;
use super::repository_state::{PushedManifest, RepositoryState, Times};
use crate::oci::{Digest, ImageName, Manifest, Part, Reference, RemoteName, Repository, Tag};
use crate::storage::disk::PinnedImage;

/// Times are in milliseconds since 1970.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// No object that was born before this is added any more.
    pub fence: u64,
    pub objects: BTreeMap<Digest, Object>,
    pub repositories: BTreeMap<Repository, RepositoryState>,
    #[serde(with = "journal_names::by_image")]
    pub images: HashMap<ImageName, Arc<PinnedImage>>,
    /// Oldest first.
    pub removals: Vec<Removal>,
}

/// Where a blob's or manifest's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    pub id: ObjectId,
    pub size: u64,
    /// A client that pushes it must upload it again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub damaged: bool,
}

/// What `rm` took out of the caches. Each replica does the same to its disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Removal {
    /// Later than that of any removal before it.
    pub at: u64,
    #[serde(with = "journal_names::repository")]
    pub name: RemoteName,
    pub tags: Vec<Tag>,
    pub content: Vec<Digest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    Object(Digest, Option<Object>),
    Blob(Repository, Digest, Option<u64>),
    Manifest(Repository, Digest, Box<PushedManifest>),
    /// Its tags go with it.
    DeleteManifest(Repository, Digest, u64),
    Tag(Repository, Tag, Option<Digest>),
    DeleteRepository(Repository),
    Image(#[serde(with = "journal_names::image")] ImageName, Option<Arc<PinnedImage>>),
    Removal(Removal),
    ExpireRemovals(u64),
    Fence(u64),
}

fn set<K: Ord + Clone, V>(map: &mut BTreeMap<K, V>, key: &K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    };
}

impl State {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Object(digest, object) => set(&mut self.objects, digest, *object),
            Change::Blob(repository, digest, used) => set(&mut self.entry(repository).blobs, digest, *used),
            Change::Manifest(repository, digest, manifest) => {
                self.entry(repository).set_manifest(digest, Some((**manifest).clone()));
            }
            Change::DeleteManifest(repository, digest, at) => {
                self.entry(repository).delete_manifest(digest, *at)
            }
            Change::Tag(repository, tag, target) => self.entry(repository).set_tag(tag, target.clone()),
            Change::DeleteRepository(repository) => drop(self.repositories.remove(repository)),
            Change::Image(name, Some(image)) => drop(self.images.insert(name.clone(), image.clone())),
            Change::Image(name, None) => drop(self.images.remove(name)),
            Change::Removal(removal) => self.removals.push(removal.clone()),
            Change::ExpireRemovals(before) => self.removals.retain(|removal| removal.at >= *before),
            Change::Fence(born) => self.fence = self.fence.max(*born),
        }
    }

    pub fn entry(&mut self, repository: &Repository) -> &mut RepositoryState {
        self.repositories.entry(repository.clone()).or_default()
    }

    pub fn is_pushed(&self, repository: &Repository) -> bool {
        self.repositories.get(repository).is_some_and(|it| !it.manifests().is_empty() || it.deleted.is_some())
    }

    /// Those of `digests` that no repository or image has.
    pub fn unused<'a>(&self, digests: impl IntoIterator<Item = &'a Digest>) -> HashSet<Digest> {
        let mut unused: HashSet<Digest> = digests.into_iter().cloned().collect();
        let pushed = self.repositories.values().flat_map(|it| it.blobs.keys().chain(it.manifests().keys()));
        pushed.chain(self.images.values().flat_map(|it| it.content())).for_each(|it| _ = unused.remove(it));
        unused
    }

    pub fn is_sound(&self, digest: &Digest) -> bool {
        self.objects.get(digest).is_some_and(|object| !object.damaged)
    }

    /// When the repository last used the blob, if it has it.
    pub fn blob(&self, repository: &Repository, digest: &Digest) -> Option<u64> {
        self.repositories.get(repository)?.blobs.get(digest).copied()
    }

    pub fn manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Option<(&Digest, &PushedManifest)> {
        let pushed = self.repositories.get(repository)?;
        pushed.manifests().get_key_value(match reference {
            Reference::Digest(digest) => digest,
            Reference::Tag(tag) => pushed.tags().get(tag)?,
        })
    }

    /// The manifest was pushed no earlier than its object was born.
    pub fn times(&self, digest: &Digest, manifest: &PushedManifest) -> Times {
        let pushed = || self.objects.get(digest).map_or(0, |object| object.id.born);
        manifest.times.unwrap_or_else(|| Times { pushed: pushed(), ..Times::default() })
    }

    /// The change that records a use of a manifest at `time`, if the repository has it.
    pub fn use_of(
        &self,
        repository: &Repository,
        reference: &Reference,
        time: u64,
        edit: impl FnOnce(&mut Times),
    ) -> Option<Change> {
        let (digest, manifest) = self.manifest(repository, reference)?;
        let mut times = self.times(digest, manifest);
        times.used = times.used.max(time);
        edit(&mut times);
        let manifest = PushedManifest { times: Some(times), ..manifest.clone() };
        Some(Change::Manifest(repository.clone(), digest.clone(), Box::new(manifest)))
    }

    /// The changes that point a tag at `target`, or remove it, at `time`.
    pub fn moving_tag(
        &self,
        repository: &Repository,
        tag: &Tag,
        target: Option<&Digest>,
        time: u64,
    ) -> impl Iterator<Item = Change> {
        let reference = Reference::Tag(tag.clone());
        let has_moved = self.manifest(repository, &reference).map(|(former, _)| former) != target;
        let left = self.use_of(repository, &reference, time, |_| {}).filter(|_| has_moved);
        left.into_iter().chain([Change::Tag(repository.clone(), tag.clone(), target.cloned())])
    }

    /// What `manifest` names and the repository lacks.
    pub fn lacking(&self, repository: &Repository, manifest: &Manifest) -> Vec<Part> {
        let pushed = self.repositories.get(repository);
        let is_lacking = |(part, is_child): &(Part, bool)| {
            let is_linked = pushed.is_some_and(|pushed| {
                (*is_child && pushed.manifests().contains_key(&part.digest))
                    || (!part.is_manifest && pushed.blobs.contains_key(&part.digest))
            });
            !(is_linked && self.is_sound(&part.digest))
        };
        manifest.distinct_parts().filter(is_lacking).map(|(part, _)| part).collect()
    }
}
