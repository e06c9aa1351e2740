//! Why a read failed.

use std::io;

use crate::oci::{Invalid, RemoteName, Repository};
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
    #[error("pullgate is offline, and does not hold this from {0}")]
    Offline(RemoteName),
    #[error("no endpoint could supply it: {0}")]
    Upstream(#[from] Failures),
    #[error("too many fetches are in progress; try again shortly")]
    Busy,
    #[error(transparent)]
    Storage(#[from] StorageError),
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
            _ => true,
        }
    }
}
