//! Writes that may turn out not to fit. Evicting as they grow would empty the cache for nothing, so
//! they go below the free-space floor for a while, and the cache gives way once they are complete.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::Space;

/// The floor is there for other programs, so most of a large one is left alone.
const MAX_OVERDRAFT: u64 = 1 << 30;

/// The sum of the [`Charge`]s on it.
#[derive(Default)]
pub struct Account(Arc<AtomicU64>);

impl Account {
    pub fn total(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn charge(&self) -> Charge {
        Charge { account: self.0.clone(), bytes: AtomicU64::new(0) }
    }
}

/// Bytes that count until this is cleared or dropped.
pub struct Charge {
    account: Arc<AtomicU64>,
    bytes: AtomicU64,
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }

    pub fn add(&self, bytes: u64) {
        self.account.fetch_add(bytes, SeqCst);
        self.bytes.fetch_add(bytes, SeqCst);
    }

    pub fn clear(&self) {
        self.account.fetch_sub(self.bytes.swap(0, SeqCst), SeqCst);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Space {
    /// How far below `floor` the disk may be now without anything being evicted.
    pub(super) fn overdraft(&self, floor: u64) -> u64 {
        self.incomplete.total().min(floor / 2).min(MAX_OVERDRAFT)
    }

    /// Makes room for `bytes` more of an upload or import.
    pub(in crate::storage) fn grow_outside_cap(&self, incomplete: &Charge, bytes: u64) -> io::Result<()> {
        self.check_room_outside_cap(bytes)?;
        incomplete.add(bytes);
        self.make_room_outside_cap(bytes)
    }

    /// Makes room in `staging/` for a download of unknown size to cost `cost`, of which `unwritten` is to come.
    pub(in crate::storage) fn grow_staged(
        &self,
        staged: &Charge,
        incomplete: &Charge,
        cost: u64,
        unwritten: u64,
    ) -> io::Result<()> {
        let growth = cost.saturating_sub(staged.bytes());
        staged.add(growth);
        if self.staged_downloads.total() > self.limits.cache_size {
            return Err(no_room("--cache-size is too small"));
        }
        self.check_room_outside_cap(unwritten)?;
        incomplete.add(growth);
        // Unlike a push, a pull succeeds without the disk. So it never gambles more than half of the cache.
        if cost > self.usage_index.evictable() && self.shortfall(0, unwritten)?.to_evict > 0 {
            return Err(no_room("the disk is nearly full (--min-free)"));
        }
        self.make_room_outside_cap(unwritten)
    }
}

fn no_room(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::StorageFull, format!("no room for a blob of unknown size: {reason}"))
}
