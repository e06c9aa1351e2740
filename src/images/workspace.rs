//! What making and rebuilding deltas needs from a command: temporary files, progress, and unpacked bases.

use std::io::{self, Read};

use anyhow::Result;
use parking_lot::Mutex;

use super::CommandContext;
use super::archive::decompress;
use super::report::Meter;
use crate::delta::{BaseSet, Workspace};
use crate::oci::{Digest, Hasher, ImageName};
use crate::storage::disk::ScratchFile;
use crate::util::scratch::Scratch;
use crate::util::tap::Tap;

/// For the work on one layer.
pub struct LayerWorkspace<'a> {
    context: &'a CommandContext<'a>,
    layer: &'a Digest,
    /// The present stage, its meter, and how much of it is done.
    progress: Mutex<Option<(String, Meter<'a>, u64)>>,
}

impl<'a> LayerWorkspace<'a> {
    pub fn new(context: &'a CommandContext<'a>, layer: &'a Digest) -> Self {
        Self { context, layer, progress: Mutex::default() }
    }

    /// Unpacks this layer, which `image` has, into `bases`. A stored copy that is damaged is set aside.
    pub fn unpack_into(
        &self,
        bases: &mut BaseSet,
        image: &ImageName,
        size: u64,
        packed: impl Read,
    ) -> Result<()> {
        let (mut hasher, mut done) = (Hasher::new(self.layer.algorithm()), 0);
        let watch = |bytes: &[u8]| {
            hasher.update(bytes);
            done += bytes.len() as u64;
            if bytes.is_empty() && hasher.digest() != *self.layer {
                return Err(io::Error::other("the stored copy is damaged"));
            }
            self.report("reading base", done, size)
        };
        let unpack = || Ok(bases.add(self.layer, image, decompress(Tap(packed, watch))?.1)?);
        unpack().inspect_err(|_| drop(self.context.store.blobs.rehash(self.layer)))
    }
}

impl Workspace for LayerWorkspace<'_> {
    fn scratch(&self) -> io::Result<Box<dyn Scratch>> {
        Ok(Box::new(ScratchFile::new(&self.context.store.blobs)?))
    }

    fn report(&self, stage: &str, done: u64, total: u64) -> io::Result<()> {
        let mut progress = self.progress.lock();
        progress.take_if(|(former, ..)| former != stage);
        let (_, meter, told) = progress.get_or_insert_with(|| {
            (
                stage.into(),
                Meter::new(self.context, format_args!("{:.12} {stage}", self.layer.hex()), total),
                0,
            )
        });
        meter.add(done.saturating_sub(std::mem::replace(told, done)))
    }
}
