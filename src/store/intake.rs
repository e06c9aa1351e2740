//! A file that is hashed as it is written, on its way to a bucket and then into the cache.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tempfile::TempPath;

use super::overdraft::Charge;
use super::{Provenance, Store};
use crate::oci::{Algorithm, Digest, Hasher};
use crate::util::files;
use crate::util::task::Sink;

pub struct Intake {
    store: Arc<Store>,
    path: TempPath,
    hasher: Hasher,
    incomplete: Charge,
    pub file: Arc<File>,
    pub length: u64,
}

impl Intake {
    pub fn new(store: &Arc<Store>, algorithm: Algorithm) -> io::Result<Self> {
        store.make_room_for_files();
        let (file, path) = store.stage(b"")?.into_parts();
        Ok(Self {
            store: store.clone(),
            path,
            hasher: Hasher::new(algorithm),
            incomplete: store.incomplete.charge(),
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
        self.store.cache_file(&self.path, &self.digest(), provenance)
    }
}

impl Sink for Intake {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        self.store.grow_outside_cap(&self.incomplete, bytes)?;
        files::write_chunks_at(&self.file, chunks, self.length)?;
        self.length += bytes;
        self.hasher.write(chunks)
    }
}
