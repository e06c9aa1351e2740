//! One read: who asks for what, and then how it was answered.

use http::HeaderValue;

use crate::routing::{Caller, RequestedName, Target};
use crate::tiers::Source;

#[derive(Debug)]
pub struct RequestContext {
    pub caller: Caller,
    pub requested: RequestedName,
    /// For requests made on its behalf.
    pub via: HeaderValue,
    /// When the client must have its headers, once it has had to wait.
    pub headers_due: Option<tokio::time::Instant>,
    pub trace: Trace,
}

impl RequestContext {
    pub fn new(caller: Caller, requested: RequestedName, via: HeaderValue) -> Self {
        Self { caller, requested, via, headers_due: None, trace: Trace::default() }
    }
}

#[derive(Debug, Default)]
pub struct Trace {
    pub target: Option<Target>,
    pub outcome: Option<Outcome>,
    /// Who answered, if anyone was asked.
    pub source: Option<Source>,
    /// Why a stale copy was served.
    pub stale_reason: Option<String>,
    /// This is the first request for a blob that was fetched ahead of it.
    pub was_prefetched: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Hit,
    Miss,
    /// A miss that shared a fetch already under way.
    Collapsed,
    /// Cached, and confirmed by the upstream.
    Revalidated,
    /// Cached, and the upstream did not confirm it.
    Stale,
    /// Pushed to this registry. Stays last.
    Local,
}

impl Outcome {
    pub const COUNT: usize = Self::Local as usize + 1;

    pub(super) fn of_fetch(joined: bool) -> Self {
        if joined { Self::Collapsed } else { Self::Miss }
    }
}
