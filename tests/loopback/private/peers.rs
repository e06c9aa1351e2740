//! A private image in a cluster. The owner of a blob may have no login for it.

use testkit::cluster::{Addresses, ranks};
use testkit::{Image, MIB, Pullgate};

use super::support::*;
use crate::site::{in_parallel, pullgate};

/// Node 0 owns the image's one layer.
struct Cluster {
    nodes: Vec<Pullgate>,
    registry: Registry,
    _addresses: Addresses,
}

impl Cluster {
    fn start(size: u8) -> Self {
        let registry = Registry::serving(Scheme::Token, Image::seeded("classified", &[2 * MIB]));
        let addresses = Addresses::reserve(size);
        let start = |index: usize| {
            let launch = registry.listed_by(pullgate()).listen([addresses.all[index]]).peers(&addresses.all);
            launch.arg("--forward-credentials").args(LONG_TTL).start()
        };
        let nodes = ranks(&addresses.all, &registry.image.layers[0].digest).into_iter().map(start).collect();
        Self { nodes, registry, _addresses: addresses }
    }

    fn copies(&self) -> usize {
        self.registry.server.count(&self.registry.image.layers[0])
    }

    fn begin_layer(&self, node: usize) -> testkit::client::Download {
        let repo = self.registry.repo_as(&self.nodes[node], ALICE, SECRET);
        repo.pull_manifest("v1", &self.registry.image.manifest);
        repo.blob_call("GET", &self.registry.image.layers[0]).open().read_to(MIB)
    }
}

#[test]
fn the_cluster_downloads_it_once_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let cluster = Cluster::start(3);
        order.into_iter().for_each(|node| cluster.registry.pull_as_alice(&cluster.nodes[node]));
        assert_eq!(cluster.copies(), 1, "{order:?}");
    }
}

#[test]
fn nodes_that_pull_at_once_share_one_download_with_or_without_the_owner() {
    for first in [0, 1] {
        let cluster = Cluster::start(6);
        in_parallel(6 - first, |node| cluster.registry.pull_as_alice(&cluster.nodes[first + node]));
        assert_eq!(cluster.copies(), 1);
        assert_eq!(cluster.nodes[0].has_cached(&cluster.registry.image.layers[0]), first == 0);
    }
}

#[test]
fn when_the_appointed_node_dies_one_other_takes_over() {
    let mut cluster = Cluster::start(4);
    let layer = cluster.registry.image.layers[0].clone();
    cluster.registry.server.once(&layer, |_, reply| reply.stall_at(MIB));
    let mut downloads = [3, 2, 0, 1].map(|node| cluster.begin_layer(node)).into_iter();
    assert_eq!(cluster.copies(), 1);
    cluster.nodes[3].kill();
    downloads.next();
    downloads.for_each(|download| drop(download.finish().delivers(&layer)));
    assert!(cluster.copies() <= 3, "{} copies", cluster.copies());
}

#[test]
fn each_node_checks_its_own_clients_and_peers_cover_an_outage() {
    let cluster = Cluster::start(3);
    let (registry, nodes) = (&cluster.registry, &cluster.nodes);
    registry.pull_as_alice(&nodes[1]);
    registry.repo_as(&nodes[2], ALICE, SECRET).get("tags/list").has_status(200);
    for login in [None, Some(BOB)] {
        registry.assert_gets_nothing(&registry.repo_as(&nodes[0], login, SECRET));
    }
    registry.server.stop();
    registry.repo_as(&nodes[2], ALICE, SECRET).pull("v1", &registry.image);
    registry.repo_as(&nodes[0], ALICE, SECRET).manifest("v1").has_status(503);
    registry.repo(nodes[0].client(), SECRET).blob(&registry.image.layers[0]).has_status(503);
}
