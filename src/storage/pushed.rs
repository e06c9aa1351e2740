//! A pushed repository as listing and pruning see it, on a disk or in a bucket. Times are in milliseconds since 1970.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::oci::{Digest, Tag};

/// How long a replica's word lasts that a pull is under way. Part of the bucket's format.
pub const PULL_LEASE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub struct RepositoryContents {
    pub manifests: BTreeMap<Digest, ManifestEntry>,
    pub tags: BTreeMap<Tag, Digest>,
    /// With when each was last uploaded or asked about.
    pub blobs: BTreeMap<Digest, u64>,
    /// The tags that cannot be read, and so might point anywhere.
    pub damaged_tags: Vec<Tag>,
}

#[derive(Clone, Debug, Default)]
pub struct ManifestEntry {
    /// Its blobs and child manifests. `None` if it is damaged.
    pub parts: Option<Arc<[Digest]>>,
    pub subject: Option<Digest>,
    pub pushed: u64,
    /// Its last push was to a tag.
    pub was_tagged: bool,
    /// When it was last pushed, pulled, or left by a tag. `None` if a release that did not record this stored it.
    pub used: Option<u64>,
    /// Only where replicas share it. A single server has its record of pulls.
    pub pulled: Option<u64>,
    /// Until then, a pull of it is under way on some replica.
    pub leased_until: u64,
}

impl RepositoryContents {
    pub fn apply(&mut self, deletion: &Deletion) {
        deletion.tags.iter().for_each(|it| _ = self.tags.remove(it));
        self.damaged_tags.retain(|it| !deletion.tags.contains(it));
        deletion.manifests.iter().for_each(|it| _ = self.manifests.remove(it));
        deletion.blobs.iter().for_each(|it| _ = self.blobs.remove(it));
    }

    pub fn is_damaged(&self) -> bool {
        !self.damaged_tags.is_empty() || self.manifests.values().any(|it| it.parts.is_none())
    }
}

/// What to take out of a repository, in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Deletion {
    /// Including those of the manifests.
    pub tags: Vec<Tag>,
    pub manifests: Vec<Digest>,
    pub blobs: Vec<Digest>,
    /// Nothing is left, and the name means the upstream's repository again.
    pub ends_repository: bool,
}

impl Deletion {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn content(&self) -> impl Iterator<Item = &Digest> {
        self.manifests.iter().chain(&self.blobs)
    }
}

/// Decides on the repository as it is at the moment of the deletion. It may be asked more than once.
pub type Decide = Arc<dyn Fn(&RepositoryContents) -> Deletion + Send + Sync>;

/// What a server has seen of a manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// It has no time of last use, so that starts now.
    Unknown,
    /// At this time. Shared storage need not record it if its time is within the duration.
    Pulled(u64, Duration),
    BeingPulled,
}

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Freed {
    pub now: u64,
    /// Left to garbage collection, for the sake of an upload.
    pub later: u64,
}
