//! With the upstream down, what any live peer holds still pulls.

use testkit::{FakeRegistry, Image, Index, Reply};

use super::support::Cluster;
use super::tap::{Fault, Tap};
use crate::site::{APP, NEVER_GIVE_UP, hub};

/// Only `holder` has the image: the others were down when it was pulled.
fn held_only_by(holder: usize, size: u8) -> Cluster {
    let mut cluster = Cluster::launched(size, |_, launch| launch.args(NEVER_GIVE_UP));
    let others = || (0..usize::from(size)).filter(|&node| node != holder);
    others().for_each(|node| cluster.nodes[node].kill());
    cluster.app(holder).pull("v1", &cluster.image);
    cluster.image.blobs().for_each(|blob| cluster.nodes[holder].wait_until_cached(blob));
    others().for_each(|node| cluster.nodes[node].restart());
    cluster
}

#[test]
fn an_image_held_by_the_last_in_rank_pulls_everywhere() {
    let outages: [fn(&FakeRegistry); 4] = [
        FakeRegistry::stop,
        FakeRegistry::fall_silent,
        |upstream| upstream.answer("", Reply::status(503)),
        |upstream| upstream.answer("", crate::site::throttled(600)),
    ];
    for outage in outages {
        let cluster = held_only_by(3, 4);
        outage(&cluster.upstream);
        cluster.app(1).pull_manifest("v1", &cluster.image.manifest).has_cache_status("hit; detail=stale");
        cluster.pull_everywhere();
    }
}

#[test]
fn the_search_goes_beyond_the_first_wave() {
    let cluster = held_only_by(19, 20);
    cluster.upstream.stop();
    cluster.app(0).pull_manifest(&cluster.image.manifest.digest, &cluster.image.manifest);
    cluster.app(0).pull("v1", &cluster.image);
}

#[test]
fn an_index_and_its_platforms_come_from_peers() {
    let cluster = Cluster::start(3);
    let index = Index::seeded("multi", &["amd64", "arm64"]);
    cluster.upstream.add_index(APP, "multi", &index);
    cluster.app(0).pull_index("multi", &index);
    cluster.upstream.stop();
    (1..3).for_each(|node| cluster.app(node).pull_index("multi", &index));
}

#[test]
fn an_imported_image_is_shared_in_an_outage_but_does_not_hide_the_upstreams_tag() {
    let mut cluster = Cluster::start(3);
    let [owner, before, during] = cluster.tag_ranks()[..] else { unreachable!() };
    let source = crate::site::Site::serving(Image::small("imported"), &[]);
    let launch = source.gate.launch();
    launch.run(&format!("export {APP}:v1 -o bundle.tar"));
    cluster.nodes[owner].launch().run_on("import -", &launch.path("bundle.tar"));
    cluster.upstream.stop();
    cluster.app(during).pull("v1", &source.image);
    cluster.upstream.resume();
    cluster.nodes[owner].restart();
    cluster.app(before).pull("v1", &cluster.image);
}

#[test]
fn what_nobody_holds_fails_with_the_upstreams_error() {
    let cluster = Cluster::start(4);
    cluster.upstream.stop();
    for node in 0..4 {
        cluster.app(node).manifest("v1").is_error(503).mentions(&[&cluster.upstream.host()]);
        cluster.app(node).blob(cluster.layer()).is_error(503).mentions(&[&cluster.upstream.host()]);
    }
}

#[test]
fn strict_tags_take_no_peers_copy_of_a_deleted_tag() {
    let mut cluster = held_only_by(1, 2);
    cluster.nodes[0].restart_with(|launch| launch.arg("--strict-tags"));
    cluster.upstream.answer("/manifests/", Reply::error(404, "MANIFEST_UNKNOWN"));
    cluster.app(0).manifest("v1").has_error(404, "MANIFEST_UNKNOWN");
}

#[test]
fn a_head_and_a_layer_held_for_another_repository_do_not_wait_for_a_silent_upstream() {
    let cluster = held_only_by(1, 2);
    cluster.upstream.add_blob("team/other", cluster.layer());
    hub(&cluster.nodes[0], "team/other").pull_blob(cluster.layer());
    cluster.nodes[0].wait_until_cached(cluster.layer());
    cluster.upstream.fall_silent();
    cluster.app(0).head_blob(&cluster.image.config).describes(&cluster.image.config);
    cluster.app(0).pull_blob(cluster.layer());
}

#[test]
fn the_only_copy_still_serves_after_its_file_was_touched() {
    let cluster = held_only_by(0, 2);
    let file = std::fs::File::options().write(true).open(cluster.nodes[0].cached_file(cluster.layer()));
    file.unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    cluster.upstream.stop();
    cluster.app(1).pull_blob(cluster.layer());
    assert_eq!(cluster.nodes[1].metric(r#"peer_requests_total result="declined""#), 0.0);
}

#[test]
fn a_download_goes_on_when_the_only_holder_is_back() {
    let mut cluster = held_only_by(0, 2);
    let (holder, front) = (&mut cluster.nodes[0], cluster.addresses.all[0]);
    let tap = Tap::before(holder, front, Fault::CutOnce);
    cluster.upstream.stop();
    cluster.app(1).pull_blob(cluster.layer());
    assert!(tap.has_struck());
}

#[test]
fn the_owners_copy_is_served_when_the_upstream_now_denies_a_tag() {
    let cluster = Cluster::start(3);
    let [_, first, late] = cluster.tag_ranks()[..] else { unreachable!() };
    cluster.app(first).pull("v1", &cluster.image);
    cluster.upstream.require_login("someone", "a rotated password");
    cluster.app(late).pull("v1", &cluster.image);
}

#[test]
fn a_mistyped_name_does_not_set_off_a_search() {
    let cluster = Cluster::start(8);
    let missing = Image::small("missing").manifest;
    cluster.app(0).manifest("nope").has_status(404);
    cluster.app(0).manifest(&missing.digest).has_status(404);
    assert!(cluster.nodes[0].metric("peer_requests_total") <= 2.0);
}
