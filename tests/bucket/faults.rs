//! A bucket that is down, slow, wrong or wrongly set up.

use testkit::{Image, MIB, assert_mentions, wait_until};

use crate::site::{APP, MINE, hub};
use crate::support::{Fault, Fleet, Relay, alone, cached_key, wait_until_bucket_is};

#[test]
fn with_the_bucket_down_pulls_go_on_even_after_a_restart_and_writes_fail_clearly() {
    let fleet = Fleet::new();
    let (mut gate, relay) = fleet.relayed(&[]);
    let (here, elsewhere) = (Image::small("here"), Image::small("elsewhere"));
    fleet.replica().repo(MINE).push("elsewhere", &elsewhere);
    gate.repo(MINE).push("here", &here);
    let location = gate.repo(MINE).start_upload();
    relay.set(Fault::Down);
    gate.stop();
    gate.restart();

    let mine = gate.repo(MINE);
    mine.pull("here", &here);
    hub(&gate, APP).pull("v1", &fleet.image);
    gate.get("/readyz").has_status(200);
    let failures = [
        mine.call("POST", "blobs/uploads/").send(),
        mine.post_call(&fleet.image.config).send(),
        mine.closing_call(&location, &here.config).body(here.config.bytes.clone()).send(),
        mine.put_manifest("again", &here.manifest),
        mine.delete_manifest("here"),
        // An outage is never "not found".
        mine.manifest("elsewhere"),
        mine.blob(&elsewhere.layers[0]),
        mine.manifest("perhaps-new"),
    ];
    failures.into_iter().for_each(|reply| _ = reply.is_error(503).mentions(&["the bucket is unavailable"]));
    assert_mentions(&gate.launch().fails("pin docker.io/team/app:v1"), &["the bucket is unavailable"]);
    assert_eq!(gate.metric("bucket_up"), 0.0);
    assert_mentions(&String::from_utf8_lossy(&gate.get("/").body), &["without the bucket"]);

    relay.set(Fault::None);
    mine.put_manifest("again", &here.manifest).has_status(201);
    mine.pull("elsewhere", &elsewhere);
    wait_until_bucket_is(true, &gate);
}

#[test]
fn a_bucket_that_says_nothing_is_passed_over_by_pulls() {
    let fleet = Fleet::new();
    // Any wait for the bucket's answer would outlast the test.
    let (gate, relay) = fleet.relayed(&["--upstream-timeout", "10m"]);
    let held = relay.hold("HTTP/1.1");
    hub(&gate, APP).pull("v1", &fleet.image);
    assert_eq!(gate.metric("bucket_up"), 0.0);
    held.open();
    fleet.wait_until_shared();
}

#[test]
fn a_push_to_a_bucket_that_says_nothing_fails_and_leaves_no_tag() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&["--upstream-timeout", "3s"]);
    gate.repo(MINE).push_blobs(&fleet.image);
    let _held = relay.hold("\r\nif-match:");
    gate.repo(MINE).put_manifest("v1", &fleet.image.manifest).is_error(503).mentions(&["bucket"]);
    gate.repo(MINE).manifest("v1").has_status(404);
}

#[test]
fn a_snapshot_that_cannot_be_written_refuses_no_push() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&["--upstream-timeout", "5s"]);
    let (mine, mut tags) = (gate.repo(MINE), Vec::new());
    mine.push("v1", &fleet.image);
    // Only a snapshot begins so.
    let _held = relay.hold(r#"{"fence":"#);
    while !relay.has_struck() {
        assert!(tags.len() < 500, "no snapshot was begun");
        tags.push(format!("{:x<128}", tags.len()));
        mine.put_manifest(tags.last().unwrap(), &fleet.image.manifest).has_status(201);
    }
    gate.wait_for_log(&["cannot write a snapshot"]);
    fleet.replica().repo(MINE).pull(tags.last().unwrap(), &fleet.image);
}

#[test]
fn with_the_bucket_down_a_pinned_tag_is_fetched_by_its_digest() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&[]);
    fleet.launch().run("pin docker.io/team/app:v1");
    hub(&gate, APP).get("tags/list").has_status(200);
    fleet.upstream.add_image(APP, "v1", &Image::small("moved"));
    relay.set(Fault::Down);
    hub(&gate, APP).pull("v1", &fleet.image);
}

#[test]
fn a_download_from_the_bucket_that_breaks_off_is_resumed() {
    let (fleet, pushed) = (Fleet::serving(Image::seeded("cached", &[MIB])), Image::seeded("pushed", &[MIB]));
    fleet.replica().repo(MINE).push("v1", &pushed);
    fleet.launch().run("warm docker.io/team/app:v1");
    let (gate, relay) = fleet.relayed(&[]);
    fleet.upstream.forget_requests();

    relay.set(Fault::CutReply("/kept/", MIB / 2));
    gate.repo(MINE).pull_blob(&pushed.layers[0]);
    relay.wait_for_strike();
    relay.set(Fault::CutReply("/cache/blobs/", MIB / 2));
    hub(&gate, APP).pull_blob(&fleet.image.layers[0]);
    relay.wait_for_strike();
    assert_eq!(fleet.upstream.count(""), 0);
}

#[test]
fn a_bucket_too_slow_to_wait_for_still_supplies_what_nobody_else_has() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&["--upstream-timeout", "10m"]);
    fleet.replica().repo(MINE).push("v1", &fleet.image);
    gate.repo(MINE).head_manifest("v1").has_status(200);
    let held = relay.hold("HTTP/1.1");
    let mut waiting = gate.repo(MINE).blob_call("GET", &fleet.image.layers[0]).begin();
    wait_until_bucket_is(false, &gate);
    held.open();
    waiting.response().delivers(&fleet.image.layers[0]);
}

#[test]
fn wrong_cached_bytes_are_never_served_and_are_replaced() {
    let fleet = Fleet::new();
    fleet.launch().run("warm docker.io/team/app:v1");
    let parts = [&fleet.image.manifest, &fleet.image.layers[0]];
    parts.iter().for_each(|part| _ = fleet.flip_a_byte(&cached_key(part)));
    fleet.bucket.write(&cached_key(&fleet.image.config), "cut short");

    let gate = fleet.replica();
    hub(&gate, APP).pull(&fleet.image.manifest.digest, &fleet.image);
    for part in parts.into_iter().chain([&fleet.image.config]) {
        wait_until("the copy to be replaced", || fleet.bucket.read(&cached_key(part)).unwrap() == part.bytes);
    }
    assert_eq!(gate.metric(r#"damaged_blobs_total tier="bucket""#), 2.0);
}

#[test]
fn wrong_pushed_bytes_are_never_served_and_a_push_mends_them() {
    let fleet = Fleet::new();
    let (image, layer) = (&fleet.image, &fleet.image.layers[0]);
    fleet.replica().repo(MINE).push("v1", image);
    fleet.flip_a_byte(&fleet.kept_keys(layer)[0]);
    fleet.flip_a_byte(&fleet.kept_keys(&image.manifest)[0]);
    fleet.bucket.delete(&fleet.kept_keys(&image.config)[0]);

    let (gate, other) = (fleet.replica(), fleet.replica());
    gate.repo(MINE).manifest("v1").has_error(404, "MANIFEST_UNKNOWN").mentions(&["damaged"]);
    for blob in [layer, &image.config] {
        assert!(!gate.repo(MINE).blob(blob).is_clean_success());
        wait_until("clients to be told to upload it", || other.repo(MINE).head_blob(blob).status == 404);
    }
    other.repo(MINE).put_manifest("v2", &image.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    other.repo(MINE).push("v1", image);
    fleet.replica().repo(MINE).pull("v1", image);
}

#[test]
fn verify_names_damage_in_the_bucket_and_a_replica_with_a_good_copy_mends_it() {
    let fleet = Fleet::new();
    let (mut gate, layer) = (fleet.replica(), &fleet.image.layers[0]);
    gate.repo(MINE).push("v1", &fleet.image);
    gate.stop();
    fleet.launch().run("verify");
    fleet.flip_a_byte(&fleet.kept_keys(layer)[0]);
    let report = fleet.launch().cli("verify").output().unwrap();
    assert!(!report.status.success());
    assert_mentions(&String::from_utf8_lossy(&report.stdout), &[&format!("{MINE}@{}", layer.digest)]);

    gate.restart();
    gate.wait_for_log(&["replaced damaged content"]);
    fleet.launch().run("verify");
    fleet.replica().repo(MINE).pull("v1", &fleet.image);
}

fn doctor(launch: &testkit::Launch) -> String {
    let output = launch.cli("doctor --offline --json --node-root .").output().unwrap();
    let sections: Vec<serde_json::Value> = serde_json::from_slice(&output.stdout).unwrap();
    let ours = sections.iter().find(|it| it["subject"].as_str().unwrap().starts_with("bucket s3://"));
    ours.unwrap()["checks"].to_string()
}

#[test]
fn doctor_passes_a_good_bucket_and_leaves_nothing_in_it() {
    let fleet = Fleet::new();
    let report = doctor(&fleet.launch());
    assert_mentions(&report, &["it is empty", "are enforced"]);
    assert!(!report.contains("failed") && fleet.bucket.list("").is_empty(), "{report}");
    fleet.replica().repo(MINE).upload(&fleet.image.config).has_status(201);
    assert_mentions(&doctor(&fleet.launch()), &["names 1 objects"]);
    fleet.flip_a_byte("journal");
    assert_mentions(&doctor(&fleet.launch()), &["failed", "journal is damaged"]);
}

#[test]
fn a_server_that_ignores_conditions_gets_no_push() {
    let fleet = Fleet::new();
    let relay = Relay::to(fleet.bucket.server);
    let launch = relay.attach(fleet.launch()).env("AWS_SKIP_SIGNATURE", "true");
    assert!(!doctor(&launch).contains("failed"));
    relay.set(Fault::IgnoreConditions);
    assert_mentions(&doctor(&launch), &["failed", "does not enforce conditional writes"]);
    launch.start().repo(MINE).upload(&fleet.image.config).is_error(503).mentions(&["conditional writes"]);
}

#[test]
fn mistakes_in_the_settings_are_named_and_no_key_is_shown() {
    let fleet = Fleet::new();
    let with = |name, value: &str| fleet.launch().env(name, value);
    assert_mentions(&with("AWS_ALLOW_HTTP", "").refusal(), &["AWS_ALLOW_HTTP=true"]);
    assert_mentions(&with("AWS_SECRET_ACCESS_KEY", "").refusal(), &["AWS_*", "SecretAccessKey"]);
    assert!(!with("AWS_ALLOW_HTTP", "").cli("check").output().unwrap().status.success());
    fleet.launch().run("check");
    let secret = fleet.launch();
    let peered = secret
        .clone()
        .args(["--peer", "127.0.0.1:1", "--peer-secret-file"])
        .arg(secret.write("secret", "s".repeat(40)));
    assert_mentions(&peered.refusal(), &["--bucket and --peer"]);
    let with_login = format!("http://me:hunter2@{}", fleet.bucket.server);
    let refusals = [
        with("AWS_ENDPOINT_URL", &with_login).refusal(),
        alone().arg("--bucket=s3://me:hunter2@a").refusal(),
    ];
    for refusal in refusals {
        assert!(refusal.contains("AWS_ENDPOINT_URL") && !refusal.contains("hunter2"), "{refusal}");
    }
    for (launch, code, advice) in [
        (with("PULLGATE_BUCKET", "s3://absent"), "NoSuchBucket", "create the bucket"),
        (with("AWS_SECRET_ACCESS_KEY", "hunter2"), "SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"),
    ] {
        assert_mentions(&doctor(&launch), &["failed", code, advice]);
        let gate = launch.start();
        assert!(!gate.wait_for_log(&["without the bucket", code]).contains("hunter2"));
        gate.repo(MINE).call("POST", "blobs/uploads/").send().is_error(503).mentions(&[code]);
        hub(&gate, APP).pull("v1", &fleet.image);
    }
}

#[test]
fn offline_a_slow_bucket_is_waited_for_and_never_taken_to_lack_something() {
    let fleet = Fleet::new();
    fleet.launch().run("warm docker.io/team/app:v1");
    let (gate, relay) = fleet.relayed(&["--offline", "--upstream-timeout", "10m"]);
    let held = relay.hold("/cache/links/");
    std::thread::scope(|scope| {
        scope.spawn(|| hub(&gate, APP).pull_blob(&fleet.image.layers[0]));
        relay.wait_for_strike();
        // Longer than a pull with an upstream would wait.
        std::thread::sleep(std::time::Duration::from_millis(2500));
        held.open();
    });
}

#[test]
fn offline_a_hung_cache_holds_up_no_pushed_image_and_hides_no_push() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&["--offline", "--allow-push", "--upstream-timeout", "10m"]);
    gate.repo(APP).push("v1", &fleet.image);
    let _held = relay.hold("/cache/");
    hub(&gate, APP).pull("v1", &fleet.image);
    let moved = Image::small("moved");
    fleet.replica().repo(APP).push("v1", &moved);
    hub(&gate, APP).pull_manifest("v1", &moved.manifest);
}
