//! Which node fetches each private blob. Its owner may have no login for it, since passwords never go to a peer.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::BlobKey;
use crate::util::memo::Memo;

/// An appointment does not expire: its node may still have the blob long after.
const MAX_APPOINTMENTS: usize = 4096;

pub struct Appointments(Cache<BlobKey, Arc<Mutex<SocketAddr>>>);

impl Default for Appointments {
    fn default() -> Self {
        Self(Cache::new(MAX_APPOINTMENTS))
    }
}

impl Appointments {
    /// The node that was appointed before, if it `is_usable`, and else `candidate`.
    pub fn appoint(
        &self,
        blob: &BlobKey,
        candidate: SocketAddr,
        is_usable: impl Fn(SocketAddr) -> bool,
    ) -> SocketAddr {
        let appointed = self.0.get_or_make(blob, || Arc::new(Mutex::new(candidate)));
        let mut appointed = appointed.lock();
        if !is_usable(*appointed) {
            *appointed = candidate;
        }
        *appointed
    }
}
