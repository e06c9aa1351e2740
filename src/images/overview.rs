//! The store as the status page shows it. Private images are left out.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::CommandContext;
use super::pushed::Graph;
use super::tree::{Image, Tree};
use crate::oci::{
    Descriptor, Digest, ImageName, Index, MutableRef, Platform, Reference, ReferrersQuery, RemoteName,
    Repository, Tag,
};
use crate::policy::signatures::{claims_to_be_attestation, may_be_signature};
use crate::storage::disk::PinReason;

const NOTATION: &str = "application/vnd.cncf.notary.signature";

/// Why a repository's images are here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Pushed,
    Built,
    Imported,
    Pinned,
    Cached,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pushed => "pushed",
            Self::Built => "built",
            Self::Imported => "imported",
            Self::Pinned => "pinned",
            Self::Cached => "cached",
        }
    }

    fn of(pinned: Option<PinReason>) -> Self {
        pinned
            .map_or(Self::Cached, |it| if it == PinReason::Imported { Self::Imported } else { Self::Pinned })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RepositoryName {
    pub kind: Kind,
    pub name: String,
}

/// The sorted tags of each repository, without those of signatures and the like.
pub type Overview = BTreeMap<RepositoryName, Vec<Tag>>;

/// In bytes. A layer counts once in each figure that has it.
#[derive(Default)]
pub struct SpaceUse {
    pub repositories: HashMap<RepositoryName, u64>,
    pub pushed: u64,
    /// The part of `pushed` that no tagged image needs.
    pub untagged: u64,
    pub pinned: u64,
}

pub struct TagDetails {
    pub digest: Digest,
    /// Of what is stored.
    pub size: u64,
    pub platforms: BTreeSet<Platform>,
    pub is_complete: bool,
    /// Those that are stored. Nothing has verified them.
    pub signatures: usize,
    pub other_attachments: usize,
    /// In seconds since 1970.
    pub last_pull: Option<u64>,
}

/// The numbers of signatures and of other attachments.
fn count_attachments(
    digest: &Digest,
    referrers: &[Descriptor],
    has_tag: impl Fn(Tag) -> bool,
) -> (usize, usize) {
    let is_signature = |it: &&Descriptor| {
        it.artifact_type.as_deref() == Some(NOTATION)
            || (may_be_signature(it) && !claims_to_be_attestation(it))
    };
    let signatures = referrers.iter().filter(is_signature).count();
    let [sig, att, sbom] = ["sig", "att", "sbom"]
        .map(|suffix| usize::from(format!("{}.{suffix}", digest.dashed()).parse().is_ok_and(&has_tag)));
    (signatures + sig, referrers.len() - signatures + att + sbom)
}

impl CommandContext<'_> {
    /// Reads no manifest, and does not wait for a bucket.
    pub fn overview(&self) -> Result<Overview> {
        let mut overview = Overview::new();
        for (name, tags) in self.reader.hosted.known_tags()? {
            overview.insert(RepositoryName { kind: Kind::Pushed, name: name.to_string() }, tags);
        }
        let mut add = |kind, name: &RemoteName, tags: Vec<Tag>| {
            if !name.is_private {
                overview.entry(RepositoryName { kind, name: name.to_string() }).or_default().extend(tags);
            }
        };
        self.store.tags.list_all()?.into_iter().for_each(|(name, tags)| add(Kind::Cached, &name, tags));
        let pinned = self.store.pins.images().into_iter().map(|(name, it)| (Kind::of(Some(it.reason)), name));
        let built = self.reader.builds.iter().flat_map(|builds| builds.tags().into_keys());
        for (kind, ImageName { name, reference }) in pinned.chain(built.map(|name| (Kind::Built, name))) {
            if let Reference::Tag(tag) = reference {
                add(kind, &name, vec![tag]);
            }
        }
        for tags in overview.values_mut() {
            tags.retain(|tag| tag.attached_to().is_none());
            tags.sort();
        }
        Ok(overview)
    }

    /// Reads every manifest.
    pub fn space_use(&self) -> Result<SpaceUse> {
        let (mut space, hosted) = (SpaceUse::default(), &self.reader.hosted);
        let (mut sizes, mut tagged) = (HashMap::new(), HashSet::new());
        for (repository, _) in hosted.known_tags()? {
            let contents = self.contents(&repository)?;
            let graph = Graph::of(&contents);
            let unused = graph.unused(&HashSet::new(), |_, _| false);
            tagged.extend(
                graph
                    .content(contents.manifests.keys().filter(|it| !unused.contains(it)))
                    .into_iter()
                    .cloned(),
            );
            let size = |it: &Digest| *sizes.entry(it.clone()).or_insert_with(|| hosted.size(it).unwrap_or(0));
            let size = graph.content(contents.manifests.keys()).into_iter().map(size).sum();
            space
                .repositories
                .insert(RepositoryName { kind: Kind::Pushed, name: repository.to_string() }, size);
        }
        let pinned = self.store.pins.content();
        let untagged = sizes.iter().filter(|(it, _)| !tagged.contains(it) && !pinned.contains(it));
        (space.pushed, space.untagged) = (sizes.values().sum(), untagged.map(|(_, size)| size).sum());
        space.pinned = pinned.iter().filter_map(|it| hosted.size(it)).sum();

        let built: HashSet<_> =
            self.reader.builds.iter().flat_map(|it| it.tags().into_keys()).map(|it| it.name).collect();
        let mut content = HashMap::<(Kind, RemoteName), HashSet<Digest>>::new();
        for (image, pinned) in self.store.pins.images() {
            content
                .entry((Kind::of(Some(pinned.reason)), image.name))
                .or_default()
                .extend(pinned.content().cloned());
        }
        for ImageName { name, reference } in self.store.cached_names()? {
            let manifest = reference.digest().and_then(|digest| self.peek_manifest(&name, digest));
            let kind = if built.contains(&name) { Kind::Built } else { Kind::Cached };
            let digests =
                manifest.iter().flat_map(|it| it.blobs().map(|part| &part.digest).chain([&it.digest]));
            content.entry((kind, name)).or_default().extend(digests.cloned());
        }
        for ((kind, name), digests) in content.into_iter().filter(|((_, name), _)| !name.is_private) {
            let size = digests.iter().filter_map(|it| self.stored_size(&name, it)).sum();
            space.repositories.insert(RepositoryName { kind, name: name.to_string() }, size);
        }
        Ok(space)
    }

    /// `None` if its manifest is gone or cannot be read now.
    pub fn tag_details(
        &self,
        RepositoryName { kind, name }: &RepositoryName,
        tag: &Tag,
    ) -> Option<TagDetails> {
        if !matches!(kind, Kind::Cached | Kind::Built) && self.reader.hosted.outage().is_some() {
            return None;
        }
        if *kind == Kind::Pushed {
            return self.pushed_details(&name.parse().ok()?, tag);
        }
        let name: RemoteName = name.parse().ok()?;
        let tagged = ImageName::tagged(&name, tag.clone());
        let digest = match kind {
            Kind::Built => self.reader.builds.as_ref()?.tags().remove(&tagged)?,
            Kind::Cached => self.store.tags.get(&name, &MutableRef::Tag(tag.clone())).ok()??.digest,
            _ => self.store.pins.image(&tagged)?.digest.clone(),
        };
        let image = Image { name: tagged, ..self.stored(&ImageName::by_digest(&name, &digest))?.image };
        let mut referrers = self.store.pins.referrers(&name, &digest);
        if referrers.is_empty() {
            let list = self.store.tags.get(&name, &MutableRef::Referrers(digest.clone())).ok().flatten();
            let list =
                list.and_then(|it| serde_json::from_slice::<Index>(&self.peek(&name, &it.digest)?).ok());
            referrers = list.unwrap_or_default().manifests;
        }
        let has_tag = |tag| self.stored(&ImageName::tagged(&name, tag)).is_some();
        let (signatures, other_attachments) = count_attachments(&digest, &referrers, has_tag);
        Some(TagDetails {
            size: size_of_tree(&image.tree, |it| self.stored_size(&name, it)),
            platforms: self.platforms_taken(&image),
            is_complete: self.is_complete(&image),
            last_pull: self.last_pull(&image),
            digest,
            signatures,
            other_attachments,
        })
    }

    fn pushed_details(&self, repository: &Repository, tag: &Tag) -> Option<TagDetails> {
        let (hosted, reference) = (&self.reader.hosted, Reference::Tag(tag.clone()));
        let digest = self.pushed_manifest(repository, &reference)?.digest.clone();
        let tree = self.pushed_tree(repository, &digest)?;
        let referrers =
            self.runtime.block_on(hosted.referrers(repository, &digest, &ReferrersQuery::default()));
        let has_tag = |tag| self.pushed_manifest(repository, &Reference::Tag(tag)).is_some();
        let (signatures, other_attachments) =
            count_attachments(&digest, &referrers.unwrap_or_default(), has_tag);
        let pulls = [reference, Reference::Digest(digest.clone())].into_iter();
        let pulls = pulls.filter_map(|it| self.store.history.last_pushed_pull(&(repository.clone(), it)));
        Some(TagDetails {
            size: size_of_tree(&tree, |it| hosted.size(it)),
            platforms: self.pushed_platforms(&tree),
            is_complete: true,
            last_pull: pulls.filter(|pull| pull.digest == digest).map(|pull| pull.time).max(),
            digest,
            signatures,
            other_attachments,
        })
    }
}

fn size_of_tree(tree: &Tree, size: impl Fn(&Digest) -> Option<u64>) -> u64 {
    tree.content().collect::<HashSet<_>>().into_iter().filter_map(size).sum()
}
