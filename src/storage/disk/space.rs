//! Keeps the cache under its cap and the disk above its floor.

mod eviction;
mod inodes;
mod overdraft;

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use self::eviction::Candidates;
pub use self::inodes::Inodes;
use self::overdraft::Account;
pub use self::overdraft::Charge;
use super::data_dir::DataDir;
use super::usage_index::{BLOCK, Reservation, UsageIndex, on_disk};
use crate::config::{CacheFlags, DiskShare, Size};
use crate::oci::Digest;

const MAX_DEFAULT_FLOOR: u64 = 2 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cache_size: u64,
    /// `None` for the default.
    pub min_free: Option<DiskShare>,
}

impl Limits {
    /// For commands that look at a store without knowing what its server allows.
    pub const NONE: Self = Self { cache_size: u64::MAX, min_free: Some(DiskShare::Bytes(0)) };

    /// The bytes to leave free on a file system of `size`.
    pub fn floor(&self, size: u64) -> u64 {
        self.min_free.map_or((size / 20).min(MAX_DEFAULT_FLOOR), |share| share.of(size))
    }

    /// A percentage is for a disk shared with a kubelet, which counts inodes too.
    fn percentage(&self) -> Option<DiskShare> {
        self.min_free.filter(|share| matches!(share, DiskShare::Percent(_)))
    }

    fn inode_floor(&self, inodes: Inodes) -> u64 {
        inodes.floor().max(self.percentage().map_or(0, |share| share.of(inodes.total)))
    }
}

impl From<&CacheFlags> for Limits {
    fn from(flags: &CacheFlags) -> Self {
        Self { cache_size: flags.cache_size.0, min_free: flags.min_free }
    }
}

/// What a blob of `size` bytes counts for against the cap.
pub fn cache_cost(size: u64) -> u64 {
    on_disk(size.min(1 << 50)) + BLOCK
}

/// The free and total bytes of the file system that holds `path`.
pub fn disk_space(path: &Path) -> io::Result<(u64, u64)> {
    Ok(bytes_of(&rustix::fs::statvfs(path)?))
}

fn bytes_of(disk: &rustix::fs::StatVfs) -> (u64, u64) {
    [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize)).into()
}

/// What stands in the way of a write.
struct Shortfall {
    over_cap: u64,
    under_floor: u64,
    /// The part of `under_floor` that the overdraft does not cover.
    to_evict: u64,
    inodes: Option<Inodes>,
}

impl Shortfall {
    fn error(&self, bytes: u64) -> io::Error {
        let reason = if self.to_evict > self.over_cap {
            "the disk is nearly full (--min-free)"
        } else {
            "--cache-size is too small"
        };
        io::Error::new(ErrorKind::StorageFull, format!("no room for {}: {reason}", Size(bytes)))
    }
}

pub struct Space {
    dir: Arc<DataDir>,
    limits: Limits,
    pub(super) usage_index: Arc<UsageIndex>,
    /// Held while space is counted and made. Taken before a blob's lock, never after.
    eviction: Mutex<Candidates>,
    evicted_last: Mutex<HashSet<Digest>>,
    /// The bytes of writes that may turn out not to fit.
    pub(super) incomplete: Account,
    /// The cost of the downloads of unknown size that have outgrown the cache's free room.
    pub(super) staged_downloads: Account,
}

impl Space {
    pub(super) fn new(dir: &Arc<DataDir>, limits: Limits) -> Self {
        let (usage_index, eviction, evicted_last, incomplete, staged_downloads) = Default::default();
        Self { dir: dir.clone(), limits, usage_index, eviction, evicted_last, incomplete, staged_downloads }
    }

    /// Makes room for `bytes` more. If that cannot be done, nothing is evicted in the attempt.
    pub(super) fn reserve(&self, bytes: u64) -> io::Result<Reservation> {
        self.reserve_partly_written(bytes, 0)
    }

    /// The same for a file on its way into the cache, of which the disk already has `written`.
    pub(super) fn reserve_partly_written(&self, bytes: u64, written: u64) -> io::Result<Reservation> {
        let mut candidates = self.eviction.lock();
        let shortfall = self.possible_shortfall(bytes, bytes.saturating_sub(written))?;
        if !self.make_up(&mut candidates, bytes, &shortfall) {
            return Err(shortfall.error(bytes));
        }
        let reservation = self.usage_index.reserve(bytes);
        reservation.note_written(written);
        Ok(reservation)
    }

    /// Reserves `bytes` if nothing has to be evicted for them.
    pub(super) fn reserve_if_free(&self, bytes: u64) -> io::Result<Option<Reservation>> {
        let _candidates = self.eviction.lock();
        let Shortfall { over_cap, under_floor, .. } = self.shortfall(bytes, bytes)?;
        Ok((over_cap == 0 && under_floor == 0).then(|| self.usage_index.reserve(bytes)))
    }

    /// Fails if `bytes` would not fit the cache even after eviction. Evicts nothing.
    pub(super) fn check_room(&self, bytes: u64) -> io::Result<()> {
        let _candidates = self.eviction.lock();
        self.possible_shortfall(bytes, bytes).map(drop)
    }

    /// Evicts until the limits hold, as far as it can. Other programs fill the disk too.
    pub fn enforce_limits(&self) -> io::Result<()> {
        if self.dir.is_read_only() {
            return Ok(());
        }
        let mut candidates = self.eviction.lock();
        let mut shortfall = self.shortfall(0, 0)?;
        // If that would not be enough, emptying the cache would lose it for nothing. But every byte puts off
        // the kubelet's evictions.
        let evictable = self.usage_index.evictable();
        if shortfall.to_evict > evictable {
            shortfall.to_evict = self.limits.percentage().map_or(0, |_| evictable);
        }
        self.make_up(&mut candidates, 0, &shortfall);
        Ok(())
    }

    /// The same after blobs have come back from the durable area, which may be older than any candidate.
    pub(super) fn enforce_limits_afresh(&self) -> io::Result<()> {
        self.eviction.lock().clear();
        self.enforce_limits()
    }

    /// Fails if `bytes` of pushed content would undercut the floor even with the cache gone. Evicts nothing.
    pub fn check_room_outside_cap(&self, bytes: u64) -> io::Result<()> {
        let _candidates = self.eviction.lock();
        self.check_floor(self.shortfall(0, bytes)?.under_floor)
    }

    /// Lets cached content give way to `bytes` of pushed content. Fails if they would undercut the floor.
    pub(super) fn make_room_outside_cap(&self, bytes: u64) -> io::Result<()> {
        let mut candidates = self.eviction.lock();
        let shortfall = self.shortfall(0, bytes)?;
        self.check_floor(shortfall.to_evict)?;
        self.make_up(&mut candidates, 0, &shortfall);
        Ok(())
    }

    /// Frees inodes for a few small files, if it can.
    pub(super) fn make_room_for_files(&self) {
        let mut candidates = self.eviction.lock();
        self.free_inodes(&mut candidates, Inodes::of(self.dir.layout.root()).unwrap_or_default());
    }

    fn check_floor(&self, lacking: u64) -> io::Result<()> {
        if lacking > self.usage_index.evictable() {
            return Err(io::Error::new(ErrorKind::StorageFull, "no space is left above --min-free"));
        }
        Ok(())
    }

    /// The file system's free and total bytes.
    pub fn disk_space(&self) -> io::Result<(u64, u64)> {
        disk_space(self.dir.layout.root())
    }

    /// For `under_cap` more bytes in the cache, and `on_disk` more on the disk.
    fn shortfall(&self, under_cap: u64, on_disk: u64) -> io::Result<Shortfall> {
        self.dir.check_writable()?;
        let disk = rustix::fs::statvfs(self.dir.layout.root())?;
        let (free, size) = bytes_of(&disk);
        let floor = self.limits.floor(size);
        let needed = floor.saturating_add(self.usage_index.unwritten()).saturating_add(on_disk);
        // Some FUSE file systems report no size at all.
        let under_floor = if size == 0 { 0 } else { needed.saturating_sub(free) };
        Ok(Shortfall {
            over_cap: self
                .usage_index
                .total()
                .saturating_add(under_cap)
                .saturating_sub(self.limits.cache_size),
            under_floor,
            to_evict: under_floor.saturating_sub(self.overdraft(floor)),
            inodes: Inodes::in_statistics(&disk),
        })
    }

    /// The same, unless eviction could not make up for it.
    fn possible_shortfall(&self, under_cap: u64, on_disk: u64) -> io::Result<Shortfall> {
        let shortfall = self.shortfall(under_cap, on_disk)?;
        let is_possible = shortfall.over_cap.max(shortfall.to_evict) <= self.usage_index.evictable();
        if is_possible { Ok(shortfall) } else { Err(shortfall.error(under_cap)) }
    }

    /// Whether `bytes` now fit.
    fn make_up(&self, candidates: &mut Candidates, bytes: u64, shortfall: &Shortfall) -> bool {
        let fits = self.evict(candidates, bytes, shortfall.to_evict, 0);
        if fits && shortfall.inodes.is_some_and(|it| it.free < self.limits.inode_floor(it)) {
            // Counted again, since evicting for bytes frees inodes too.
            self.free_inodes(candidates, Inodes::of(self.dir.layout.root()).unwrap_or_default());
        }
        fits
    }

    /// Does not wait for the disk.
    pub fn cache_size(&self) -> u64 {
        self.limits.cache_size
    }

    /// Does not wait for the disk.
    pub fn cached_bytes(&self) -> u64 {
        self.usage_index.total()
    }
}
