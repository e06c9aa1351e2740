//! A data directory that cannot be written to, such as one on read-only media. It is served as it is.

use std::io::{self, ErrorKind};

use dashmap::DashMap;

use super::records::Stamp;
use super::{OpenError, Store};
use crate::oci::Digest;

pub struct ReadOnly {
    /// The error number that a write got.
    cause: i32,
    /// What hashing found, in place of a new record: a sound file's stamp, or `None` for a damaged one.
    /// Copying a directory changes its files' times, and each would otherwise be hashed at every read.
    pub checked: DashMap<Digest, Option<Stamp>>,
}

impl ReadOnly {
    /// `None` unless the error says that writing is not allowed.
    pub fn because_of(error: &io::Error) -> Option<Self> {
        let is_refusal = matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied);
        Some(Self { cause: error.raw_os_error().filter(|_| is_refusal)?, checked: DashMap::new() })
    }
}

impl Store {
    /// Does not wait for the disk.
    pub fn is_read_only(&self) -> bool {
        self.read_only.is_some()
    }

    /// For a server or command that has to write. The error says how to make that possible.
    pub fn require_writable(&self) -> Result<(), OpenError> {
        self.check_writable().map_err(|error| OpenError::Unusable { path: self.directory().into(), error })
    }

    pub(super) fn check_writable(&self) -> io::Result<()> {
        self.read_only.as_ref().map_or(Ok(()), |it| Err(io::Error::from_raw_os_error(it.cause)))
    }
}
