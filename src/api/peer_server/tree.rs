//! Hands askers on to nodes that asked before.
//!
//! In a chain each node sends only what it receives, so all finish at the speed of one link. But each node adds one
//! piece's time, so a chain has at most half as many nodes as the blob has pieces. Further nodes start branches.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::storage::disk::piece_size;
use crate::tiers::peer::BlobKey;
use crate::tiers::peer::wire::Move;
use crate::util::memo::Memo;

/// Where a node must feed several. In a full tree, a thousand nodes are then six levels.
const FOLLOWERS: u32 = 3;
/// A blob with too few pieces for the shortest gets a full tree. A heartbeat names every node of a chain.
const CHAIN_LENGTH: std::ops::RangeInclusive<u64> = 8..=1024;
/// A rollout that has been quiet for this long is over.
const LIFETIME: Duration = Duration::from_secs(300);
const MAX_TREES: usize = 256;

pub struct Trees(Cache<BlobKey, Arc<Mutex<RelayTree>>>);

impl Default for Trees {
    fn default() -> Self {
        Self(Cache::new(MAX_TREES))
    }
}

pub struct Asker<'a> {
    pub address: SocketAddr,
    /// Whether others may be sent to it.
    pub is_member: bool,
    pub failed_by: &'a [SocketAddr],
    /// Of the blob.
    pub size: Option<u64>,
}

fn chain_length(size: Option<u64>) -> u64 {
    let length = size.map_or(0, |size| size / piece_size(size) / 2);
    if length < *CHAIN_LENGTH.start() { 0 } else { length.min(*CHAIN_LENGTH.end()) }
}

impl Trees {
    /// The node that the asker is to follow, or `None` for this one.
    pub fn place(
        &self,
        key: &BlobKey,
        asker: &Asker<'_>,
        is_up: impl Fn(SocketAddr) -> bool,
    ) -> Option<SocketAddr> {
        let tree = self.0.get_or_make(key, Arc::default);
        let mut tree = tree.lock();
        if tree.last_asked.elapsed() > LIFETIME {
            *tree = RelayTree::default();
        }
        tree.place(asker, is_up)
    }

    /// For a node that has fallen behind the one that it follows. `me` stands for the root.
    pub fn move_slow(
        &self,
        key: &BlobKey,
        slow: SocketAddr,
        me: SocketAddr,
        is_up: impl Fn(SocketAddr) -> bool,
    ) -> Move {
        self.0.get(key).and_then(|tree| tree.lock().move_slow(slow, me, is_up)).unwrap_or_default()
    }
}

struct RelayTree {
    /// This node, and then the askers in order of arrival. Each follows an earlier one.
    nodes: Vec<RelayNode>,
    last_asked: Instant,
    size: Option<u64>,
}

#[derive(Default)]
struct RelayNode {
    address: Option<SocketAddr>,
    parent: usize,
    depth: u64,
    followers: u32,
    /// It gets no more followers, and takes no place at its parent.
    has_failed: bool,
    has_had_slow_follower: bool,
}

impl Default for RelayTree {
    fn default() -> Self {
        Self { nodes: vec![RelayNode::default()], last_asked: Instant::now(), size: None }
    }
}

impl RelayTree {
    fn place(&mut self, asker: &Asker<'_>, is_up: impl Fn(SocketAddr) -> bool) -> Option<SocketAddr> {
        (self.last_asked, self.size) = (Instant::now(), asker.size.or(self.size));
        for &failed in asker.failed_by {
            self.detach(failed);
        }
        let known = self.detach(asker.address);
        let is_usable = |node: &RelayNode| !node.has_failed && node.address.is_none_or(&is_up);
        let earlier = self.nodes[..known.unwrap_or(self.nodes.len())].iter().enumerate();
        // The end of a chain, or else the first with room, or else the least busy.
        let ends_chain = |node: &RelayNode| node.followers == 0 && node.depth < chain_length(self.size);
        let best = earlier
            .filter(|(_, node)| is_usable(node))
            .min_by_key(|(_, node)| if ends_chain(node) { 0 } else { node.followers.max(FOLLOWERS - 1) });
        let parent = best.map_or(0, |(index, _)| index);
        self.nodes[parent].followers += 1;
        let placed = RelayNode {
            address: Some(asker.address),
            parent,
            depth: self.nodes[parent].depth + 1,
            ..RelayNode::default()
        };
        match known {
            Some(index) => self.nodes[index] = RelayNode { followers: self.nodes[index].followers, ..placed },
            None if asker.is_member => self.nodes.push(placed),
            None => {}
        }
        self.nodes[parent].address
    }

    /// The first slow follower of a node is taken to have a slow link, and the second to show that the node has.
    fn move_slow(
        &mut self,
        slow: SocketAddr,
        me: SocketAddr,
        is_up: impl Fn(SocketAddr) -> bool,
    ) -> Option<Move> {
        let index = self.nodes.iter().position(|node| node.address == Some(slow) && !node.has_failed)?;
        let parent = self.nodes[index].parent;
        if std::mem::replace(&mut self.nodes[parent].has_had_slow_follower, true) {
            let asker = Asker {
                address: slow,
                is_member: true,
                failed_by: &[self.nodes[parent].address?],
                size: None,
            };
            return Some(Move { to: Some(self.place(&asker, is_up).unwrap_or(me)), is_leaf: false });
        }
        self.detach(slow);
        // The last node's link is idle. Nobody follows a leaf, so this closes no circle.
        let later = self.nodes[index..].iter().rev().filter(|node| !node.has_failed);
        Some(Move { to: later.filter_map(|node| node.address).find(|&it| is_up(it)), is_leaf: true })
    }

    /// Frees a node's place at its parent, and sends it no more followers.
    fn detach(&mut self, address: SocketAddr) -> Option<usize> {
        let index = self.nodes.iter().position(|node| node.address == Some(address))?;
        if !std::mem::replace(&mut self.nodes[index].has_failed, true) {
            let parent = self.nodes[index].parent;
            self.nodes[parent].followers -= 1;
        }
        Some(index)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn node(number: u16) -> SocketAddr {
        ([10, 0, 0, 1], number).into()
    }

    fn ask(tree: &mut RelayTree, number: u16, failed_by: &[SocketAddr]) -> Option<SocketAddr> {
        tree.place(&Asker { address: node(number), is_member: true, failed_by, size: None }, |_| true)
    }

    fn rollout(size: u64, nodes: u16) -> RelayTree {
        let mut tree = RelayTree { size: Some(size), ..RelayTree::default() };
        (1..nodes).for_each(|number| _ = ask(&mut tree, number, &[]));
        tree
    }

    #[test]
    fn a_chain_is_as_long_as_the_pieces_allow_and_no_node_feeds_more_than_three() {
        for (size, nodes, followers, depth) in
            [(1 << 30, 1000, 1, 999), (4 << 20, 64, 2, 32), (4 << 20, 1000, 3, 32)]
        {
            let tree = rollout(size, nodes);
            assert_eq!(tree.nodes.iter().map(|node| node.followers).max(), Some(followers));
            assert_eq!(tree.nodes.iter().map(|node| node.depth).max(), Some(depth));
        }
    }

    #[test]
    fn a_slow_node_goes_to_the_end_and_a_node_that_slows_two_in_a_row_is_passed_over() {
        let mut tree = rollout(1 << 30, 7);
        let report = |tree: &mut RelayTree, number| tree.move_slow(node(number), node(0), |_| true);
        assert_eq!(report(&mut tree, 3), Some(Move { to: Some(node(6)), is_leaf: true }));
        assert_eq!(ask(&mut tree, 4, &[node(3)]), Some(node(2)));
        assert_eq!(report(&mut tree, 4), Some(Move { to: Some(node(1)), is_leaf: false }));
        assert_eq!(ask(&mut tree, 7, &[]), Some(node(6)));
        // Where the upstream is faster than the nodes' links, whoever follows the owner seems slow.
        let mut tree = rollout(1 << 30, 4);
        assert!(report(&mut tree, 1).unwrap().is_leaf && ask(&mut tree, 2, &[node(1)]).is_none());
        assert_eq!(report(&mut tree, 2), None);
    }

    #[test]
    fn for_a_small_blob_a_thousand_nodes_are_six_levels_of_three_followers() {
        let mut tree = RelayTree::default();
        (1..1000).for_each(|number| _ = ask(&mut tree, number, &[]));
        let above = |&index: &usize| (index > 0).then(|| tree.nodes[index].parent);
        assert_eq!(std::iter::successors(Some(999), above).count() - 1, 6);
        assert_eq!(tree.nodes.iter().map(|node| node.followers).max(), Some(3));
    }

    #[test]
    fn an_orphan_takes_the_place_of_its_parent() {
        let mut tree = RelayTree::default();
        let parents: Vec<_> = (1..=5).map(|number| ask(&mut tree, number, &[])).collect();
        assert_eq!(parents, [None, None, None, Some(node(1)), Some(node(1))]);
        assert_eq!(ask(&mut tree, 4, &[node(1)]), None);
        assert_eq!(ask(&mut tree, 5, &[node(1)]), Some(node(2)));
    }

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn whatever_fails_a_node_follows_an_earlier_one_that_has_not_failed_it(
            asks in prop::collection::vec((1..12_u16, prop::collection::vec(1..12_u16, 0..3)), 0..60),
            size in prop::option::of(0..4_u64 << 20),
        ) {
            let mut tree = RelayTree { size, ..RelayTree::default() };
            for (number, failed) in asks {
                let failed: Vec<_> = failed.into_iter().map(node).collect();
                let parent = ask(&mut tree, number, &failed);
                prop_assert!(parent.is_none_or(|parent| !failed.contains(&parent)));
                prop_assert!(tree.nodes.iter().enumerate().skip(1).all(|(index, node)| node.parent < index));
            }
        }
    }
}
