//! A file that is hashed as it is written, on its way to a bucket and then into the cache.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempPath;

use super::blobs::Blobs;
use super::record::Provenance;
use super::space::Charge;
use crate::oci::{Algorithm, Digest, Hasher};
use crate::util::files;
use crate::util::task::Sink;

pub struct StagedBlob {
    blobs: Arc<Blobs>,
    path: TempPath,
    hasher: Hasher,
    incomplete: Charge,
    pub file: Arc<File>,
    pub length: u64,
}

impl StagedBlob {
    pub fn new(blobs: &Arc<Blobs>, algorithm: Algorithm) -> io::Result<Self> {
        blobs.space.make_room_for_files();
        let (file, path) = blobs.dir.stage(b"")?.into_parts();
        Ok(Self {
            blobs: blobs.clone(),
            path,
            hasher: Hasher::new(algorithm),
            incomplete: blobs.space.incomplete.charge(),
            file: file.into(),
            length: 0,
        })
    }

    pub fn digest(&self) -> Digest {
        self.hasher.digest()
    }

    pub fn cache(self, provenance: &Provenance) -> io::Result<()> {
        self.file.sync_data()?;
        self.incomplete.clear();
        self.blobs.cache_file(&self.path, &self.digest(), provenance)
    }
}

impl Sink for StagedBlob {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.blobs.space.grow_outside_cap(&self.incomplete, bytes)?;
        files::write_chunks_at(&self.file, chunks, self.length)?;
        self.length += bytes;
        self.hasher.write(chunks)
    }
}
