//! Who is in the cluster, who is answering, and how they rank for a piece of content.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::oci::MutableRef;
use crate::oci::{Algorithm, Digest, RemoteName};

use crate::telemetry::metrics::{METRICS, level};

/// What nodes are ranked for. Releases share a cluster during an upgrade, so ranks must never change.
pub struct RankKey(String);

impl RankKey {
    pub fn content(digest: &Digest) -> Self {
        Self(digest.to_string())
    }

    pub fn mutable_ref(name: &RemoteName, mutable_ref: &MutableRef) -> Self {
        Self(match mutable_ref {
            MutableRef::Tag(tag) => format!("{name}:{tag}"),
            MutableRef::Referrers(subject) => format!("{name}@{subject}"),
        })
    }

    /// Rendezvous hashing: a node's score does not depend on who else is there.
    fn score(&self, node: SocketAddr) -> Digest {
        Digest::of(Algorithm::Sha256, format!("{} {node}", self.0).as_bytes())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Up,
    /// Left alone, but for a ping once this time has come.
    Down(Instant),
}

impl Standing {
    fn is_due(self) -> bool {
        matches!(self, Self::Down(due) if due <= Instant::now())
    }
}

pub struct Members {
    pub me: SocketAddr,
    others: Mutex<BTreeMap<SocketAddr, Standing>>,
}

impl Members {
    pub fn new(me: SocketAddr) -> Self {
        Self { me, others: Mutex::default() }
    }

    pub fn replace(&self, mut listed: BTreeSet<SocketAddr>) {
        listed.remove(&self.me);
        self.change(|others| {
            if !others.keys().eq(&listed) {
                tracing::info!(peers = listed.len(), advertised = %self.me, "the list of peers has changed");
                let standing = |peer| (peer, others.get(&peer).copied().unwrap_or(Standing::Up));
                *others = listed.into_iter().map(standing).collect();
            }
        });
    }

    pub fn contains(&self, peer: SocketAddr) -> bool {
        self.others.lock().contains_key(&peer)
    }

    pub fn listed(&self) -> Vec<SocketAddr> {
        self.those(|_| true)
    }

    /// Each with whether it is up. Those that are down come first.
    pub fn standings(&self) -> Vec<(SocketAddr, bool)> {
        let mut all: Vec<_> =
            self.others.lock().iter().map(|(peer, it)| (*peer, *it == Standing::Up)).collect();
        all.sort_by_key(|(_, is_up)| *is_up);
        all
    }

    pub fn is_up(&self, peer: SocketAddr) -> bool {
        self.others.lock().get(&peer) == Some(&Standing::Up)
    }

    pub fn outranks(&self, other: SocketAddr, subject: &RankKey) -> bool {
        subject.score(self.me) > subject.score(other)
    }

    /// The other nodes that are up, best first.
    pub fn up(&self, subject: &RankKey) -> Vec<SocketAddr> {
        self.ranked(subject, |standing| standing == Standing::Up)
    }

    /// Those of them that may be asked to fetch. None, if this node is the owner.
    pub fn above(&self, subject: &RankKey) -> Vec<SocketAddr> {
        let mut up = self.up(subject);
        up.truncate(up.partition_point(|&peer| !self.outranks(peer, subject)));
        up
    }

    /// Those too that are down and may be back by now, last.
    pub fn everyone(&self, subject: &RankKey) -> Vec<SocketAddr> {
        [self.up(subject), self.ranked(subject, Standing::is_due)].concat()
    }

    fn ranked(&self, subject: &RankKey, is_wanted: impl Fn(Standing) -> bool) -> Vec<SocketAddr> {
        let mut peers = self.those(is_wanted);
        peers.sort_by_cached_key(|&peer| Reverse(subject.score(peer)));
        peers
    }

    pub fn due_for_ping(&self) -> Vec<SocketAddr> {
        self.those(Standing::is_due)
    }

    fn those(&self, is_wanted: impl Fn(Standing) -> bool) -> Vec<SocketAddr> {
        self.others
            .lock()
            .iter()
            .filter(|(_, standing)| is_wanted(**standing))
            .map(|(peer, _)| *peer)
            .collect()
    }

    /// Stops using a peer until it answers a ping, and for at least `time`.
    pub fn mark_down(&self, peer: SocketAddr, time: Duration, why: impl Display) {
        let due = Instant::now() + time;
        self.change(|others| match others.get_mut(&peer) {
            Some(Standing::Down(earlier)) => *earlier = due.max(*earlier),
            Some(standing) => {
                *standing = Standing::Down(due);
                tracing::warn!(%peer, error = %why, "peer is down");
            }
            None => {}
        });
    }

    pub fn mark_all_down(&self) {
        let now = Instant::now();
        self.change(|others| {
            others.values_mut().filter(|it| **it == Standing::Up).for_each(|it| *it = Standing::Down(now));
        });
    }

    pub fn mark_up(&self, peer: SocketAddr) {
        self.change(|others| {
            if let Some(standing) = others.get_mut(&peer).filter(|standing| standing.is_due()) {
                *standing = Standing::Up;
                tracing::info!(%peer, "peer is back in use");
            }
        });
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeMap<SocketAddr, Standing>)) {
        let mut others = self.others.lock();
        edit(&mut others);
        let up = others.values().filter(|standing| **standing == Standing::Up).count();
        for (state, count) in [("up", up), ("down", others.len() - up)] {
            METRICS.peers.get_or_create(&[("state", state)]).set(level(count as u64));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(number: u8) -> SocketAddr {
        ([10, 0, 0, number], 5000).into()
    }

    fn view(me: u8, listed: impl IntoIterator<Item = u8>) -> Members {
        let members = Members::new(node(me));
        members.replace(listed.into_iter().map(node).collect());
        members
    }

    fn owner(members: &Members, subject: &RankKey) -> SocketAddr {
        members.above(subject).first().copied().unwrap_or(members.me)
    }

    #[test]
    fn nodes_agree_on_owners_which_spread_evenly_and_move_only_from_a_node_that_left() {
        let (mut owned, smaller) = (BTreeMap::<_, usize>::new(), view(1, 1..8));
        let views: Vec<_> = (1..=8).map(|me| view(me, 1..=8)).collect();
        for number in 0..800 {
            let subject = RankKey(format!("blob {number}"));
            let agreed = owner(&views[0], &subject);
            assert!(views.iter().all(|view| owner(view, &subject) == agreed));
            assert!(agreed == node(8) || owner(&smaller, &subject) == agreed);
            *owned.entry(agreed).or_default() += 1;
        }
        assert!(owned.len() == 8 && owned.values().all(|count| (70..130).contains(count)), "{owned:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_ping_does_not_end_a_ban_early() {
        let members = view(1, 1..=2);
        members.mark_down(node(2), Duration::from_secs(60), "wrong bytes");
        members.mark_down(node(2), Duration::ZERO, "refused");
        members.mark_up(node(2));
        assert!(!members.is_up(node(2)) && members.due_for_ping().is_empty());
        assert!(members.everyone(&RankKey("blob".into())).is_empty());
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!(members.due_for_ping(), [node(2)]);
        members.mark_up(node(2));
        assert!(members.is_up(node(2)));
    }
}
