//! The policy in a cluster.

use testkit::wait_until;

use super::support::{NO_RULES, WAIT, listing, move_tag, set_policy, with_policy};
use crate::peers::support::Cluster;
use crate::site::APP;

fn cluster_under(size: u8, policy: &str) -> Cluster {
    Cluster::launched(size, |_, launch| with_policy(launch, policy))
}

#[test]
fn a_node_that_never_pulled_the_tag_serves_its_former_digest_also_after_every_node_has_restarted() {
    let mut cluster = cluster_under(7, WAIT);
    let order = cluster.tag_ranks();
    cluster.app(order[6]).pull("v1", &cluster.image);
    let next = move_tag(&cluster.upstream, "next");
    cluster.app(order[5]).pull("v1", &cluster.image);
    cluster.nodes.iter_mut().for_each(|node| node.restart());
    cluster.pull_everywhere();
    for (index, node) in cluster.nodes.iter().enumerate() {
        set_policy(node, &(listing("approve", &next.manifest.digest) + WAIT));
        cluster.app(index).pull("v1", &next);
    }
}

#[test]
fn the_record_outlives_the_only_node_that_pulled_the_tag() {
    let mut cluster = cluster_under(3, WAIT);
    cluster.app(0).pull("v1", &cluster.image);
    cluster.nodes[0].kill();
    move_tag(&cluster.upstream, "next");
    (1..3).for_each(|node| cluster.app(node).pull("v1", &cluster.image));
}

#[test]
fn a_peer_without_a_policy_gives_its_cached_tag_as_the_record() {
    let cluster =
        Cluster::launched(2, |index, launch| if index == 0 { launch } else { with_policy(launch, WAIT) });
    cluster.app(0).pull("v1", &cluster.image);
    move_tag(&cluster.upstream, "next");
    cluster.app(1).pull("v1", &cluster.image);
}

#[test]
fn a_node_that_was_cut_off_goes_back_to_the_earlier_digest_once_it_reaches_its_peers() {
    let mut cluster = cluster_under(2, WAIT);
    cluster.nodes[1].stop();
    cluster.app(0).pull("v1", &cluster.image);
    cluster.nodes[0].stop();
    // Sightings are dated in seconds.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    let next = move_tag(&cluster.upstream, "next");
    cluster.nodes[1].restart();
    cluster.app(1).pull("v1", &next);
    cluster.nodes[0].restart();
    wait_until("the earlier record to win", || {
        cluster.app(1).manifest("v1").body == cluster.image.manifest.bytes
    });
    cluster.pull_everywhere();
}

#[test]
fn a_new_tag_waits_on_every_node_though_its_owner_has_it_cached() {
    let mut cluster = cluster_under(3, "images: [{match: docker.io, minAge: 72h, newTags: wait}]");
    let order = cluster.tag_ranks();
    cluster.app(order[2]).manifest("v1").has_status(403);
    cluster.nodes[order[0]].restart();
    order.iter().for_each(|&node| drop(cluster.app(node).manifest("v1").has_status(403)));
}

#[test]
fn a_node_gives_a_peer_nothing_that_it_denies() {
    let mut cluster =
        Cluster::launched(2, |index, launch| if index == 0 { with_policy(launch, NO_RULES) } else { launch });
    // If it ran, it would cache what it owns while node 0 pulls.
    cluster.nodes[1].stop();
    let (manifest, layer) = (&cluster.image.manifest.clone(), &cluster.layer().clone());
    cluster.upstream.add_image(APP, "v2", &cluster.image);
    cluster.app(0).pull_manifest(&manifest.digest, manifest);
    cluster.nodes[0].launch().run(&format!("pin {APP}:v2"));
    set_policy(&cluster.nodes[0], &format!("deny: ['{APP}@{}', '{APP}@{}']", manifest.digest, layer.digest));
    cluster.upstream.stop();
    cluster.nodes[1].restart();
    cluster.app(1).manifest("v2").has_status(503);
    cluster.app(1).blob(layer).has_status(503);
    set_policy(&cluster.nodes[0], NO_RULES);
    cluster.app(1).pull("v2", &cluster.image);
}
