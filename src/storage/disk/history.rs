//! The manifests that clients have been given, and those that they have been refused.
//!
//! It is kept in memory and saved now and then, so a hit writes nothing.

use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use dashmap::DashMap;
use serde::{Deserialize, Serialize};

use super::data_dir::DataDir;
use crate::oci::{Digest, ImageName, Reference, Repository};
use crate::util::clock::seconds_now;
use crate::util::files::{self, Durability};

/// A runtime's pull of a multi-platform image takes three entries.
const MAX_PULLS: usize = 32_768;
const MAX_MISSES: usize = 4096;
/// While only times change, the file is written this seldom.
const SAVE_TIMES_AFTER_SECONDS: u64 = 300;

type Map<K, V> = DashMap<K, V, ahash::RandomState>;
type ByImage<V> = Map<ImageName, V>;

/// A tag or digest of a pushed repository.
pub type PushedName = (Repository, Reference);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pull {
    pub digest: Digest,
    /// In seconds since 1970.
    pub time: u64,
}

/// Only `load` and `save` wait for the disk.
#[derive(Default)]
pub struct History {
    pulls: ByImage<Pull>,
    misses: ByImage<u64>,
    pushed_pulls: Map<PushedName, Pull>,
    /// The time of the latest pull that was dropped for lack of room.
    dropped: AtomicU64,
    has_new_entries: AtomicBool,
    has_new_times: AtomicBool,
    saved_at: AtomicU64,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    pulls: BTreeMap<String, Pull>,
    misses: BTreeMap<String, u64>,
    dropped: u64,
    /// By `REPOSITORY REFERENCE`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pushed: BTreeMap<String, Pull>,
}

/// Drops the oldest eighth of a full map, and returns the latest time among those.
fn make_room<K: Clone + Eq + Hash, V>(map: &Map<K, V>, limit: usize, time: fn(&V) -> u64) -> Option<u64> {
    if map.len() < limit {
        return None;
    }
    let mut entries: Vec<_> = map.iter().map(|entry| (time(entry.value()), entry.key().clone())).collect();
    entries.sort_unstable_by_key(|(time, _)| *time);
    entries.truncate(limit / 8);
    entries.iter().for_each(|(_, name)| drop(map.remove(name)));
    entries.last().map(|(time, _)| *time)
}

impl History {
    /// False if the same pull was already noted in this second.
    pub fn note_pull(&self, name: ImageName, digest: &Digest) -> bool {
        let Some(pull) = self.new_pull(&self.pulls, &name, digest) else { return false };
        self.forget_miss(&name);
        self.pulls.insert(name, pull);
        true
    }

    pub fn note_pushed_pull(&self, name: PushedName, digest: &Digest) {
        self.new_pull(&self.pushed_pulls, &name, digest).map(|pull| self.pushed_pulls.insert(name, pull));
    }

    /// Makes room for it, unless it is already noted in this second.
    fn new_pull<K: Clone + Eq + Hash>(
        &self,
        pulls: &Map<K, Pull>,
        name: &K,
        digest: &Digest,
    ) -> Option<Pull> {
        let time = seconds_now();
        let last = pulls.get(name).filter(|pull| pull.digest == *digest).map(|pull| pull.time);
        match last {
            Some(last) if last == time => return None,
            Some(_) => self.has_new_times.store(true, Relaxed),
            None => {
                self.dropped.fetch_max(make_room(pulls, MAX_PULLS, |it| it.time).unwrap_or(0), Relaxed);
                self.has_new_entries.store(true, Relaxed);
            }
        }
        Some(Pull { digest: digest.clone(), time })
    }

    pub fn pushed_pulls(&self) -> Vec<(PushedName, Pull)> {
        self.pushed_pulls.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect()
    }

    pub fn note_miss(&self, name: ImageName) {
        make_room(&self.misses, MAX_MISSES, |time| *time);
        let is_new = self.misses.insert(name, seconds_now()).is_none();
        if is_new { &self.has_new_entries } else { &self.has_new_times }.store(true, Relaxed);
    }

    /// Whether there was one.
    pub fn forget_miss(&self, name: &ImageName) -> bool {
        self.misses.remove(name).inspect(|_| self.has_new_entries.store(true, Relaxed)).is_some()
    }

    /// Whether there was one.
    pub fn forget_pull(&self, name: &ImageName) -> bool {
        self.pulls.remove(name).inspect(|_| self.has_new_entries.store(true, Relaxed)).is_some()
    }

    pub fn forget_pushed(&self, repository: &Repository, manifests: &HashSet<&Digest>) {
        if !manifests.is_empty() {
            self.pushed_pulls
                .retain(|(name, _), pull| name != repository || !manifests.contains(&pull.digest));
            self.has_new_entries.store(true, Relaxed);
        }
    }

    pub fn last_pushed_pull(&self, name: &PushedName) -> Option<Pull> {
        self.pushed_pulls.get(name).map(|pull| pull.clone())
    }

    pub fn last_pull(&self, name: &ImageName) -> Option<Pull> {
        self.pulls.get(name).map(|pull| pull.clone())
    }

    pub fn was_asked_for(&self, name: &ImageName) -> bool {
        self.pulls.contains_key(name) || self.misses.contains_key(name)
    }

    pub fn pulls(&self) -> Vec<(ImageName, Pull)> {
        self.pulls.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect()
    }

    /// With the time of the latest.
    pub fn misses(&self) -> Vec<(ImageName, u64)> {
        self.misses.iter().map(|entry| (entry.key().clone(), *entry.value())).collect()
    }

    /// Whether every pull from `time` on is still known.
    pub fn is_whole_since(&self, time: u64) -> bool {
        self.dropped.load(Relaxed) < time.max(1)
    }

    pub(super) fn load(&self, dir: &DataDir) -> std::io::Result<()> {
        fn fill<V>(map: &ByImage<V>, saved: BTreeMap<String, V>) {
            for (name, value) in saved {
                ImageName::from_stored(&name).ok().and_then(|name| map.insert(name, value));
            }
        }
        let saved: Saved = files::read_json(&dir.layout.history())?.unwrap_or_default();
        fill(&self.pulls, saved.pulls);
        fill(&self.misses, saved.misses);
        for (name, pull) in saved.pushed {
            let name = name
                .split_once(' ')
                .and_then(|(name, reference)| name.parse().ok().zip(reference.parse().ok()));
            name.map(|name| self.pushed_pulls.insert(name, pull));
        }
        self.dropped.store(saved.dropped, Relaxed);
        Ok(())
    }

    /// Writes what has changed. New times alone may wait, unless this `is_last`.
    pub fn save(&self, dir: &DataDir, is_last: bool) {
        fn by_text<V>(entries: Vec<(ImageName, V)>) -> BTreeMap<String, V> {
            entries.into_iter().map(|(name, value)| (name.to_string(), value)).collect()
        }
        let is_due = is_last || seconds_now() >= self.saved_at.load(Relaxed) + SAVE_TIMES_AFTER_SECONDS;
        let has_new_times = is_due && self.has_new_times.swap(false, Relaxed);
        if dir.is_read_only() || !(self.has_new_entries.swap(false, Relaxed) || has_new_times) {
            return;
        }
        self.saved_at.store(seconds_now(), Relaxed);
        let dropped = self.dropped.load(Relaxed);
        let pushed = self
            .pushed_pulls()
            .into_iter()
            .map(|((name, reference), pull)| (format!("{name} {reference}"), pull));
        let saved = Saved {
            pulls: by_text(self.pulls()),
            misses: by_text(self.misses()),
            dropped,
            pushed: pushed.collect(),
        };
        let write = |bytes: Vec<u8>| dir.write_file(&dir.layout.history(), &bytes, Durability::Cache);
        if let Err(error) = files::to_json(&saved).and_then(write) {
            tracing::warn!(%error, "cannot save the record of pulls");
            self.has_new_times.store(true, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::Algorithm;

    #[test]
    fn both_records_are_bounded_and_keep_the_latest_entry() {
        let (history, digest) = (History::default(), Digest::of(Algorithm::Sha256, b""));
        let name = |number| format!("r.test/app:{number}").parse::<ImageName>().unwrap();
        assert!((0..MAX_PULLS).all(|number| history.note_pull(name(number), &digest)));
        assert!(history.is_whole_since(0));
        history.note_pull(name(MAX_PULLS), &digest);
        (0..=MAX_MISSES).for_each(|number| history.note_miss(name(number)));

        assert!(history.pulls().len() < MAX_PULLS && history.last_pull(&name(MAX_PULLS)).is_some());
        assert!(history.misses().len() < MAX_MISSES && history.forget_miss(&name(MAX_MISSES)));
        assert!(!history.is_whole_since(0) && history.is_whole_since(seconds_now() + 1));
    }
}
