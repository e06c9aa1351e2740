//! Content by digest, and the record beside it of who may have it.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Store;
use super::layout::Tier;
use super::ledger::{BLOCK, Item, Lease, Moment, on_disk};
use crate::files::{self, Durability, present};
use crate::metrics::METRICS;
use crate::oci::{Digest, Hasher, MAX_MANIFEST_BYTES, Manifest, RemoteName};

/// A base layer can be in a thousand repositories. Beyond that the oldest links are dropped.
const MAX_RECORD_BYTES: usize = 64 << 10;
const MAX_SUPPLIERS: usize = 8;

/// On what grounds content is linked to a repository.
#[derive(Clone, Debug)]
pub struct Provenance {
    pub name: RemoteName,
    /// Who supplied the bytes, when they have just been fetched.
    pub supplier: Option<String>,
    /// Set for a manifest.
    pub media_type: Option<String>,
}

/// A file's size and time when its content was last verified. Any ordinary write changes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl From<&Metadata> for Stamp {
    fn from(metadata: &Metadata) -> Self {
        Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    verified: Stamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    media_type: Option<String>,
    /// The upstream repositories that it may be served under, oldest first.
    #[serde(default)]
    repositories: Vec<String>,
    /// Who has supplied these bytes.
    #[serde(default)]
    suppliers: Vec<String>,
}

impl Record {
    fn add(&mut self, provenance: &Provenance) {
        fn push_new(list: &mut Vec<String>, entry: String) {
            if !list.contains(&entry) {
                list.push(entry);
            }
        }
        push_new(&mut self.repositories, provenance.name.to_string());
        if let Some(supplier) = provenance.supplier.clone().filter(|_| self.suppliers.len() < MAX_SUPPLIERS) {
            push_new(&mut self.suppliers, supplier);
        }
        self.media_type = self.media_type.take().or_else(|| provenance.media_type.clone());
    }

    /// As JSON, in at most `room` bytes.
    fn encode(&mut self, room: usize) -> io::Result<Vec<u8>> {
        loop {
            let bytes = files::to_json(self)?;
            if bytes.len() <= room || self.repositories.len() <= 1 {
                return Ok(bytes);
            }
            self.repositories.remove(0);
        }
    }
}

/// An open, verified file. It is not evicted while this lives.
#[derive(Clone)]
pub struct StoredBlob {
    pub file: Arc<File>,
    pub size: u64,
    pub(super) tier: Tier,
    record: Arc<Record>,
    _lease: Option<Arc<Lease>>,
}

impl StoredBlob {
    pub fn is_linked_to(&self, name: &RemoteName) -> bool {
        self.record.repositories.contains(&name.to_string())
    }

    /// Whether the supplier has shown that it has these bytes, so that its word about them counts.
    pub fn came_from(&self, supplier: &str) -> bool {
        self.record.suppliers.iter().any(|known| known == supplier)
    }

    pub fn first_supplier(&self) -> Option<String> {
        self.record.suppliers.first().cloned()
    }

    pub(super) fn as_used(&self, digest: Digest) -> super::Used {
        let names = self.record.repositories.iter().flat_map(|name| name.parse()).collect();
        let media_type = self.record.media_type.clone();
        super::Used::Content { digest, names, media_type, supplier: self.first_supplier() }
    }
}

pub(super) fn has_digest(mut file: &File, digest: &Digest) -> io::Result<bool> {
    let mut hasher = Hasher::new(digest.algorithm());
    file.rewind()?;
    hasher.update_from(file)?;
    Ok(hasher.digest() == *digest)
}

impl Store {
    /// Opens a blob, whoever it belongs to. One that has been altered is removed, and counts as missing.
    pub fn find(&self, digest: &Digest) -> io::Result<Option<StoredBlob>> {
        let lease = self.ledger.lease(Item::Blob(digest.clone())).map(Arc::new);
        let found = match self.open_blob(digest)? {
            Some((blob, true)) => Some(blob),
            None if lease.is_none() => None,
            _ => self.recheck(digest, false)?,
        };
        Ok(found.map(|blob| StoredBlob { _lease: lease, ..blob }))
    }

    /// Whether `find` would probably succeed for this name. Does not count as a use.
    pub fn holds(&self, name: &RemoteName, digest: &Digest) -> bool {
        matches!(self.open_blob(digest), Ok(Some((blob, _))) if self.serves(name, digest, &blob))
    }

    /// The blob, and whether it is unchanged since it was verified.
    pub(super) fn open_blob(&self, digest: &Digest) -> io::Result<Option<(StoredBlob, bool)>> {
        // Blobs move from the cache to the kept tier, so in this order none slips past.
        for tier in [Tier::Cache, Tier::Kept] {
            let Some(file) = present(File::open(self.layout.blob(tier, digest)))? else { continue };
            let stamp = Stamp::from(&file.metadata()?);
            let record = self.record(tier, digest)?;
            let unchanged = record.verified == stamp;
            let blob = StoredBlob {
                file: Arc::new(file),
                size: stamp.size,
                tier,
                record: Arc::new(record),
                _lease: None,
            };
            return Ok(Some((blob, unchanged)));
        }
        Ok(None)
    }

    fn record(&self, tier: Tier, digest: &Digest) -> io::Result<Record> {
        Ok(files::read_json(&self.layout.record(tier, digest))?.unwrap_or_default())
    }

    /// Settles a doubt about a blob, by hashing it if it has changed or is `suspect`.
    pub fn recheck(&self, digest: &Digest, suspect: bool) -> io::Result<Option<StoredBlob>> {
        let _lock = self.lock_blob(digest);
        let item = Item::Blob(digest.clone());
        match self.open_blob(digest)? {
            Some((blob, true)) if !suspect => return Ok(Some(blob)),
            Some((blob, _)) => {
                let verified = Stamp::from(&blob.file.metadata()?);
                // EIO is damage too. Anything else, such as a lack of memory, may pass.
                let intact = has_digest(&blob.file, digest).or_else(|error| {
                    if error.raw_os_error() == Some(libc::EIO) { Ok(false) } else { Err(error) }
                })?;
                if intact {
                    // If this fails the blob is only hashed again next time.
                    let _ = self.write_record(
                        blob.tier,
                        digest,
                        Record { verified, ..Record::clone(&blob.record) },
                        MAX_RECORD_BYTES,
                    );
                    return Ok(Some(blob));
                }
                METRICS
                    .damaged_blobs
                    .get_or_create(&[("tier", if blob.tier == Tier::Kept { "kept" } else { "cache" })])
                    .inc();
                if blob.tier == Tier::Kept {
                    tracing::error!(%digest, "pushed content is damaged and was set aside; push it again, or import or pin its image again");
                    files::rename(
                        &self.layout.blob(Tier::Kept, digest),
                        &self.layout.damaged(digest),
                        Durability::Promised,
                    )?;
                    files::remove(&self.layout.record(Tier::Kept, digest))?;
                } else {
                    tracing::warn!(%digest, "cached content is damaged and will be fetched again");
                }
            }
            None => {}
        }
        let _space = self.ledger.take(&item);
        self.remove_item(&item)?;
        Ok(None)
    }

    /// Returns the space that the record takes.
    fn write_record(&self, tier: Tier, digest: &Digest, mut record: Record, room: usize) -> io::Result<u64> {
        let bytes = record.encode(room)?;
        self.write_file(&self.layout.record(tier, digest), &bytes, Durability::Cache)?;
        Ok(on_disk(bytes.len() as u64))
    }

    /// Lets a held blob be served under another repository.
    pub fn link(&self, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        // With no room for the record to grow, it drops an old link instead.
        let growth = self.reserve(BLOCK);
        let _lock = self.lock_blob(digest);
        let Some((blob, _)) = self.open_blob(digest)? else { return Ok(()) };
        let mut record = Record::clone(&blob.record);
        let taken = on_disk(files::to_json(&record)?.len() as u64);
        record.add(provenance);
        if record != *blob.record {
            let room = taken + growth.as_ref().map_or(0, |space| space.bytes());
            let taken = self.write_record(blob.tier, digest, record, MAX_RECORD_BYTES.min(room as usize))?;
            if blob.tier == Tier::Cache {
                self.ledger.set(Item::Blob(digest.clone()), on_disk(blob.size) + taken, Moment::now());
            }
        }
        Ok(())
    }

    /// Moves a verified, synced file into the cache. The caller has reserved its size and a block.
    pub(super) fn admit(
        &self,
        path: &Path,
        verified: &Metadata,
        digest: &Digest,
        provenance: &Provenance,
    ) -> io::Result<Option<Lease>> {
        let _lock = self.lock_blob(digest);
        let kept = self.layout.blob(Tier::Kept, digest);
        let tier = if kept.try_exists()? { Tier::Kept } else { Tier::Cache };
        let mut record = Record { verified: verified.into(), ..self.record(tier, digest)? };
        record.add(provenance);
        // The record goes first. Without its blob it links nothing, and a crash here leaves a whole
        // download that is resumed with no upstream.
        let taken = self.write_record(tier, digest, record, MAX_RECORD_BYTES)?;
        if tier == Tier::Kept {
            return files::rename(path, &kept, Durability::Promised).map(|()| None);
        }
        files::rename(path, &self.layout.blob(Tier::Cache, digest), Durability::Cache)?;
        self.ledger.set(Item::Blob(digest.clone()), on_disk(verified.len()) + taken, Moment::now());
        Ok(self.ledger.lease(Item::Blob(digest.clone())))
    }

    /// Moves a verified, synced file into the kept tier, in place of any other copy.
    pub(super) fn admit_kept(&self, path: &Path, digest: &Digest) -> io::Result<()> {
        let _lock = self.lock_blob(digest);
        self.move_to_kept(path, fs::metadata(path).map(|metadata| Stamp::from(&metadata))?, digest)
    }

    /// The caller holds the blob's lock.
    fn move_to_kept(&self, path: &Path, verified: Stamp, digest: &Digest) -> io::Result<()> {
        let links = self.open_blob(digest)?.map(|(earlier, _)| Record::clone(&earlier.record));
        self.write_record(
            Tier::Kept,
            digest,
            Record { verified, ..links.unwrap_or_default() },
            MAX_RECORD_BYTES,
        )?;
        files::rename(path, &self.layout.blob(Tier::Kept, digest), Durability::Promised)?;
        let cached = Item::Blob(digest.clone());
        let _space = self.ledger.take(&cached);
        self.remove_item(&cached)?;
        files::remove(&self.layout.damaged(digest)).map(drop)
    }

    /// Takes a held blob out of eviction's reach. False if it is not held.
    pub(super) fn keep(&self, digest: &Digest) -> io::Result<bool> {
        let Some(_verified) = self.find(digest)? else { return Ok(false) };
        let _lock = self.lock_blob(digest);
        match self.open_blob(digest)? {
            Some((blob, _)) if blob.tier == Tier::Cache => {
                self.move_to_kept(&self.layout.blob(Tier::Cache, digest), blob.record.verified, digest)?;
                Ok(true)
            }
            found => Ok(found.is_some()),
        }
    }

    /// Moves a kept blob that nothing needs to the cache, or removes it if no repository links to it there.
    pub(super) fn stop_keeping(&self, digest: &Digest) -> io::Result<bool> {
        let _lock = self.lock_blob(digest);
        let Some((blob, _)) = self.open_blob(digest)?.filter(|(blob, _)| blob.tier == Tier::Kept) else {
            return Ok(false);
        };
        let kept = self.layout.blob(Tier::Kept, digest);
        if blob.record.repositories.is_empty() {
            files::remove(&kept)?;
        } else {
            let taken =
                self.write_record(Tier::Cache, digest, Record::clone(&blob.record), MAX_RECORD_BYTES)?;
            files::rename(&kept, &self.layout.blob(Tier::Cache, digest), Durability::Cache)?;
            self.ledger.set(Item::Blob(digest.clone()), on_disk(blob.size) + taken, Moment::now());
        }
        files::remove(&self.layout.record(Tier::Kept, digest))
    }

    /// Takes a link away. A cached blob goes with its last one.
    pub fn unlink(&self, name: &RemoteName, digest: &Digest) -> io::Result<()> {
        let _lock = self.lock_blob(digest);
        let Some((blob, _)) = self.open_blob(digest)?.filter(|(blob, _)| blob.is_linked_to(name)) else {
            return Ok(());
        };
        let mut record = Record::clone(&blob.record);
        record.repositories.retain(|linked| *linked != name.to_string());
        if blob.tier == Tier::Cache && record.repositories.is_empty() {
            let item = Item::Blob(digest.clone());
            let _space = self.ledger.take(&item);
            return self.remove_item(&item);
        }
        self.write_record(blob.tier, digest, record, MAX_RECORD_BYTES).map(drop)
    }

    /// The repositories that have this as a cached manifest.
    pub(super) fn manifest_links(&self, digest: &Digest) -> io::Result<Vec<RemoteName>> {
        let found = self.open_blob(digest)?.filter(|(blob, _)| blob.record.media_type.is_some());
        Ok(found.iter().flat_map(|(blob, _)| &blob.record.repositories).flat_map(|it| it.parse()).collect())
    }

    pub fn cache_manifest(&self, manifest: &Manifest, provenance: &Provenance) -> io::Result<()> {
        self.cache_bytes(&manifest.bytes, &manifest.digest, provenance)
    }

    /// The caller has checked `bytes` against `digest`.
    pub fn cache_bytes(&self, bytes: &[u8], digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        if let Some(blob) = self.find(digest)? {
            let has_type = blob.record.media_type.is_some() || provenance.media_type.is_none();
            let is_recorded = blob.is_linked_to(&provenance.name) && has_type;
            return if is_recorded { Ok(()) } else { self.link(digest, provenance) };
        }
        let _space = self.reserve(on_disk(bytes.len() as u64) + BLOCK)?;
        let staged = self.stage(bytes)?;
        self.admit(staged.path(), &staged.as_file().metadata()?, digest, provenance).map(drop)
    }

    /// Moves a verified, synced file into the cache, unless its content is here already.
    pub(super) fn cache_file(&self, path: &Path, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        if self.find(digest)?.is_some() {
            return self.link(digest, provenance);
        }
        let verified = fs::metadata(path)?;
        let _space = self.reserve(on_disk(verified.len()) + BLOCK)?;
        self.admit(path, &verified, digest, provenance).map(drop)
    }

    pub fn cached_manifest(&self, name: &RemoteName, digest: &Digest) -> io::Result<Option<Manifest>> {
        match self.find(digest)?.filter(|blob| blob.is_linked_to(name) && blob.record.media_type.is_some()) {
            Some(blob) => self.read_manifest(&blob, digest, blob.record.media_type.as_deref()),
            None => Ok(None),
        }
    }

    /// Manifests are small, so they are hashed whenever they are read.
    pub(super) fn read_manifest(
        &self,
        blob: &StoredBlob,
        digest: &Digest,
        media_type: Option<&str>,
    ) -> io::Result<Option<Manifest>> {
        let mut bytes = vec![0; (blob.size as usize).min(MAX_MANIFEST_BYTES)];
        std::os::unix::fs::FileExt::read_exact_at(&*blob.file, &mut bytes, 0)?;
        if !digest.matches(&bytes) {
            return self.recheck(digest, true).map(|_| None);
        }
        Ok(Manifest::parse(Bytes::from(bytes), digest.clone(), media_type).ok())
    }

    /// Notes a use of content served from memory. Does not wait for the disk.
    pub fn touch(&self, digest: &Digest) {
        self.ledger.touch(&Item::Blob(digest.clone()));
    }
}
