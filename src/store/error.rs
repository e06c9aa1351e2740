//! Why content could not be read from where it is stored.

use std::io;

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
