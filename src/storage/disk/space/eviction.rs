//! Removes from the cache what was used least recently.

use std::collections::HashSet;
use std::time::SystemTime;
use std::{fs, io};

use super::Space;
use crate::oci::{Digest, ImageName};
use crate::storage::disk::layout::{Area, remove_partial};
use crate::storage::disk::usage_index::{Item, Moment};
use crate::telemetry::metrics::METRICS;
use crate::util::files;

/// What to evict next, from the end. An item used since it was listed is skipped, so the order is exact.
pub type Candidates = Vec<(Item, Moment)>;

impl Space {
    /// Counts a blob that is in the cache already. One that can never fit goes before it displaces others.
    pub(in crate::storage) fn count_blob(&self, digest: &Digest, bytes: u64, used: Moment) {
        let used = if bytes > self.limits.cache_size { Moment::default() } else { used };
        self.usage_index.set(Item::Blob(digest.clone()), bytes, used);
    }

    /// Whether `bytes` now fit under the cap, with at least `to_free` bytes and `files` files evicted.
    pub(super) fn evict(
        &self,
        candidates: &mut Candidates,
        bytes: u64,
        mut to_free: u64,
        mut files: u64,
    ) -> bool {
        let (began, mut progressed) = (Moment::now(), true);
        while to_free > 0 || files > 0 || self.usage_index.total() + bytes > self.limits.cache_size {
            let Some((item, used)) = candidates.pop() else {
                *candidates = self.usage_index.oldest();
                if candidates.is_empty() || !std::mem::take(&mut progressed) {
                    return false;
                }
                continue;
            };
            if used < began && self.goes_last(&item) {
                progressed |= self.usage_index.touch(&item);
                continue;
            }
            match self.evict_item(&item, used) {
                Ok(0) => {}
                Ok(freed) => {
                    (to_free, files) = (to_free.saturating_sub(freed), files.saturating_sub(item.files()));
                    progressed = true;
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot evict from the cache");
                    return false;
                }
            }
        }
        true
    }

    /// Replaces the set of blobs that are evicted only when nothing else is left.
    pub fn evict_last(&self, blobs: HashSet<Digest>) {
        *self.evicted_last.lock() = blobs;
    }

    pub fn is_evicted_last(&self, digest: &Digest) -> bool {
        self.evicted_last.lock().contains(digest)
    }

    /// Of a cached blob or manifest. Does not wait for the disk.
    pub fn last_use(&self, digest: &Digest) -> Option<SystemTime> {
        self.usage_index.usage(&Item::Blob(digest.clone())).map(|(used, _)| used.time())
    }

    /// Does not wait for the disk.
    pub fn is_being_read(&self, digest: &Digest) -> bool {
        self.usage_index.usage(&Item::Blob(digest.clone())).is_some_and(|(_, readers)| readers > 0)
    }

    /// Evicts all that nobody is reading, but for `blobs`, `tags` and what goes last. Returns the bytes.
    pub fn empty_cache(&self, blobs: &HashSet<Digest>, tags: &[ImageName], dry_run: bool) -> io::Result<u64> {
        let tags = tags.iter().filter_map(|it| Some(Item::Tag(self.dir.layout.cached_tag_of(it)?)));
        let spared: HashSet<_> = blobs.iter().cloned().map(Item::Blob).chain(tags).collect();
        let mut idle = self.usage_index.idle();
        idle.retain(|(item, ..)| !spared.contains(item) && !self.goes_last(item));
        // Tags first, so that none is served without its image.
        idle.sort_by_key(|(item, ..)| !matches!(item, Item::Tag(_)));
        idle.iter()
            .map(|(item, used, bytes)| if dry_run { Ok(*bytes) } else { self.evict_item(item, *used) })
            .sum()
    }

    fn goes_last(&self, item: &Item) -> bool {
        match item {
            Item::Blob(digest) => self.is_evicted_last(digest),
            // Pulls of a pinned image do not use its cached tag, but need it again after `unpin`.
            Item::Tag(path) => path
                .strip_prefix(self.dir.layout.cached_tags())
                .is_ok_and(|name| self.dir.layout.pinned_images().join(name).exists()),
            Item::Partial(_) => false,
        }
    }

    fn evict_item(&self, item: &Item, used: Moment) -> io::Result<u64> {
        let _lock = match item {
            Item::Blob(digest) => self.dir.lock_blob(digest),
            Item::Tag(path) | Item::Partial(path) => self.dir.lock_path(path),
        };
        let Some(space) = self.usage_index.take_idle(item, used) else { return Ok(0) };
        self.remove_item(item)
            .inspect_err(|_| self.usage_index.set(item.clone(), space.bytes(), Moment::now()))?;
        METRICS.evictions.inc();
        METRICS.evicted_bytes.inc_by(space.bytes());
        Ok(space.bytes())
    }

    /// Removes an item, even one that is being read. The caller holds its lock.
    pub(in crate::storage) fn discard(&self, item: &Item) -> io::Result<()> {
        let _space = self.usage_index.take(item);
        if self.dir.is_read_only() { Ok(()) } else { self.remove_item(item) }
    }

    fn remove_item(&self, item: &Item) -> io::Result<()> {
        match item {
            Item::Blob(digest) => {
                files::remove(&self.dir.layout.blob(Area::Cache, digest))?;
                files::remove(&self.dir.layout.record(Area::Cache, digest))?;
            }
            Item::Tag(path) => {
                files::remove(path)?;
                // The repository's and the registry's directories go when they are empty.
                let _ = path.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
            }
            Item::Partial(path) => remove_partial(path)?,
        }
        Ok(())
    }

    /// Writes the time of last use to disk, where it outlives a restart. Hits themselves write nothing.
    pub fn save_recency(&self) {
        for (item, used) in self.usage_index.take_unsaved().into_iter().filter(|_| !self.dir.is_read_only()) {
            // At worst the item is evicted early after a restart.
            let _ = match &item {
                Item::Blob(digest) => {
                    files::set_modified(&self.dir.layout.record(Area::Cache, digest), used.time())
                }
                Item::Tag(path) | Item::Partial(path) => files::set_modified(path, used.time()),
            };
        }
    }
}
