//! `copy`: pushes images to another registry, with their digests, signatures and referrers.

mod destination;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::destination::Destination;
use super::CommandContext;
use super::gather::{Family, in_parallel, shown};
use super::named::{NamedImage, Platforms};
use super::report::{CommandReport, Meter, Notice, some_of};
use super::selection::{Place, Selection, WantedImage};
use super::tree::{Image, children_of};
use crate::oci::{
    Algorithm, Descriptor, Digest, INDEX, ImageName, Index, Manifest, Reference, RemoteName, Repository, Tag,
};
use crate::upstream::{Cause, Failure, Failures, PushClient};

#[derive(Debug, Serialize, Deserialize)]
pub struct Copy {
    pub images: Vec<NamedImage>,
    pub selection: Selection,
    pub platforms: Option<Platforms>,
    pub to: Destination,
    pub keep_registry: bool,
    /// Whether an index that is refused for the platforms that it lacks is replaced by one without them.
    pub trim_index: bool,
}

impl CommandContext<'_> {
    pub fn copy(&self, copy: &Copy) -> Result<CommandReport> {
        let _naming = self.reader.router.name_registries(copy.images.iter().map(|it| &it.name));
        let mut wanted = self.select(&copy.images, &copy.selection, copy.platforms.as_ref())?;
        // The destination gets a list of its own, if it needs one.
        wanted.retain(|it| it.is_named || !it.name.is_referrers_tag());
        wanted
            .iter_mut()
            .filter(|it| it.is_named && it.platforms.is_none())
            .for_each(|it| self.take_all_platforms(it));
        let targets =
            copy.to.repositories(wanted.iter().map(|it| it.name.name.public()), copy.keep_registry)?;
        let gathered = self.gather_distinct(&wanted);
        let copier = Copier { context: self, copy, targets, referrer_lists: Mutex::default() };

        let failed_blobs = copier.copy_blobs(gathered.iter().flat_map(|(_, family)| family.iter().flatten()));
        let results = in_parallel(&gathered, |(wanted, family)| {
            (self.notify)(Notice::Status(wanted.name.public().to_string()))?;
            let (family, target) = (shown(family)?, copier.target(&wanted.name.name));
            for digest in family.iter().flat_map(|image| image.tree.blobs().into_keys()) {
                failed_blobs
                    .get(&(target, digest))
                    .map_or(Ok(()), |why| bail!("cannot copy {digest}: {why:#}"))?;
            }
            copier.copy_manifests(family)
        });
        let mut report = CommandReport::default();
        gathered
            .iter()
            .zip(results)
            .for_each(|((wanted, _), result)| report.add(wanted.name.public(), result));
        let copied = gathered.iter().zip(&report.images).filter(|(_, outcome)| outcome.error.is_none());
        let registries = copied.map(|((wanted, _), _)| &wanted.name.name.registry);
        report.registries = Some(copy.to.registries_yaml(registries.collect(), copy.keep_registry));
        Ok(report)
    }

    /// Most registries take an index only with all of its platforms. Where no more can be fetched, those stored are all.
    fn take_all_platforms(&self, wanted: &mut WantedImage) {
        let exact = wanted
            .digest
            .as_ref()
            .map_or(wanted.name.clone(), |it| ImageName::by_digest(&wanted.name.name, it));
        let is_final = self.reader.router.is_offline
            || exact.name.is_private
            || self.store.pins.resolve(&exact.name, &exact.reference).is_some();
        match self.stored(&exact).filter(|_| is_final && wanted.place == Place::Upstream) {
            Some(stored) => wanted.used = Arc::new(stored.image.tree.content().cloned().collect()),
            None => wanted.platforms = Some(Platforms::All),
        }
    }
}

struct Copier<'a> {
    context: &'a CommandContext<'a>,
    copy: &'a Copy,
    targets: HashMap<RemoteName, Repository>,
    /// Held while one is read and replaced.
    referrer_lists: Mutex<()>,
}

impl Copier<'_> {
    fn target(&self, name: &RemoteName) -> &Repository {
        &self.targets[&name.public()]
    }

    fn client(&self, name: &RemoteName) -> PushClient {
        self.context.reader.upstreams.push_client(&self.copy.to.endpoint, self.target(name))
    }

    fn ask<T, F: Future<Output = Result<T, Failure>>>(&self, ask: impl Fn() -> F) -> Result<T, Failures> {
        self.context.ask_patiently(self.copy.to.endpoint.host(), || self.context.runtime.block_on(ask()))
    }

    /// Each is uploaded once, and mounted in the other repositories that need it. Returns the failures.
    fn copy_blobs<'i>(
        &self,
        images: impl Iterator<Item = &'i Image>,
    ) -> HashMap<(&Repository, &'i Digest), anyhow::Error> {
        let mut blobs = BTreeMap::<&Digest, (u64, BTreeMap<&Repository, &RemoteName>)>::new();
        for Image { name, tree } in images {
            for (digest, size) in tree.blobs() {
                blobs
                    .entry(digest)
                    .or_insert((size, BTreeMap::new()))
                    .1
                    .insert(self.target(&name.name), &name.name);
            }
        }
        let blobs: Vec<_> = blobs.into_iter().collect();
        let meter = Meter::new(
            self.context,
            "copying",
            blobs.iter().fold(0_u64, |sum, (_, it)| sum.saturating_add(it.0)),
        );
        let failures = in_parallel(&blobs, |(digest, (size, names))| {
            let has = |name| meter.add(0).map_err(Into::into).and_then(|()| self.has_blob(name, digest));
            let found: Vec<(_, _, Result<bool>)> =
                names.iter().map(|(&target, &name)| (target, name, has(name))).collect();
            let mut source =
                found.iter().find(|(.., found)| matches!(found, Ok(true))).map(|(target, ..)| *target);
            let mut failures = Vec::new();
            for (target, name, found) in found {
                match found.and_then(
                    |found| if found { Ok(()) } else { self.copy_blob(name, digest, *size, source) },
                ) {
                    Ok(()) => source = source.or(Some(target)),
                    Err(error) => failures.push(((target, *digest), error)),
                }
            }
            let _ = meter.add(*size);
            failures
        });
        failures.into_iter().flatten().collect()
    }

    fn has_blob(&self, name: &RemoteName, digest: &Digest) -> Result<bool> {
        let client = self.client(name);
        Ok(self.ask(|| client.has_blob(digest))?)
    }

    fn copy_blob(
        &self,
        name: &RemoteName,
        digest: &Digest,
        size: u64,
        source: Option<&Repository>,
    ) -> Result<()> {
        let (context, client) = (self.context, self.client(name));
        let attempt = || -> Result<Result<()>, Failure> {
            let start = |source| context.runtime.block_on(client.start_upload(digest, source));
            // Some registries refuse a mount that they do not support.
            let started = start(source).or_else(|failure| match failure.cause {
                Cause::Rejected | Cause::Denied | Cause::NotFound if source.is_some() => start(None),
                _ => Err(failure),
            });
            let Some(upload) = started? else { return Ok(Ok(())) };
            let blob = match context.open_blob(name, digest) {
                Ok(blob) => blob,
                Err(error) => return Ok(Err(error)),
            };
            let (sender, receiver) = std::sync::mpsc::channel();
            let chunks = blob.chunks.inspect_ok(move |chunk| _ = sender.send(chunk.len() as u64)).boxed();
            let meter = Meter::new(context, format_args!("{:.12} {}", digest.hex(), name.repository), size);
            let watch = async {
                while meter.add(receiver.try_iter().sum()).is_ok() {
                    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                }
            };
            context.runtime.block_on(async {
                tokio::select! {
                    sent = client.finish_upload(upload, digest, blob.size.unwrap_or(size), chunks) => sent.map(Ok),
                    () = watch => Ok(Err(anyhow::anyhow!("the command was stopped"))),
                }
            })
        };
        context.ask_patiently(self.copy.to.endpoint.host(), attempt)?
    }

    /// The tag goes last, so that the image is never there without its signatures. Returns its digest there.
    fn copy_manifests(&self, family: &Family) -> Result<Option<Digest>> {
        let Some((image, attachments)) = family.split_first() else { return Ok(None) };
        let client = self.client(&image.name.name);
        let root = self.copy_tree(&client, image)?;
        for attachment in attachments {
            let copy = || self.set_tag(&client, &attachment.name, &*self.copy_tree(&client, attachment)?);
            copy().with_context(|| attachment.name.public())?;
        }
        self.set_tag(&client, &image.name, &root)?;
        Ok(Some(root.digest.clone()))
    }

    /// By digest. Returns the manifest at the top.
    fn copy_tree(&self, client: &PushClient, image: &Image) -> Result<Arc<Manifest>> {
        let Image { name, tree } = image;
        tree.manifests[1..].iter().rev().try_for_each(|manifest| self.put(client, manifest))?;
        let absent = children_of(tree.root()).into_iter().filter(|child| !tree.contains(&child.digest));
        let absent: Vec<_> = absent
            .filter_map(|child| child.platform)
            .filter(|it| it.to_string() != "unknown/unknown")
            .collect();
        match self.put(client, &tree.manifests[0]) {
            Ok(()) => Ok(tree.manifests[0].clone()),
            Err(failures)
                if absent.is_empty() || !(failures.any(Cause::Rejected) || failures.any(Cause::NotFound)) =>
            {
                Err(failures.into())
            }
            Err(_) if self.copy.trim_index && name.reference.digest().is_none() => {
                let trimmed = Arc::new(trim(image)?);
                self.put(client, &trimmed)?;
                self.context.warn(format_args!(
                    "{} is {} there: its index is trimmed, so neither the original digest nor a signature of that holds",
                    name.public(),
                    trimmed.digest
                ));
                Ok(trimmed)
            }
            Err(failures) => bail!(
                "the registry refuses its index without {}; get it with --platform all, or give its tag a new index with --trim-index ({failures})",
                some_of(absent)
            ),
        }
    }

    fn put(&self, client: &PushClient, manifest: &Manifest) -> Result<(), Failures> {
        let reference = Reference::Digest(manifest.digest.clone());
        // An earlier copy may have ended between a referrer and its list.
        if manifest.subject.is_none() && self.ask(|| client.manifest_digest(&reference))?.is_some() {
            return Ok(());
        }
        match (self.ask(|| client.put_manifest(&reference, manifest))?, &manifest.subject) {
            (false, Some(subject)) => self.list_referrer(client, subject, manifest.descriptor()),
            _ => Ok(()),
        }
    }

    /// For a registry without the referrers API, under the tag that stands in for it.
    fn list_referrer(
        &self,
        client: &PushClient,
        subject: &Digest,
        referrer: Descriptor,
    ) -> Result<(), Failures> {
        let (_alone, tag) = (self.referrer_lists.lock(), Reference::Tag(Tag::for_referrers_of(subject)));
        let existing = self.ask(|| client.manifest(&tag))?;
        let mut list: Index =
            existing.and_then(|it| serde_json::from_slice(&it.bytes).ok()).unwrap_or_default();
        if list.manifests.iter().any(|it| it.digest == referrer.digest) {
            return Ok(());
        }
        list.manifests.push(referrer);
        let list =
            parse(list.to_bytes(), INDEX).map_err(|error| Failure::new(Cause::Nonsense, &tag, error))?;
        self.ask(|| client.put_manifest(&tag, &list)).map(drop)
    }

    fn set_tag(&self, client: &PushClient, name: &ImageName, manifest: &Manifest) -> Result<()> {
        if name.reference.digest().is_some() {
            return Ok(());
        }
        let former = self.ask(|| client.manifest_digest(&name.reference))?;
        if former.as_ref() != Some(&manifest.digest) {
            self.ask(|| client.put_manifest(&name.reference, manifest))?;
            former.inspect(|former| {
                self.context.warn(format_args!("{} has moved from {former} there", name.public()))
            });
        }
        Ok(())
    }
}

fn parse(bytes: bytes::Bytes, media_type: &str) -> Result<Manifest> {
    let digest = Digest::of(Algorithm::Sha256, &bytes);
    Ok(Manifest::parse(bytes, digest, Some(media_type))?)
}

/// The image's index with only the entries that are at hand.
fn trim(Image { tree, .. }: &Image) -> Result<Manifest> {
    let mut index: Value = serde_json::from_slice(&tree.root().bytes)?;
    let is_at_hand = |entry: &Value| {
        entry["digest"].as_str().and_then(|it| it.parse().ok()).is_some_and(|it| tree.contains(&it))
    };
    index["manifests"].as_array_mut().context("it is not an index")?.retain(is_at_hand);
    parse(index.to_string().into(), &tree.root().media_type)
}
