//! The storage directory of the `distribution` registry.

use anyhow::Context;

use super::contents::{Contents, RegistryLink, Role};
use super::entry::ArchiveEntry;

pub fn role_of(path: &[&str]) -> Option<Role> {
    let link = |before: &[&str], tag: Option<&str>| {
        let repository = before.join("/").split_once("repositories/")?.1.to_owned();
        Some(Role::Link { repository, tag: tag.map(String::from) })
    };
    match path {
        [before @ .., "_manifests", "tags", tag, "current", "link"] => link(before, Some(tag)),
        [before @ .., "_manifests", "revisions", _, _, "link"] => link(before, None),
        [.., "blobs", algorithm, _, hex, "data"] => Role::content(algorithm, hex),
        _ => None,
    }
}

/// In the order in which they were pushed, which is what `keepLast` goes by.
pub fn entries(contents: &Contents) -> Vec<ArchiveEntry> {
    let entry = |link: &RegistryLink| {
        let digest = link.target.parse().context("its link is damaged");
        match &link.tag {
            Some(tag) => ArchiveEntry::new(format!("{}:{tag}", link.repository), digest),
            None => ArchiveEntry {
                is_leftover: true,
                ..ArchiveEntry::new(format!("{}@{}", link.repository, link.target), digest)
            },
        }
    };
    let mut links: Vec<_> = contents.links.iter().collect();
    // Within a second, v9 comes before v10.
    links.sort_by_key(|it| (it.modified, it.tag.as_ref().map(|tag| (tag.len(), tag))));
    links.into_iter().map(entry).collect()
}
