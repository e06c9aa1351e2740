//! `ls --pushed`.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Graph, PushedName};
use crate::images::CommandContext;
use crate::images::catalog::timestamp;
use crate::images::tree::Tree;
use crate::oci::{Digest, Manifest, Platform, Reference, Repository, Tag};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PushedImage {
    /// With its digest if it has no tag.
    pub name: PushedName,
    pub repository: Repository,
    pub tag: Option<Tag>,
    pub digest: Digest,
    /// With its children and attachments. Layers that images share count for each.
    pub size: u64,
    pub platforms: BTreeSet<Platform>,
    pub pushed: String,
    pub last_pull: Option<String>,
}

impl CommandContext<'_> {
    /// Sorted by repository. In each, the tags come first, and then the images without one, oldest first.
    pub fn list_pushed(&self) -> Result<Vec<PushedImage>> {
        let mut pulls = HashMap::<(Repository, Digest), u64>::new();
        for ((repository, _), pull) in self.store.history.pushed_pulls() {
            let time = pulls.entry((repository, pull.digest)).or_default();
            *time = pull.time.max(*time);
        }
        let mut images = Vec::new();
        for repository in self.pushed_repositories()? {
            let contents = self.contents(&repository)?;
            let (graph, first) = (Graph::of(&contents), images.len());
            let mut listed: Vec<_> = contents.manifests.iter().filter(|it| graph.is_image(it.0)).collect();
            listed.sort_by_key(|(_, entry)| entry.pushed);
            for (digest, entry) in listed {
                let content = graph.content(graph.family([digest]));
                let size = content.into_iter().filter_map(|it| self.reader.hosted.size(it)).sum();
                let tree = self.pushed_tree(&repository, digest);
                let platforms = tree.map(|tree| self.pushed_platforms(&tree)).unwrap_or_default();
                let pulled = pulls.get(&(repository.clone(), digest.clone())).copied();
                let mut tags: Vec<_> = graph.tags_of(digest).iter().map(|tag| Some((*tag).clone())).collect();
                tags.extend(tags.is_empty().then_some(None));
                images.extend(tags.into_iter().map(|tag| PushedImage {
                    name: PushedName {
                        repository: repository.clone(),
                        reference: Some(
                            tag.clone().map_or(Reference::Digest(digest.clone()), Reference::Tag),
                        ),
                    },
                    repository: repository.clone(),
                    tag,
                    digest: digest.clone(),
                    size,
                    platforms: platforms.clone(),
                    pushed: timestamp(entry.pushed / 1000),
                    last_pull: pulled.max(entry.pulled.map(|it| it / 1000)).map(timestamp),
                }));
            }
            images[first..].sort_by_cached_key(|it| (it.tag.is_none(), it.tag.clone()));
        }
        Ok(images)
    }

    pub(in crate::images) fn pushed_manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Option<Arc<Manifest>> {
        self.runtime.block_on(self.reader.hosted.manifest(repository, reference)).ok()?
    }

    /// `None` if it cannot be read.
    pub(in crate::images) fn pushed_tree(&self, repository: &Repository, digest: &Digest) -> Option<Tree> {
        let load = |digest: &Digest| self.pushed_manifest(repository, &Reference::Digest(digest.clone()));
        Tree::walk(load(digest)?, &mut |child| Ok(load(&child.digest))).ok()
    }

    pub(in crate::images) fn pushed_platforms(&self, tree: &Tree) -> BTreeSet<Platform> {
        let remote = |digest: &Digest| self.runtime.block_on(self.reader.hosted.remote_document(digest));
        let platforms = tree.platforms(|config| self.store.blobs.document(config).or_else(|| remote(config)));
        platforms.into_iter().map(|(platform, _)| platform).collect()
    }
}
