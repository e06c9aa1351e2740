//! `warm` and `pin`: gets the blobs of whole images.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use super::gather::{Family, ImageRequest, WantedImage, in_parallel};
use super::report::{CommandReport, Meter, some_of};
use super::tap::Tap;
use super::{CommandContext, tree::Image};
use crate::config::Size;
use crate::oci::{Digest, ImageName, RemoteName};
use crate::proxy::Blob;
use crate::storage::disk::{Lease, PinReason, StagedContent, cache_cost};

/// The room for a manifest's tag and list of referrers.
const MUTABLE_REF_BYTES: u64 = 16 << 10;

/// A blob that is not stored for the image's repository.
struct MissingBlob<'a> {
    image: &'a ImageName,
    digest: &'a Digest,
    size: u64,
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

/// A blob from the store or from behind its download.
pub struct BlobReader<'a> {
    context: &'a CommandContext<'a>,
    pub size: Option<u64>,
    chunks: BoxStream<'static, io::Result<Bytes>>,
    chunk: Bytes,
}

impl Read for BlobReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() {
            self.chunk = self.context.runtime.block_on(self.chunks.next()).transpose()?.unwrap_or_default();
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

impl CommandContext<'_> {
    pub fn warm(&self, request: &ImageRequest) -> CommandReport {
        self.fetch_images(request, None)
    }

    pub fn pin(&self, request: &ImageRequest) -> CommandReport {
        self.fetch_images(request, Some(&self.staged()))
    }

    fn fetch_images(&self, request: &ImageRequest, to_pin: Option<&StagedContent>) -> CommandReport {
        let _naming = self.reader.router.name_registries(&request.images);
        let wanted: Vec<WantedImage> =
            request.images.iter().map(|name| self.meaning_of(name).into()).collect();
        let families = self.gather(&wanted, request.platforms.as_ref());
        let mut stock = self.take_stock(families.iter().flatten().flatten());
        let fits = self.fits(&stock);
        let mut report = CommandReport::default();
        if fits || to_pin.is_some() {
            self.fetch(&mut stock, to_pin.filter(|_| !fits));
        } else {
            report.error = Some(format!(
                "these images take {} and --cache-size is {}, so no layer was fetched; raise it, or use `pin`",
                Size(stock.cost),
                Size(self.cache_size)
            ));
        }
        for (name, family) in request.images.iter().zip(&families) {
            let finish = |family: &Family| {
                ensure!(report.error.is_none(), "the set does not fit the cache");
                stock.check(family)?;
                to_pin.map(|staged| self.pin_family(family, staged)).transpose()?;
                Ok(family.first().map(|image| image.tree.root().digest.clone()))
            };
            let result = family.as_ref().map_err(|error| anyhow!("{error:#}")).and_then(finish);
            report.add(name, result);
        }
        report
    }

    /// The image goes last, so that it is never there without its signatures.
    fn pin_family(&self, family: &Family, staged: &StagedContent) -> Result<()> {
        for Image { name, tree } in family.iter().rev() {
            for manifest in &tree.manifests {
                staged.receive(&manifest.bytes[..], Some(&manifest.digest))?;
            }
            let source = self.stored(name).map(|stored| stored.source).unwrap_or_default();
            self.reader.hosted.add_image(name, &tree.to_pinned(PinReason::Pinned, &source), staged)?;
        }
        Ok(())
    }

    pub(super) fn take_stock<'a>(&self, images: impl Iterator<Item = &'a Image>) -> Stock<'a> {
        let mut stock = Stock { leases: Vec::new(), lacks: Vec::new(), cost: 0, failures: HashMap::new() };
        let (mut counted, mut linked) = (HashSet::new(), HashSet::new());
        for Image { name, tree } in images {
            let blobs = tree.blobs();
            let manifests =
                tree.manifests.iter().map(|it| (&it.digest, it.bytes.len() as u64 + MUTABLE_REF_BYTES));
            for (digest, size) in manifests.chain(blobs.clone()).filter(|(it, _)| counted.insert(*it)) {
                let lease = self.store.blobs.lease(digest);
                if !lease.as_ref().is_some_and(|lease| lease.is_durable) {
                    stock.cost = stock.cost.saturating_add(cache_cost(size));
                }
                stock.leases.extend(lease);
            }
            for (digest, size) in blobs {
                if linked.insert((&name.name, digest)) && self.store.blobs.size(&name.name, digest).is_none()
                {
                    stock.lacks.push(MissingBlob { image: name, digest, size });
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
        let total = stock.lacks.iter().fold(0_u64, |sum, lack| sum.saturating_add(lack.size));
        let meter = Meter::new(self, "fetching", total);
        let results = in_parallel(&stock.lacks, |lack| self.fetch_blob(lack, &meter, past_the_cache));
        for (lack, result) in stock.lacks.iter().zip(results) {
            match result {
                Ok(lease) => stock.leases.extend(lease),
                Err(error) => {
                    drop(stock.failures.insert((&lack.image.name, lack.digest), format!("{error:#}")))
                }
            }
        }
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
        let count = |bytes: &[u8]| [all, &own].iter().try_for_each(|meter| meter.add(bytes.len() as u64));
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

    pub(super) fn open_blob(&self, name: &RemoteName, digest: &Digest) -> Result<BlobReader<'_>> {
        Ok(self.read_blob(self.runtime.block_on(self.reader.image_blob(name, digest))?))
    }

    pub(super) fn read_blob(&self, blob: Blob) -> BlobReader<'_> {
        let (size, whole) = (blob.size, blob.whole());
        BlobReader { context: self, size, chunks: blob.read(whole).fuse().boxed(), chunk: Bytes::new() }
    }
}
