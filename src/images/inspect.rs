//! `inspect`: what an archive holds and needs, and whether it is intact. It uses no store.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use serde::Serialize;

use super::ImportSource;
use super::archive::{self, ArchiveEntry, Contents, name_for, oci_layout, registry_storage};
use super::report::some_of;
use super::tree::Tree;
use crate::delta::{self, CHECKSUM_BYTES};
use crate::oci::{Algorithm, Digest, Hasher, MAX_MANIFEST_BYTES, Manifest, Platform, excerpt};
use crate::policy::signatures::Signer;
use crate::util::tap::{HoldBack, Tap};

/// For manifests and configs, as in an import.
const MAX_DOCUMENT_MEMORY: usize = 256 << 20;

#[derive(Default, Serialize)]
pub struct Inspection {
    /// `None` for another tool's archive.
    pub format: Option<u64>,
    pub signed: bool,
    /// By one of the keys that were given.
    pub verified: bool,
    pub intact: bool,
    pub images: Vec<InspectedImage>,
    /// Why it is not intact, or not verified.
    pub error: Option<String>,
}

#[derive(Default, Serialize)]
pub struct InspectedImage {
    pub name: String,
    pub digest: Option<Digest>,
    pub platforms: BTreeSet<Platform>,
    /// Of all its content.
    pub size: u64,
    /// What of that is in the archive, with deltas at their own size.
    pub carried: u64,
    /// Signatures and other referrers.
    pub attachments: usize,
    /// The blobs, and the bases of deltas, that the site must have.
    pub needs: BTreeSet<Digest>,
    pub error: Option<String>,
}

#[derive(Default)]
struct Scan {
    sizes: HashMap<Digest, u64>,
    documents: HashMap<Digest, Bytes>,
    memory: usize,
    /// The sound deltas, by the digests that `Contents` has for their files.
    deltas: HashMap<Digest, delta::Header>,
    damaged: Vec<Range<u64>>,
}

impl Scan {
    fn of(input: impl Read) -> (Self, Contents) {
        let (mut scan, position, mut sound_until) = (Self::default(), Cell::new(0), 0);
        let count = |bytes: &[u8]| {
            position.update(|it| it + bytes.len() as u64);
            Ok(())
        };
        let contents = archive::read(Tap(input, count), &mut |content, claimed| {
            let start = position.get();
            let (digest, is_sound) = scan.take(content, claimed)?;
            scan.sizes.insert(digest.clone(), position.get() - start);
            scan.damaged.extend((!is_sound).then(|| start..position.get().max(start + 1)));
            sound_until = position.get();
            Ok(digest)
        });
        if contents.error.as_ref().is_some_and(|error| !error.to_string().contains("cut short")) {
            scan.damaged.push(sound_until..position.get().max(sound_until + 1));
        }
        (scan, contents)
    }

    /// Content without a claimed digest is taken for a delta.
    fn take(&mut self, content: &mut dyn Read, claimed: Option<&Digest>) -> io::Result<(Digest, bool)> {
        let mut start = Vec::new();
        content.take(MAX_MANIFEST_BYTES as u64 + 1).read_to_end(&mut start)?;
        let algorithm = claimed.map_or(Algorithm::Sha256, Digest::algorithm);
        let mut hashing = HoldBack::new(
            Hasher::new(algorithm),
            if claimed.is_none() { CHECKSUM_BYTES as usize } else { 0 },
        );
        io::copy(&mut io::BufReader::with_capacity(256 << 10, start.chain(content)), &mut hashing)?;
        let digest = hashing.inner.digest();
        let Some(claimed) = claimed else {
            let header = delta::Header::read(&start[..]).ok().filter(|_| hashing.held == digest.as_bytes());
            let is_sound = header.is_some();
            self.deltas.extend(header.map(|header| (digest.clone(), header)));
            return Ok((digest, is_sound));
        };
        let is_document = start.len() <= MAX_MANIFEST_BYTES && start.trim_ascii_start().starts_with(b"{");
        if is_document && self.memory + start.len() <= MAX_DOCUMENT_MEMORY {
            self.memory += start.len();
            self.documents.insert(digest.clone(), start.into_boxed_slice().into());
        }
        Ok((digest.clone(), digest == *claimed))
    }

    fn manifest(&self, digest: &Digest, media_type: Option<&str>) -> Result<Arc<Manifest>> {
        let bytes = self.documents.get(digest).with_context(|| format!("{digest} is damaged or missing"))?;
        Ok(Arc::new(Manifest::parse(bytes.clone(), digest.clone(), media_type)?))
    }

    fn tree(&self, contents: &Contents, entry: &ArchiveEntry) -> Result<Tree> {
        let digest = entry.digest.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let is_listed = |digest: &Digest| match &contents.bundle_header {
            Some(header) => header.manifests.contains(digest),
            None => self.sizes.contains_key(digest) || contents.damaged.contains(digest),
        };
        Tree::walk(self.manifest(digest, entry.media_type.as_deref())?, &mut |child| {
            is_listed(&child.digest)
                .then(|| self.manifest(&child.digest, Some(&child.media_type)))
                .transpose()
        })
    }

    /// Adds the content of an image or of one of its attachments.
    fn account(
        &self,
        tree: &Tree,
        contents: &Contents,
        deltas: &HashMap<&Digest, &Digest>,
        image: &mut InspectedImage,
    ) {
        let manifests = tree.manifests.iter().map(|it| (&it.digest, it.bytes.len() as u64));
        let mut damaged = Vec::new();
        for (digest, size) in manifests.chain(tree.blobs()) {
            image.size = image.size.saturating_add(size);
            let file = deltas.get(digest).copied();
            image.carried += self.sizes.get(file.unwrap_or(digest)).unwrap_or(&0);
            let is_absent = |digest: &Digest| !self.sizes.contains_key(digest);
            match file.map(|file| self.deltas.get(file).filter(|header| header.digest == *digest)) {
                Some(Some(header)) => {
                    image.needs.extend(header.bases.iter().map(|it| it.digest.clone()).filter(is_absent))
                }
                Some(None) => damaged.push(digest),
                None if contents.damaged.contains(digest) => damaged.push(digest),
                None => image.needs.extend(Some(digest.clone()).filter(is_absent)),
            }
        }
        if !damaged.is_empty() {
            image.error = Some(format!("the archive's copy of {} is damaged", some_of(damaged)));
        }
    }

    fn images(&self, contents: &Contents) -> Result<Vec<InspectedImage>> {
        let entries = oci_layout::entries(contents)?.into_iter().chain(registry_storage::entries(contents));
        let deltas: HashMap<_, _> = contents.deltas.iter().map(|(layer, file)| (layer, file)).collect();
        let (mut images, mut attachments) = (Vec::new(), Vec::new());
        let mut owners = HashMap::<_, Vec<usize>>::new();
        for entry in entries.filter(|entry| !entry.is_leftover) {
            let name = entry
                .digest
                .as_ref()
                .ok()
                .and_then(|digest| name_for(&entry.label, digest, None).ok())
                .map(|it| it.0);
            let tree = self.tree(contents, &entry);
            let own_subject = tree.as_ref().ok().and_then(|tree| tree.root().subject.clone());
            let repository = name.as_ref().map(|name| name.name.clone());
            if let Some(subject) = own_subject.or(entry.subject).or_else(|| name.as_ref()?.attached_to()) {
                attachments.push(((repository, subject), tree));
                continue;
            }
            let name = name.map_or_else(|| excerpt(&entry.label), |name| name.to_string());
            let mut image = InspectedImage { name, digest: entry.digest.ok(), ..InspectedImage::default() };
            match tree {
                Ok(tree) => {
                    let platforms = tree.platforms(|config| self.documents.get(config).cloned()).into_iter();
                    image.platforms =
                        platforms.filter(|(_, digest)| tree.contains(digest)).map(|it| it.0).collect();
                    self.account(&tree, contents, &deltas, &mut image);
                    for manifest in &tree.manifests {
                        owners
                            .entry((repository.clone(), manifest.digest.clone()))
                            .or_default()
                            .push(images.len());
                    }
                }
                Err(error) => image.error = Some(format!("{error:#}")),
            }
            images.push(image);
        }
        for (subject, tree) in &attachments {
            for &owner in owners.get(subject).into_iter().flatten() {
                images[owner].attachments += 1;
                match tree {
                    Ok(tree) => self.account(tree, contents, &deltas, &mut images[owner]),
                    Err(error) => {
                        images[owner].error =
                            Some(format!("a signature or referrer of it is not whole: {error:#}"))
                    }
                }
            }
        }
        Ok(images)
    }
}

/// Where in a bundle there is damage.
pub fn damaged_ranges(input: impl Read) -> Vec<Range<u64>> {
    Scan::of(input).0.damaged
}

pub fn inspect(source: ImportSource, keys: &[Signer], count: impl Fn(u64) + Send) -> Result<Inspection> {
    let (mut reader, writer) = io::pipe()?;
    let ((scan, contents), sent) = std::thread::scope(|scope| {
        let sender = scope.spawn(|| source.send(writer, keys, count));
        let scanned = Scan::of(&mut reader);
        let _ = io::copy(&mut reader, &mut io::sink());
        (scanned, sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let (images, unlisted) =
        scan.images(&contents).map_or_else(|error| (Vec::new(), Some(error)), |images| (images, None));
    let is_damaged = !contents.damaged.is_empty()
        || images.iter().any(|image| image.error.is_some())
        || contents.deltas.iter().any(|(_, file)| !scan.deltas.contains_key(file));
    let is_read = contents.error.is_none() && unlisted.is_none() && (sent.is_ok() || !keys.is_empty());
    let intact = is_read && !is_damaged && !images.is_empty();
    let verified = !keys.is_empty() && sent.is_ok();
    let error = sent.err().or(contents.error).or(unlisted).map(|error| format!("{error:#}"));
    let error = error.or_else(|| is_damaged.then(|| "it has damaged content".into()));
    let other_kind =
        "it is neither a bundle nor an OCI layout; `import` also reads what `docker save` writes";
    let error = error.or_else(|| images.is_empty().then(|| other_kind.into()));
    let format = contents.bundle_header.map(|header| header.format);
    Ok(Inspection { format, signed: contents.has_signature, verified, intact, images, error })
}
