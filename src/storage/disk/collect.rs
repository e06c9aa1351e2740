//! Removes pushed blobs that no manifest needs, while pushes go on.
//!
//! Every pushed manifest is a root, tagged or not, and so is every pinned image.
//! What a push uses after collection has begun is spared, so the marking needs no lock.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::blobs::Blobs;
use super::data_dir::DataDir;
use super::in_use::InUse;
use super::layout::{Area, each_digest};
use super::pin_files::PinFiles;
use super::repositories::Repositories;
use super::space::Space;
use super::uploads::Uploads;
use crate::oci::{Digest, Reference, Repository};
use crate::util::files;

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

pub struct Collector {
    dir: Arc<DataDir>,
    space: Arc<Space>,
    blobs: Arc<Blobs>,
    in_use: Arc<InUse>,
    repositories: Arc<Repositories>,
    pin_files: Arc<PinFiles>,
    uploads: Arc<Uploads>,
    /// Held while collection runs.
    collecting: Mutex<()>,
}

impl Collector {
    pub(super) fn new(
        blobs: &Arc<Blobs>,
        repositories: &Arc<Repositories>,
        pin_files: &Arc<PinFiles>,
        uploads: &Arc<Uploads>,
    ) -> Self {
        Self {
            dir: blobs.dir.clone(),
            space: blobs.space.clone(),
            blobs: blobs.clone(),
            in_use: blobs.in_use.clone(),
            repositories: repositories.clone(),
            pin_files: pin_files.clone(),
            uploads: uploads.clone(),
            collecting: Mutex::default(),
        }
    }

    /// Leaves alone anything pushed or asked about within `grace`.
    pub fn collect(&self, grace: Duration) -> io::Result<Collected> {
        let uploads = self.uploads.expire(grace);
        let swept = self.with_live(grace, |live| self.sweep(live));
        self.space.enforce_limits_afresh()?;
        Ok(Collected { uploads, ..swept? })
    }

    /// Of `digests`, those that nothing keeps any more go back to the cache, or away if they were never in it.
    /// Returns the bytes that went away.
    pub fn release(&self, digests: &HashSet<Digest>) -> io::Result<u64> {
        let mut freed = 0;
        self.with_live(Duration::MAX, |live| {
            digests.difference(live).try_for_each(|digest| {
                let release = || self.blobs.make_evictable(digest).map(|bytes| freed += bytes).map(|()| true);
                self.in_use.unless_spared(digest, release).map(drop)
            })
        })?;
        self.space.enforce_limits_afresh().map(|()| freed)
    }

    /// Gives `sweep` what is needed in the durable area. It must leave alone what is spared, too.
    fn with_live<T>(
        &self,
        grace: Duration,
        sweep: impl FnOnce(&HashSet<Digest>) -> io::Result<T>,
    ) -> io::Result<T> {
        let _one_at_a_time = self.collecting.lock();
        self.in_use.begin_collection();
        let swept = self.mark(grace).and_then(|live| sweep(&live));
        self.in_use.end_collection();
        swept
    }

    fn mark(&self, grace: Duration) -> io::Result<HashSet<Digest>> {
        let mut live = self.pin_files.content()?;
        for repository in self.repositories.names()? {
            let layout = self.dir.layout.repository(&repository);
            let manifests = files::list(&layout.manifests(), Digest::from_dashed)?;
            let needed = self.needed_by(&repository, &manifests)?;
            files::each_entry(&layout.blobs(), |name, entry| {
                let Some(digest) = Digest::from_dashed(name) else { return Ok(()) };
                let is_garbage = needed.as_ref().is_some_and(|needed| !needed.contains(&digest))
                    && files::age(&entry.metadata()?) >= grace;
                if !(is_garbage
                    && self.in_use.unless_spared(&digest, || files::remove_durably(&entry.path()))?)
                {
                    live.insert(digest);
                }
                Ok(())
            })?;
            if manifests.is_empty() {
                self.repositories.remove_if_empty(&repository, grace)?;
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
            match self.repositories.manifest(repository, &Reference::Digest(digest.clone())) {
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

    fn sweep(&self, live: &HashSet<Digest>) -> io::Result<Collected> {
        let mut collected = Collected::default();
        each_digest(&self.dir.layout.blobs(Area::Durable), |digest, _| {
            // A push may have taken it from the cache, where an image still needs it.
            let remove = || {
                collected.bytes += self.blobs.make_evictable(&digest)?;
                collected.blobs += 1;
                Ok(true)
            };
            if live.contains(&digest) { Ok(()) } else { self.in_use.unless_spared(&digest, remove).map(drop) }
        })?;
        Ok(collected)
    }
}
