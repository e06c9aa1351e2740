//! Large layers, which go from node to node in checked pieces along a chain.

use std::path::PathBuf;

use testkit::disk::flip_a_byte;
use testkit::{MIB, Pullgate, wait_until};

use super::support::Cluster;

const SIZE: usize = 16 * MIB;

fn table_of(node: &Pullgate, cluster: &Cluster) -> PathBuf {
    node.data_dir().join(format!("cache/partial/{}.pieces", cluster.layer().digest.replace(':', "-")))
}

fn cached_on_the_owner() -> Cluster {
    let cluster = Cluster::with_layer(3, SIZE);
    cluster.cache_layer(0);
    wait_until("the checksums", || table_of(&cluster.nodes[0], &cluster).exists());
    cluster
}

#[test]
fn each_node_sends_one_copy_at_most() {
    let cluster = Cluster::with_layer(6, SIZE);
    let (rest, downloads) = cluster.pull_half(0..6);
    rest.open();
    cluster.finish(downloads);
    assert_eq!(Vec::from_iter((0..6).map(|node| cluster.sent_by(node) / SIZE)), [1, 1, 1, 1, 1, 0]);
    assert_eq!(cluster.upstream_offsets(), [0]);
}

#[test]
fn a_chain_closes_over_the_nodes_that_are_killed() {
    let mut cluster = Cluster::with_layer(7, SIZE);
    let (rest, downloads) = cluster.pull_half(0..7);
    let killed = [2, 3, 5];
    killed.into_iter().for_each(|node| cluster.nodes[node].kill());
    rest.open();
    cluster.finish(downloads.into_iter().zip(0..).filter(|(_, node)| !killed.contains(node)).map(|it| it.0));
    assert_eq!(cluster.upstream_offsets(), [0]);
}

#[test]
fn a_stored_layer_is_sent_up_to_its_damaged_piece_also_after_a_restart() {
    let mut cluster = cached_on_the_owner();
    cluster.nodes[0].restart();
    flip_a_byte(&cluster.nodes[0].cached_file(cluster.layer()));
    cluster.app(1).pull_blob(cluster.layer());
    // Had the owner hashed it first, it would have sent nothing.
    assert_eq!(cluster.upstream_offsets(), [0, SIZE / 2]);
    cluster.nodes[0].wait_for_metric("damaged_blobs_total", 1);
    cluster.app(0).pull_blob(cluster.layer());
}

#[test]
fn checksums_that_are_lost_or_damaged_are_made_again() {
    let faults: [fn(&std::path::Path); 2] = [flip_a_byte, |path| std::fs::remove_file(path).unwrap()];
    for fault in faults {
        let cluster = cached_on_the_owner();
        let table = table_of(&cluster.nodes[0], &cluster);
        let length = std::fs::metadata(&table).unwrap().len();
        fault(&table);
        cluster.app(2).pull_blob(cluster.layer());
        assert_eq!(cluster.upstream_offsets(), [0]);
        assert_eq!(std::fs::metadata(&table).unwrap().len(), length);
    }
}

#[test]
fn a_piece_that_rots_in_an_unfinished_download_is_not_relayed() {
    let cluster = Cluster::with_layer(2, SIZE);
    let (rest, _owners_client) = cluster.pull_half([0]);
    let mut partials = std::fs::read_dir(cluster.nodes[0].data_dir().join("cache/partial")).unwrap();
    let file = std::fs::File::options().write(true).open(partials.next().unwrap().unwrap().path()).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &[!cluster.layer().bytes[MIB / 2]], MIB as u64 / 2)
        .unwrap();
    cluster.app(1).pull_blob(cluster.layer());
    assert_eq!(cluster.upstream_offsets(), [0, MIB / 2]);
    rest.open();
}
