//! `prune --cache`: empties this disk's cache.

use std::collections::HashSet;
use std::time::SystemTime;

use anyhow::Result;

use super::report::some_of;
use super::tree::Tree;
use super::{CommandContext, CommandReport};
use crate::hosted::Forget;
use crate::oci::{Digest, ImageName, Manifest};
use crate::registry::transfers::QUIET;

impl CommandContext<'_> {
    /// Whether a client has lately been given a manifest, and has yet to ask for what that names.
    fn is_being_pulled(&self, image: &ImageName, tree: &Tree) -> bool {
        let (space, history) = (&self.store.space, &self.store.history);
        let is_recent = |time: SystemTime| time.elapsed().is_ok_and(|age| age < QUIET);
        let is_unfinished = |manifest: &Manifest| {
            let Some(given) = space.last_use(&manifest.digest) else { return false };
            let is_fetched = |digest: &Digest| space.last_use(digest).is_some_and(|used| used >= given);
            let blobs = || manifest.blobs().filter(|part| !part.foreign).map(|part| &part.digest);
            let has_ended = blobs().all(is_fetched)
                && (manifest.children.is_empty()
                    || manifest.children.iter().any(|it| is_fetched(&it.digest)));
            // A slow download may be all that has happened since.
            let progress = blobs().filter_map(|it| space.last_use(it)).chain([given]).max();
            !has_ended && (progress.is_some_and(is_recent) || blobs().any(|it| space.is_being_read(it)))
        };
        let by_digest = ImageName::by_digest(&image.name, &tree.root().digest);
        [image, &by_digest].into_iter().any(|name| history.last_pull(name).is_some())
            && tree.manifests.iter().any(|manifest| is_unfinished(manifest))
    }

    pub fn prune_cache(&self, dry_run: bool) -> Result<CommandReport> {
        let (mut report, mut in_use) = (CommandReport::default(), Vec::new());
        let builds = self.reader.builds.iter();
        let built: HashSet<_> =
            builds.flat_map(|it| it.in_use(|blob| self.store.space.is_being_read(blob))).collect();
        let mut spared = built.clone();
        let names = self.store.cached_names()?;
        for image in self.catalog()?.into_iter().filter(|it| it.pinned.is_none()).map(|it| it.image) {
            let digest = &image.tree.root().digest;
            if built.contains(digest)
                || self.is_being_pulled(&image.name, &image.tree)
                || self.store.space.is_evicted_last(digest)
            {
                spared.extend(image.tree.content().cloned());
                in_use.push(image.name);
            } else if image.subject().is_none() {
                report.add(image.name.public(), Ok(Some(digest.clone())));
            }
        }
        report.freed = Some(self.store.space.empty_cache(&spared, &in_use, dry_run)?);
        let is_gone = |name: &&ImageName| match name.reference.digest() {
            Some(digest) => !self.store.blobs.contains(&name.name, digest),
            None => !self.store.tags.contains(name),
        };
        for name in names.iter().filter(|_| !dry_run).filter(is_gone) {
            self.runtime.block_on(self.reader.proxy.cache.forget(name));
        }
        if !in_use.is_empty() {
            self.warn(format_args!(
                "these are spared, since a pull may be under way (for {} after its last request) or the policy serves \
                 them in place of a newer image: {}",
                humantime::format_duration(QUIET),
                some_of(in_use.iter().map(ImageName::public))
            ));
        }
        if self.reader.hosted.has_replicas() {
            self.warn("this is about one replica's disk; to empty the bucket's cache, delete cache/ there");
        }
        Ok(report)
    }
}
