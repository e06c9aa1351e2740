//! `unpin` and `rm`.

use std::collections::HashSet;

use anyhow::{Result, anyhow, bail, ensure};

use super::tree::Image;
use super::{CommandContext, CommandReport};
use crate::hosted::Forget;
use crate::oci::{Digest, ImageName, Reference};
use crate::storage::disk::PinReason;

/// An image of one repository, as far as its removal goes.
struct Member {
    name: ImageName,
    digest: Digest,
    subject: Option<Digest>,
    content: HashSet<Digest>,
    pinned: Option<PinReason>,
}

/// Takes out of `members` the images that `name` means, and what is attached to them alone. A
/// digest means the image pinned under it, or else every image that has it at the top.
fn take_family(members: &mut Vec<Member>, name: &ImageName) -> Vec<Member> {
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
            let mut family = take_family(&mut self.pinned_members(), name);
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
            report.add(name, unpin());
        }
        self.store.collector.release(&released)?;
        Ok(report)
    }

    pub fn remove(&self, names: &[ImageName]) -> Result<CommandReport> {
        let mut members = self.pinned_members();
        let cached = self.catalog()?.into_iter().map(|stored| stored.image);
        members.extend(cached.chain(self.in_shared_cache(names)?).map(|image| {
            let (subject, Image { name, tree }) = (image.subject(), image);
            let (digest, content) = (tree.root().digest.clone(), tree.content().cloned().collect());
            Member { name, digest, subject, content, pinned: None }
        }));
        let (mut report, mut released) = (CommandReport::default(), HashSet::new());
        for name in names {
            let family = take_family(&mut members, name);
            report.add(name, self.remove_family(name, &family, &members));
            released.extend(family.into_iter().flat_map(|it| it.content));
        }
        self.store.history.save(&self.store.dir, true);
        self.store.collector.release(&released)?;
        Ok(report)
    }

    fn remove_family(&self, name: &ImageName, family: &[Member], rest: &[Member]) -> Result<Option<Digest>> {
        let history = &self.store.history;
        let forget = |name: &ImageName| {
            self.runtime.block_on(self.reader.proxy.cache.forget(name));
            history.forget_pull(name) | history.forget_miss(name)
        };
        let siblings = || rest.iter().filter(|it| it.name.name == name.name);
        if let Reference::Digest(digest) = &name.reference
            && let Some(whole) = siblings().find(|it| family.is_empty() && it.content.contains(digest))
        {
            bail!("it is part of {}", whole.name);
        }
        // An evicted image is in the record by its digest too.
        let pulled = history.last_pull(name).filter(|_| family.is_empty());
        pulled.map(|pull| history.forget_pull(&ImageName::by_digest(&name.name, &pull.digest)));
        ensure!(forget(name) || !family.is_empty(), "there is no such image here; `pullgate ls` lists them");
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
        Ok(family.first().map(|it| it.digest.clone()))
    }
}
