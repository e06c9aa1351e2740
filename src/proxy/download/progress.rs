//! What a download tells its readers.

use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::overflow::Overflow;
use crate::storage::disk::{PieceTable, Spool, StoredBlob};
use crate::tiers::Source;
use crate::upstream::Failures;

#[derive(Clone, Default)]
pub struct Progress {
    /// Replaced when one turns out to have wrong bytes. Readers that had begun on it are aborted.
    pub attempt: Option<Arc<Attempt>>,
    /// How many leading bytes of the attempt's file may be read.
    pub readable: u64,
    /// The digest has matched. Clients wait for `end`, by which the blob is usually in the cache, but peers do not.
    pub is_verified: bool,
    pub end: Option<End>,
}

impl Progress {
    pub fn is_of(&self, attempt: Option<&Arc<Attempt>>) -> bool {
        self.attempt.as_ref().map(Arc::as_ptr) == attempt.map(Arc::as_ptr)
    }

    /// Whether a client may be given headers.
    pub fn is_ready(&self) -> bool {
        self.end.is_some()
            || self.attempt.as_ref().is_some_and(|it| it.headers_at.is_some_and(|at| at <= Instant::now()))
    }
}

/// One go at getting the bytes.
pub struct Attempt {
    pub backing: Backing,
    pub size: Option<u64>,
    pub source: Option<Source>,
    /// Until then, clients get no headers unless the bytes are verified, so that a bad endpoint
    /// can still be passed over unnoticed. `None` holds them to the end.
    pub headers_at: Option<Instant>,
    /// Present if there are peers, and the size is known.
    pub pieces: Option<SharedPieces>,
}

pub type SharedPieces = Arc<Mutex<PieceTable>>;

pub enum Backing {
    Spool(Arc<Spool>),
    Stored(StoredBlob),
    Nothing,
}

impl Backing {
    pub fn file(&self) -> Option<&Arc<File>> {
        match self {
            Self::Spool(spool) => Some(&spool.file),
            Self::Stored(blob) => Some(&blob.file),
            Self::Nothing => None,
        }
    }
}

#[derive(Clone)]
pub enum End {
    /// The readable bytes are the whole blob, and have its digest.
    Verified,
    Overflowed(Arc<Overflow>),
    Failed(Failures),
}

/// How a reader came by its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Downloaded,
    /// From a download that something else had started.
    Joined,
    /// They were already here.
    Cached,
    /// They were here for another repository, and the upstream confirmed them for this one.
    Confirmed,
}
