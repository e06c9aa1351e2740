//! Where bytes are stored: the data directory, and the S3 bucket that replicas share. It has no notion of a request.

pub mod disk;
pub mod pushed;
pub mod s3;

use std::io;

use crate::oci::{Host, RemoteName};

/// Why content could not be read from where it is stored.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("cannot read the store: {0}")]
    Disk(#[from] io::Error),
    /// Storage on the network did not answer, or cannot be used.
    #[error("{0}")]
    Unavailable(String),
    /// It answered, and its copy is damaged or gone.
    #[error("{0}")]
    Lost(String),
}

/// What the disk links hosted content to when it only caches it. No client can ask for this name.
pub fn hosted_name() -> RemoteName {
    RemoteName::new(Host::unnameable(), "kept".parse().expect("the name is valid"))
}
