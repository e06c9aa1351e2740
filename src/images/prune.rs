//! `prune --keep`: removes the imported images that a list does not name.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};

use super::remove::{Member, take_family};
use super::report::some_of;
use super::selection::Place;
use super::{CommandContext, CommandReport, NamedImage};
use crate::oci::{Digest, ImageName};
use crate::storage::disk::PinReason;

/// Its own name, and those of its manifests and blobs.
fn names_of(member: &Member) -> impl Iterator<Item = ImageName> {
    let by_digest = member.content.iter().map(|digest| ImageName::by_digest(&member.name.name, digest));
    by_digest.chain([member.name.clone()])
}

impl CommandContext<'_> {
    pub fn prune_imported(&self, keep: &[NamedImage], dry_run: bool) -> Result<CommandReport> {
        ensure!(!keep.is_empty(), "the list names no image, so nothing was removed");
        let mut members = self.members(&[])?;
        let kept: HashSet<_> = keep.iter().flat_map(|it| [it.name.clone(), it.exact()]).collect();
        let durable = members.iter().filter(|it| it.pinned.is_some());
        let stored: HashSet<_> = durable.flat_map(names_of).filter(|it| kept.contains(it)).collect();
        let absent =
            keep.iter().filter(|it| !stored.contains(&it.exact()) && self.place_of(it) == Place::Upstream);
        let absent: Vec<_> = absent.map(NamedImage::exact).collect();
        if !absent.is_empty() {
            self.warn(format_args!(
                "these are not imported or pinned here, so their repositories are left alone: {}",
                some_of(&absent)
            ));
        }
        // What is to be replaced must stay until its replacement has arrived.
        let spared: HashSet<_> = absent.iter().map(|it| &it.name).collect();
        let is_unwanted = |it: &&Member| {
            !spared.contains(&it.name.name)
                && it.pinned == Some(PinReason::Imported)
                && it.subject.is_none()
                && !names_of(it).any(|name| kept.contains(&name))
        };
        let mut unwanted: Vec<_> =
            members.iter().filter(is_unwanted).map(|it| (it.name.clone(), it.digest.clone())).collect();
        unwanted.sort_by_cached_key(|(name, _)| name.to_string());

        let (mut report, mut sizes) = (CommandReport::default(), HashMap::<Digest, u64>::new());
        for (name, digest) in unwanted {
            let mut family = take_family(&mut members, &name);
            let spared: HashSet<_> = family
                .iter()
                .filter(|it| it.pinned == Some(PinReason::Pinned))
                .map(|it| it.name.clone())
                .collect();
            members.extend(family.extract_if(.., |it| spared.contains(&it.name)));
            let content = family.iter().flat_map(|it| &it.content);
            let content: Vec<_> =
                content.map(|it| (it.clone(), self.stored_size(&name.name, it).unwrap_or(0))).collect();
            let removed =
                if dry_run { Ok(()) } else { self.remove_family(&name, &family, &members).map(drop) };
            sizes.extend(content.into_iter().filter(|_| removed.is_ok()));
            report.add(name, removed.map(|()| Some(digest)));
        }
        if !dry_run {
            self.store.history.save(&self.store.dir, true);
            self.store.collector.release(&sizes.keys().cloned().collect())?;
        }
        members.iter().flat_map(|it| &it.content).for_each(|digest| _ = sizes.remove(digest));
        report.freed = Some(sizes.values().sum());
        Ok(report)
    }
}
