//! What is remembered of wrong bytes, so that the next try goes another way.

use quick_cache::sync::Cache;

use crate::config::Endpoint;
use crate::oci::Digest;
use crate::resolve::Route;

/// What wrong bytes have taught about an endpoint's copy of a blob.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Doubt {
    /// Its `Content-Encoding` was read the wrong way. Next time, decode or do not.
    Decode(bool),
    Corrupt,
}

pub struct Doubts(Cache<(Digest, Endpoint), Doubt>);

impl Default for Doubts {
    fn default() -> Self {
        Self(Cache::new(1024))
    }
}

impl Doubts {
    pub fn about(&self, digest: &Digest, route: &Route) -> Option<Doubt> {
        self.0.get(&(digest.clone(), route.endpoint.clone()))
    }

    pub fn note(&self, digest: &Digest, route: &Route, doubt: Doubt) {
        self.0.insert((digest.clone(), route.endpoint.clone()), doubt);
    }
}
