//! Keeps the cache under its cap and the disk above its floor, by evicting what was used least recently.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::layout::Tier;
use super::ledger::{Item, Moment, Reservation};
use super::{Store, partial};
use crate::config::{CacheFlags, Size};
use crate::files;
use crate::metrics::METRICS;

const MAX_DEFAULT_FLOOR: u64 = 2 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub cache_size: u64,
    /// `None` for a share of the file system.
    pub min_free: Option<u64>,
}

impl Limits {
    /// For commands that look at a store without knowing what its server allows.
    pub const NONE: Self = Self { cache_size: u64::MAX, min_free: Some(0) };

    /// The bytes to leave free on a file system of `size`.
    pub fn floor(&self, size: u64) -> u64 {
        self.min_free.unwrap_or((size / 20).min(MAX_DEFAULT_FLOOR))
    }
}

impl From<&CacheFlags> for Limits {
    fn from(flags: &CacheFlags) -> Self {
        Self { cache_size: flags.cache_size.0, min_free: flags.min_free.map(|size| size.0) }
    }
}

/// The free and total bytes of the file system that holds `path`.
pub fn disk_space(path: &Path) -> io::Result<(u64, u64)> {
    let disk = rustix::fs::statvfs(path)?;
    Ok([disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize)).into())
}

/// What to evict next, from the end. An item used since it was listed is skipped, so the order is exact.
pub type Candidates = Vec<(Item, Moment)>;

impl Store {
    /// Makes room for `bytes` more. If that cannot be done, nothing is evicted in the attempt.
    pub(super) fn reserve(&self, bytes: u64) -> io::Result<Reservation> {
        let mut candidates = self.eviction.lock();
        let (over_cap, under_floor) = self.shortfall(bytes)?;
        let possible = over_cap.max(under_floor) <= self.ledger.evictable();
        if possible && self.evict(&mut candidates, bytes, under_floor) {
            return Ok(self.ledger.reserve(bytes));
        }
        let reason = if under_floor > over_cap {
            "the disk is nearly full (--min-free)"
        } else {
            "--cache-size is too small"
        };
        Err(io::Error::new(ErrorKind::StorageFull, format!("no room for {}: {reason}", Size(bytes))))
    }

    /// Evicts until the limits hold, as far as it can. Other programs fill the disk too.
    pub fn enforce_limits(&self) -> io::Result<()> {
        let mut candidates = self.eviction.lock();
        let (_, under_floor) = self.shortfall(0)?;
        // If that would not be enough, emptying the cache would lose it for nothing.
        self.evict(&mut candidates, 0, if under_floor <= self.ledger.evictable() { under_floor } else { 0 });
        Ok(())
    }

    /// Lets cached content give way to `bytes` of pushed content. Fails if they would undercut the floor.
    pub(super) fn make_room_outside_cap(&self, bytes: u64) -> io::Result<()> {
        let mut candidates = self.eviction.lock();
        let (_, under_floor) = self.shortfall(bytes)?;
        if under_floor > self.ledger.evictable() {
            return Err(io::Error::new(ErrorKind::StorageFull, "no space is left above --min-free"));
        }
        self.evict(&mut candidates, 0, under_floor);
        Ok(())
    }

    /// The file system's free and total bytes.
    pub fn disk_space(&self) -> io::Result<(u64, u64)> {
        disk_space(self.layout.root())
    }

    /// By how much `bytes` more would exceed the cap, and undercut the floor.
    fn shortfall(&self, bytes: u64) -> io::Result<(u64, u64)> {
        let (free, size) = self.disk_space()?;
        let floor = self.limits.floor(size);
        // Some FUSE file systems report no size at all.
        let under_floor =
            if size == 0 { 0 } else { (floor + self.ledger.unwritten() + bytes).saturating_sub(free) };
        Ok(((self.ledger.total() + bytes).saturating_sub(self.limits.cache_size), under_floor))
    }

    /// Whether `bytes` now fit under the cap, with at least `to_free` evicted.
    fn evict(&self, candidates: &mut Candidates, bytes: u64, mut to_free: u64) -> bool {
        let mut progressed = true;
        while to_free > 0 || self.ledger.total() + bytes > self.limits.cache_size {
            let Some((item, used)) = candidates.pop() else {
                *candidates = self.ledger.oldest();
                if candidates.is_empty() || !std::mem::take(&mut progressed) {
                    return false;
                }
                continue;
            };
            match self.evict_item(&item, used) {
                Ok(freed) => (to_free, progressed) = (to_free.saturating_sub(freed), progressed || freed > 0),
                Err(error) => {
                    tracing::warn!(%error, "cannot evict from the cache");
                    return false;
                }
            }
        }
        true
    }

    fn evict_item(&self, item: &Item, used: Moment) -> io::Result<u64> {
        let _lock = match item {
            Item::Blob(digest) => self.lock_blob(digest),
            Item::Tag(path) | Item::Partial(path) => self.lock_path(path),
        };
        let Some(space) = self.ledger.take_idle(item, used) else { return Ok(0) };
        self.remove_item(item)
            .inspect_err(|_| self.ledger.set(item.clone(), space.bytes(), Moment::now()))?;
        METRICS.evictions.inc();
        METRICS.evicted_bytes.inc_by(space.bytes());
        Ok(space.bytes())
    }

    /// Removes an item, even one that is being read. The caller holds its lock.
    pub(super) fn discard(&self, item: &Item) -> io::Result<()> {
        let _space = self.ledger.take(item);
        self.remove_item(item)
    }

    fn remove_item(&self, item: &Item) -> io::Result<()> {
        match item {
            Item::Blob(digest) => {
                files::remove(&self.layout.blob(Tier::Cache, digest))?;
                files::remove(&self.layout.record(Tier::Cache, digest))?;
            }
            Item::Tag(path) => {
                files::remove(path)?;
                // The repository's and the registry's directories go when they are empty.
                let _ = path.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
            }
            Item::Partial(path) => partial::remove(path)?,
        }
        Ok(())
    }

    pub(super) fn lock_path(&self, path: &Path) -> parking_lot::MutexGuard<'_, ()> {
        self.lock_blob(&crate::oci::Digest::of(
            crate::oci::Algorithm::Sha256,
            path.as_os_str().as_encoded_bytes(),
        ))
    }

    /// Writes the time of last use to disk, where it outlives a restart. Hits themselves write nothing.
    pub fn save_recency(&self) {
        for (item, used) in self.ledger.take_unsaved() {
            // At worst the item is evicted early after a restart.
            let _ = match &item {
                Item::Blob(digest) => {
                    files::set_modified(&self.layout.record(Tier::Cache, digest), used.time())
                }
                Item::Tag(path) | Item::Partial(path) => files::set_modified(path, used.time()),
            };
        }
    }

    /// Does not wait for the disk.
    pub fn cache_size(&self) -> u64 {
        self.limits.cache_size
    }

    /// Does not wait for the disk.
    pub fn cached_bytes(&self) -> u64 {
        self.ledger.total()
    }
}
