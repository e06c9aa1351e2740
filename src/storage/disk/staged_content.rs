//! Content on its way into the durable area. Whatever no image has taken is deleted with this.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::TempPath;

use super::blobs::{Blobs, Lease, read_document};
use super::private_content::PrivateContent;
use super::record::Provenance;
use super::space::Charge;
use crate::oci::{Algorithm, Digest, Hasher};
use crate::util::os::write_behind;

const CHUNK_BYTES: u64 = 512 << 10;
/// How far hashing may run ahead of writing.
const CHUNKS_IN_FLIGHT: usize = 8;

pub struct StagedContent {
    blobs: Arc<Blobs>,
    /// Synced and closed, since an archive may have more files than a process may have open.
    staged: Mutex<HashMap<Digest, TempPath>>,
    leases: Mutex<Vec<Lease>>,
    incomplete: Charge,
    /// The size of content that need not be here, since a bucket has it.
    elsewhere: Box<Sizes>,
    /// Stored content that counts as absent until it arrives.
    hidden: Option<PrivateContent>,
}

type Sizes = dyn Fn(&Digest) -> Option<u64> + Send + Sync;

impl StagedContent {
    pub fn new(blobs: &Arc<Blobs>, elsewhere: Box<Sizes>) -> Self {
        Self {
            blobs: blobs.clone(),
            staged: Mutex::default(),
            leases: Mutex::default(),
            incomplete: blobs.space.incomplete.charge(),
            elsewhere,
            hidden: None,
        }
    }

    pub fn hiding(mut self, content: PrivateContent) -> Self {
        self.hidden = Some(content);
        self
    }

    fn is_hidden(&self, digest: &Digest) -> bool {
        self.hidden.as_ref().is_some_and(|hidden| hidden.contains(digest))
    }

    /// Reads `source` to its end, and returns its digest. Content that is not what was `claimed` is dropped.
    pub fn receive(&self, source: impl Read, claimed: Option<&Digest>) -> io::Result<Digest> {
        let mut hasher = Hasher::new(claimed.map_or(Algorithm::Sha256, Digest::algorithm));
        if claimed.is_some_and(|digest| self.size_here(digest).is_some()) {
            return hasher.update_from(source).map(|_| hasher.digest());
        }
        self.blobs.space.make_room_for_files();
        let (file, path) = self.blobs.dir.stage(b"")?.into_parts();
        self.copy(source, &mut hasher, &file)?;
        let found = hasher.digest();
        if claimed.map_or_else(|| self.size_here(&found).is_none(), |claimed| *claimed == found) {
            file.sync_data()?;
            self.staged.lock().insert(found.clone(), path);
        }
        Ok(found)
    }

    /// Hashes on this thread while another writes.
    fn copy(&self, mut source: impl Read, hasher: &mut Hasher, mut file: &File) -> io::Result<()> {
        std::thread::scope(|scope| {
            let (sender, chunks) = mpsc::sync_channel::<Vec<u8>>(CHUNKS_IN_FLIGHT);
            let writer = scope.spawn(move || {
                chunks.into_iter().try_for_each(|chunk| {
                    self.blobs.space.grow_outside_cap(&self.incomplete, chunk.len() as u64)?;
                    file.write_all(&chunk).map(|()| write_behind(file, chunk.len()))
                })
            });
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
                (&mut source).take(CHUNK_BYTES).read_to_end(&mut chunk)?;
                hasher.update(&chunk);
                if chunk.is_empty() || sender.send(chunk).is_err() {
                    break;
                }
            }
            drop(sender);
            super::scan::joined(writer)
        })
    }

    /// The size of content that an image may rely on.
    pub fn size_of(&self, digest: &Digest) -> Option<u64> {
        self.size_here(digest).or_else(|| (self.elsewhere)(digest).filter(|_| !self.is_hidden(digest)))
    }

    /// The size of content that has arrived or was in the store, where it now stays for as long as this lives.
    fn size_here(&self, digest: &Digest) -> Option<u64> {
        if let Some(path) = self.staged.lock().get(digest) {
            return Some(path.metadata().ok()?.len());
        }
        let lease = self.blobs.lease(digest).filter(|_| !self.is_hidden(digest))?;
        let size = lease.size;
        self.leases.lock().push(lease);
        Some(size)
    }

    /// Opens content that has arrived or was in the store.
    pub fn open(&self, digest: &Digest) -> Option<Arc<File>> {
        match self.staged.lock().get(digest) {
            Some(path) => File::open(path).ok().map(Arc::new),
            None if self.is_hidden(digest) => None,
            None => Some(self.blobs.find(digest).ok()??.file),
        }
    }

    /// The verified bytes of a manifest or config that has arrived or was in the store.
    pub fn document(&self, digest: &Digest) -> Option<Bytes> {
        self.size_here(digest).and_then(|_| read_document(&*self.open(digest)?, digest))
    }

    /// Moves what has arrived, and a bucket now has, into the cache if it fits.
    pub fn cache(&self, digest: &Digest, provenance: &Provenance) {
        let _ = self.take(digest).map(|path| self.blobs.cache_file(&path, digest, provenance));
    }

    /// Moves what has arrived into the cache, or links what was in the store. It stays for as long as this lives.
    pub fn add_to_cache(&self, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        match self.take(digest) {
            Some(path) => self.blobs.cache_file(&path, digest, provenance)?,
            None => self.blobs.link(digest, provenance)?,
        }
        let lacking = || io::Error::other(format!("{digest} is missing"));
        self.size_here(digest).map(drop).ok_or_else(lacking)
    }

    /// False if it has neither arrived nor is in the store.
    pub(super) fn make_durable(&self, digest: &Digest) -> io::Result<bool> {
        match self.take(digest) {
            Some(file) => self.blobs.add_durable(&file, digest).map(|()| true),
            None => self.blobs.make_durable(digest),
        }
    }

    fn take(&self, digest: &Digest) -> Option<TempPath> {
        self.staged.lock().remove(digest)
    }
}

impl Drop for StagedContent {
    /// The cache gives way to what was kept, and not to what was not.
    fn drop(&mut self) {
        self.staged.get_mut().clear();
        self.leases.get_mut().clear();
        self.incomplete.clear();
        let _ = self.blobs.space.enforce_limits();
    }
}
