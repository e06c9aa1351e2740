//! What is remembered of wrong bytes, so that the next try goes another way.

use quick_cache::sync::Cache;

use crate::config::Endpoint;
use crate::oci::Digest;
use crate::routing::Route;

/// What wrong bytes have taught about an endpoint's copy of a blob.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suspicion {
    /// Its `Content-Encoding` was read the wrong way. Next time, decode or do not.
    Decode(bool),
    Corrupt,
}

pub struct Suspicions(Cache<(Digest, Endpoint), Suspicion>);

impl Default for Suspicions {
    fn default() -> Self {
        Self(Cache::new(1024))
    }
}

impl Suspicions {
    pub fn about(&self, digest: &Digest, route: &Route) -> Option<Suspicion> {
        self.0.get(&(digest.clone(), route.endpoint.clone()))
    }

    pub fn note(&self, digest: &Digest, route: &Route, suspicion: Suspicion) {
        self.0.insert((digest.clone(), route.endpoint.clone()), suspicion);
    }
}
