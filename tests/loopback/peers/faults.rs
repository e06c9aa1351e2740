//! Nodes that die, stall, send wrong bytes or disagree.

use testkit::disk::flip_a_byte;
use testkit::{FakeRegistry, Image, Reply};

use super::support::{Cluster, HALF, LAYER_BYTES};
use crate::site::{APP, IMPATIENT, NEVER_GIVE_UP, in_parallel};
use crate::yaml;

/// Nothing is left to the long time-outs, which would outlast the test.
fn without_backstops(size: u8) -> Cluster {
    Cluster::launched(size, |_, launch| launch.args(NEVER_GIVE_UP))
}

#[test]
fn when_the_owner_dies_the_next_in_rank_goes_on_from_the_same_offset() {
    let mut cluster = without_backstops(4);
    let (_gate, downloads) = cluster.pull_half(1..4);
    cluster.nodes[0].kill();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0, HALF]);
}

#[test]
fn the_next_in_rank_takes_over_even_from_below_those_who_now_ask_it() {
    let mut cluster = without_backstops(8);
    // Node 1 asks last, so it follows a node that will turn to it.
    let (_gate, downloads) = cluster.pull_half((1..8).rev());
    cluster.nodes[0].kill();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0, HALF]);
}

#[test]
fn the_followers_of_a_dead_relay_find_another_without_the_upstream() {
    let mut cluster = without_backstops(8);
    let (gate, mut downloads) = cluster.pull_half(1..8);
    cluster.nodes[1].kill();
    drop(downloads.remove(0));
    gate.open();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0]);
}

#[test]
fn a_frozen_owner_is_left_and_used_again_once_it_answers() {
    let mut cluster = without_backstops(4);
    let (_gate, downloads) = cluster.pull_half(1..4);
    cluster.nodes[0].freeze();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0, HALF]);
    cluster.nodes[1].wait_for_metric(r#"peers state="down""#, 1);
    cluster.nodes[1].wait_for_metric(r#"peer_requests_total result="failed""#, 1);
    cluster.nodes[0].thaw();
    cluster.nodes[1].wait_for_metric(r#"peers state="up""#, 3);
}

#[test]
fn an_owner_that_shuts_down_does_not_wait_for_its_followers() {
    let mut cluster =
        Cluster::launched(3, |_, launch| launch.args(NEVER_GIVE_UP).args(["--drain-timeout", "10m"]));
    let (_gate, downloads) = cluster.pull_half(1..3);
    cluster.nodes[0].stop();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0, HALF]);
}

#[test]
fn a_node_whose_peers_are_all_frozen_pulls_alone_and_sees_a_moved_tag() {
    let mut cluster = without_backstops(6);
    let alone = cluster.tag_ranks()[5];
    cluster.app(alone).pull("v1", &cluster.image);
    (0..6).filter(|&node| node != alone).for_each(|node| cluster.nodes[node].freeze());
    let moved = Image::small("moved");
    cluster.upstream.add_image(APP, "v1", &moved);
    cluster.app(alone).pull("v1", &moved);
}

#[test]
fn an_owner_that_cannot_reach_the_upstream_is_passed_over() {
    for trouble in [FakeRegistry::stop, FakeRegistry::fall_silent] {
        let dead_end = FakeRegistry::start();
        trouble(&dead_end);
        let cluster = Cluster::launched(4, |node, launch| match node {
            0 => launch.registries(yaml::hub_at(&[&dead_end])).args(NEVER_GIVE_UP),
            _ => launch.args(["--upstream-timeout", "4s"]),
        });
        in_parallel(3, |node| cluster.app(node + 1).pull_blob(cluster.layer()));
        assert!(cluster.upstream_offsets().len() <= 2, "{:?}", cluster.upstream_offsets());
    }
}

#[test]
fn an_owner_that_is_alive_but_stuck_is_left() {
    let cluster =
        Cluster::launched(2, |node, launch| launch.args(if node == 0 { NEVER_GIVE_UP } else { IMPATIENT }));
    let (_gate, downloads) = cluster.pull_half([1]);
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0, HALF]);
}

#[test]
fn a_copy_that_has_rotted_on_a_peers_disk_never_reaches_a_client() {
    let cluster = Cluster::start(3);
    cluster.cache_layer(0);
    flip_a_byte(&cluster.nodes[0].cached_file(cluster.layer()));
    cluster.app(2).pull_blob(cluster.layer());
    cluster.nodes[0].wait_for_metric("damaged_blobs_total", 1);
    cluster.app(0).pull_blob(cluster.layer());
}

#[test]
fn wrong_bytes_from_the_upstream_are_stored_nowhere_and_the_retry_succeeds() {
    let cluster = Cluster::start(3);
    let gate = testkit::Gate::default();
    let held = gate.clone();
    cluster.upstream.once(cluster.layer(), move |_, reply| reply.corrupt().hold_at(LAYER_BYTES - 1, &held));
    let begin = |node| cluster.app(node).blob_call("GET", cluster.layer()).open().read_to(LAYER_BYTES - 1);
    let downloads = [0, 1, 2].map(begin);
    gate.open();
    assert!(downloads.into_iter().all(|download| !download.finish().whole));
    (0..3).for_each(|node| cluster.cache_layer(node));
    for node in &cluster.nodes {
        assert!(std::fs::read(node.cached_file(cluster.layer())).unwrap() == cluster.layer().bytes);
        assert_eq!(node.metric(r#"peers state="down""#), 0.0, "an honest peer was blamed");
    }
}

#[test]
fn nodes_that_disagree_about_membership_neither_loop_nor_deadlock() {
    // Each knows only the next two around a ring.
    let cluster = Cluster::with_views(6, |node, all, launch| {
        launch.args(NEVER_GIVE_UP).peers([1, 2].map(|step| all[(node + step) % all.len()]))
    });
    let image = Image::seeded("many layers", &[300_000; 8]);
    cluster.upstream.add_image(APP, "v2", &image);
    in_parallel(6, |node| cluster.app(node).pull("v2", &image));
    assert!(cluster.upstream.count("GET /blobs/") < 6 * image.blobs().count());
}

#[test]
fn nodes_listed_under_other_addresses_than_they_advertise_say_so_and_still_pull() {
    let cluster = Cluster::launched(2, |node, launch| {
        launch.args(NEVER_GIVE_UP).args(["--advertise", &format!("127.0.2.{}:1", node + 1)])
    });
    let image = Image::seeded("many layers", &[1000; 24]);
    cluster.upstream.add_image(APP, "v2", &image);
    in_parallel(2, |node| cluster.app(node).pull("v2", &image));
    cluster.nodes[0].wait_for_log(&["lists this node under another address"]);
}

#[test]
fn a_peer_that_is_no_pullgate_is_named_and_left() {
    let stranger = FakeRegistry::start();
    stranger.answer("", Reply::status(400));
    let cluster = Cluster::with_views(1, |_, _, launch| launch.peers([stranger.addr()]));
    cluster.pull_everywhere();
    cluster.nodes[0].wait_for_log(&["peer is down", &stranger.addr().to_string()]);
}

#[test]
fn nodes_that_are_not_pulling_do_not_take_over_half_way() {
    let mut cluster = without_backstops(6);
    let (_gate, downloads) = cluster.pull_half(4..6);
    cluster.nodes[0].kill();
    cluster.finish(downloads);
    assert_eq!(cluster.upstream_offsets(), [0, HALF]);
}

#[test]
fn a_node_dials_for_itself_when_all_above_it_wait_in_vain() {
    let dead_end = FakeRegistry::start();
    dead_end.fall_silent();
    let cluster = Cluster::launched(5, |node, launch| match node {
        4 => launch.args(["--upstream-timeout", "4s"]),
        _ => launch.registries(yaml::hub_at(&[&dead_end])).args(NEVER_GIVE_UP),
    });
    cluster.app(4).pull_blob(cluster.layer());
}

#[test]
fn a_frozen_owner_does_not_turn_dockers_probe_for_a_tag_into_not_found() {
    let mut cluster = without_backstops(2);
    let [owner, asker] = cluster.tag_ranks()[..] else { unreachable!() };
    cluster.nodes[owner].freeze();
    cluster.nodes[asker].repo(APP).head_manifest("v1").describes(&cluster.image.manifest);
}

#[test]
fn an_owner_whose_upstream_is_slow_to_send_headers_is_waited_for() {
    let cluster = Cluster::launched(6, |_, launch| launch.args(["--upstream-timeout", "5s"]));
    let headers = cluster.upstream.hold_headers(cluster.layer());
    let waiting: Vec<_> =
        (0..6).map(|node| cluster.app(node).blob_call("GET", cluster.layer()).begin()).collect();
    // Longer than one time-out, and shorter than the two that the last endpoint has.
    std::thread::sleep(std::time::Duration::from_millis(6500));
    headers.open();
    for mut client in waiting {
        client.response().delivers(cluster.layer());
    }
    assert_eq!(cluster.upstream_offsets(), [0]);
}
