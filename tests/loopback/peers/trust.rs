//! Who may ask a node for what, and what passes between nodes.

use testkit::cluster::PEER_SECRET;
use testkit::{Image, Launch, assert_mentions};

use super::support::Cluster;
use super::tap::{Fault, Tap};
use crate::site::{APP, MINE, hub, pullgate};

/// Node 0 holds the layer and is then changed, and the upstream is gone.
fn held_by_node(change: impl FnOnce(Launch) -> Launch) -> Cluster {
    let mut cluster = Cluster::start(2);
    cluster.app(0).pull("v1", &cluster.image);
    cluster.nodes[0].wait_until_cached(cluster.layer());
    cluster.nodes[0].restart_with(change);
    cluster.upstream.stop();
    cluster
}

fn with_secrets(launch: Launch, secrets: &str) -> Launch {
    launch.write("peer-secret", secrets);
    launch
}

#[test]
fn nodes_with_different_secrets_share_nothing() {
    let cluster = held_by_node(|launch| with_secrets(launch, "another secret altogether"));
    cluster.app(1).blob(cluster.layer()).is_error(503);
    cluster.nodes[1].wait_for_log(&["peer is down", "another secret"]);
    assert_eq!(cluster.sent_by(0), 0);
}

#[test]
fn a_node_that_knows_the_asker_but_is_unknown_to_it_sends_nothing_and_the_reverse() {
    let (old, new) = (PEER_SECRET, "the secret that comes next");
    for (holder, asker) in [(format!("{new}\n{old}"), old.to_owned()), (old.into(), format!("{new}\n{old}"))]
    {
        let mut cluster = held_by_node(|launch| with_secrets(launch, &holder));
        cluster.nodes[1].restart_with(|launch| with_secrets(launch, &asker));
        cluster.app(1).blob(cluster.layer()).is_error(503);
        cluster.nodes[1].wait_for_log(&["peer is down", "another secret"]);
    }
}

#[test]
fn the_secret_is_rotated_in_three_steps_without_a_restart() {
    let cluster = Cluster::start(2);
    let (old, new) = (PEER_SECRET, "the secret that comes next");
    let steps = [format!("{old}\n{new}\n"), format!("\u{feff}{new}\r\n\r\n{old} \r\n"), new.to_owned()];
    for (step, secrets) in steps.iter().enumerate() {
        for node in &cluster.nodes {
            node.launch().write("peer-secret", secrets);
            node.wait_for_metric(r#"reloads_total configuration="peer-secret" result="ok""#, step + 1);
            let image = Image::small(&format!("{step} {}", node.addr()));
            cluster.upstream.add_image(APP, "next", &image);
            (0..2).for_each(|node| cluster.app(node).pull("next", &image));
            assert_eq!(cluster.upstream.count(&image.layers[0]), 1);
        }
    }
    assert!(cluster.nodes.iter().all(|node| !node.log().contains(old) && !node.log().contains(new)));
}

#[test]
fn peers_need_no_client_login_and_no_tls_for_clients() {
    let cluster = held_by_node(|launch| {
        let users = launch.write("htpasswd", format!("someone:{}\n", bcrypt::hash("password", 4).unwrap()));
        launch.args(["--tls", "off", "--htpasswd"]).arg(users)
    });
    cluster.app(0).blob(cluster.layer()).has_status(401);
    cluster.app(1).pull("v1", &cluster.image);
}

#[test]
fn a_peer_gets_nothing_that_the_node_refuses_a_client() {
    let refusals: [fn(Launch) -> Launch; 3] = [
        |launch| launch.args(["--deny", "docker.io/team/*"]),
        |launch| launch.args(["--allow", "quay.test/*"]),
        |launch| launch.registries("mirrors: {}"),
    ];
    for refuse in refusals {
        let cluster = held_by_node(refuse);
        assert!(!cluster.app(0).blob(cluster.layer()).is_clean_success());
        let sent_before = cluster.sent_by(0);
        cluster.app(1).blob(cluster.layer()).is_error(503);
        cluster.upstream.resume();
        cluster.app(1).pull("v1", &cluster.image);
        assert_eq!((cluster.sent_by(0), cluster.nodes[0].metric("fetched_bytes_total")), (sent_before, 0.0));
    }
}

#[test]
fn a_digest_is_shared_only_under_a_repository_that_has_it() {
    let cluster = held_by_node(|launch| launch);
    cluster.upstream.resume();
    let other = hub(&cluster.nodes[1], "team/other");
    other.blob(cluster.layer()).has_error(404, "BLOB_UNKNOWN");
    other.manifest(&cluster.image.manifest.digest).has_error(404, "MANIFEST_UNKNOWN");
}

#[test]
fn pushed_repositories_are_not_shared() {
    let cluster = Cluster::start(2);
    cluster.nodes[0].repo(MINE).push("v1", &cluster.image);
    for is_upstream_up in [true, false] {
        if !is_upstream_up {
            cluster.upstream.stop();
        }
        for repo in [cluster.nodes[1].repo(MINE), hub(&cluster.nodes[1], MINE)] {
            for reply in [
                repo.manifest("v1"),
                repo.manifest(&cluster.image.manifest.digest),
                repo.blob(cluster.layer()),
            ] {
                reply.is_error(if is_upstream_up { 404 } else { 503 });
            }
        }
    }
    assert_eq!(cluster.sent_by(0), 0);
}

#[test]
fn the_network_sees_neither_secret_nor_content_and_cannot_change_a_byte_unnoticed() {
    let mut cluster = Cluster::start(2);
    let tap = Tap::before(&mut cluster.nodes[0], cluster.addresses.all[0], Fault::FlipOnce);
    cluster.app(1).pull_blob(cluster.layer());
    assert!(tap.has_struck());
    cluster.nodes[1].wait_for_metric(r#"peer_requests_total result="failed""#, 1);
    for private in [PEER_SECRET.as_bytes(), APP.as_bytes(), &cluster.layer().bytes[..32]] {
        assert!(!tap.has_seen(private));
    }
}

#[test]
fn flags_that_cannot_work_are_refused_with_their_cause() {
    let peer = || pullgate().peers(["127.0.0.1:1"]);
    for (launch, words) in [
        (pullgate().args(["--peer", "127.0.0.1:1"]), "--peer needs --peer-secret-file"),
        (pullgate().args(["--advertise", "127.0.0.1"]), "no use without --peer"),
        (pullgate().peers(["http://node.test"]), "without a scheme"),
        (peer().listen([":0"]), "--peer needs --advertise"),
        (peer().arg("--offline"), "--offline"),
        (with_secrets(peer(), "\n"), "holds no peer secret"),
        (with_secrets(peer(), "hunter2"), "peer-secret:1: a peer secret needs at least 16"),
        (with_secrets(peer(), &format!("# the cluster's secret\n{PEER_SECRET}")), "no comments"),
    ] {
        let refusal = launch.refusal();
        assert_mentions(&refusal, &[words]);
        assert!(!refusal.contains("hunter2") && !refusal.contains(PEER_SECRET));
    }
    let launch = with_secrets(peer(), "hunter2");
    let checked = launch.cli("check --peer 127.0.0.1:1 --peer-secret-file peer-secret").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&checked.stdout), &["at least 16"]);
}
