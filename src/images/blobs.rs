//! Opens an image's blobs for a command: from the store or the upstream, a pushed repository, or the command's input.

use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use dashmap::DashMap;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::named::NamedImage;
use super::selection::Place;
use super::{CommandContext, archive};
use crate::oci::{Digest, ImageName, MAX_MANIFEST_BYTES, Manifest, Part, RemoteName};
use crate::proxy::{Blob, PullError};
use crate::storage::disk::{StagedContent, read_chunk};

/// Where the blobs are that are not read under their upstream's name.
#[derive(Default)]
pub struct Places {
    by_digest: DashMap<Digest, Place>,
    supplied: OnceLock<StagedContent>,
}

impl Places {
    pub fn extend<'a>(&self, parts: impl Iterator<Item = &'a Part>, place: &Place) {
        parts.for_each(|part| drop(self.by_digest.insert(part.digest.clone(), place.clone())));
    }

    pub fn of(&self, digest: &Digest) -> Place {
        self.by_digest.get(digest).map_or(Place::Upstream, |place| place.clone())
    }
}

/// A blob, or any other stream, for blocking code.
pub struct BlobReader<'a> {
    context: &'a CommandContext<'a>,
    pub size: Option<u64>,
    pub chunks: BoxStream<'static, io::Result<Bytes>>,
    chunk: Bytes,
}

impl Read for BlobReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.context.runtime.block_on(self.chunks.next()) else { break };
            self.chunk = chunk?;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

impl CommandContext<'_> {
    /// Takes in the files and charts among `images`. `input` is a tar of their blobs, and is read only if there are any.
    pub fn receive_supplied(&self, images: &[NamedImage], input: impl Read) -> Result<()> {
        if images.iter().any(|image| image.options.is_supplied) {
            let staged = self.places.supplied.get_or_init(|| self.staged());
            let contents = archive::read(input, &mut |content, claimed| staged.receive(content, claimed));
            contents.error.map_or(Ok(()), Err).context("cannot take in the files and charts")?;
            ensure!(contents.damaged.is_empty(), "a file has changed while it was read");
        }
        Ok(())
    }

    pub(super) fn supplied_manifest(&self, image: &ImageName) -> Result<Arc<Manifest>, PullError> {
        let load = |digest: &Digest| {
            Manifest::parse(self.places.supplied.get()?.document(digest)?, digest.clone(), None).ok()
        };
        let manifest = image.reference.digest().and_then(load).map(Arc::new);
        manifest.ok_or_else(|| PullError::Unknown(format!("{image} was not sent with the command")))
    }

    pub(super) fn open_blob(&self, name: &RemoteName, digest: &Digest) -> Result<BlobReader<'_>> {
        let blob = match self.places.of(digest) {
            Place::Upstream => {
                self.read_patiently(&name.registry, || self.reader.image_blob(name, digest, false))?.value
            }
            Place::Pushed(repository) => {
                self.runtime.block_on(self.reader.pushed_image_blob(&repository, name, digest))?
            }
            Place::Supplied => return self.open_supplied(digest).context("it was not sent with the command"),
        };
        Ok(self.read_blob(blob))
    }

    fn open_supplied(&self, digest: &Digest) -> Option<BlobReader<'_>> {
        let staged = self.places.supplied.get()?;
        let (size, file) = (staged.size_of(digest)?, staged.open(digest)?);
        let chunks = stream::try_unfold((file, 0), move |(file, offset)| async move {
            if offset == size {
                return Ok(None);
            }
            let chunk = read_chunk(&file, offset, size).await?;
            let next = offset + chunk.len() as u64;
            Ok(Some((chunk, (file, next))))
        });
        Some(self.read_stream(Some(size), chunks.boxed()))
    }

    pub(super) fn read_blob(&self, blob: Blob) -> BlobReader<'_> {
        let (size, whole) = (blob.size, blob.whole());
        self.read_stream(size, blob.read(whole))
    }

    pub(super) fn read_stream(
        &self,
        size: Option<u64>,
        chunks: BoxStream<'static, io::Result<Bytes>>,
    ) -> BlobReader<'_> {
        BlobReader { context: self, size, chunks: chunks.fuse().boxed(), chunk: Bytes::new() }
    }

    /// Only a config says which platform an image without an index is for.
    pub(super) fn read_config(&self, name: &RemoteName, digest: &Digest) -> Option<Bytes> {
        let (mut blob, mut bytes) = (self.open_blob(name, digest).ok()?, Vec::new());
        blob.size.filter(|&size| size <= MAX_MANIFEST_BYTES as u64)?;
        blob.read_to_end(&mut bytes).ok().map(|_| bytes.into())
    }
}
