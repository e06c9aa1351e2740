//! Removes pushed blobs that no manifest needs, while pushes go on.
//!
//! Every pushed manifest is a root, tagged or not, and so is every kept image.
//! What a push uses after collection has begun is spared, so the marking needs no lock.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use super::Store;
use super::layout::{Area, each_digest};
use crate::oci::{Digest, Reference, Repository};
use crate::util::files::{self, present};

const COLLECTION_INTERVAL: std::ops::Range<Duration> = Duration::from_secs(1)..Duration::from_secs(3600);

pub fn collection_interval(grace: Duration) -> Duration {
    (grace / 2).clamp(COLLECTION_INTERVAL.start, COLLECTION_INTERVAL.end)
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub blobs: usize,
    pub bytes: u64,
    pub uploads: usize,
}

/// What is left alone although nothing names it.
#[derive(Default)]
pub(super) struct Spared {
    /// While collection runs, what pushes have used since it began.
    pub used: Option<HashSet<Digest>>,
    /// The number of [`Claim`]s on each blob.
    claims: HashMap<Digest, usize>,
}

impl Spared {
    pub fn is_claimed(&self, digest: &Digest) -> bool {
        self.claims.contains_key(digest)
    }
}

/// Spares a blob for a command that relies on it, such as an import that has passed over its own copy.
pub(super) struct Claim {
    store: Arc<Store>,
    digest: Digest,
}

impl Claim {
    pub fn new(store: &Arc<Store>, digest: &Digest) -> Self {
        *store.spared.lock().claims.entry(digest.clone()).or_default() += 1;
        Self { store: store.clone(), digest: digest.clone() }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let claims = &mut self.store.spared.lock().claims;
        match claims.get_mut(&self.digest) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(claims.remove(&self.digest)),
        }
    }
}

impl Store {
    /// Leaves alone anything pushed or asked about within `grace`.
    pub fn collect(self: &Arc<Self>, grace: Duration) -> io::Result<Collected> {
        let uploads = self.expire_uploads(grace);
        let swept = self.with_live(grace, |live| self.sweep(live));
        self.enforce_limits_afresh()?;
        Ok(Collected { uploads, ..swept? })
    }

    /// Gives `sweep` what is needed in the kept area. It must leave alone what is spared, too.
    pub(super) fn with_live<T>(
        &self,
        grace: Duration,
        sweep: impl FnOnce(&HashSet<Digest>) -> io::Result<T>,
    ) -> io::Result<T> {
        let _one_at_a_time = self.collecting.lock();
        {
            // Pushes under way have not said what they use, so wait for them.
            let _alone = self.pushing.write();
            self.spared.lock().used = Some(HashSet::new());
        }
        let swept = self.mark(grace).and_then(|live| sweep(&live));
        self.spared.lock().used = None;
        swept
    }

    fn mark(&self, grace: Duration) -> io::Result<HashSet<Digest>> {
        let mut live = self.kept_content()?;
        for repository in self.repositories()? {
            let layout = self.layout.repository(&repository);
            let manifests = files::list(&layout.manifests(), Digest::from_dashed)?;
            let needed = self.needed_by(&repository, &manifests)?;
            files::each_entry(&layout.blobs(), |name, entry| {
                let Some(digest) = Digest::from_dashed(name) else { return Ok(()) };
                let is_garbage = needed.as_ref().is_some_and(|needed| !needed.contains(&digest))
                    && files::age(&entry.metadata()?) >= grace;
                if !(is_garbage && self.unless_spared(&digest, || files::remove_durably(&entry.path()))?) {
                    live.insert(digest);
                }
                Ok(())
            })?;
            if manifests.is_empty() {
                self.remove_if_empty(&repository, grace)?;
            }
            live.extend(manifests);
        }
        Ok(live)
    }

    /// `None` if a manifest is damaged, since any blob might then be one of its.
    fn needed_by(
        &self,
        repository: &Repository,
        manifests: &[Digest],
    ) -> io::Result<Option<HashSet<Digest>>> {
        let mut needed = HashSet::new();
        for digest in manifests {
            match self.pushed_manifest(repository, &Reference::Digest(digest.clone())) {
                Ok(manifest) => {
                    let parts =
                        manifest.iter().flat_map(|manifest| manifest.blobs().chain(&manifest.children));
                    needed.extend(parts.map(|part| part.digest.clone()));
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => return Ok(None),
                Err(error) => return Err(error),
            }
        }
        Ok(Some(needed))
    }

    /// The name then means the upstream's repository again.
    fn remove_if_empty(&self, repository: &Repository, grace: Duration) -> io::Result<()> {
        let _alone = self.pushing.write();
        let layout = self.layout.repository(repository);
        let is_empty = |directory: &std::path::Path| {
            files::list(directory, Digest::from_dashed).map(|links| links.is_empty())
        };
        let recently_changed =
            present(fs::metadata(layout.manifests()))?.is_some_and(|it| files::age(&it) < grace);
        if !recently_changed && is_empty(&layout.manifests())? && is_empty(&layout.blobs())? {
            present(fs::remove_dir_all(&layout.0))?;
            self.pushed.remove(repository);
            self.listings.forget_tags(repository);
        }
        Ok(())
    }

    fn sweep(&self, live: &HashSet<Digest>) -> io::Result<Collected> {
        let mut collected = Collected::default();
        each_digest(&self.layout.blobs(Area::Kept), |digest, _| {
            // A push may have taken it from the cache, where an image still needs it.
            let remove = || {
                collected.bytes += self.stop_keeping(&digest)?;
                collected.blobs += 1;
                Ok(true)
            };
            if live.contains(&digest) { Ok(()) } else { self.unless_spared(&digest, remove).map(drop) }
        })?;
        Ok(collected)
    }

    pub(super) fn unless_spared(
        &self,
        digest: &Digest,
        remove: impl FnOnce() -> io::Result<bool>,
    ) -> io::Result<bool> {
        let spared = self.spared.lock();
        let is_used = spared.used.as_ref().is_none_or(|used| used.contains(digest));
        if is_used || spared.is_claimed(digest) { Ok(false) } else { remove() }
    }
}
