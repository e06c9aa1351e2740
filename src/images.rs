//! Whole images: fetching, listing and removing them, and carrying them in archives.
//! `docs/air-gap.md` gives the commands and formats.
//!
//! Everything here blocks. It runs on a command's own thread, in the process that has the store.

mod archive;
mod blobs;
mod catalog;
mod content;
mod copy;
mod engine;
mod export;
mod extract;
mod fetch;
mod gather;
mod hashed;
mod import;
mod inspect;
mod inventory;
mod list;
mod named;
mod overview;
mod parts;
mod patience;
mod prune;
mod prune_cache;
mod pushed;
mod query;
mod remove;
mod report;
mod selection;
mod signing;
mod source;
mod tree;
mod workspace;

use std::io;
use std::sync::Arc;
use std::time::Duration;

#[cfg(any(test, fuzzing))]
pub use self::archive::{name_for, oci_layout::entries as layout_entries, read as read_archive};
use self::blobs::Places;
pub use self::catalog::{ListedImage, Miss};
pub use self::copy::{Copy, Destination};
pub use self::engine::DockerEngine;
pub use self::export::Export;
pub use self::extract::extract;
pub use self::fetch::ImageRequest;
pub use self::import::Import;
pub use self::inspect::{Inspection, inspect};
pub use self::inventory::Inventory;
pub use self::list::{ImageList, Lookup, Resolved, is_lock, parse_list};
pub use self::named::{NamedImage, Platforms};
pub use self::overview::{Kind, Overview, RepositoryName, SpaceUse, TagDetails};
pub use self::parts::{Collected, Output};
use self::patience::Patience;
pub use self::pushed::{PushedImage, PushedName, sharing_interval};
pub use self::query::{Queried, Query};
pub use self::report::{CommandReport, Notice, Savings};
pub use self::selection::Selection;
pub use self::signing::{Signing, SigningKey, verifying_key};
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
    /// For how long a push may pause.
    pub gc_grace: Duration,
    /// Fails once nobody is listening, which is the sign to stop.
    pub notify: &'a (dyn Fn(Notice) -> io::Result<()> + Sync),
    patience: Patience,
    places: Places,
}

impl<'a> CommandContext<'a> {
    pub fn new(
        store: &'a Arc<Store>,
        reader: &'a Arc<Reader>,
        runtime: &'a tokio::runtime::Handle,
        cache_size: u64,
        notify: &'a (dyn Fn(Notice) -> io::Result<()> + Sync),
    ) -> Self {
        Self {
            store,
            reader,
            runtime,
            cache_size,
            gc_grace: Duration::MAX,
            notify,
            patience: Patience::default(),
            places: Places::default(),
        }
    }

    pub fn with_gc_grace(self, gc_grace: Duration) -> Self {
        Self { gc_grace, ..self }
    }

    fn warn(&self, message: impl std::fmt::Display) {
        let _ = (self.notify)(Notice::Warning(message.to_string()));
    }
}

/// Why whoever sends an archive could not send the rest.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub String);
