//! Finds the manifests of whole images, and of what is attached to them.

mod attachments;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail};
use dashmap::DashSet;

use super::CommandContext;
use super::catalog::drop_contained;
use super::named::Platforms;
use super::report::{Notice, some_of};
use super::selection::{Place, WantedImage};
use super::tree::{Child, Image, Tree};
use crate::oci::{Digest, Host, ImageName, Manifest, Platform};
use crate::proxy::PullError;
use crate::registry::Answer;
use crate::routing::Caller;

/// Images or blobs at a time. More would take clients' connections to the upstream.
const WORKERS: usize = 8;

/// An image and then its attachments, or nothing for one that turns out not to be needed.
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
    pub(super) fn gather(&self, wanted: &[WantedImage]) -> Vec<Result<Family>> {
        let unreachable = DashSet::new();
        in_parallel(wanted, |wanted| {
            (self.notify)(Notice::Status(wanted.name.public().to_string()))?;
            Gatherer { context: self, wanted, unreachable: &unreachable }.family()
        })
    }

    /// A runtime asks for a tag, and then for its index and its platform by their digests. Those are one image.
    pub(super) fn gather_distinct<'w>(
        &self,
        wanted: &'w [WantedImage],
    ) -> Vec<(&'w WantedImage, Result<Family>)> {
        let mut gathered: Vec<_> = wanted.iter().zip(self.gather(wanted)).collect();
        let named: Vec<_> = gathered.extract_if(.., |(it, _)| it.is_named).collect();
        gathered.retain(|(_, family)| !family.as_ref().is_ok_and(Vec::is_empty));
        drop_contained(&mut gathered, |(_, family)| family.as_ref().ok()?.first());
        gathered.extend(named);
        gathered
    }
}

struct Gatherer<'a> {
    context: &'a CommandContext<'a>,
    wanted: &'a WantedImage,
    /// Registries that have not answered this command at all, and are no longer asked for signatures.
    unreachable: &'a DashSet<Host>,
}

impl Gatherer<'_> {
    /// `once_at` is where the tag stood when it was cached or pulled.
    fn read(&self, name: &ImageName, once_at: Option<&Digest>) -> Result<Answer<Arc<Manifest>>, PullError> {
        let (context, reader) = (self.context, self.context.reader);
        let exact = once_at.map_or_else(|| name.clone(), |digest| ImageName::by_digest(&name.name, digest));
        let value = match &self.wanted.place {
            Place::Upstream => {
                return context.read_patiently(&name.name.registry, || async {
                    match once_at {
                        Some(digest) => reader.manifest_once_tagged(name, digest).await,
                        None => reader.image_manifest(name).await,
                    }
                });
            }
            Place::Pushed(repository) => {
                context.runtime.block_on(reader.pushed_image_manifest(repository, &exact))?
            }
            Place::Supplied => context.supplied_manifest(&exact)?,
        };
        context.places.extend(value.blobs().chain(&value.children), &self.wanted.place);
        Ok(Answer { value, warnings: Vec::new(), outage: None, is_fresh: false })
    }

    fn manifest(&self, name: &ImageName, once_at: Option<&Digest>) -> Result<Arc<Manifest>, PullError> {
        let Answer { value, warnings, .. } = self.read(name, once_at)?;
        warnings.iter().for_each(|warning| self.context.warn(format_args!("{name} {warning}")));
        Ok(value)
    }

    fn root(&self) -> Result<Arc<Manifest>, PullError> {
        let WantedImage { name, place, digest, is_named, .. } = self.wanted;
        if *place == Place::Upstream {
            // What no client may pull does not leave this store either.
            self.context.reader.router.permit(Caller::Client, &name.name)?;
        }
        match digest {
            Some(digest) if *is_named => self.manifest(&ImageName::by_digest(&name.name, digest), None),
            _ => self.manifest(name, digest.as_ref()),
        }
    }

    fn family(&self) -> Result<Family> {
        let WantedImage { name, is_named, .. } = self.wanted;
        let root = match self.root() {
            // The cache also has what is refused, and the record of pulls has pushes that were deleted.
            Err(error @ (PullError::Policy(_) | PullError::Unroutable(_) | PullError::Unknown(_)))
                if error.is_absence() && !is_named && !is_unlisted(&error) =>
            {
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
        let tree = self.platforms_of(root)?;
        if tree.parts().any(|part| part.foreign) {
            self.context
                .warn(format_args!("{name} has foreign layers, which no registry serves; they are left out"));
        }
        let mut family = vec![Image { name: name.clone(), tree }];
        self.add_attachments(&mut family)?;
        Ok(family)
    }

    fn platforms_of(&self, root: Arc<Manifest>) -> Result<Tree> {
        let WantedImage { name, platforms, used, attachments, .. } = self.wanted;
        if platforms.is_none() && root.children.iter().any(|child| used.contains(&child.digest)) {
            let tree =
                self.tree(root.clone(), |child| child.platform.is_none() || used.contains(&child.digest))?;
            if !tree.is_hollow() {
                return Ok(tree);
            }
        }
        let asked = match platforms {
            Some(Platforms::All) => return self.tree(root, |_| true),
            Some(Platforms::Only(locked)) if attachments.is_some() => {
                return self.tree(root, |child| child.platform.as_ref().is_none_or(|it| locked.contains(it)));
            }
            Some(Platforms::Only(platforms)) => platforms.clone(),
            None => vec![Platform::local()],
        };
        let take = |taken: &[Platform]| {
            self.tree(root.clone(), |child| {
                child.platform.as_ref().is_none_or(|it| taken.iter().any(|one| one.covers(it)))
            })
        };
        let mut tree = take(&asked)?;
        let offered = tree.platforms(|config| self.context.read_config(&name.name, config));
        let offered: Vec<_> = offered.into_iter().map(|(platform, _)| platform).collect();
        let is_offered = |platform: &Platform| offered.iter().any(|other| platform.covers(other));
        let (mut taken, mut absent) = (asked.clone(), Vec::new());
        for platform in asked.iter().filter(|it| !is_offered(it)) {
            match platform.fallbacks().into_iter().find(is_offered) {
                Some(other) => {
                    self.context.warn(format_args!(
                        "{name} has no {platform}, so {other} is taken, as containerd would"
                    ));
                    taken.push(other);
                }
                None => absent.push(platform),
            }
        }
        if taken != asked {
            tree = take(&taken)?;
        }
        if tree.is_hollow() {
            bail!("it has no {}, only {}; choose with --platform", some_of(&asked), some_of(&offered));
        } else if !offered.is_empty() && !absent.is_empty() {
            self.context.warn(format_args!("{name} has no {}", some_of(absent)));
        }
        Ok(tree)
    }

    fn tree(&self, root: Arc<Manifest>, takes: impl Fn(&Child) -> bool) -> Result<Tree> {
        Tree::walk(root, &mut |child| {
            let load = || self.manifest(&ImageName::by_digest(&self.wanted.name.name, &child.digest), None);
            takes(child).then(load).transpose().with_context(|| format!("manifest {}", child.digest))
        })
    }
}

/// Such an image is wanted and cannot be had, which is a failure.
fn is_unlisted(error: &PullError) -> bool {
    matches!(error, PullError::Unroutable(cause) if !matches!(cause, crate::routing::Unroutable::Forbidden(_)))
}

/// A copy of a result whose error is only ever shown.
pub fn shown<T>(result: &Result<T>) -> Result<&T> {
    result.as_ref().map_err(|error| anyhow!("{error:#}"))
}
