//! Downloads that are not finished, kept so that they can be resumed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::TempPath;

use super::blobs::Blobs;
use super::data_dir::DataDir;
use super::layout::{fingerprint, partial_marker, remove_partial};
use super::pieces::PieceTable;
use super::record::Provenance;
use super::space::{Charge, Space};
use super::usage_index::{BLOCK, EvictionGuard, Item, Moment, Reservation, on_disk};
use crate::oci::{Digest, Hasher, RemoteName};
use crate::util::files::{self, Durability, present};

/// How much is reserved at a time for a blob of unknown size.
const GROWTH: u64 = 256 << 10;
/// A smaller blob is hashed in less time than a file takes to write.
const MIN_BYTES_WITH_SAVED_PIECES: u64 = 8 << 20;

/// The file that a download writes and its readers follow. Its space is counted for as long as
/// anyone has it open.
pub struct Spool {
    pub file: Arc<File>,
    space: Reservation,
    /// Takes the place of `space` while the file is in `staging/`.
    incomplete: Charge,
    guard: OnceLock<EvictionGuard>,
}

/// One download's file. It ends by `commit`, `suspend` or `discard`.
pub struct Partial {
    partials: Arc<Partials>,
    path: Arc<Path>,
    pub spool: Arc<Spool>,
    /// The kernel takes one write to a file at a time, and the others would spin while they wait.
    writing: Mutex<()>,
    staged: Mutex<Option<Staged>>,
}

/// A download of unknown size that has outgrown the cache's free room. It goes on outside the cap,
/// and evicts only once it is known to fit.
struct Staged {
    path: TempPath,
    cost: Charge,
}

/// The unfinished downloads.
pub struct Partials {
    dir: Arc<DataDir>,
    space: Arc<Space>,
    blobs: Arc<Blobs>,
}

impl Partials {
    pub(super) fn new(blobs: &Arc<Blobs>) -> Self {
        Self { dir: blobs.dir.clone(), space: blobs.space.clone(), blobs: blobs.clone() }
    }

    /// Named for the repository too: unverified bytes from one must never reach readers of another.
    fn partial_path(&self, name: &RemoteName, digest: &Digest) -> Arc<Path> {
        self.dir
            .layout
            .partials()
            .join(format!("{}.{}", digest.dashed(), fingerprint(&name.to_string())))
            .into()
    }

    /// Beside the unfinished downloads, where any release counts and evicts it.
    fn pieces_path(&self, digest: &Digest) -> Arc<Path> {
        self.dir.layout.partials().join(format!("{}.pieces", digest.dashed())).into()
    }

    /// For a verified blob. If this fails, the blob is hashed when a peer asks for it.
    pub fn save_pieces(&self, digest: &Digest, table: &PieceTable) {
        let (path, bytes) = (self.pieces_path(digest), table.encode());
        if table.length() >= MIN_BYTES_WITH_SAVED_PIECES
            && let Ok(_space) = self.space.reserve(on_disk(bytes.len() as u64) + BLOCK)
        {
            let _lock = self.dir.lock_path(&path);
            let written = self.dir.write_file(&path, &bytes, Durability::Cache);
            let _ = written.and_then(|()| self.add_to_index(path.clone(), &fs::metadata(&path)?));
        }
    }

    pub fn saved_pieces(&self, digest: &Digest, size: u64) -> Option<PieceTable> {
        let path = self.pieces_path(digest);
        let _guard = self.space.usage_index.guard(Item::Partial(path.clone()))?;
        PieceTable::decode(&fs::read(path).ok()?, size)
    }

    pub fn forget_pieces(&self, digest: &Digest) -> io::Result<()> {
        let path = self.pieces_path(digest);
        let _lock = self.dir.lock_path(&path);
        self.space.discard(&Item::Partial(path))
    }

    /// Starts an empty file, with room for `size` bytes if that is known.
    pub fn begin(
        self: &Arc<Self>,
        name: &RemoteName,
        digest: &Digest,
        size: Option<u64>,
    ) -> io::Result<Partial> {
        let space = match size {
            Some(size) => self.space.reserve(on_disk(size) + BLOCK)?,
            None => {
                self.space.check_room(on_disk(0) + BLOCK)?;
                self.space.make_room_for_files();
                self.space.usage_index.reserve(0)
            }
        };
        let path = self.partial_path(name, digest);
        let _lock = self.dir.lock_path(&path);
        let _earlier = self.space.usage_index.take(&Item::Partial(path.clone()));
        // A new file, since readers may still have the old one open.
        remove_partial(&path)?;
        let file = files::in_parent(&path, Durability::Cache, || File::create_new(&path))?;
        Ok(self.partial(path, file, space))
    }

    /// Takes up an interrupted download, with the length and hash of what it has.
    pub fn resume(
        self: &Arc<Self>,
        name: &RemoteName,
        digest: &Digest,
    ) -> io::Result<Option<(Partial, u64, Hasher)>> {
        let path = self.partial_path(name, digest);
        let lock = self.dir.lock_path(&path);
        let Some(space) = self.space.usage_index.take(&Item::Partial(path.clone())) else { return Ok(None) };
        drop(lock);
        let reopen = || -> io::Result<_> {
            let file = File::options().read(true).write(true).open(&path)?;
            let whole = present(fs::read_to_string(partial_marker(&path)))?
                .map_or(u64::MAX, |text| text.trim().parse().unwrap_or(0));
            let mut hasher = Hasher::new(digest.algorithm());
            let length = hasher.update_from((&file).take(whole))?;
            file.set_len(length)?;
            files::remove(&partial_marker(&path))?;
            Ok((file, length, hasher))
        };
        let (file, length, hasher) = reopen().inspect_err(|_| drop(remove_partial(&path)))?;
        Ok(Some((self.partial(path, file, space), length, hasher)))
    }

    fn partial(self: &Arc<Self>, path: Arc<Path>, file: File, space: Reservation) -> Partial {
        Partial {
            partials: self.clone(),
            writing: Default::default(),
            path,
            staged: Default::default(),
            spool: Arc::new(Spool {
                file: Arc::new(file),
                space,
                incomplete: self.space.incomplete.charge(),
                guard: OnceLock::new(),
            }),
        }
    }

    /// Indexes the downloads that a restart interrupted.
    pub(super) fn load(&self) -> io::Result<()> {
        files::each_entry(&self.dir.layout.partials(), |name, entry| {
            let (path, Some((digest, suffix))) = (entry.path(), name.split_once('.')) else { return Ok(()) };
            let is_marker = suffix.contains('.');
            match Digest::from_dashed(digest) {
                Some(_) if !is_marker => self.add_to_index(path.into(), &entry.metadata()?),
                Some(_) if !path.with_extension("").try_exists()? => fs::remove_file(&path),
                _ => Ok(()),
            }
        })
    }

    fn add_to_index(&self, path: Arc<Path>, metadata: &Metadata) -> io::Result<()> {
        if metadata.len() == 0 {
            return remove_partial(&path);
        }
        self.space.usage_index.set(
            Item::Partial(path),
            on_disk(metadata.len()) + BLOCK,
            Moment::from(metadata.modified()?),
        );
        Ok(())
    }
}

impl Partial {
    /// Reserves room for the file to be `size` bytes long.
    pub fn reserve(&self, size: u64) -> io::Result<()> {
        let lacking = (on_disk(size) + BLOCK).saturating_sub(self.spool.space.bytes());
        if lacking > 0 {
            self.spool.space.absorb(self.partials.space.reserve(lacking)?);
        }
        Ok(())
    }

    /// Returns the offset after the last byte.
    pub fn write_at(&self, chunks: &[Bytes], offset: u64) -> io::Result<u64> {
        let end = offset + chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>();
        if on_disk(end) + BLOCK > self.spool.space.bytes() {
            self.grow(end, end - offset)?;
        }
        let _turn = self.writing.lock();
        files::write_chunks_at(&self.spool.file, chunks, offset)?;
        self.spool.space.note_written(end - offset);
        Ok(end)
    }

    /// Makes room for a file of unknown size to reach `end` by `bytes` more.
    fn grow(&self, end: u64, bytes: u64) -> io::Result<()> {
        let (partials, spool, cost) = (&self.partials, &self.spool, on_disk(end) + BLOCK);
        let mut staged = self.staged.lock();
        let staged = match &mut *staged {
            Some(staged) => staged,
            unstaged => {
                let lacking = cost.saturating_sub(spool.space.bytes());
                for wanted in [lacking + GROWTH, lacking] {
                    if let Some(space) = partials.space.reserve_if_free(wanted)? {
                        spool.space.absorb(space);
                        return Ok(());
                    }
                }
                let path = partials.dir.stage(b"")?.into_temp_path();
                fs::rename(&self.path, &path)?;
                spool.space.release();
                unstaged.insert(Staged { path, cost: partials.space.staged_downloads.charge() })
            }
        };
        partials.space.grow_staged(&staged.cost, &spool.incomplete, cost, bytes)
    }

    /// Says how much a restart may trust. Called before writing out of order, and as gaps close.
    pub fn mark_whole_up_to(&self, length: u64) -> io::Result<()> {
        // Of one width and written in place, so that a crash never leaves it empty.
        let file =
            File::options().write(true).create(true).truncate(false).open(partial_marker(&self.path))?;
        file.write_all_at(format!("{length:020}\n").as_bytes(), 0)
    }

    /// No gap is left, and writing goes on in order.
    pub fn mark_whole(&self) -> io::Result<()> {
        files::remove(&partial_marker(&self.path)).map(drop)
    }

    /// Files the finished, verified download under its digest.
    pub fn commit(&self, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        // Replacing a copy that is being read would leave it on the disk uncounted.
        if let Some(_existing) = self.partials.blobs.find(digest)? {
            self.discard();
            return self.partials.blobs.link(digest, provenance);
        }
        let verified = self.spool.file.metadata()?;
        files::remove(&partial_marker(&self.path))?;
        self.spool.file.sync_data()?;
        let staged = self.staged.lock();
        let path = staged.as_ref().map_or(&*self.path, |staged| &staged.path);
        // If it has been deleted or replaced, the name no longer stands for what was verified.
        if fs::metadata(path)?.ino() != verified.ino() {
            return Err(io::Error::other("the download's file was replaced"));
        }
        if staged.is_some() {
            self.spool.incomplete.clear();
            let size = on_disk(verified.len());
            self.spool.space.absorb(self.partials.space.reserve_partly_written(size + BLOCK, size)?);
        } else {
            self.reserve(verified.len())?;
            self.partials.space.make_room_for_files();
        }
        if let Some(guard) = self.partials.blobs.add_cached(path, &verified, digest, provenance)? {
            let _ = self.spool.guard.set(guard);
        }
        self.spool.space.release();
        Ok(())
    }

    /// Leaves the first `length` bytes for a later download, as something that may be evicted.
    pub fn suspend(&self, length: u64) {
        if self.staged.lock().is_some() {
            return self.discard();
        }
        let file = &self.spool.file;
        // With no gap left the marker goes, or resuming would cut off bytes that are still being sent.
        let cut = file.set_len(length).and_then(|()| files::remove(&partial_marker(&self.path)));
        match cut.and_then(|_| self.partials.add_to_index(self.path.clone(), &file.metadata()?)) {
            Ok(()) => self.spool.space.release(),
            Err(_) => self.discard(),
        }
    }

    pub fn discard(&self) {
        self.spool.space.note_written(u64::MAX);
        self.staged.lock().take();
        if let Err(error) = remove_partial(&self.path) {
            tracing::warn!(path = %self.path.display(), %error, "cannot remove an unfinished download");
        }
    }
}
