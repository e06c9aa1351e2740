//! Why a pull was refused or failed here. After any of these, a node that has a fallback goes to the registry itself.

use crate::proxy::{Denial, PullError};
use crate::routing::Unroutable;
use crate::upstream::{Cause, Failures};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fallback {
    NeedsLogin,
    LoginRefused,
    NodeLogin,
    Policy,
    Unlisted,
    Upstream,
    RateLimited,
    Offline,
    Busy,
    Storage,
    Aborted,
    Unsupported,
    NotFound,
}

impl Fallback {
    /// With the metric's label, and what the status page says.
    pub const ALL: [(Self, &str, &str); 13] = [
        (Self::NeedsLogin, "needs_login", "The upstream wants a login, and none was used"),
        (Self::LoginRefused, "login_refused", "The upstream refused the login"),
        (Self::NodeLogin, "node_login", "The client could not log in to pullgate"),
        (Self::Policy, "policy", "Refused by --allow, --deny or the policy file"),
        (Self::Unlisted, "unlisted", "The registry is not listed in registries.yaml"),
        (Self::Upstream, "upstream", "Not cached, and the upstream failed"),
        (Self::RateLimited, "rate_limited", "Not cached, and the upstream answered 429"),
        (Self::Offline, "offline", "Not stored, and pullgate is offline"),
        (Self::Busy, "busy", "pullgate was at one of its limits"),
        (Self::Storage, "storage", "The disk or the bucket failed"),
        (Self::Aborted, "aborted", "A download broke off"),
        (Self::Unsupported, "unsupported", "pullgate does not serve this name or format"),
        (Self::NotFound, "not_found", "The upstream does not have it"),
    ];

    pub fn label(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn description(self) -> &'static str {
        Self::ALL[self as usize].2
    }

    /// `None` for a challenge, which the client answers here.
    pub fn of(error: &PullError) -> Option<Self> {
        Some(match error {
            PullError::Name(_) | PullError::Unroutable(Unroutable::BadRewrite(..)) => Self::Unsupported,
            PullError::Unroutable(Unroutable::Forbidden(_))
            | PullError::Policy(_)
            | PullError::NotPermitted(_) => Self::Policy,
            PullError::Unroutable(_) => Self::Unlisted,
            PullError::Unknown(_) | PullError::UnknownRepository(_) => Self::NotFound,
            PullError::Offline(_) => Self::Offline,
            PullError::Busy => Self::Busy,
            PullError::Storage(_) => Self::Storage,
            PullError::Upstream(failures) => Self::of_upstream(failures),
            PullError::Denied(denial) => match &**denial {
                Denial::Challenge(_) => return None,
                Denial::NoLogin(_) | Denial::NotForwarded { .. } => Self::NeedsLogin,
                Denial::Refused { .. } | Denial::TooManyRefusals(_) => Self::LoginRefused,
                Denial::Unchecked { cause, .. } => return Self::of(cause),
            },
        })
    }

    fn of_upstream(failures: &Failures) -> Self {
        match failures.refusal().map(|refusal| refusal.cause) {
            _ if failures.retry_after().is_some() => Self::RateLimited,
            _ if failures.any(Cause::Crowded) => Self::Busy,
            _ if failures.is_outage() => Self::Upstream,
            Some(Cause::LoginRefused) => Self::LoginRefused,
            Some(_) => Self::NeedsLogin,
            None if failures.any(Cause::Guarded) => Self::Unlisted,
            None if failures.any(Cause::Unsupported) => Self::Unsupported,
            None => Self::NotFound,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_in_the_order_of_the_variants() {
        assert!(Fallback::ALL.iter().enumerate().all(|(index, (cause, ..))| *cause as usize == index));
        assert_eq!(Fallback::ALL.len(), Fallback::NotFound as usize + 1);
    }
}
