//! Sharing with the other nodes of a cluster, so that together they fetch everything once.
//!
//! Every blob, manifest and tag ranks the nodes, and the first is its owner. A node asks only those
//! that outrank it to fetch, so requests cannot go in circles however views of the cluster differ.

mod appointments;
mod documents;
mod examine;
mod feed;
mod identity;
mod link;
pub mod members;
mod policy_record;
mod removal;
mod search;
mod watch;
pub mod wire;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use dashmap::DashSet;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use self::appointments::Appointments;
pub use self::examine::examine;
pub use self::identity::PeerIdentity;
use self::members::{Members, RankKey};
use self::wire::Answer;
#[cfg(any(test, fuzzing))]
pub use self::wire::check_decoding;
use crate::config::{PeerFlags, Watched};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName, Repository};

use crate::tiers::{CacheTier, Search, SharedRecord, Tagged, TierSource, When};
use crate::util::task::Tasks;

/// A peer that has nothing to send says so this often.
pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A peer that sends no whole frame for this long is dead, frozen, cut off or too slow.
pub const SILENCE: Duration = Duration::from_secs(2);
/// One for each download that can be running.
const MAX_IDLE_ENTRIES: usize = 1024;
/// How many peers are asked something at once.
const WAVE: usize = 16;

pub type BlobKey = (RemoteName, Digest);

#[derive(Clone)]
pub enum Idle {
    /// The nodes between this one and the upstream.
    WaitingOn(Vec<SocketAddr>),
    Checking(u64),
}

pub struct Peers {
    pub members: Members,
    pub appointments: Appointments,
    pub identity: Arc<Watched<PeerIdentity>>,
    /// The downloads that this node is too slow to relay.
    pub leaves: DashSet<BlobKey>,
    /// Why each idle download is so, and when that was heard.
    idle: Cache<BlobKey, (Instant, Idle)>,
    /// How long an upstream may make no progress.
    upstream_timeout: Duration,
    tasks: Tasks,
}

impl Peers {
    /// Starts to follow the membership. `listening` is the server's first address.
    pub async fn start(
        flags: &PeerFlags,
        identity: Arc<Watched<PeerIdentity>>,
        listening: SocketAddr,
        upstream_timeout: Duration,
        tasks: &Tasks,
    ) -> Result<Arc<Self>> {
        let mut roster = watch::Roster::new(flags, listening.port());
        let me = roster.own_address(flags, listening).await?;
        let idle = Cache::new(MAX_IDLE_ENTRIES);
        let peers = Arc::new(Self {
            members: Members::new(me),
            appointments: Appointments::default(),
            identity,
            leaves: DashSet::new(),
            idle,
            upstream_timeout,
            tasks: tasks.clone(),
        });
        roster.begin(&peers.members).await;
        tasks.spawn("peer discovery", roster.follow(peers.clone()));
        tasks.spawn("peer recovery", peers.clone().revive_for_ever());
        Ok(peers)
    }

    /// How long a live peer may take to begin an answer before another way is tried too.
    fn time_limit(&self) -> Duration {
        self.upstream_timeout / 2
    }

    /// What this node's own download of the blob has lately heard from the peer that it waits for.
    pub fn heard_of(&self, blob: &BlobKey) -> Option<Idle> {
        self.idle.get(blob).filter(|(when, _)| when.elapsed() < 3 * HEARTBEAT).map(|(_, idle)| idle)
    }

    /// Passes that on.
    pub fn heartbeat(&self, blob: Option<&BlobKey>) -> Answer {
        match blob.and_then(|key| self.heard_of(key)) {
            Some(Idle::Checking(bytes)) => Answer::Checking(bytes),
            Some(Idle::WaitingOn(chain)) => Answer::Waiting([vec![self.members.me], chain].concat()),
            None => Answer::Waiting(vec![self.members.me]),
        }
    }
}

#[async_trait]
impl CacheTier for Peers {
    fn search(self: Arc<Self>, name: &RemoteName, digest: &Digest, size: Option<u64>) -> Box<dyn Search> {
        Box::new(search::BlobSearch::new(self, (name.clone(), digest.clone()), size))
    }

    async fn manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Option<(Manifest, TierSource)> {
        self.find_manifest(name, digest, when).await
    }

    async fn tag(
        &self,
        name: &RemoteName,
        mutable_ref: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, TierSource)> {
        self.find_tag(name, mutable_ref, rewritten, when).await
    }

    fn check_delay(&self, name: &RemoteName, mutable_ref: &MutableRef) -> Duration {
        if name.is_private || self.members.above(&RankKey::mutable_ref(name, mutable_ref)).is_empty() {
            Duration::ZERO
        } else {
            SILENCE
        }
    }

    fn relays_downloads(&self) -> bool {
        true
    }

    fn shared_record(&self) -> Option<&dyn SharedRecord> {
        Some(self)
    }
}

fn source_of(peer: SocketAddr, supplier: Option<String>) -> TierSource {
    TierSource { label: format!("peer {peer}").into(), supplier }
}
