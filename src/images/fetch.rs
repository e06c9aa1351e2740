//! `warm` and `pin`: gets the blobs of whole images.

use std::collections::{HashMap, HashSet};
use std::io;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::gather::{Family, in_parallel, shown};
use super::named::{NamedImage, Platforms};
use super::report::{CommandReport, Meter, some_of};
use super::selection::{Place, WantedImage};
use super::{CommandContext, tree::Image};
use crate::config::Size;
use crate::oci::{Digest, ImageName, RemoteName};
use crate::storage::disk::{Lease, PinReason, StagedContent, cache_cost};
use crate::util::tap::Tap;

/// The room for a manifest's tag and list of referrers.
const MUTABLE_REF_BYTES: u64 = 16 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct ImageRequest {
    pub images: Vec<NamedImage>,
    /// `None` for the default.
    pub platforms: Option<Platforms>,
}

/// A blob that is not stored for the image's repository.
struct MissingBlob<'a> {
    image: &'a ImageName,
    digest: &'a Digest,
    size: u64,
    /// Another repository lacks it too, and comes first.
    is_repeat: bool,
}

/// The content of a set of images, of which nothing that is here is evicted while this lives.
pub struct Stock<'a> {
    leases: Vec<Lease>,
    lacks: Vec<MissingBlob<'a>>,
    /// What the whole set takes under the cap.
    cost: u64,
    failures: HashMap<(&'a RemoteName, &'a Digest), String>,
}

impl Stock<'_> {
    pub fn leave_out(&mut self, is_unwanted: impl Fn(&Digest) -> bool) {
        self.lacks.retain(|lack| !is_unwanted(lack.digest));
    }

    fn settle(&mut self, get: impl Fn(&MissingBlob<'_>) -> Result<Option<Lease>> + Sync) {
        for (lack, result) in self.lacks.iter().zip(in_parallel(&self.lacks, get)) {
            match result {
                Ok(lease) => self.leases.extend(lease),
                Err(error) => {
                    drop(self.failures.insert((&lack.image.name, lack.digest), format!("{error:#}")))
                }
            }
        }
    }

    /// Fails with the blobs that could not be had.
    pub fn check(&self, family: &Family) -> Result<()> {
        let mut failed = Vec::new();
        for Image { name, tree } in family {
            let failure = |digest| Some((digest, self.failures.get(&(&name.name, digest))?));
            failed.extend(tree.blobs().into_keys().filter_map(failure));
        }
        let Some((_, why)) = failed.first() else { return Ok(()) };
        bail!("cannot get {}: {why}", some_of(failed.iter().map(|(digest, _)| digest)))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Warm,
    KeepWarm,
    Pin,
}

/// What each manifest and blob takes under the cap.
fn costs(Image { tree, .. }: &Image) -> impl Iterator<Item = (&Digest, u64)> {
    let manifests = tree.manifests.iter().map(|it| (&it.digest, it.bytes.len() as u64 + MUTABLE_REF_BYTES));
    manifests.chain(tree.blobs()).map(|(digest, size)| (digest, cache_cost(size)))
}

impl CommandContext<'_> {
    pub fn warm(&self, request: &ImageRequest) -> CommandReport {
        self.fetch_images(request, Purpose::Warm)
    }

    /// Warms as many as fit the cache, in their order, and makes them the most recently used.
    pub fn keep_warm(&self, request: &ImageRequest) -> CommandReport {
        self.fetch_images(request, Purpose::KeepWarm)
    }

    pub fn pin(&self, request: &ImageRequest) -> CommandReport {
        self.fetch_images(request, Purpose::Pin)
    }

    fn fetch_images(&self, request: &ImageRequest, purpose: Purpose) -> CommandReport {
        let _naming = self.reader.router.name_registries(request.images.iter().map(|it| &it.name));
        let to_pin = (purpose == Purpose::Pin).then(|| self.staged());
        let wanted: Vec<_> =
            request.images.iter().map(|it| self.wanted(it, request.platforms.as_ref())).collect();
        let mut families = self.gather(&wanted);
        if purpose == Purpose::KeepWarm {
            self.fail_beyond_cap(&mut families);
        }
        let mut stock = self.take_stock(families.iter().flatten().flatten());
        let fits = self.fits(&stock);
        let mut report = CommandReport::default();
        if fits || to_pin.is_some() {
            self.fetch(&mut stock, to_pin.as_ref().filter(|_| !fits));
        } else {
            report.error = Some(format!(
                "these images take {} and --cache-size is {}, so no layer was fetched; raise it, or use `pin`",
                Size(stock.cost),
                Size(self.cache_size)
            ));
        }
        for (WantedImage { name, place, .. }, family) in wanted.iter().zip(&families) {
            let finish = |family: &Family| {
                ensure!(report.error.is_none(), "the set does not fit the cache");
                stock.check(family)?;
                match (place, &to_pin) {
                    (Place::Pushed(_), _) => {
                        self.warn(format_args!("{name} was pushed here, and stays as it is"))
                    }
                    (_, Some(staged)) => self.pin_family(family, staged)?,
                    (_, None) => {}
                }
                Ok(family.first().map(|image| image.tree.root().digest.clone()))
            };
            let result = shown(family).and_then(finish);
            report.add(name.public(), result);
        }
        report
    }

    fn fail_beyond_cap(&self, families: &mut [Result<Family>]) {
        let (mut counted, mut room) = (HashSet::new(), self.cache_size);
        for result in families {
            let Ok(family) = result else { continue };
            let content: HashMap<_, _> =
                family.iter().flat_map(costs).filter(|(it, _)| !counted.contains(*it)).collect();
            let is_cached =
                |digest: &Digest| !self.store.blobs.lease(digest).is_some_and(|lease| lease.is_durable);
            let cost = content
                .iter()
                .filter(|(it, _)| is_cached(it))
                .fold(0_u64, |sum, (_, cost)| sum.saturating_add(*cost));
            match room.checked_sub(cost) {
                Some(left) => {
                    content.keys().for_each(|digest| self.store.blobs.touch(digest));
                    counted.extend(content.into_keys().cloned());
                    room = left;
                }
                None => {
                    *result = Err(anyhow::anyhow!("it does not fit --cache-size beside the images before it"))
                }
            }
        }
    }

    /// The image goes last, so that it is never there without its signatures.
    fn pin_family(&self, family: &Family, staged: &StagedContent) -> Result<()> {
        for Image { name, tree } in family.iter().rev() {
            for manifest in &tree.manifests {
                staged.receive(&manifest.bytes[..], Some(&manifest.digest))?;
            }
            for digest in tree.blobs().into_keys().filter(|it| self.places.of(it) != Place::Upstream) {
                staged.receive(self.open_blob(&name.name, digest)?, Some(digest))?;
            }
            let source = self.stored(name).map(|stored| stored.source).unwrap_or_default();
            self.reader.hosted.add_image(name, &tree.to_pinned(PinReason::Pinned, &source), staged)?;
        }
        Ok(())
    }

    pub(super) fn take_stock<'a>(&self, images: impl Iterator<Item = &'a Image>) -> Stock<'a> {
        let mut stock = Stock { leases: Vec::new(), lacks: Vec::new(), cost: 0, failures: HashMap::new() };
        let (mut counted, mut linked, mut lacking) = (HashSet::new(), HashSet::new(), HashSet::new());
        let is_fetched = |digest: &Digest| self.places.of(digest) == Place::Upstream;
        for image @ Image { name, tree } in images {
            for (digest, cost) in costs(image).filter(|(it, _)| is_fetched(it) && counted.insert(*it)) {
                let lease = self.store.blobs.lease(digest);
                if !lease.as_ref().is_some_and(|lease| lease.is_durable) {
                    stock.cost = stock.cost.saturating_add(cost);
                }
                stock.leases.extend(lease);
            }
            for (digest, size) in tree.blobs().into_iter().filter(|(it, _)| is_fetched(it)) {
                if linked.insert((&name.name, digest)) && self.store.blobs.size(&name.name, digest).is_none()
                {
                    stock.lacks.push(MissingBlob {
                        image: name,
                        digest,
                        size,
                        is_repeat: !lacking.insert(digest),
                    });
                }
            }
        }
        stock
    }

    pub(super) fn fits(&self, stock: &Stock<'_>) -> bool {
        stock.cost <= self.cache_size
    }

    /// Gets what is lacking into the cache, or else `past_the_cache`.
    pub(super) fn fetch(&self, stock: &mut Stock<'_>, past_the_cache: Option<&StagedContent>) {
        let distinct = stock.lacks.iter().filter(|lack| !lack.is_repeat);
        let meter =
            Meter::new(self, "fetching", distinct.fold(0_u64, |sum, lack| sum.saturating_add(lack.size)));
        stock.settle(|lack| self.fetch_blob(lack, &meter, past_the_cache));
    }

    /// Only finds out which of the lacking blobs cannot be had.
    pub(super) fn probe(&self, stock: &mut Stock<'_>) {
        stock.settle(|MissingBlob { image: ImageName { name, .. }, digest, .. }| {
            Ok(self
                .read_patiently(&name.registry, || self.reader.image_blob(name, digest, true))
                .map(|_| None)?)
        });
    }

    fn fetch_blob(
        &self,
        lack: &MissingBlob<'_>,
        all: &Meter<'_>,
        staged: Option<&StagedContent>,
    ) -> Result<Option<Lease>> {
        all.add(0)?;
        let (name, digest) = (&lack.image.name, lack.digest);
        let own = Meter::new(self, format_args!("{:.12} {}", digest.hex(), name.repository), lack.size);
        let count = |bytes: &[u8]| {
            own.add(bytes.len() as u64)
                .and_then(|()| all.add(if lack.is_repeat { 0 } else { bytes.len() as u64 }))
        };
        let mut blob = Tap(self.open_blob(name, digest)?, count);
        if let Some(staged) = staged {
            return Ok(staged.receive(blob, Some(digest)).map(|_| None)?);
        }
        if self.store.dir.is_read_only() {
            // It can be had, and passes through when it is needed.
            return Ok(None);
        }
        io::copy(&mut blob, &mut io::sink())?;
        self.runtime.block_on(self.reader.proxy.blobs.wait_until_stored(name, digest));
        let lease = self.store.blobs.lease(digest).filter(|_| self.store.blobs.size(name, digest).is_some());
        lease.map(Some).context("it could not be stored; check --cache-size, --min-free and the disk")
    }
}
