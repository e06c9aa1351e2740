//! Hands askers on to nodes that asked before, so that no link carries more than a few copies.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::tiers::peer::BlobKey;
use crate::util::memo::Memo;

/// Each level adds a hop's delay, and each follower a copy: a thousand nodes are six levels.
const FOLLOWERS: u32 = 3;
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
}

struct RelayTree {
    /// This node, and then the askers in order of arrival. Each follows an earlier one.
    nodes: Vec<RelayNode>,
    last_asked: Instant,
}

#[derive(Default)]
struct RelayNode {
    address: Option<SocketAddr>,
    parent: usize,
    followers: u32,
    has_failed: bool,
}

impl Default for RelayTree {
    fn default() -> Self {
        Self { nodes: vec![RelayNode::default()], last_asked: Instant::now() }
    }
}

impl RelayTree {
    fn place(&mut self, asker: &Asker<'_>, is_up: impl Fn(SocketAddr) -> bool) -> Option<SocketAddr> {
        self.last_asked = Instant::now();
        for &failed in asker.failed_by {
            self.detach(failed);
        }
        let known = self.detach(asker.address);
        let is_usable = |node: &RelayNode| !node.has_failed && node.address.is_none_or(&is_up);
        let earlier = self.nodes[..known.unwrap_or(self.nodes.len())].iter().enumerate();
        // The first with room, or else the least busy.
        let least_busy = earlier
            .filter(|(_, node)| is_usable(node))
            .min_by_key(|(_, node)| node.followers.max(FOLLOWERS - 1));
        let parent = least_busy.map_or(0, |(index, _)| index);
        self.nodes[parent].followers += 1;
        match known {
            Some(index) => (self.nodes[index].parent, self.nodes[index].has_failed) = (parent, false),
            None if asker.is_member => {
                self.nodes.push(RelayNode { address: Some(asker.address), parent, ..RelayNode::default() })
            }
            None => {}
        }
        self.nodes[parent].address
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
        tree.place(&Asker { address: node(number), is_member: true, failed_by }, |_| true)
    }

    #[test]
    fn a_thousand_nodes_are_six_levels_of_three_followers() {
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
        ) {
            let mut tree = RelayTree::default();
            for (number, failed) in asks {
                let failed: Vec<_> = failed.into_iter().map(node).collect();
                let parent = ask(&mut tree, number, &failed);
                prop_assert!(parent.is_none_or(|parent| !failed.contains(&parent)));
                prop_assert!(tree.nodes.iter().enumerate().skip(1).all(|(index, node)| node.parent < index));
            }
        }
    }
}
