//! Remembers for a moment that the upstream refused a manifest, because one pull asks for it several times.

use std::time::{Duration, Instant};

use quick_cache::sync::Cache;

use crate::oci::{ImageName, Reference, RemoteName};
use crate::proxy::{PullError, RequestContext};
use crate::routing::Caller;
use crate::upstream::Failures;

const MEMORY: Duration = Duration::from_secs(2);

pub struct RecentRefusals(Cache<ImageName, (Instant, Failures)>);

impl Default for RecentRefusals {
    fn default() -> Self {
        Self(Cache::new(256))
    }
}

/// containerd repeats a refused HEAD as a GET, to read the reason. After a challenge it repeats any request.
impl RecentRefusals {
    pub fn note(
        &self,
        request: &RequestContext,
        image: (&RemoteName, &Reference),
        is_head: bool,
        error: &PullError,
    ) {
        if let PullError::Upstream(failures) = error
            && failures.refusal().is_some()
            && !failures.is_outage()
            && (is_head || request.offer.is_some())
            && let Some(key) = key_of(request, image)
        {
            self.0.insert(key, (Instant::now(), failures.clone()));
        }
    }

    pub fn recall(
        &self,
        request: &RequestContext,
        image: (&RemoteName, &Reference),
        is_head: bool,
    ) -> Option<Failures> {
        let key = key_of(request, image)?;
        let (at, failures) = match request.offer {
            Some(_) => self.0.get(&key)?,
            None => self.0.peek(&key).and_then(|_| self.0.remove(&key)).filter(|_| !is_head)?.1,
        };
        (at.elapsed() < MEMORY).then_some(failures)
    }
}

fn key_of(request: &RequestContext, (name, reference): (&RemoteName, &Reference)) -> Option<ImageName> {
    let is_public_pull = request.caller == Caller::Client && !name.is_private;
    is_public_pull.then(|| ImageName { name: name.clone(), reference: reference.clone() })
}
