//! The index in memory: what the cache holds, how large it is, and when it was last used.
//!
//! Nothing here waits for the disk.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dashmap::DashMap;

use crate::oci::Digest;

/// Files take whole blocks, so that is how they are counted.
pub const BLOCK: u64 = 4096;

pub fn on_disk(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(BLOCK)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Item {
    /// With its record.
    Blob(Digest),
    Tag(Arc<Path>),
    /// A download that was interrupted, or the checksums of a blob's pieces.
    Partial(Arc<Path>),
}

impl Item {
    /// The inodes that evicting it frees, at least.
    pub fn files(&self) -> u64 {
        if matches!(self, Self::Blob(_)) { 2 } else { 1 }
    }
}

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn time(self) -> SystemTime {
        UNIX_EPOCH + Duration::from_micros(self.0)
    }
}

impl From<SystemTime> for Moment {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64))
    }
}

#[derive(Default)]
struct Usage {
    bytes: u64,
    used: Moment,
    readers: u32,
    /// `used` is newer than the disk's copy of it.
    unsaved: bool,
}

#[derive(Default)]
pub struct UsageIndex {
    items: DashMap<Item, Usage, ahash::RandomState>,
    /// Bytes of all items.
    stored: AtomicU64,
    /// Bytes of the items being read.
    guarded: AtomicU64,
    reserved: AtomicU64,
    /// The part of `reserved` that the file system does not know about yet.
    unwritten: AtomicU64,
    any_unsaved: AtomicBool,
}

impl UsageIndex {
    /// Everything that counts against the cap.
    pub fn total(&self) -> u64 {
        // In this order, bytes that move from a reservation to an item are never missed.
        self.reserved.load(SeqCst) + self.stored.load(SeqCst)
    }

    pub fn evictable(&self) -> u64 {
        self.stored.load(SeqCst).saturating_sub(self.guarded.load(SeqCst))
    }

    /// Whether the items that nobody is reading have `count` files.
    pub fn has_idle_files(&self, count: u64) -> bool {
        let idle = self.items.iter().filter(|entry| entry.readers == 0);
        idle.take(count as usize).map(|entry| entry.key().files()).sum::<u64>() >= count
    }

    pub fn unwritten(&self) -> u64 {
        self.unwritten.load(SeqCst)
    }

    /// Adds an item, or changes what is known of one.
    pub fn set(&self, item: Item, bytes: u64, used: Moment) {
        let mut usage = self.items.entry(item).or_default();
        self.count(bytes, usage.readers, AtomicU64::fetch_add);
        self.count(usage.bytes, usage.readers, AtomicU64::fetch_sub);
        (usage.bytes, usage.used) = (bytes, used);
    }

    fn count(
        &self,
        bytes: u64,
        readers: u32,
        apply: fn(&AtomicU64, u64, std::sync::atomic::Ordering) -> u64,
    ) {
        apply(&self.stored, bytes, SeqCst);
        if readers > 0 {
            apply(&self.guarded, bytes, SeqCst);
        }
    }

    pub fn bytes(&self, item: &Item) -> Option<u64> {
        self.items.get(item).map(|usage| usage.bytes)
    }

    /// Its last use, and how many are reading it.
    pub fn usage(&self, item: &Item) -> Option<(Moment, u32)> {
        self.items.get(item).map(|usage| (usage.used, usage.readers))
    }

    /// The items that nobody is reading, each with its last use and its bytes.
    pub fn idle(&self) -> Vec<(Item, Moment, u64)> {
        let idle = self.items.iter().filter(|entry| entry.readers == 0);
        idle.map(|entry| (entry.key().clone(), entry.used, entry.bytes)).collect()
    }

    /// Notes a use. False if the item is not stored.
    pub fn touch(&self, item: &Item) -> bool {
        self.items.get_mut(item).map(|mut usage| self.note_use(&mut usage)).is_some()
    }

    fn note_use(&self, usage: &mut Usage) {
        usage.used = Moment::now();
        if !std::mem::replace(&mut usage.unsaved, true) {
            self.any_unsaved.store(true, SeqCst);
        }
    }

    /// Notes a use, and keeps the item from eviction until the guard is dropped.
    pub fn guard(self: &Arc<Self>, item: Item) -> Option<EvictionGuard> {
        let mut usage = self.items.get_mut(&item)?;
        self.note_use(&mut usage);
        if usage.readers == 0 {
            self.guarded.fetch_add(usage.bytes, SeqCst);
        }
        usage.readers += 1;
        drop(usage);
        Some(EvictionGuard { usage_index: self.clone(), item })
    }

    /// Takes an item off the books. Its bytes count until the result is dropped, once its files are gone.
    pub fn take(self: &Arc<Self>, item: &Item) -> Option<Reservation> {
        self.take_if(item, |_| true)
    }

    /// The same, unless the item is being read or has been used since `used`.
    pub fn take_idle(self: &Arc<Self>, item: &Item, used: Moment) -> Option<Reservation> {
        self.take_if(item, |usage| usage.readers == 0 && usage.used == used)
    }

    fn take_if(self: &Arc<Self>, item: &Item, wanted: impl Fn(&Usage) -> bool) -> Option<Reservation> {
        let (_, usage) = self.items.remove_if(item, |_, usage| wanted(usage))?;
        let reservation = self.reserve(usage.bytes);
        reservation.note_written(usage.bytes);
        self.count(usage.bytes, usage.readers, AtomicU64::fetch_sub);
        Some(reservation)
    }

    /// The items that nobody is reading and that were used longest ago, oldest last.
    pub fn oldest(&self) -> Vec<(Item, Moment)> {
        // A fixed share, so that the cost of the search per eviction does not grow with the cache.
        let wanted = self.items.len() / 16 + 64;
        let idle = || self.items.iter().filter(|entry| entry.readers == 0);
        let mut moments: Vec<Moment> = idle().map(|entry| entry.used).collect();
        let Some(last) = moments.len().checked_sub(1) else { return Vec::new() };
        let cutoff = *moments.select_nth_unstable(wanted.min(last)).1;
        let mut oldest: Vec<_> = idle()
            .filter(|entry| entry.used <= cutoff)
            .map(|entry| (entry.key().clone(), entry.used))
            .collect();
        oldest.sort_unstable_by_key(|(_, used)| std::cmp::Reverse(*used));
        oldest
    }

    /// The items used from `since` on, with their bytes, latest first.
    pub fn used_since(&self, since: Moment) -> Vec<(Item, u64)> {
        let used = self.items.iter().filter(|entry| entry.used >= since);
        let mut used: Vec<_> = used.map(|entry| (entry.used, entry.key().clone(), entry.bytes)).collect();
        used.sort_unstable_by_key(|(used, ..)| std::cmp::Reverse(*used));
        used.into_iter().map(|(_, item, bytes)| (item, bytes)).collect()
    }

    /// The uses since the last call.
    pub fn take_unsaved(&self) -> Vec<(Item, Moment)> {
        if !self.any_unsaved.swap(false, SeqCst) {
            return Vec::new();
        }
        let entries = self.items.iter_mut();
        entries
            .filter_map(|mut entry| {
                std::mem::take(&mut entry.unsaved).then(|| (entry.key().clone(), entry.used))
            })
            .collect()
    }

    /// Counts `bytes` against the cap. The caller has made room.
    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Reservation {
        self.reserved.fetch_add(bytes, SeqCst);
        self.unwritten.fetch_add(bytes, SeqCst);
        Reservation { usage_index: self.clone(), bytes: bytes.into(), unwritten: bytes.into() }
    }
}

pub struct EvictionGuard {
    usage_index: Arc<UsageIndex>,
    item: Item,
}

impl Drop for EvictionGuard {
    fn drop(&mut self) {
        // The item may have been replaced since, by one with no readers.
        if let Some(mut usage) = self.usage_index.items.get_mut(&self.item).filter(|usage| usage.readers > 0)
        {
            usage.readers -= 1;
            if usage.readers == 0 {
                self.usage_index.guarded.fetch_sub(usage.bytes, SeqCst);
            }
        }
    }
}

/// Space under the cap, given back when dropped.
pub struct Reservation {
    usage_index: Arc<UsageIndex>,
    bytes: AtomicU64,
    unwritten: AtomicU64,
}

impl Reservation {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(SeqCst)
    }

    pub fn absorb(&self, other: Self) {
        self.bytes.fetch_add(other.bytes.swap(0, SeqCst), SeqCst);
        self.unwritten.fetch_add(other.unwritten.swap(0, SeqCst), SeqCst);
    }

    pub fn note_written(&self, bytes: u64) {
        let before = self.unwritten.update(SeqCst, SeqCst, |left| left.saturating_sub(bytes));
        self.usage_index.unwritten.fetch_sub(before.min(bytes), SeqCst);
    }

    pub fn release(&self) {
        self.note_written(u64::MAX);
        self.usage_index.reserved.fetch_sub(self.bytes.swap(0, SeqCst), SeqCst);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
