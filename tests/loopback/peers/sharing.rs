//! One download per cluster, while all is well.

use testkit::{Blob, Image, KIB, wait_until};

use super::support::{Cluster, HALF, LAYER_BYTES};
use crate::site::{APP, NEVER_GIVE_UP, hub, in_parallel};

#[test]
fn eight_nodes_fetch_each_part_of_an_image_once() {
    let cluster = Cluster::start(8);
    let image = Image::seeded("many layers", &[300 * KIB, 0, 700 * KIB, 1, 300 * KIB]);
    cluster.upstream.add_image(APP, "v2", &image);
    in_parallel(8, |node| cluster.app(node).pull("v2", &image));
    assert_eq!(cluster.upstream.count("GET /manifests/"), 1);
    for blob in image.blobs() {
        assert_eq!(cluster.upstream.count(blob), 1, "{blob:?}");
        cluster.nodes.iter().for_each(|node| node.wait_until_cached(blob));
    }
}

#[test]
fn nodes_stream_from_an_unfinished_download_and_none_feeds_more_than_three() {
    // Too small for a chain.
    let size = LAYER_BYTES / 4;
    let cluster = Cluster::with_layer(8, size);
    let (gate, downloads) = cluster.pull_half((0..8).rev());
    gate.open();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0]);
    let copies = || (0..8).map(|node| cluster.sent_by(node) / size).collect::<Vec<_>>();
    wait_until("the owner, the first asker and the second to have sent", || {
        copies() == [3, 0, 0, 0, 0, 0, 1, 3]
    });
    cluster.nodes[7].wait_for_metric("peer_received_bytes_total", size);
    cluster.nodes[7].wait_for_metric(r#"peers state="up""#, 7);
    cluster.nodes[7].wait_for_log(&["GET", "/blobs/", &format!("peer {}", cluster.nodes[0].addr())]);
}

#[test]
fn only_the_owner_and_the_asker_get_a_layer() {
    let cluster = Cluster::start(4);
    cluster.cache_layer(3);
    cluster.nodes[0].wait_until_cached(cluster.layer());
    assert!(!cluster.nodes[1].has_cached(cluster.layer()) && !cluster.nodes[2].has_cached(cluster.layer()));
}

#[test]
fn a_slow_upstream_is_not_taken_for_a_dead_peer() {
    let cluster = Cluster::launched(4, |_, launch| launch.args(NEVER_GIVE_UP));
    let (gate, downloads) = cluster.pull_half(0..4);
    // Longer than a silent peer is waited for.
    std::thread::sleep(std::time::Duration::from_secs(3));
    gate.open();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0]);
}

#[test]
fn tag_checks_are_merged_across_the_cluster_and_a_moved_tag_is_seen_everywhere() {
    let cluster = Cluster::start(4);
    cluster.pull_everywhere();
    let moved = Image::small("moved");
    cluster.upstream.add_image(APP, "v1", &moved);
    cluster.upstream.forget_requests();
    // The owner's check lasts until the others' questions have had time to join it.
    cluster.upstream.on("HEAD /manifests/", |_, reply| {
        std::thread::sleep(std::time::Duration::from_millis(700));
        reply
    });
    in_parallel(4, |node| cluster.app(node).pull_manifest("v1", &moved.manifest));
    // On a busy machine a straggler may come too late for the first.
    assert!(cluster.upstream.count("HEAD /manifests/") <= 2);
    assert_eq!(cluster.upstream.count("GET /manifests/"), 1);
}

#[test]
fn a_tag_that_the_owner_trusts_is_not_trusted_by_a_node_with_a_shorter_ttl() {
    let mut cluster = Cluster::launched(3, |_, launch| launch.env("PULLGATE_TAG_TTL", "1h"));
    let [owner, trusting, strict] = cluster.tag_ranks()[..] else { unreachable!() };
    cluster.nodes[strict].restart_with(|launch| launch.env("PULLGATE_TAG_TTL", "0s"));
    cluster.app(owner).pull_manifest("v1", &cluster.image.manifest);
    let moved = Image::small("moved");
    cluster.upstream.add_image(APP, "v1", &moved);
    cluster.app(trusting).pull_manifest("v1", &cluster.image.manifest);
    cluster.app(strict).pull_manifest("v1", &moved.manifest);
}

#[test]
fn a_node_with_other_rewrites_does_not_answer_for_a_tag() {
    let mut cluster = Cluster::start(2);
    let [owner, other] = cluster.tag_ranks()[..] else { unreachable!() };
    let vetted = Image::small("vetted");
    cluster.upstream.add_image("vetted/app", "v1", &vetted);
    let yaml = crate::yaml::hub_at(&[&cluster.upstream]) + &crate::yaml::rewrite(&[("^team/", "vetted/")]);
    cluster.nodes[other].restart_with(|launch| launch.registries(yaml));
    cluster.app(owner).pull("v1", &cluster.image);
    cluster.app(other).pull("v1", &vetted);
}

#[test]
fn an_owner_that_lacks_a_layer_takes_it_from_a_node_that_has_it() {
    let mut cluster = Cluster::start(4);
    cluster.nodes[0].kill();
    cluster.cache_layer(1);
    cluster.nodes[0].restart();
    cluster.cache_layer(0);
    assert_eq!(cluster.upstream_offsets(), [0]);
}

#[test]
fn a_layer_from_a_peer_is_not_fetched_again_for_another_repository() {
    let cluster = Cluster::start(2);
    cluster.upstream.add_blob("team/other", cluster.layer());
    cluster.cache_layer(1);
    hub(&cluster.nodes[1], "team/other").pull_blob(cluster.layer());
    assert_eq!(cluster.upstream_offsets(), [0]);
    cluster.nodes[1].wait_for_metric("peer_received_bytes_total", LAYER_BYTES);
}

#[test]
fn ranges_and_blobs_of_unknown_size_come_through_peers() {
    let cluster = Cluster::start(3);
    cluster.upstream.on(cluster.layer(), |_, reply| reply.chunked());
    let range = cluster.app(2).blob_call("GET", cluster.layer()).header("range", format!("bytes={HALF}-"));
    let gate = cluster.upstream.hold(cluster.layer(), HALF);
    let downloads = [cluster.app(1).blob_call("GET", cluster.layer()).open().read_to(KIB)];
    gate.open();
    range.send().delivers_range(cluster.layer(), HALF..LAYER_BYTES);
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0]);
}

#[test]
fn what_the_upstream_lacks_is_not_found_on_any_node() {
    let cluster = Cluster::start(3);
    for node in 0..3 {
        cluster.app(node).manifest("nope").has_error(404, "MANIFEST_UNKNOWN");
        cluster.app(node).blob(&Blob::seeded("nope", 10)).has_error(404, "BLOB_UNKNOWN");
    }
}

#[test]
fn nodes_without_room_cost_the_others_nothing() {
    let cluster = Cluster::launched(4, |node, launch| match node {
        0 | 3 => launch.args(["--cache-size", "1MiB"]),
        _ => launch,
    });
    (1..4).for_each(|node| drop(cluster.app(node).pull_blob(cluster.layer())));
    assert_eq!(
        cluster.nodes[2].metric("fetched_bytes_total") + cluster.nodes[3].metric("fetched_bytes_total"),
        0.0
    );
}
