//! Caches between this node's disk and the upstream: the cluster's peers, or a bucket.
//!
//! A tier only ever helps. It has its own time limits, logs its own errors, and answers `None` to whatever it
//! cannot supply. What it gives for a name must be linked to that name, and is verified like any other bytes.

mod fallback;
#[cfg(test)]
pub mod in_memory;
mod list;
pub mod peer;
pub mod s3;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::Stream;

pub use self::fallback::{unless_outage, upstream_or};
pub use self::list::Tiers;
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName, Repository, Tag};
use crate::policy::TagHistory;
use crate::routing::Route;
use crate::storage::StorageError;
use crate::storage::disk::TagRecord;

/// When a tier is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    BeforeUpstream,
    /// The upstream has failed, or is slow to answer. The question may be cancelled at any point.
    InOutage,
    /// There is no upstream to ask, so the tier is waited for, and its failure is an error.
    NoUpstream,
}

#[async_trait]
pub trait CacheTier: Send + Sync {
    /// Begins to look for a blob on behalf of one download. `size` is what a manifest said.
    fn search(self: Arc<Self>, name: &RemoteName, digest: &Digest, size: Option<u64>) -> Box<dyn Search>;

    /// A manifest that has been checked against `digest`.
    async fn manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Option<(Manifest, TierSource)>;

    /// Where a tag points under the same rewrite. Before the upstream, an answer that was not confirmed within
    /// `--tag-ttl` is only a last resort. In an outage this is asked only if the tag is not cached here.
    async fn tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, TierSource)>;

    /// How much longer a tag check may take because this tier is asked first.
    fn check_delay(&self, _name: &RemoteName, _reference: &MutableRef) -> Duration {
        Duration::ZERO
    }

    /// A blob or manifest has been linked to `name`. A blob is in the store. Must not wait.
    fn note_content(&self, _name: &RemoteName, _content: Content<'_>, _source: Option<&Source>) {}

    /// The upstream has given or confirmed a tag, or (`None`) withdrawn it under `--strict-tags`. Must not wait.
    fn note_tag(
        &self,
        _name: &RemoteName,
        _reference: &MutableRef,
        _tag: Option<(&TagRecord, &Arc<Manifest>)>,
    ) {
    }

    /// Whether other nodes read this one's downloads through it, and so need the checksums of their pieces.
    fn relays_downloads(&self) -> bool {
        false
    }

    /// The tier as passive storage, if it is that. Peers are not: they fetch what they are asked for.
    fn shared_cache(&self) -> Option<&dyn SharedCache> {
        None
    }

    /// The tier as a way to share the policy's record, if it is one.
    fn shared_record(&self) -> Option<&dyn SharedRecord> {
        None
    }
}

/// What other nodes or replicas have recorded for the policy. Names are public ones.
#[async_trait]
pub trait SharedRecord: Send + Sync {
    async fn history(&self, name: &RemoteName, tag: &Tag) -> SharedHistory;

    /// Adds to what the others have. `has_rule` says that a rule depends on it.
    async fn share_history(
        &self,
        name: &RemoteName,
        tag: &Tag,
        history: &TagHistory,
        has_rule: bool,
    ) -> Sharing;

    /// Manifests that are said to name `part`, and to have been served.
    async fn parents(&self, name: &RemoteName, part: &Digest) -> Vec<Digest>;

    /// For a tier that cannot ask the others when it needs to know.
    async fn share_parent(&self, _name: &RemoteName, _parent: &Digest, _parts: &[Digest]) -> Sharing {
        Sharing::Done
    }
}

#[derive(Default)]
pub struct SharedHistory {
    pub history: TagHistory,
    /// False if someone who could know more did not answer.
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Done,
    /// The shared record is at its bound.
    Full,
    Failed,
}

/// A tier that stores what the nodes have fetched. It can be listed, and read without any upstream.
/// Its methods return `Err` only for [`When::NoUpstream`].
#[async_trait]
pub trait SharedCache: Send + Sync {
    async fn blob_size(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Result<Option<u64>, StorageError>;

    async fn stored_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Result<Option<(Manifest, TierSource)>, StorageError>;

    async fn stored_tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        when: When,
    ) -> Result<Option<TagRecord>, StorageError>;

    async fn stored_tags(&self, name: &RemoteName, when: When) -> Result<Vec<Tag>, StorageError>;

    /// Whether it has these bytes, but not for this name.
    async fn has_only_for_others(&self, name: &RemoteName, digest: &Digest) -> bool;

    /// Waits until it has all that it was told of. False if some could not be written.
    async fn flush(&self) -> bool;
}

/// Remembers what one download has tried, and so runs out of places in the end.
#[async_trait]
pub trait Search: Send + Sync {
    /// The blob from `offset` on. Called again if that supply has the wrong size or breaks off.
    async fn open(&mut self, offset: u64, when: When) -> Option<(Supply, TierSource)>;

    /// The download had the wrong digest. No place that contributed to it may be offered again.
    fn blame(&mut self);
}

pub struct Supply {
    /// Of the whole blob.
    pub size: Option<u64>,
    /// Fails rather than stalls.
    pub chunks: Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send + Sync>>,
}

pub struct Tagged {
    pub manifest: Arc<Manifest>,
    pub record: TagRecord,
    /// How long before the question the upstream confirmed it. `None` for a copy that may be stale.
    pub confirmed_ago: Option<Duration>,
}

#[derive(Clone, Copy)]
pub enum Content<'a> {
    Blob(&'a Digest),
    Manifest(&'a Arc<Manifest>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TierSource {
    /// For logs, such as `peer 10.0.0.7:5000`.
    pub label: Arc<str>,
    /// The [`Route::supplier`] that the bytes first came from, if known.
    pub supplier: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Upstream(Route),
    Tier(TierSource),
}

impl Source {
    pub fn route(&self) -> Option<&Route> {
        match self {
            Self::Upstream(route) => Some(route),
            Self::Tier(_) => None,
        }
    }

    pub fn supplier(&self) -> Option<String> {
        match self {
            Self::Upstream(route) => Some(route.supplier()),
            Self::Tier(place) => place.supplier.clone(),
        }
    }

    /// The endpoint or tier.
    pub fn label(&self) -> &str {
        match self {
            Self::Upstream(route) => route.endpoint.as_str(),
            Self::Tier(place) => &place.label,
        }
    }
}
