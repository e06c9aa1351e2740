//! `import`: reads a whole archive, and then publishes the images that are whole.

mod deltas;
mod policy;
mod pushed;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use self::deltas::Unbuilt;
use super::archive::{self, ArchiveEntry, Contents};
use super::catalog::drop_contained;
use super::report::some_of;
use super::tree::{Child, Image, Tree};
use super::{CommandContext, CommandReport};
use crate::oci::{Digest, ImageName, Manifest, ManifestError, Part, excerpt};
use crate::storage::disk::{PinReason, PrivateContent, StagedContent};

/// Room for tens of thousands of ordinary images. An import runs inside the server.
const MAX_MANIFEST_MEMORY: usize = 256 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Import {
    /// The archive's file name.
    pub source: String,
    /// For images that the archive does not name in full.
    pub name: Option<String>,
}

/// An image of the archive, and why it cannot be published.
struct Candidate {
    label: String,
    image: Option<Image>,
    error: Option<anyhow::Error>,
    is_attachment: bool,
    /// An attachment's subject, or the manifests of an image that may have attachments.
    ties: Vec<ImageName>,
    is_leftover: bool,
}

impl CommandContext<'_> {
    /// With `as_pushed`, the images go into pushed repositories.
    pub fn import(&self, import: &Import, as_pushed: bool, input: impl Read) -> Result<CommandReport> {
        let staged = self.staged().hiding(PrivateContent::of(self.store));
        let contents = archive::read(input, &mut |content, claimed| staged.receive(content, claimed));
        let mut importer = Importer {
            context: self,
            contents: &contents,
            staged: &staged,
            import,
            as_pushed,
            manifests: Default::default(),
            memory: Cell::new(0),
            unbuilt: Unbuilt::default(),
        };
        let entries =
            match (archive::entries(&contents, &staged, |warning| self.warn(warning)), &contents.error) {
                (Err(_), Some(_)) => Vec::new(),
                (entries, _) => entries?,
            };
        importer.unbuilt = importer.rebuild_layers();
        let mut candidates: Vec<_> = entries.into_iter().map(|entry| importer.examine(entry)).collect();
        // Zarf also lists an index's platforms, without names.
        let contained: HashSet<_> = candidates
            .iter()
            .flat_map(|it| &it.image)
            .flat_map(|it| &it.tree.manifests[1..])
            .map(|it| it.digest.to_string())
            .collect();
        candidates.retain(|it| it.image.is_some() || !contained.contains(&it.label));
        // A registry lists each manifest by its digest too.
        if !contents.links.is_empty() {
            drop_contained(&mut candidates, |it| it.image.as_ref());
            if !as_pushed {
                self.warn(
                    "this is a registry's storage; to go on pushing to its repositories, import it with --pushed, \
                     or the first push to each hides its imported tags",
                );
            }
        }
        for it in candidates.extract_if(.., |it| it.is_leftover && it.error.is_some()) {
            self.warn(format_args!("{} has no tag and is not whole, so it is left out", it.label));
        }
        fail_together(&mut candidates);
        self.store.history.save(&self.store.dir, false);
        if !as_pushed && contents.error.is_none() && self.reader.admission.policy.get().is_present() {
            importer.apply_policy(&mut candidates);
        }

        let mut report = CommandReport::default();
        if let Some(error) = &contents.error {
            // What was lost may have been a signature, or a platform.
            candidates.retain(|it| it.error.is_some());
            report.error = Some(format!("{error:#}; nothing was imported"));
        } else if !contents.damaged.is_empty() && candidates.iter().all(|it| it.error.is_none()) {
            report.error = Some(format!("the archive has damaged content: {}", some_of(&contents.damaged)));
        }
        // Attachments first, so that an image is never there without its signatures.
        candidates.sort_by_key(|it| !it.is_attachment);
        let mut unsigned = HashSet::new();
        for Candidate { label, image, error, is_attachment, ties, .. } in candidates {
            let published = error.map_or_else(|| image.context("it has no name"), Err).and_then(|image| {
                let is_whole = is_attachment || !ties.iter().any(|tie| unsigned.contains(tie));
                ensure!(is_whole, "a signature or referrer of it could not be stored");
                if as_pushed { importer.publish_as_pushed(&image) } else { importer.publish(&image) }
            });
            unsigned.extend(ties.into_iter().filter(|_| is_attachment && published.is_err()));
            report.add(label, published);
        }
        report.images.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(report)
    }
}

/// An image and its attachments are published together or not at all.
fn fail_together(candidates: &mut [Candidate]) {
    for are_attachments in [true, false] {
        let failed = candidates.iter().filter(|it| it.error.is_some() && it.is_attachment == are_attachments);
        let failed: HashSet<ImageName> = failed.flat_map(|it| it.ties.clone()).collect();
        let others = candidates.iter_mut().filter(|it| it.is_attachment != are_attachments);
        for candidate in others.filter(|it| it.ties.iter().any(|tie| failed.contains(tie))) {
            let what = if are_attachments { "a signature or referrer of it" } else { "its image" };
            candidate.error.get_or_insert_with(|| anyhow!("{what} is not whole"));
        }
    }
}

struct Importer<'a> {
    context: &'a CommandContext<'a>,
    contents: &'a Contents,
    staged: &'a StagedContent,
    import: &'a Import,
    as_pushed: bool,
    manifests: RefCell<HashMap<Digest, Arc<Manifest>>>,
    /// Roughly what the manifests, and each name's account of them, take.
    memory: Cell<usize>,
    unbuilt: Unbuilt,
}

impl Importer<'_> {
    fn examine(&self, entry: ArchiveEntry) -> Candidate {
        let name = entry.digest.as_ref().ok().map(|digest| self.name(&entry.label, digest));
        let label = match (&name, &entry.digest) {
            (Some(Ok(name)), _) if self.as_pushed => pushed::name_of(name).to_string(),
            (Some(Ok(name)), _) => name.to_string(),
            (_, Ok(digest)) if entry.label.is_empty() => digest.to_string(),
            _ => excerpt(&entry.label),
        };
        let known = name.as_ref().and_then(|name| name.as_ref().ok()).cloned();
        let mut manifests: Vec<Digest> = entry.digest.iter().cloned().collect();
        let image = entry.digest.and_then(|digest| {
            let name = name.context("it has no name")??;
            let root = self.manifest(&digest, entry.media_type.as_deref())?;
            manifests.extend(root.children.iter().map(|child| child.digest.clone()));
            let tree = Tree::walk(root, &mut |child| self.child(&name, child))?;
            Ok(Image { name, tree })
        });
        let (error, image) = match image {
            Ok(image) => (self.check(&image).err(), Some(image)),
            Err(error) => (Some(error), None),
        };
        let subject = image.as_ref().and_then(Image::subject).or(entry.subject);
        let subject = subject.or_else(|| known.as_ref()?.attached_to());
        let is_attachment = subject.is_some();
        let digests = subject.map_or(manifests, |subject| vec![subject]);
        let ties = known.map(|name| digests.iter().map(|it| ImageName::by_digest(&name.name, it)).collect());
        Candidate {
            label,
            image,
            error,
            is_attachment,
            ties: ties.unwrap_or_default(),
            is_leftover: entry.is_leftover,
        }
    }

    fn name(&self, label: &str, digest: &Digest) -> Result<ImageName> {
        let (mut name, promised) = archive::name_for(label, digest, self.import.name.as_deref())?;
        if self.as_pushed {
            name.name = pushed::repository_for(label, self.import.name.as_deref())?;
        } else if self.contents.bundle_header.is_none() {
            // What Podman built, or came from a developer's registry.
            name.name = ImageName::without_localhost(name.name)?;
        }
        if let Some(promised) = promised.filter(|promised| promised != digest) {
            self.context
                .warn(format_args!("{name} is not in the archive under its original digest {promised}"));
        }
        Ok(name)
    }

    fn manifest(&self, digest: &Digest, media_type: Option<&str>) -> Result<Arc<Manifest>> {
        ensure!(!self.contents.damaged.contains(digest), "the archive's copy of {digest} is damaged");
        ensure!(
            self.memory.get() <= MAX_MANIFEST_MEMORY,
            "the archive has too many manifests for one import"
        );
        let mut manifests = self.manifests.borrow_mut();
        let manifest = match manifests.get(digest) {
            Some(manifest) => manifest.clone(),
            None => {
                let bytes = self.staged.document(digest).with_context(|| format!("it lacks {digest}"))?;
                self.memory.update(|memory| memory + bytes.len());
                let manifest =
                    Manifest::parse(bytes, digest.clone(), media_type).with_context(|| digest.clone())?;
                manifests.entry(digest.clone()).or_insert(Arc::new(manifest)).clone()
            }
        };
        self.memory
            .update(|memory| memory + (manifest.layers.len() + manifest.children.len()) * size_of::<Child>());
        Ok(manifest)
    }

    /// A bundle says which platforms it has. Other archives may have manifests without their layers.
    fn child(&self, image: &ImageName, child: &Child) -> Result<Option<Arc<Manifest>>> {
        let load = || self.manifest(&child.digest, Some(&child.media_type));
        if let Some(bundle_header) = &self.contents.bundle_header {
            let is_listed = bundle_header.manifests.contains(&child.digest);
            let is_inside = || self.contents.files.values().any(|digest| *digest == child.digest);
            ensure!(
                is_listed || !is_inside(),
                "the bundle's list of manifests has been altered: it omits {}",
                child.digest
            );
            return is_listed.then(load).transpose();
        }
        if !self.contents.damaged.contains(&child.digest) && self.staged.size_of(&child.digest).is_none() {
            return Ok(None);
        }
        let manifest = load()?;
        let is_damaged = manifest.blobs().any(|part| self.contents.damaged.contains(&part.digest));
        let lacking = self.lacking(manifest.blobs());
        if is_damaged || lacking.is_empty() {
            return Ok(Some(manifest));
        }
        if manifest.layers.iter().any(|layer| !lacking.contains(&layer.digest)) {
            let what = child.platform.as_ref().map_or(child.digest.to_string(), ToString::to_string);
            self.context
                .warn(format_args!("{what} of {image} is left out, since it lacks {}", some_of(lacking)));
        }
        Ok(None)
    }

    fn lacking<'a>(&self, parts: impl Iterator<Item = &'a Part>) -> BTreeSet<&'a Digest> {
        let needed = parts.filter(|part| !part.foreign).map(|part| &part.digest);
        needed.filter(|digest| self.staged.size_of(digest).is_none()).collect()
    }

    fn check(&self, Image { name, tree }: &Image) -> Result<()> {
        let damaged: BTreeSet<_> = tree.content().filter(|it| self.contents.damaged.contains(it)).collect();
        ensure!(damaged.is_empty(), "the archive's copy of {} is damaged", some_of(damaged));
        let lacking = self.lacking(tree.parts());
        self.require_built(name, lacking.iter().copied())?;
        if !lacking.is_empty() {
            let may_be_incremental = self.contents.bundle_header.is_some() && self.contents.error.is_none();
            let advice = "; import the bundle that this one builds on, or export with a new inventory";
            bail!("it lacks {}{}", some_of(lacking), if may_be_incremental { advice } else { "" });
        }
        let entries = tree.root().children.iter().map(|child| &child.digest);
        ensure!(!tree.is_hollow(), "none of its platforms is whole: {}", some_of(entries));
        Ok(())
    }

    fn publish(&self, Image { name, tree }: &Image) -> Result<Option<Digest>> {
        let mut pinned = tree.to_pinned(PinReason::Imported, &self.import.source);
        for part in tree.parts().filter(|part| part.foreign) {
            match self.staged.size_of(&part.digest) {
                Some(_) => drop(pinned.blobs.insert(part.digest.clone())),
                None => self.context.warn(format_args!("{name} needs the foreign layer {}", part.digest)),
            }
        }
        for Part { digest, size: stated, .. } in tree.parts() {
            if let Some(actual) = self.staged.size_of(digest).filter(|actual| actual != stated) {
                let error = ManifestError::WrongSize { digest: digest.clone(), stated: *stated, actual };
                self.context.warn(format_args!("clients may refuse {name}: {error}"));
            }
        }
        if let Some(former) = self.context.store.pins.image(name).filter(|it| it.digest != pinned.digest) {
            self.context.warn(format_args!("{name} has moved from {}", former.digest));
        }
        self.context.reader.hosted.add_image(name, &pinned, self.staged)?;
        Ok(Some(tree.root().digest.clone()))
    }
}
