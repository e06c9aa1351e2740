//! What collection must leave alone although no manifest names it: what pushes and commands are using.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::oci::Digest;

#[derive(Default)]
pub struct InUse {
    /// Held shared while pushed content changes, and alone by collection for a moment at a time.
    pushing: RwLock<()>,
    /// Taken before a blob's lock, never after.
    spared: Mutex<Spared>,
}

#[derive(Default)]
pub struct Spared {
    /// While collection runs, what pushes have used since it began.
    used: Option<HashSet<Digest>>,
    /// The number of [`Claim`]s on each blob.
    claims: HashMap<Digest, usize>,
}

impl Spared {
    pub fn is_claimed(&self, digest: &Digest) -> bool {
        self.claims.contains_key(digest)
    }
}

impl InUse {
    /// Keeps collection away from `digests`, and from any repository, until the guard is dropped.
    pub fn using<'a>(&self, digests: impl IntoIterator<Item = &'a Digest>) -> RwLockReadGuard<'_, ()> {
        let guard = self.pushing.read();
        if let Some(used) = &mut self.spared.lock().used {
            used.extend(digests.into_iter().cloned());
        }
        guard
    }

    /// Waits for the pushes under way, and keeps out new ones until the guard is dropped.
    pub fn exclude_pushes(&self) -> RwLockWriteGuard<'_, ()> {
        self.pushing.write()
    }

    pub fn claim(self: &Arc<Self>, digest: &Digest) -> Claim {
        *self.spared.lock().claims.entry(digest.clone()).or_default() += 1;
        Claim { in_use: self.clone(), digest: digest.clone() }
    }

    /// Nothing is claimed or used anew until the guard is dropped.
    pub fn spared(&self) -> MutexGuard<'_, Spared> {
        self.spared.lock()
    }

    pub fn begin_collection(&self) {
        // Pushes under way have not said what they use, so wait for them.
        let _alone = self.exclude_pushes();
        self.spared.lock().used = Some(HashSet::new());
    }

    pub fn end_collection(&self) {
        self.spared.lock().used = None;
    }

    pub fn unless_spared(
        &self,
        digest: &Digest,
        remove: impl FnOnce() -> io::Result<bool>,
    ) -> io::Result<bool> {
        let spared = self.spared.lock();
        let is_used = spared.used.as_ref().is_none_or(|used| used.contains(digest));
        if is_used || spared.is_claimed(digest) { Ok(false) } else { remove() }
    }
}

/// Spares a blob for a command that relies on it, such as an import that has passed over its own copy.
pub struct Claim {
    in_use: Arc<InUse>,
    digest: Digest,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let claims = &mut self.in_use.spared.lock().claims;
        match claims.get_mut(&self.digest) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(claims.remove(&self.digest)),
        }
    }
}
