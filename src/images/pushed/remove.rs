//! `rm --pushed`.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Graph, push_window};
use crate::images::{CommandContext, CommandReport};
use crate::oci::{Digest, ImageName, Invalid, Reference, Repository};
use crate::storage::pushed::{Deletion, RepositoryContents};
use crate::util::clock::milliseconds_now;

/// A whole repository, or a tag or digest of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct PushedName {
    pub repository: Repository,
    pub reference: Option<Reference>,
}

impl FromStr for PushedName {
    type Err = Invalid;

    /// A host with a port is this registry's own name, since a repository's cannot have one.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (name, tag, digest) = ImageName::split_reference(text);
        let name =
            ImageName::split_registry(name).filter(|(host, _)| host.contains(':')).map_or(name, |it| it.1);
        let reference = match digest {
            Some(digest) => Some(Reference::Digest(digest.parse()?)),
            None => tag.map(str::parse).transpose()?.map(Reference::Tag),
        };
        Ok(Self { repository: name.parse()?, reference })
    }
}

impl fmt::Display for PushedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reference {
            None => write!(f, "{}", self.repository),
            Some(Reference::Tag(tag)) => write!(f, "{}:{tag}", self.repository),
            Some(Reference::Digest(digest)) => write!(f, "{}@{digest}", self.repository),
        }
    }
}

impl From<PushedName> for String {
    fn from(name: PushedName) -> Self {
        name.to_string()
    }
}

impl TryFrom<String> for PushedName {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

pub fn removing(
    contents: &RepositoryContents,
    reference: Option<&Reference>,
    push_began: u64,
) -> Result<Deletion> {
    let absent = "nothing was pushed under this name; `pullgate ls --pushed` lists what was";
    match reference {
        None => {
            ensure!(!contents.manifests.is_empty() || !contents.blobs.is_empty(), absent);
            let graph = Graph::of(contents);
            Ok(Deletion {
                tags: contents.tags.keys().chain(&contents.damaged_tags).cloned().collect(),
                ends_repository: true,
                ..graph.deleting(&contents.manifests.keys().collect(), u64::MAX)
            })
        }
        Some(Reference::Tag(tag)) => {
            ensure!(contents.tags.contains_key(tag) || contents.damaged_tags.contains(tag), absent);
            Ok(Deletion { tags: vec![tag.clone()], ..Deletion::default() })
        }
        Some(Reference::Digest(digest)) => {
            let ((digest, _), graph) =
                (contents.manifests.get_key_value(digest).context(absent)?, Graph::of(contents));
            let family = graph.family([digest]);
            let is_kept =
                |it: &&Digest| *it != digest && !(family.contains(it) && graph.tags_of(it).is_empty());
            let others = contents.manifests.keys().filter(is_kept);
            // An attachment can go without its subject, and without the list that stands in for the referrers API.
            if let Some(index) =
                graph.parents_of(digest).iter().find(|_| contents.manifests[digest].subject.is_none())
            {
                bail!("it is part of {index}");
            }
            let kept = graph.family(others);
            let gone = family.iter().copied().filter(|it| *it == digest || !kept.contains(it)).collect();
            Ok(graph.deleting(&gone, push_began))
        }
    }
}

/// One deletion for names of one repository, and what each name stood for or why it cannot be removed.
fn removing_all(
    contents: &RepositoryContents,
    names: &[PushedName],
    push_began: u64,
) -> (Deletion, Vec<Result<Option<Digest>>>) {
    let (mut left, mut all) = (contents.clone(), Deletion::default());
    let results = names.iter().map(|PushedName { reference, .. }| {
        let digest = match reference {
            Some(Reference::Tag(tag)) => left.tags.get(tag).cloned(),
            other => other.as_ref().and_then(Reference::digest).cloned(),
        };
        let deletion = removing(&left, reference.as_ref(), push_began)?;
        left.apply(&deletion);
        all.tags.extend(deletion.tags);
        all.manifests.extend(deletion.manifests);
        all.blobs.extend(deletion.blobs);
        all.ends_repository |= deletion.ends_repository;
        Ok(digest)
    });
    let results = results.collect();
    (all, results)
}

impl CommandContext<'_> {
    pub fn remove_pushed(&self, names: &[PushedName]) -> Result<CommandReport> {
        let (mut report, mut released) = (CommandReport::default(), HashSet::new());
        let push_began = milliseconds_now().saturating_sub(push_window(self.gc_grace));
        let mut by_repository = BTreeMap::<_, Vec<_>>::new();
        names.iter().for_each(|name| by_repository.entry(&name.repository).or_default().push(name.clone()));
        let mut has_left_images = false;
        for (repository, names) in by_repository {
            let remove = || {
                let contents = self.contents(repository)?;
                let (planned, results) = removing_all(&contents, &names, push_began);
                if !planned.is_empty() {
                    let names = names.clone();
                    let decide = move |it: &_, _: &_| removing_all(it, &names, push_began).0;
                    let deletion = self.delete(repository, contents.clone(), decide)?;
                    ensure!(!deletion.is_empty(), "it has changed meanwhile; try again");
                    return Ok((deletion, results, contents));
                }
                Ok((planned, results, contents))
            };
            match remove() {
                Ok((deletion, results, mut contents)) => {
                    contents.apply(&deletion);
                    let tagged: HashSet<_> = contents.tags.values().collect();
                    let mut named = results.iter().flatten().flatten();
                    has_left_images |=
                        named.any(|it| contents.manifests.contains_key(it) && !tagged.contains(it));
                    released.extend(deletion.content().cloned());
                    names.iter().zip(results).for_each(|(name, result)| report.add(name, result));
                }
                Err(error) => names.iter().for_each(|name| report.add(name, Err(anyhow!("{error:#}")))),
            }
        }
        if has_left_images {
            self.warn("an image without a tag can still be pulled by its digest; `pullgate prune --untagged` frees it");
        }
        report.freed = Some(self.free(released)?);
        Ok(report)
    }

    /// What plain `rm` may have been meant for.
    pub(in crate::images) fn pushed_namesake(&self, image: &ImageName) -> Option<PushedName> {
        let mut repositories = self.reader.router.pushed_equivalents(&image.name).into_iter();
        Some(PushedName { repository: repositories.next()?, reference: Some(image.reference.clone()) })
    }
}
