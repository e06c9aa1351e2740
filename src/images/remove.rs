//! `unpin` and `rm`.

use std::collections::HashSet;
use std::net::SocketAddr;

use anyhow::{Result, anyhow, bail, ensure};

use super::report::some_of;
use super::tree::Image;
use super::{CommandContext, CommandReport};
use crate::hosted::Forget;
use crate::oci::{Digest, ImageName, Reference};
use crate::storage::disk::PinReason;
use crate::tiers::peer::Peers;
use crate::tiers::peer::wire::Removed;

/// An image of one repository, as far as its removal goes.
pub(super) struct Member {
    pub name: ImageName,
    pub digest: Digest,
    pub subject: Option<Digest>,
    pub content: HashSet<Digest>,
    pub pinned: Option<PinReason>,
}

/// Takes out of `members` the images that `name` means, and what is attached to them alone. A
/// digest means the image pinned under it, or else every image that has it at the top.
pub(super) fn take_family(members: &mut Vec<Member>, name: &ImageName) -> Vec<Member> {
    let is_exact = members.iter().any(|it| it.name == *name && it.pinned.is_some());
    let is_meant = |it: &mut Member| {
        it.name == *name || (!is_exact && ImageName::by_digest(&it.name.name, &it.digest) == *name)
    };
    let mut family: Vec<Member> = members.extract_if(.., is_meant).collect();
    let has = |members: &[Member], digest: &Digest| {
        members.iter().any(|it| it.name.name == name.name && it.content.contains(digest))
    };
    while let Some(place) = members.iter().position(|it| {
        let is_orphan = |subject| has(&family, subject) && !has(members, subject);
        it.name.name == name.name && it.subject.as_ref().is_some_and(is_orphan)
    }) {
        family.push(members.swap_remove(place));
    }
    family
}

impl CommandContext<'_> {
    /// Taken from their files alone, so that a damaged image can be removed too.
    fn pinned_members(&self) -> Vec<Member> {
        let member = |(name, image): (ImageName, std::sync::Arc<crate::storage::disk::PinnedImage>)| Member {
            subject: image.subject(&name),
            name,
            digest: image.digest.clone(),
            content: image.content().cloned().collect(),
            pinned: Some(image.reason),
        };
        self.store.pins.images().into_iter().map(member).collect()
    }

    pub fn unpin(&self, names: &[ImageName]) -> Result<CommandReport> {
        let (mut report, mut released) = (CommandReport::default(), HashSet::new());
        let mut cached = HashSet::new();
        for Image { name, tree } in
            self.catalog()?.into_iter().filter(|it| it.pinned.is_none()).map(|it| it.image)
        {
            cached.extend(tree.content().map(|digest| (name.name.clone(), digest.clone())));
        }
        for name in names {
            let mut name = name.clone();
            let mut family = take_family(&mut self.pinned_members(), &name);
            if family.is_empty() {
                name = name.private();
                family = take_family(&mut self.pinned_members(), &name);
            }
            let name = &name;
            let is_imported = family.first().is_some_and(|it| it.pinned == Some(PinReason::Imported));
            family.retain(|it| it.pinned == Some(PinReason::Pinned));
            let mut unpin = || {
                ensure!(!is_imported, "it was imported, and stays until `pullgate rm` removes it");
                let digest = family.first().map(|it| it.digest.clone()).ok_or(anyhow!("it is not pinned"))?;
                // What was too large to pass through the cache has no links there.
                let was_pulled = [name, &ImageName::by_digest(&name.name, &digest)]
                    .into_iter()
                    .any(|name| self.store.history.last_pull(name).is_some());
                let is_needed = |it: &Digest| was_pulled || cached.contains(&(name.name.clone(), it.clone()));
                family.iter().try_for_each(|it| self.store.pin_files.link_content(&it.name, is_needed))?;
                self.reader
                    .hosted
                    .drop_images(&family.iter().map(|it| it.name.clone()).collect::<Vec<_>>())?;
                released.extend(family.iter().flat_map(|it| it.content.iter().cloned()));
                Ok(Some(digest))
            };
            report.add(name.public(), unpin());
        }
        self.store.collector.release(&released)?;
        Ok(report)
    }

    /// `peers` are the cluster's other nodes, which remove the images too if this is done `everywhere`.
    pub fn remove(
        &self,
        names: &[ImageName],
        peers: Option<&Peers>,
        everywhere: bool,
    ) -> Result<CommandReport> {
        // They go first, or a pull here could bring an image back from them.
        let at_peers = peers.filter(|_| everywhere).map(|peers| self.runtime.block_on(peers.remove(names)));
        let (at_peers, mut report) = (at_peers.unwrap_or_default(), CommandReport::default());
        for (index, (name, here)) in names.iter().zip(self.remove_each(names)?).enumerate() {
            let elsewhere = at_peers.iter().map(|(peer, outcomes)| (*peer, &outcomes[index]));
            let is_absent = matches!(here, Removed::Absent);
            let outcome = conclude(&here, elsewhere);
            report.add(
                name,
                match self.pushed_namesake(name).filter(|_| is_absent && outcome.is_err()) {
                    Some(pushed) => Err(anyhow!(
                        "it is not cached, pinned or imported, but {} is a pushed repository; to remove the image from \
                         there, run `pullgate rm --pushed {pushed}`",
                        pushed.repository
                    )),
                    None => outcome,
                },
            );
        }
        let others = peers.filter(|_| !everywhere).map_or(0, |peers| peers.members.listed().len());
        if others > 0 {
            self.warn(format_args!(
                "this removes from this node only, and a pull can bring an image back from a peer ({others} \
                 listed); add --everywhere to remove from all"
            ));
        }
        Ok(report)
    }

    /// The pinned and imported images, and then the cached ones. `names` are also looked for in a shared cache.
    pub(super) fn members(&self, names: &[ImageName]) -> Result<Vec<Member>> {
        let mut members = self.pinned_members();
        let cached = self.catalog()?.into_iter().map(|stored| stored.image);
        members.extend(cached.chain(self.in_shared_cache(names)?).map(|image| {
            let (subject, Image { name, tree }) = (image.subject(), image);
            let (digest, content) = (tree.root().digest.clone(), tree.content().cloned().collect());
            Member { name, digest, subject, content, pinned: None }
        }));
        Ok(members)
    }

    /// Removes each image from this store, under its public and its private name.
    pub fn remove_each(&self, names: &[ImageName]) -> Result<Vec<Removed>> {
        let both: Vec<_> = names.iter().flat_map(|name| [name.clone(), name.private()]).collect();
        let mut members = self.members(&both)?;
        let mut released = HashSet::new();
        let mut remove = |name: &ImageName| {
            let family = take_family(&mut members, name);
            let removed = self.remove_family(name, &family, &members);
            released.extend(family.into_iter().flat_map(|it| it.content));
            removed.unwrap_or_else(|error| Removed::Failed(format!("{error:#}")))
        };
        let outcomes = names.iter().map(|name| match (remove(name), remove(&name.private())) {
            (failed @ Removed::Failed(_), _) | (_, failed @ Removed::Failed(_)) => failed,
            (Removed::Absent | Removed::Yes(None), private @ Removed::Yes(_)) => private,
            (public, _) => public,
        });
        let outcomes = outcomes.collect();
        self.store.history.save(&self.store.dir, true);
        self.store.collector.release(&released)?;
        Ok(outcomes)
    }

    pub(super) fn remove_family(
        &self,
        name: &ImageName,
        family: &[Member],
        rest: &[Member],
    ) -> Result<Removed> {
        let history = &self.store.history;
        let forget = |name: &ImageName| {
            self.runtime.block_on(self.reader.proxy.cache.forget(name));
            history.forget_pull(name) | history.forget_miss(name)
        };
        let siblings = || rest.iter().filter(|it| it.name.name == name.name);
        if let Reference::Digest(digest) = &name.reference
            && let Some(whole) = siblings().find(|it| family.is_empty() && it.content.contains(digest))
        {
            bail!("it is part of {}", whole.name.public());
        }
        // An evicted image is in the record by its digest too.
        let pulled = history.last_pull(name).filter(|_| family.is_empty());
        pulled.map(|pull| history.forget_pull(&ImageName::by_digest(&name.name, &pull.digest)));
        if !forget(name) && family.is_empty() {
            return Ok(Removed::Absent);
        }
        let images: Vec<_> = family.iter().map(|member| member.name.clone()).collect();
        let content: HashSet<_> = family.iter().flat_map(|member| &member.content).collect();
        let content: Vec<_> = content
            .into_iter()
            .filter(|it| !siblings().any(|other| other.content.contains(it)))
            .cloned()
            .collect();
        let is_cached =
            |digest: &Digest| siblings().any(|it| it.pinned.is_none() && it.content.contains(digest));
        images.iter().try_for_each(|image| self.store.pin_files.link_content(image, is_cached))?;
        self.reader.hosted.purge_images(&name.name, &images, &content)?;
        images.iter().for_each(|image| _ = forget(image));
        for digest in &content {
            forget(&ImageName::by_digest(&name.name, digest));
            self.store.blobs.unlink(&name.name, digest)?;
        }
        Ok(Removed::Yes(family.first().map(|it| it.digest.clone())))
    }
}

/// An image is removed if some node had it, and none has failed to remove it.
fn conclude<'a>(
    here: &'a Removed,
    peers: impl Iterator<Item = (SocketAddr, &'a Removed)>,
) -> Result<Option<Digest>> {
    let (mut removed, mut failures, mut has_peers) = (None, Vec::new(), false);
    for (peer, outcome) in [(None, here)].into_iter().chain(peers.map(|(peer, it)| (Some(peer), it))) {
        has_peers |= peer.is_some();
        match (outcome, peer) {
            (Removed::Yes(digest), _) => removed = Some(removed.flatten().or(digest.clone())),
            (Removed::Absent, _) => {}
            (Removed::Failed(why), None) => bail!("{why}"),
            (Removed::Failed(why), Some(peer)) => {
                failures.push(format!("{peer} ({})", crate::oci::excerpt(why)))
            }
        }
    }
    ensure!(failures.is_empty(), "it may still be on {}; run this again", some_of(failures));
    let place = if has_peers { "on any node" } else { "here" };
    removed.ok_or_else(|| anyhow!("there is no such image {place}; `pullgate ls` lists them"))
}
