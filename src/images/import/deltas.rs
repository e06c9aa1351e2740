//! Rebuilds the layers that a bundle has as deltas.

use std::collections::HashMap;
use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, ensure};

use super::Importer;
use crate::delta::{Base, BaseSet, Delta};
use crate::images::archive::bundle::DELTA_FORMAT;
use crate::images::report::some_of;
use crate::images::workspace::LayerWorkspace;
use crate::oci::{Digest, ImageName};
use crate::util::scratch::{WholeFile, reader};

/// Unpacked bases stay for the next delta, unless they take more than this and it needs others.
const MAX_SPARE_BASE_BYTES: u64 = 1 << 30;

/// Why a layer could not be rebuilt.
#[derive(Debug, thiserror::Error)]
#[error(
    "it needs {}, which this site lacks. Import that first, or export again with a new inventory",
    some_of(.0.iter().map(|base| format!("the layer {} of {}", base.digest, base.image)))
)]
struct LacksBases(Vec<Base>);

/// The layers that could not be rebuilt, and why.
#[derive(Default)]
pub struct Unbuilt(HashMap<Digest, anyhow::Error>);

impl Importer<'_> {
    /// Those that can be rebuilt then count as having arrived.
    pub(super) fn rebuild_layers(&self) -> Unbuilt {
        let (mut unbuilt, mut bases) = (Unbuilt::default(), None);
        let header = self.contents.bundle_header.as_ref();
        let Some(header) = header.filter(|it| it.format == DELTA_FORMAT && self.contents.error.is_none())
        else {
            return unbuilt;
        };
        let manifests: Vec<_> =
            header.manifests.iter().filter_map(|it| self.manifest(it, None).ok()).collect();
        let layers = manifests.iter().flat_map(|manifest| &manifest.layers);
        let mut sizes: HashMap<_, _> = layers.map(|layer| (&layer.digest, layer.size)).collect();
        for (layer, file) in &self.contents.deltas {
            // No work is done for a layer that no image has, or twice for one.
            let Some(size) = sizes.remove(layer).filter(|_| self.staged.size_of(layer).is_none()) else {
                continue;
            };
            if let Err(error) = self.rebuild(layer, size, file, &mut bases) {
                unbuilt.0.insert(layer.clone(), error);
            }
        }
        unbuilt
    }

    /// Fails if one of these layers of `image` could not be rebuilt. What the site needs is recorded for `missing`.
    pub(super) fn require_built<'d>(
        &self,
        image: &ImageName,
        layers: impl Iterator<Item = &'d Digest>,
    ) -> Result<()> {
        let failures: Vec<_> = layers.filter_map(|layer| self.unbuilt.0.get_key_value(layer)).collect();
        for LacksBases(bases) in failures.iter().filter_map(|(_, error)| error.downcast_ref()) {
            let needed = bases.iter().map(|base| &base.image).chain([image]);
            needed.for_each(|name| self.context.store.history.note_miss(name.clone()));
        }
        failures.first().map_or(Ok(()), |(layer, error)| Err(anyhow!("cannot rebuild {layer}: {error:#}")))
    }

    fn rebuild(&self, layer: &Digest, size: u64, file: &Digest, bases: &mut Option<BaseSet>) -> Result<()> {
        let delta = Delta::open(Box::new(self.on_disk(file).context("its delta is lost")?));
        let delta = delta.context("its delta is damaged")?;
        ensure!((&delta.header.digest, delta.header.size) == (layer, size), "its delta is for another layer");
        let workspace = LayerWorkspace::new(self.context, layer);
        let wanted = &delta.header.bases;
        bases.take_if(|set| {
            set.size() > MAX_SPARE_BASE_BYTES && wanted.iter().any(|it| !set.contains(&it.digest))
        });
        let bases = match bases {
            Some(bases) => bases,
            None => bases.insert(BaseSet::new(&workspace)?),
        };
        self.require_stored(wanted)?;
        for base in wanted {
            if !bases.contains(&base.digest) {
                // One that turns out to be damaged is then lacking too.
                self.unpack(base, bases).or_else(|error| self.require_stored(wanted).and(Err(error)))?;
            }
        }

        let ((output, mut input), bases) = (io::pipe()?, &*bases);
        let (rebuilt, received) = std::thread::scope(|scope| {
            let rebuild = scope.spawn(move || delta.rebuild(bases, &workspace, &mut input));
            let received = self.staged.receive(output, Some(layer));
            (rebuild.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), received)
        });
        let received = received?;
        rebuilt.map_err(|error| {
            if error.is::<io::Error>() { error } else { error.context("its delta is damaged") }
        })?;
        ensure!(received == *layer, "its delta gives other bytes");
        Ok(())
    }

    fn require_stored(&self, bases: &[Base]) -> Result<()> {
        let lacking: Vec<_> =
            bases.iter().filter(|it| self.staged.size_of(&it.digest).is_none()).cloned().collect();
        if lacking.is_empty() { Ok(()) } else { Err(LacksBases(lacking).into()) }
    }

    fn on_disk(&self, digest: &Digest) -> Option<WholeFile> {
        Some(WholeFile { size: self.staged.size_of(digest)?, file: self.staged.open(digest)? })
    }

    fn unpack(&self, Base { digest, image, .. }: &Base, bases: &mut BaseSet) -> Result<()> {
        let (context, file) = (self.context, self.on_disk(digest));
        let open = || -> Result<Box<dyn Read>> {
            let Some(file) = &file else {
                let blob = context.runtime.block_on(context.reader.remote_blob(&image.name, digest))?;
                return Ok(Box::new(context.read_blob(blob)));
            };
            Ok(Box::new(reader(file)))
        };
        let (workspace, size) =
            (LayerWorkspace::new(context, digest), self.staged.size_of(digest).unwrap_or(0));
        let unpacked = open().and_then(|packed| workspace.unpack_into(bases, image, size, packed));
        unpacked.with_context(|| format!("cannot read its base {digest}"))
    }
}
