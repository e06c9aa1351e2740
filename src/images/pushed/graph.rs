//! What keeps what in a pushed repository, and so what may be deleted. Nothing here does I/O or reads the clock.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use crate::oci::{Digest, Tag};
use crate::storage::pushed::{Deletion, ManifestEntry, RepositoryContents};

pub struct Graph<'a> {
    pub contents: &'a RepositoryContents,
    /// Without those that only attach a signature or the like.
    tags: HashMap<&'a Digest, Vec<&'a Tag>>,
    parents: HashMap<&'a Digest, Vec<&'a Digest>>,
    /// By `subject`, or by a tag that is named after it. The subject need not be in the repository.
    subjects: HashMap<&'a Digest, Vec<Digest>>,
    attachments: HashMap<Digest, Vec<&'a Digest>>,
}

fn listed<'m, K: Hash + Eq + Borrow<Digest>, V>(map: &'m HashMap<K, Vec<V>>, digest: &Digest) -> &'m [V] {
    map.get(digest).map_or(&[], Vec::as_slice)
}

impl<'a> Graph<'a> {
    pub fn of(contents: &'a RepositoryContents) -> Self {
        let (tags, parents, subjects, attachments) = Default::default();
        let mut graph = Self { contents, tags, parents, subjects, attachments };
        for (tag, digest) in &contents.tags {
            match tag.attached_to().filter(|subject| subject != digest) {
                Some(subject) => graph.attach(digest, subject),
                None => graph.tags.entry(digest).or_default().push(tag),
            }
        }
        for (digest, entry) in &contents.manifests {
            entry.subject.iter().for_each(|subject| graph.attach(digest, subject.clone()));
            for child in graph.children(digest) {
                graph.parents.entry(child).or_default().push(digest);
            }
        }
        graph
    }

    fn attach(&mut self, attachment: &'a Digest, subject: Digest) {
        self.attachments.entry(subject.clone()).or_default().push(attachment);
        self.subjects.entry(attachment).or_default().push(subject);
    }

    pub fn tags_of(&self, digest: &Digest) -> &[&'a Tag] {
        listed(&self.tags, digest)
    }

    pub fn parents_of(&self, digest: &Digest) -> &[&'a Digest] {
        listed(&self.parents, digest)
    }

    pub fn attachments_of(&self, digest: &Digest) -> &[&'a Digest] {
        listed(&self.attachments, digest)
    }

    fn parts(&self, digest: &Digest) -> &'a [Digest] {
        self.contents.manifests.get(digest).and_then(|it| it.parts.as_deref()).unwrap_or_default()
    }

    fn children(&self, digest: &Digest) -> impl Iterator<Item = &'a Digest> + use<'a> {
        let manifests = &self.contents.manifests;
        self.parts(digest).iter().filter(|part| manifests.contains_key(part))
    }

    /// Those that the repository has.
    fn subjects_of(&self, digest: &Digest) -> impl Iterator<Item = &'a Digest> {
        let subjects = listed(&self.subjects, digest).iter();
        subjects.filter_map(|it| Some(self.contents.manifests.get_key_value(it)?.0))
    }

    /// Its image may be pushed later, or live in another registry.
    fn is_attached_elsewhere(&self, digest: &Digest) -> bool {
        self.subjects_of(digest).count() < listed(&self.subjects, digest).len()
    }

    /// Whether it is an image in its own right, and not only a part or an attachment of another.
    pub fn is_image(&self, digest: &Digest) -> bool {
        !self.tags_of(digest).is_empty()
            || (self.parents_of(digest).is_empty() && self.subjects_of(digest).next().is_none())
    }

    /// `roots` with their children and attachments, and theirs.
    pub fn family(&self, roots: impl IntoIterator<Item = &'a Digest>) -> HashSet<&'a Digest> {
        let (mut found, mut pending) = (HashSet::new(), Vec::from_iter(roots));
        while let Some(digest) = pending.pop() {
            if found.insert(digest) {
                pending.extend(self.children(digest).chain(self.attachments_of(digest).iter().copied()));
            }
        }
        found
    }

    /// The manifests, and all that they name.
    pub fn content(&self, manifests: impl IntoIterator<Item = &'a Digest>) -> HashSet<&'a Digest> {
        manifests.into_iter().flat_map(|it| self.parts(it).iter().chain([it])).collect()
    }

    /// Pushed by digest since `time`, and not yet named by the index that should follow.
    pub fn awaits_index(&self, digest: &Digest, entry: &ManifestEntry, time: u64) -> bool {
        let is_later = |parent: &&Digest| self.contents.manifests[*parent].pushed >= entry.pushed;
        !entry.was_tagged
            && entry.pushed > time
            && self.subjects_of(digest).next().is_none()
            && !self.parents_of(digest).iter().any(is_later)
    }

    /// The tagged images, latest push first.
    pub fn tagged(&self) -> Vec<(&'a Digest, &'a ManifestEntry)> {
        let mut tagged: Vec<_> =
            self.contents.manifests.iter().filter(|it| self.tags.contains_key(it.0)).collect();
        tagged.sort_by_key(|(_, entry)| Reverse(entry.pushed));
        tagged
    }

    /// The manifests that neither a tag nor `is_spared` keeps. The tags of `untagged` do not count.
    pub fn unused(
        &self,
        untagged: &HashSet<&Digest>,
        is_spared: impl Fn(&Digest, &ManifestEntry) -> bool,
    ) -> HashSet<&'a Digest> {
        let mut roots = Vec::new();
        for (digest, entry) in &self.contents.manifests {
            if is_spared(digest, entry) {
                // Or it would be attached elsewhere from now on, and stay for ever.
                roots.extend(self.subjects_of(digest).chain([digest]));
            } else if self.is_attached_elsewhere(digest)
                || (self.tags.contains_key(digest) && !untagged.contains(digest))
            {
                roots.push(digest);
            }
        }
        let kept = self.family(roots);
        self.contents.manifests.keys().filter(|digest| !kept.contains(digest)).collect()
    }

    /// Deletes `manifests`, their tags, and the blobs that no other needs. A blob stays if it has been asked about
    /// since `push_began` and since the push of those manifests, because a push under way may rely on it.
    pub fn deleting(&self, manifests: &HashSet<&'a Digest>, push_began: u64) -> Deletion {
        let (gone, left): (Vec<_>, Vec<_>) =
            self.contents.manifests.iter().partition(|it| manifests.contains(it.0));
        let mut pushed = HashMap::<&Digest, u64>::new();
        for (digest, entry) in &gone {
            for part in self.parts(digest) {
                pushed.entry(part).and_modify(|time| *time = entry.pushed.max(*time)).or_insert(entry.pushed);
            }
        }
        // Any blob might be one of a damaged manifest's.
        let is_known = left.iter().all(|(_, entry)| entry.parts.is_some());
        let needed = self.content(left.iter().map(|(digest, _)| *digest));
        let is_unused = |(digest, used): &(&Digest, &u64)| {
            is_known
                && !needed.contains(digest)
                && **used <= push_began.max(*pushed.get(digest).unwrap_or(&0))
        };
        let mut ordered = gone;
        // A crash then leaves neither an attachment without its subject, nor an index without its children.
        ordered.sort_by_key(|(digest, entry)| {
            Reverse((
                self.subjects.contains_key(digest),
                self.children(digest).next().is_some(),
                entry.pushed,
            ))
        });
        let tags = self.contents.tags.iter().filter(|(_, digest)| manifests.contains(digest));
        Deletion {
            tags: tags.map(|(tag, _)| tag.clone()).collect(),
            manifests: ordered.into_iter().map(|(digest, _)| digest.clone()).collect(),
            blobs: self.contents.blobs.iter().filter(is_unused).map(|(digest, _)| digest.clone()).collect(),
            ends_repository: false,
        }
    }
}
