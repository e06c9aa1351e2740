//! Whole images: fetching, listing and removing them, and carrying them in archives.
//! `docs/air-gap.md` gives the commands and formats.
//!
//! Everything here blocks. It runs on a command's own thread, in the process that has the store.

mod archive;
mod catalog;
mod content;
mod export;
mod fetch;
mod gather;
mod import;
mod inventory;
mod list;
mod parts;
mod remove;
mod report;
mod source;
mod tap;
mod tree;
mod workspace;

use std::io;
use std::sync::Arc;

#[cfg(any(test, fuzzing))]
pub use self::archive::{name_for, oci_layout::entries as layout_entries, read as read_archive};
pub use self::catalog::{ListedImage, Miss};
pub use self::export::{Export, Selection};
pub use self::gather::{ImageRequest, Platforms};
pub use self::import::Import;
pub use self::inventory::Inventory;
pub use self::list::parse_list;
pub use self::parts::Output;
pub use self::report::{CommandReport, Notice, Savings};
pub use self::source::ImportSource;
use crate::registry::Reader;
use crate::storage::disk::Store;

/// One command's view of the process that runs it.
pub struct CommandContext<'a> {
    pub store: &'a Arc<Store>,
    pub reader: &'a Arc<Reader>,
    pub runtime: &'a tokio::runtime::Handle,
    /// What a warmed set must fit in.
    pub cache_size: u64,
    /// Fails once nobody is listening, which is the sign to stop.
    pub notify: &'a (dyn Fn(Notice) -> io::Result<()> + Sync),
}

impl CommandContext<'_> {
    fn warn(&self, message: impl std::fmt::Display) {
        let _ = (self.notify)(Notice::Warning(message.to_string()));
    }
}

/// Why whoever sends an archive could not send the rest.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);
