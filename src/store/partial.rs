//! Downloads that are not finished, kept so that they can be resumed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;
use tempfile::TempPath;

use super::Store;
use super::layout::fingerprint;
use super::overdraft::Charge;
use super::records::Provenance;
use super::usage_index::{BLOCK, Item, Lease, Moment, Reservation, on_disk};
use crate::oci::{Digest, Hasher, RemoteName};
use crate::util::files::{self, Durability, present};

/// How much is reserved at a time for a blob of unknown size.
const GROWTH: u64 = 256 << 10;

/// The file that a download writes and its readers follow. Its space is counted for as long as
/// anyone has it open.
pub struct Spool {
    pub file: Arc<File>,
    space: Reservation,
    /// Takes the place of `space` while the file is in `staging/`.
    incomplete: Charge,
    lease: OnceLock<Lease>,
}

/// One download's file. It ends by `commit`, `suspend` or `discard`.
pub struct Partial {
    store: Arc<Store>,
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

/// Present while the file has gaps: how many leading bytes are whole.
fn marker(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".whole");
    name.into()
}

pub fn remove(path: &Path) -> io::Result<()> {
    files::remove(path)?;
    files::remove(&marker(path)).map(drop)
}

impl Store {
    /// Named for the repository too: unverified bytes from one must never reach readers of another.
    fn partial_path(&self, name: &RemoteName, digest: &Digest) -> Arc<Path> {
        self.layout.partials().join(format!("{}.{}", digest.dashed(), fingerprint(&name.to_string()))).into()
    }

    /// Starts an empty file, with room for `size` bytes if that is known.
    pub fn begin(
        self: &Arc<Self>,
        name: &RemoteName,
        digest: &Digest,
        size: Option<u64>,
    ) -> io::Result<Partial> {
        let space = match size {
            Some(size) => self.reserve(on_disk(size) + BLOCK)?,
            None => {
                self.check_room(on_disk(0) + BLOCK)?;
                self.make_room_for_files();
                self.usage_index.reserve(0)
            }
        };
        let path = self.partial_path(name, digest);
        let _lock = self.lock_path(&path);
        let _earlier = self.usage_index.take(&Item::Partial(path.clone()));
        // A new file, since readers may still have the old one open.
        remove(&path)?;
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
        let lock = self.lock_path(&path);
        let Some(space) = self.usage_index.take(&Item::Partial(path.clone())) else { return Ok(None) };
        drop(lock);
        let reopen = || -> io::Result<_> {
            let file = File::options().read(true).write(true).open(&path)?;
            let whole = present(fs::read_to_string(marker(&path)))?
                .map_or(u64::MAX, |text| text.trim().parse().unwrap_or(0));
            let mut hasher = Hasher::new(digest.algorithm());
            let length = hasher.update_from((&file).take(whole))?;
            file.set_len(length)?;
            files::remove(&marker(&path))?;
            Ok((file, length, hasher))
        };
        let (file, length, hasher) = reopen().inspect_err(|_| drop(remove(&path)))?;
        Ok(Some((self.partial(path, file, space), length, hasher)))
    }

    fn partial(self: &Arc<Self>, path: Arc<Path>, file: File, space: Reservation) -> Partial {
        Partial {
            store: self.clone(),
            writing: Default::default(),
            path,
            staged: Default::default(),
            spool: Arc::new(Spool {
                file: Arc::new(file),
                space,
                incomplete: self.incomplete.charge(),
                lease: OnceLock::new(),
            }),
        }
    }

    /// Puts the downloads that a restart interrupted on the books.
    pub(super) fn index_partials(&self) -> io::Result<()> {
        files::each_entry(&self.layout.partials(), |name, entry| {
            let (path, Some((digest, suffix))) = (entry.path(), name.split_once('.')) else { return Ok(()) };
            let is_marker = suffix.contains('.');
            match Digest::from_dashed(digest) {
                Some(_) if !is_marker => self.shelve(path.into(), &entry.metadata()?),
                Some(_) if !path.with_extension("").try_exists()? => fs::remove_file(&path),
                _ => Ok(()),
            }
        })
    }

    fn shelve(&self, path: Arc<Path>, metadata: &Metadata) -> io::Result<()> {
        if metadata.len() == 0 {
            return remove(&path);
        }
        self.usage_index.set(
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
            self.spool.space.absorb(self.store.reserve(lacking)?);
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
        let (store, spool, cost) = (&self.store, &self.spool, on_disk(end) + BLOCK);
        let mut staged = self.staged.lock();
        let staged = match &mut *staged {
            Some(staged) => staged,
            unstaged => {
                let lacking = cost.saturating_sub(spool.space.bytes());
                for wanted in [lacking + GROWTH, lacking] {
                    if let Some(space) = store.reserve_if_free(wanted)? {
                        spool.space.absorb(space);
                        return Ok(());
                    }
                }
                let path = store.stage(b"")?.into_temp_path();
                fs::rename(&self.path, &path)?;
                spool.space.release();
                unstaged.insert(Staged { path, cost: store.staged_downloads.charge() })
            }
        };
        store.grow_staged(&staged.cost, &spool.incomplete, cost, bytes)
    }

    /// Says how much a restart may trust. Called before writing out of order, and as gaps close.
    pub fn mark_whole_up_to(&self, length: u64) -> io::Result<()> {
        // Of one width and written in place, so that a crash never leaves it empty.
        let file = File::options().write(true).create(true).truncate(false).open(marker(&self.path))?;
        file.write_all_at(format!("{length:020}\n").as_bytes(), 0)
    }

    /// Files the finished, verified download under its digest.
    pub fn commit(&self, digest: &Digest, provenance: &Provenance) -> io::Result<()> {
        // Replacing a copy that is being read would leave it on the disk uncounted.
        if let Some(_held) = self.store.find(digest)? {
            self.discard();
            return self.store.link(digest, provenance);
        }
        let verified = self.spool.file.metadata()?;
        files::remove(&marker(&self.path))?;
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
            self.spool.space.absorb(self.store.reserve_partly_written(size + BLOCK, size)?);
        } else {
            self.reserve(verified.len())?;
            self.store.make_room_for_files();
        }
        if let Some(lease) = self.store.admit(path, &verified, digest, provenance)? {
            let _ = self.spool.lease.set(lease);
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
        let cut = file.set_len(length).and_then(|()| files::remove(&marker(&self.path)));
        match cut.and_then(|_| self.store.shelve(self.path.clone(), &file.metadata()?)) {
            Ok(()) => self.spool.space.release(),
            Err(_) => self.discard(),
        }
    }

    pub fn discard(&self) {
        self.spool.space.note_written(u64::MAX);
        self.staged.lock().take();
        if let Err(error) = remove(&self.path) {
            tracing::warn!(path = %self.path.display(), %error, "cannot remove an unfinished download");
        }
    }
}
