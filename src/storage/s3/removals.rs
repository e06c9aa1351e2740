//! What `rm` has taken out of the caches, and how much of that has been done to this disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::journal::Journal;
use super::layout;
use super::saved::SavedFiles;
use super::state::Removal;
use crate::oci::MutableRef;

const REMOVED: &str = "removed";

/// Times are in milliseconds since 1970.
pub struct Removals {
    journal: Arc<Journal>,
    saved: Arc<SavedFiles>,
    applied: AtomicU64,
}

impl Removals {
    pub(super) async fn load(journal: Arc<Journal>, saved: Arc<SavedFiles>) -> Self {
        Self { applied: saved.load(REMOVED).await.unwrap_or(0).into(), journal, saved }
    }

    /// The time of the last removal that has been applied to this disk.
    pub fn applied(&self) -> u64 {
        self.applied.load(SeqCst)
    }

    pub async fn note_applied(&self, at: u64) {
        self.saved.save(REMOVED, &at).await;
        self.applied.store(at, SeqCst);
    }

    /// Never waits.
    pub fn are_pending(&self) -> bool {
        self.journal.state().removals.last().is_some_and(|removal| removal.at > self.applied())
    }

    pub fn after(&self, at: u64) -> Vec<Removal> {
        self.journal.state().removals.iter().filter(|removal| removal.at > at).cloned().collect()
    }
}

impl Removal {
    /// The objects of the bucket's cache that it deletes.
    pub fn keys(&self) -> Vec<String> {
        let tags = self.tags.iter().cloned().map(MutableRef::Tag);
        let mutable_refs = tags.chain(self.content.iter().cloned().map(MutableRef::Referrers));
        let links = self.content.iter().map(|digest| layout::cached_link(&self.name, digest));
        mutable_refs
            .map(|mutable_ref| layout::cached_mutable_ref(&self.name, &mutable_ref))
            .chain(links)
            .collect()
    }
}
