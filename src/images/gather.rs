//! Finds the manifests of whole images, and of what is attached to them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use dashmap::DashSet;
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::CommandContext;
use super::report::{Notice, some_of};
use super::tree::{Child, Image, Tree};
use crate::oci::{Digest, Host, ImageName, Manifest, Platform, RemoteName};
use crate::proxy::PullError;

/// Images or blobs at a time. More would take clients' connections to the upstream.
const WORKERS: usize = 8;
const MAX_ATTACHMENTS: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Platforms {
    All,
    Only(Vec<Platform>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ImageRequest {
    pub images: Vec<ImageName>,
    /// `None` for the default.
    pub platforms: Option<Platforms>,
}

pub struct WantedImage {
    pub name: ImageName,
    /// What the name stood for when it was used. Without it the upstream is asked.
    pub digest: Option<Digest>,
    /// The manifests that were used with it, which decide the platforms by default.
    pub used: Arc<HashSet<Digest>>,
}

impl From<ImageName> for WantedImage {
    fn from(name: ImageName) -> Self {
        Self { name, digest: None, used: Arc::default() }
    }
}

/// An image and then its attachments, or nothing for a signature that turns out not to exist.
pub type Family = Vec<Image>;

/// Keeps the order of `items`.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let (next, results) = (AtomicUsize::new(0), parking_lot::Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..WORKERS.min(items.len()) {
            scope.spawn(|| {
                let places = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                for (place, item) in places.map_while(|place| Some((place, items.get(place)?))) {
                    let result = work(item);
                    results.lock().push((place, result));
                }
            });
        }
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(place, _)| *place);
    results.into_iter().map(|(_, result)| result).collect()
}

impl CommandContext<'_> {
    pub(super) fn gather(
        &self,
        wanted: &[WantedImage],
        platforms: Option<&Platforms>,
    ) -> Vec<Result<Family>> {
        let gatherer = Gatherer { context: self, platforms, silent: DashSet::new() };
        in_parallel(wanted, |wanted| {
            (self.notify)(Notice::Status(wanted.name.public().to_string()))?;
            gatherer.family(wanted)
        })
    }
}

struct Gatherer<'a> {
    context: &'a CommandContext<'a>,
    platforms: Option<&'a Platforms>,
    /// Registries that have failed to say whether there are signatures, and are not asked that again.
    silent: DashSet<Host>,
}

impl Gatherer<'_> {
    fn manifest(&self, name: &ImageName) -> Result<Arc<Manifest>, PullError> {
        self.manifest_at(name, None)
    }

    fn manifest_at(&self, name: &ImageName, digest: Option<&Digest>) -> Result<Arc<Manifest>, PullError> {
        let CommandContext { runtime, reader, .. } = self.context;
        let (manifest, warnings) = match digest {
            Some(digest) => runtime.block_on(reader.manifest_once_tagged(name, digest))?,
            None => runtime.block_on(reader.image_manifest(name))?,
        };
        warnings.iter().for_each(|warning| self.context.warn(format_args!("{name} {warning}")));
        Ok(manifest)
    }

    fn family(&self, wanted: &WantedImage) -> Result<Family> {
        let name = &wanted.name;
        let root = match self.manifest_at(name, wanted.digest.as_ref()) {
            // It was not named. The cache also has what the policy has refused.
            Err(error @ PullError::Policy(_)) if error.is_absence() && wanted.digest.is_some() => {
                self.context.warn(format_args!("{name} is left out: {error}"));
                return Ok(Vec::new());
            }
            // `missing` lists the signatures that clients looked for, and most images have none.
            Err(error @ PullError::Upstream(_)) if error.is_absence() && name.attached_to().is_some() => {
                self.context.warn(format_args!("{name} is left out, since the upstream does not have it"));
                return Ok(Vec::new());
            }
            root => root?,
        };
        let tree = self.platforms_of(wanted, root)?;
        if tree.parts().any(|part| part.foreign) {
            self.context
                .warn(format_args!("{name} has foreign layers, which no registry serves; they are left out"));
        }
        let mut family = vec![Image { name: name.clone(), tree }];
        self.add_attachments(&mut family)?;
        Ok(family)
    }

    fn platforms_of(&self, wanted: &WantedImage, root: Arc<Manifest>) -> Result<Tree> {
        let name = &wanted.name;
        if self.platforms.is_none() && root.children.iter().any(|child| wanted.used.contains(&child.digest)) {
            let is_used = |child: &Child| child.platform.is_none() || wanted.used.contains(&child.digest);
            let tree = self.tree(&name.name, root.clone(), is_used)?;
            if !tree.is_hollow() {
                return Ok(tree);
            }
        }
        let asked = match self.platforms {
            Some(Platforms::All) => return self.tree(&name.name, root, |_| true),
            Some(Platforms::Only(platforms)) => platforms.clone(),
            None => vec![Platform::local()],
        };
        let is_asked = |offered: &Platform| asked.iter().any(|it| it.covers(offered));
        let tree = self.tree(&name.name, root, |child| child.platform.as_ref().is_none_or(is_asked))?;
        let offered: Vec<_> = tree
            .platforms(|config| self.config(&name.name, config))
            .into_iter()
            .map(|(platform, _)| platform)
            .collect();
        let absent: Vec<_> =
            asked.iter().filter(|it| !offered.iter().any(|other| it.covers(other))).collect();
        if tree.is_hollow() {
            bail!("it has no {}, only {}; choose with --platform", some_of(&asked), some_of(&offered));
        } else if !offered.is_empty() && !absent.is_empty() {
            self.context.warn(format_args!("{name} has no {}", some_of(absent)));
        }
        Ok(tree)
    }

    /// Only a config says which platform an image without an index is for.
    fn config(&self, name: &RemoteName, digest: &Digest) -> Option<bytes::Bytes> {
        self.context.runtime.block_on(async {
            let blob = self.context.reader.image_blob(name, digest).await.ok()?;
            let size = blob.size.filter(|&size| size <= crate::oci::MAX_MANIFEST_BYTES as u64)?;
            Some(blob.read(0..size).try_collect::<Vec<_>>().await.ok()?.concat().into())
        })
    }

    fn tree(&self, name: &RemoteName, root: Arc<Manifest>, takes: impl Fn(&Child) -> bool) -> Result<Tree> {
        Tree::walk(root, &mut |child| {
            let load = || self.manifest(&ImageName::by_digest(name, &child.digest));
            takes(child).then(load).transpose().with_context(|| format!("manifest {}", child.digest))
        })
    }

    /// A signature can be on an index, on each of its images, and on another attachment.
    fn add_attachments(&self, family: &mut Family) -> Result<()> {
        let name = family[0].name.name.clone();
        let digests = |tree: &Tree| tree.manifests.iter().map(|it| it.digest.clone()).collect::<Vec<_>>();
        let mut subjects = digests(&family[0].tree);
        while let Some(subject) = subjects.pop() {
            for (attachment, root) in self.attachments(&name, &subject)? {
                if family.iter().all(|image| image.name != attachment) {
                    ensure!(family.len() <= MAX_ATTACHMENTS, "it has over {MAX_ATTACHMENTS} referrers");
                    let tree = self.tree(&name, root, |_| true).with_context(|| attachment.clone())?;
                    if attachment.attached_to().is_none() {
                        subjects.extend(digests(&tree));
                    }
                    family.push(Image { name: attachment, tree });
                }
            }
        }
        Ok(())
    }

    fn attachments(&self, name: &RemoteName, subject: &Digest) -> Result<Vec<(ImageName, Arc<Manifest>)>> {
        let CommandContext { runtime, reader, store, .. } = self.context;
        let may_dial = || !self.silent.contains(&name.registry);
        let listed = self.if_any(name, runtime.block_on(reader.image_referrers(name, subject, may_dial())));
        let referrers = store.pins.referrers(name, subject).into_iter().chain(listed.unwrap_or_default());
        let mut found = Vec::new();
        for referrer in referrers.map(|it| ImageName::by_digest(name, &it.digest)) {
            match self.manifest(&referrer) {
                Ok(manifest) => found.push((referrer, manifest)),
                // Lists of referrers outlive what they list.
                Err(error @ (PullError::Upstream(_) | PullError::Policy(_))) if error.is_absence() => {
                    self.context.warn(format_args!("the referrer {referrer} is left out: {error}"));
                }
                Err(error) => return Err(error).context(referrer),
            }
        }
        for tag in ImageName::attachments_of(name, subject) {
            let manifest = match may_dial() {
                true => self.if_any(name, self.manifest(&tag)),
                false => self.context.stored(&tag).map(|stored| stored.image.tree.manifests[0].clone()),
            };
            found.extend(manifest.map(|manifest| (tag, manifest)));
        }
        Ok(found)
    }

    fn if_any<T>(&self, name: &RemoteName, answer: Result<T, PullError>) -> Option<T> {
        let registry = &name.registry;
        if let Err(error) = &answer
            && !error.is_absence()
            && self.silent.insert(registry.clone())
        {
            self.context.warn(format_args!("signatures from {registry} are left out unless held: {error}"));
        }
        answer.ok()
    }
}
