//! One read: who asks for what, and then how it was answered.

use super::PullError;
use crate::config::Credentials;
use crate::oci::{Digest, Host};
use crate::policy::Rights;
use crate::routing::{Caller, RequestedName, Target};
use crate::tiers::Source;
use crate::upstream::Requester;
use crate::upstream::{Failure, Failures};

#[derive(Debug)]
pub struct RequestContext {
    pub caller: Caller,
    pub requested: RequestedName,
    /// For requests made on its behalf.
    pub requester: Requester,
    /// What a client has to show for a private repository. `None` if it may not be asked.
    pub offer: Option<Offer>,
    /// `None` unless the policy has `users`.
    pub rights: Option<Rights>,
    /// A peer or a command has named the private repository. A client cannot.
    pub is_private: bool,
    /// When the client must have its headers, once it has had to wait.
    pub headers_due: Option<tokio::time::Instant>,
    pub trace: Trace,
}

impl RequestContext {
    pub fn new(caller: Caller, requested: RequestedName, requester: Requester) -> Self {
        Self {
            caller,
            requested,
            requester,
            offer: None,
            rights: None,
            is_private: false,
            headers_due: None,
            trace: Trace::default(),
        }
    }

    /// For a further read on this one's behalf, which must not change how this one is reported.
    pub fn aside(&self) -> Self {
        let request = Self::new(self.caller, self.requested.clone(), self.requester.clone());
        Self { rights: self.rights.clone(), headers_due: self.headers_due, ..request }
    }
}

#[derive(Clone, Debug)]
pub enum Offer {
    /// It has not been challenged yet.
    Nothing,
    /// It has answered a challenge without a login for the registry.
    Anonymous,
    /// With the registry that it was given for, unless it came unasked.
    Login(Credentials, Option<Host>),
}

#[derive(Debug, Default)]
pub struct Trace {
    pub target: Option<Target>,
    pub outcome: Option<Outcome>,
    /// Who answered, if anyone was asked.
    pub source: Option<Source>,
    /// Why a stale copy was served.
    pub stale_reason: Option<String>,
    /// The same for a command, which may wait and ask again.
    pub outage: Option<Box<Failures>>,
    /// The upstream's refusal, if the read succeeded in spite of one.
    pub refusal: Option<Box<Failure>>,
    /// The repository needs a login, so the status page does not name it.
    pub needs_login: bool,
    /// What the policy held back, or would have under `mode: enforce`.
    pub policy_note: Option<Box<str>>,
    /// The manifest that a push stored, or that a deleted tag named.
    pub digest: Option<Digest>,
    /// This is the first request for a blob that was fetched ahead of it.
    pub was_prefetched: bool,
    /// The manifest came from the Docker engine.
    pub is_built: bool,
    pub guard: Option<Box<dyn Guard>>,
}

/// Dropped when the reply has ended.
pub trait Guard: std::fmt::Debug + Send + Sync {
    /// The client did not get all of the reply.
    fn note_cut_off(&mut self);
}

impl<G: Guard> Guard for (G, Option<Box<dyn Guard>>) {
    fn note_cut_off(&mut self) {
        self.0.note_cut_off();
        self.1.iter_mut().for_each(|it| it.note_cut_off());
    }
}

impl Trace {
    pub fn keep(&mut self, guard: Option<impl Guard + 'static>) {
        if let Some(guard) = guard {
            self.guard = Some(Box::new((guard, self.guard.take())));
        }
    }

    pub fn note_stale(&mut self, error: PullError) {
        (self.outcome, self.stale_reason) = (Some(Outcome::Stale), Some(error.to_string()));
        if let PullError::Upstream(failures) = error {
            self.outage = failures.is_outage().then(|| failures.into());
        }
    }

    pub fn note_refusal(&mut self, failures: &Failures) {
        self.refusal = failures.refusal().cloned().map(Box::new);
    }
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
