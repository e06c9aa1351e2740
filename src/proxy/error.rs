//! Why a read failed.

use std::io;

use crate::oci::{Invalid, RemoteName, Repository};
use crate::policy::{NotPermitted, Objection, Violation};
use crate::routing::Unroutable;
use crate::storage::StorageError;

use crate::upstream::Failures;

#[derive(Debug, thiserror::Error)]
pub enum PullError {
    #[error(transparent)]
    Name(#[from] Invalid),
    #[error(transparent)]
    Unroutable(#[from] Unroutable),
    #[error("{0}")]
    Unknown(String),
    #[error("nothing has been pushed to {0}")]
    UnknownRepository(Repository),
    #[error("{}", not_stored(.0))]
    Offline(RemoteName),
    #[error("no endpoint could supply it: {0}")]
    Upstream(Failures),
    #[error(transparent)]
    Denied(#[from] Box<Denial>),
    #[error(transparent)]
    Policy(#[from] Box<Violation>),
    #[error(transparent)]
    NotPermitted(#[from] NotPermitted),
    #[error("too many fetches are in progress; try again shortly")]
    Busy,
    #[error(transparent)]
    Storage(#[from] StorageError),
}

fn not_stored(name: &RemoteName) -> String {
    match name.is_private {
        true => format!(
            "this is not cached from {}, which is private: only a client's login can fetch it",
            name.public()
        ),
        false => format!("pullgate is offline, and does not hold this from {name}"),
    }
}

/// Why a client does not get a private repository. The client sees these messages.
#[derive(Debug, thiserror::Error)]
pub enum Denial {
    /// The client may yet send one.
    #[error("{0} needs a login")]
    Challenge(RemoteName),
    #[error(
        "{0} is private or does not exist, and no login for its registry was given; a pod needs an imagePullSecret"
    )]
    NoLogin(RemoteName),
    #[error("{} refused the login for {} ({reply}); check the pull secret", .name.registry, .name.repository)]
    Refused { name: RemoteName, reply: String },
    #[error("{} has refused too many logins of this user, so this one was not sent; try again later", .0.registry)]
    TooManyRefusals(RemoteName),
    #[error("the login cannot be checked with {} now, and has not worked here for {}", .name.registry, .name.repository)]
    Unchecked { name: RemoteName, cause: Box<PullError> },
    #[error(
        "{name} is private or does not exist, and pullgate does not send logins to its registry, so yours was not used"
    )]
    NotForwarded { name: RemoteName, cause: Unroutable },
}

/// Not as its source, which a chain of causes would print a second time.
impl From<Failures> for PullError {
    fn from(failures: Failures) -> Self {
        Self::Upstream(failures)
    }
}

impl From<Denial> for PullError {
    fn from(denial: Denial) -> Self {
        Self::Denied(Box::new(denial))
    }
}

impl From<io::Error> for PullError {
    fn from(error: io::Error) -> Self {
        Self::Storage(error.into())
    }
}

impl PullError {
    /// Whether the answer is that there is no such thing to be had, as opposed to there being no answer.
    pub fn is_absence(&self) -> bool {
        match self {
            Self::Upstream(failures) => !failures.is_outage(),
            Self::Busy | Self::Storage(_) => false,
            Self::Policy(violation) => !matches!(violation.objection, Objection::Unchecked(_)),
            _ => true,
        }
    }
}
