//! What one replica fetches, the others get from the bucket.

use serde_json::json;
use testkit::{Blob, Image, KIB, MIB, wait_until};

use crate::site::{APP, MINE, hub};
use crate::support::{Fault, Fleet, cached_key, wait_until_bucket_is};

#[test]
fn a_miss_looks_in_the_bucket_before_the_upstream() {
    let fleet = Fleet::serving(Image::seeded("large", &[9 * MIB, KIB, 0]));
    let (one, other) = (fleet.replica(), fleet.replica());
    hub(&one, APP).pull("v1", &fleet.image);
    fleet.wait_until_shared();
    fleet.upstream.forget_requests();

    let layer = &fleet.image.layers[0];
    hub(&other, APP).head_blob(layer).describes(layer);
    hub(&other, APP).blob_call("GET", layer).header("range", "bytes=5-9").send().delivers_range(layer, 5..10);
    hub(&other, APP).pull(&fleet.image.manifest.digest, &fleet.image);
    assert_eq!(fleet.upstream.count(""), 0);
    assert!(other.metric(r#"bucket_bytes_total direction="in""#) >= layer.size() as f64);
    // Bytes are shared, and access is not.
    hub(&fleet.replica(), "team/other").blob(layer).has_status(404);
}

#[test]
fn a_new_replica_serves_the_latest_tags_in_an_outage_or_offline() {
    let fleet = Fleet::new();
    let (first, moved) = (fleet.replica(), Image::small("moved"));
    hub(&first, APP).pull("v1", &fleet.image);
    fleet.wait_until_shared();
    fleet.upstream.add_image(APP, "v1", &moved);
    hub(&first, APP).pull("v1", &moved);
    // It writes what is left before it ends.
    { first }.stop();
    fleet.upstream.stop();

    for launch in [fleet.launch(), fleet.launch().arg("--offline")] {
        let gate = launch.start();
        assert_eq!(hub(&gate, APP).get("tags/list").json()["tags"], json!(["v1"]));
        hub(&gate, APP).pull("v1", &moved);
        hub(&gate, APP).pull(&fleet.image.manifest.digest, &fleet.image);
    }
}

#[test]
fn a_pull_does_not_wait_for_the_write_behind_it() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&["--upstream-timeout", "10m"]);
    let held = relay.hold("PUT ");
    hub(&gate, APP).pull("v1", &fleet.image);
    relay.wait_for_strike();
    assert!(gate.metric("bucket_backlog") > 0.0 && fleet.bucket.list("cache/").is_empty());
    held.open();
    fleet.wait_until_shared();
}

#[test]
fn what_was_fetched_while_the_bucket_was_down_reaches_it_afterwards() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&[]);
    relay.set(Fault::Down);
    wait_until_bucket_is(false, &gate);
    hub(&gate, APP).pull("v1", &fleet.image);
    wait_until("the queue to give up", || gate.metric("bucket_backlog") == 0.0);
    relay.set(Fault::None);
    fleet.wait_until_shared();
    fleet.upstream.stop();
    hub(&fleet.replica(), APP).pull("v1", &fleet.image);
}

#[test]
fn the_bound_evicts_the_oldest_cached_content_and_nothing_that_is_kept() {
    let fleet = Fleet::serving(Image::seeded("pinned", &[600 * KIB]));
    let replicas = [(); 2].map(|()| fleet.launch().args(["--bucket-size", "1MiB"]).start());
    let pushed = Image::seeded("pushed", &[2 * MIB]);
    replicas[0].repo(MINE).push("v1", &pushed);
    replicas[0].launch().run("pin docker.io/team/app:v1");

    let blobs: Vec<_> = (0..12).map(|number| Blob::seeded(&format!("filler {number}"), 200 * KIB)).collect();
    for (number, blob) in blobs.iter().enumerate() {
        fleet.upstream.add_blob(APP, blob);
        hub(&replicas[number % 2], APP).pull_blob(blob);
        fleet.wait_for_link(blob);
    }
    let cached = || fleet.bucket.list("cache/").iter().map(|(_, size)| size).sum::<usize>();
    wait_until("the cache to be under its bound", || cached() <= MIB);
    assert!(fleet.bucket.read(&cached_key(&blobs[11])).is_some());
    assert!(replicas.iter().map(|gate| gate.metric("bucket_evicted_bytes_total")).sum::<f64>() >= MIB as f64);

    let too_large = Blob::seeded("too large", 2 * MIB);
    fleet.upstream.add_blob(APP, &too_large);
    hub(&replicas[0], APP).pull_blob(&too_large);
    replicas.into_iter().for_each(|mut gate| gate.stop());
    assert!((1..=MIB).contains(&cached()));

    fleet.upstream.stop();
    let newcomer = fleet.replica();
    newcomer.repo(MINE).pull("v1", &pushed);
    hub(&newcomer, APP).pull("v1", &fleet.image);
}

#[test]
fn a_replica_whose_cache_is_too_small_still_streams_pushed_content() {
    let (fleet, image) = (Fleet::new(), Image::seeded("large", &[3 * MIB]));
    let [one, other] = [(); 2].map(|()| fleet.launch().args(["--cache-size", "1MiB"]).start());
    one.repo(MINE).push("v1", &image);
    [one, other].iter().for_each(|gate| gate.repo(MINE).pull("v1", &image));
}

/// Runs a collector until `kept/` is empty.
fn collect_everything(fleet: &Fleet) {
    let _collector = fleet.launch().args(["--gc-grace", "1s"]).start();
    wait_until("collection", || fleet.bucket.list("kept/").is_empty());
}

#[test]
fn a_cached_image_keeps_the_layers_that_it_shared_with_an_import_that_is_removed() {
    let fleet = Fleet::new();
    let outside = crate::support::alone().registries(crate::yaml::hub_at(&[&fleet.upstream]));
    outside.run("export docker.io/team/app:v1 -o all.tar");
    fleet.launch().run(&format!("import {}", outside.path("all.tar").display()));
    let next = Image::of_layers("next", fleet.image.layers.clone());
    fleet.upstream.add_image(APP, "v2", &next);
    let mut gate = fleet.replica();
    hub(&gate, APP).pull("v2", &next);
    gate.stop();

    fleet.upstream.stop();
    fleet.launch().run("rm docker.io/team/app:v1");
    collect_everything(&fleet);
    hub(&fleet.replica(), APP).pull("v2", &next);
}

#[test]
fn a_cached_image_keeps_the_layers_that_an_abandoned_push_mounted() {
    let fleet = Fleet::new();
    let gate = fleet.replica();
    hub(&gate, APP).pull("v1", &fleet.image);
    fleet.wait_until_shared();
    for blob in fleet.image.blobs() {
        gate.wait_until_cached(blob);
        gate.repo("dev/abandoned").mount(blob, APP).has_status(201);
    }
    collect_everything(&fleet);
    fleet.upstream.stop();
    [&gate, &fleet.replica()].iter().for_each(|gate| hub(gate, APP).pull("v1", &fleet.image));
}

#[test]
fn a_cached_image_keeps_the_layers_that_an_abandoned_push_to_its_name_had_uploaded() {
    let fleet = Fleet::new();
    let gate = fleet.replica();
    gate.repo(APP).push_blobs(&fleet.image);
    gate.repo(APP).pull("v1", &fleet.image);
    fleet.wait_until_shared();
    collect_everything(&fleet);
    fleet.upstream.stop();
    fleet.replica().repo(APP).pull("v1", &fleet.image);
}

#[test]
fn a_base_layer_that_the_client_had_from_another_replica_is_there_in_an_outage() {
    let fleet = Fleet::new();
    let (first, mut second) = (fleet.replica(), fleet.replica());
    hub(&first, APP).pull("v1", &fleet.image);
    fleet.wait_until_shared();
    let base = &fleet.image.layers[0];
    let derived = Image::of_layers("derived", vec![base.clone()]);
    fleet.upstream.add_image("team/derived", "v1", &derived);

    hub(&second, "team/derived").pull_manifest("v1", &derived.manifest);
    hub(&second, "team/derived").pull_blob(&derived.config);
    second.wait_until_cached(base);
    second.stop();
    fleet.upstream.stop();
    hub(&fleet.replica(), "team/derived").pull("v1", &derived);
}
