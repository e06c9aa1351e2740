//! What is written through one replica is there on all.

use serde_json::json;
use testkit::{Blob, Client, Image, Index, KIB, MIB, Pullgate, basic, wait_until};

use crate::site::{APP, MINE, in_parallel};
use crate::support::{Fault, Fleet};

#[test]
fn a_push_a_moved_tag_and_a_delete_are_seen_at_once_by_a_busy_replica() {
    let fleet = Fleet::new();
    let (one, other) = (fleet.replica(), fleet.replica());
    let (ours, theirs) = (one.repo(MINE), other.repo(MINE));
    for round in 0..3 {
        let image = Image::small(&format!("round {round}"));
        ours.push_blobs(&image);
        // Renews the other's lease just before the write.
        theirs.head_manifest("v1");
        ours.put_manifest("v1", &image.manifest).has_status(201);
        theirs.pull("v1", &image);
    }
    let image = Image::small("round 2");
    let signature = Image::referring_to(&image.manifest, "application/x-signature");
    ours.push_by_digest(&signature);
    assert_eq!(theirs.referrers(&image.manifest).json()["manifests"][0]["digest"], signature.manifest.digest);
    assert_eq!(theirs.get("tags/list").json()["tags"], json!(["v1"]));
    assert_eq!(other.get("/v2/_catalog").json()["repositories"], json!([MINE]));

    ours.delete_manifest(&image.manifest.digest).has_status(202);
    theirs.manifest("v1").has_error(404, "MANIFEST_UNKNOWN");
    ours.blob_call("DELETE", &image.config).send().has_status(202);
    theirs.blob(&image.config).has_error(404, "BLOB_UNKNOWN");
}

#[test]
fn an_upload_goes_on_wherever_its_next_request_lands() {
    let fleet = Fleet::new();
    let mut replicas = [fleet.replica(), fleet.replica(), fleet.replica()];
    let blob = Blob::seeded("chunked", 10 * MIB);
    let patch = |gate: &Pullgate, location: &str, start: usize, end: usize| {
        let call =
            gate.client().call("PATCH", location).header("content-range", format!("{start}-{}", end - 1));
        call.body(blob.bytes.slice(start..end))
    };
    let location = replicas[0].repo(MINE).start_upload();
    patch(&replicas[1], &location, 0, 100).send().has_status(202);
    patch(&replicas[2], &location, 0, 100).send().has_status(416).has_header("range", "0-99");
    patch(&replicas[0], &location, 100, 9 * MIB).send().has_status(202);
    replicas[0].kill();
    replicas[2].get(&location).has_status(204).has_header("range", format!("0-{}", 9 * MIB - 1));
    let closing = replicas[1].repo(MINE).closing_call(&location, &blob);
    closing.body(blob.bytes.slice(9 * MIB..)).send().has_status(201);

    replicas[2].repo(MINE).head_blob(&blob).describes(&blob);
    replicas[2].repo(MINE).pull_blob(&blob);
    replicas[2].get(&location).has_error(404, "BLOB_UPLOAD_UNKNOWN");
    replicas[2].repo("dev/other").head_blob(&blob).has_status(404);
    replicas[2].repo("dev/other").mount(&blob, MINE).has_status(201);
    replicas[1].repo("dev/other").pull_blob(&blob);
}

#[test]
fn an_upload_as_docker_makes_it_is_written_once_and_a_wrong_digest_is_refused_anywhere() {
    let fleet = Fleet::new();
    let (one, other) = (fleet.replica(), fleet.replica());
    let blob = Blob::seeded("streamed", 100 * KIB);
    let upload = |claimed: &Blob| {
        let location = one.repo(MINE).start_upload();
        other.client().call("PATCH", &location).body(blob.bytes.clone()).send().has_status(202);
        one.repo(MINE).closing_call(&location, claimed).body("").send()
    };
    upload(&blob).has_status(201);
    assert_eq!(fleet.kept_keys(&blob).len(), 1);
    upload(&Blob::seeded("another", 100 * KIB)).has_error(400, "DIGEST_INVALID");
    upload(&blob.clone().by_sha512()).has_status(201);
    fleet.replica().repo(MINE).pull_blob(&blob.by_sha512());
}

#[test]
fn memory_does_not_grow_with_an_upload() {
    let gate = Fleet::new().replica();
    gate.repo(MINE).upload(&Blob::seeded("warm-up", MIB)).has_status(201);
    let before = gate.peak_memory();
    gate.repo(MINE).upload(&Blob::seeded("large", 128 * MIB)).has_status(201);
    let growth = gate.peak_memory() - before;
    assert!(growth < 64 * MIB, "grew by {growth} bytes");
}

#[test]
fn of_two_chunks_for_one_place_on_two_replicas_one_is_refused() {
    let fleet = Fleet::new();
    let ((slow, relay), fast) = (fleet.relayed(&[]), fleet.replica());
    let (location, blob) = (fast.repo(MINE).start_upload(), Blob::seeded("winner", 100));
    let gate = relay.hold("/kept/");
    let mut loser = slow.client().call("PATCH", &location).body("loser").begin();
    relay.wait_for_strike();
    fast.client().call("PATCH", &location).body(blob.bytes.clone()).send().has_status(202);
    gate.open();
    loser.response().has_status(416).has_header("range", "0-99");
    slow.repo(MINE).closing_call(&location, &blob).body("").send().has_status(201);
}

#[test]
fn pushes_that_race_on_two_replicas_are_all_kept() {
    let fleet = Fleet::new();
    let replicas = [fleet.replica(), fleet.replica()];
    let image = |number| Image::small(&format!("racer {number}"));
    in_parallel(16, |number| replicas[number % 2].repo(MINE).push(&format!("v{number}"), &image(number)));
    let newcomer = fleet.replica();
    (0..16).for_each(|number| newcomer.repo(MINE).pull(&format!("v{number}"), &image(number)));
}

#[test]
fn a_commit_whose_reply_is_lost_counts_once() {
    let fleet = Fleet::new();
    let (gate, relay) = fleet.relayed(&[]);
    gate.repo(MINE).push("v1", &fleet.image);
    relay.set(Fault::CutReply("\r\nif-match:", 0));
    gate.repo(MINE).delete_manifest("v1").has_status(202);
    relay.wait_for_strike();
    gate.repo(MINE).manifest("v1").has_status(404);
}

#[test]
fn layers_that_a_client_skips_because_another_replica_had_them_are_taken_in() {
    let fleet = Fleet::new();
    let (one, other) = (fleet.replica(), fleet.replica());
    let index = Index::seeded("base", &["amd64"]);
    fleet.upstream.add_index(APP, "base", &index);
    one.repo(APP).pull_index("base", &index);
    let image = &index.images[0];
    image.blobs().chain([&image.manifest]).for_each(|blob| fleet.wait_for_link(blob));
    fleet.upstream.stop();

    other.repo(APP).put_manifest("mine", &index.manifest).has_status(201);
    fleet.bucket.list("cache/").iter().for_each(|(key, _)| fleet.bucket.delete(key));
    fleet.replica().repo(APP).pull_index("mine", &index);
}

#[test]
fn a_delete_that_collection_has_decided_on_cannot_hit_the_same_blob_pushed_again() {
    let fleet = Fleet::new();
    let (pusher, blob) = (fleet.replica(), &fleet.image.layers[0]);
    pusher.repo(MINE).upload(blob).has_status(201);
    let doomed = fleet.kept_keys(blob);

    let relay = crate::support::Relay::to(fleet.bucket.server);
    let gate = relay.hold("/kept/");
    let collector =
        relay.attach(fleet.launch()).args(["--gc-grace", "1s", "--upstream-timeout", "10m"]).start();
    relay.wait_for_strike();
    pusher.repo(MINE).put_manifest("v1", &fleet.image.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    pusher.repo(MINE).push("v1", &fleet.image);
    gate.open();

    collector.wait_for_log(&["collected in the bucket"]);
    assert_eq!(fleet.bucket.read(&doomed[0]), None);
    fleet.replica().repo(MINE).pull("v1", &fleet.image);
}

#[test]
fn what_is_deleted_or_abandoned_is_collected_and_what_is_named_stays() {
    let fleet = Fleet::new();
    let (gate, gone) = (fleet.replica(), Image::small("gone"));
    gate.repo(MINE).push("v1", &fleet.image);
    gate.repo("dev/gone").push("v1", &gone);
    gate.repo("dev/gone").delete_manifest(&gone.manifest.digest).has_status(202);
    gate.client().call("PATCH", &gate.repo(MINE).start_upload()).body("abandoned").send().has_status(202);

    let _collector = fleet.launch().args(["--gc-grace", "1s"]).start();
    let named = fleet.image.blobs().count() + 1;
    wait_until("collection", || {
        fleet.bucket.list("kept/").len() == named && fleet.bucket.list("uploads/").is_empty()
    });
    fleet.replica().repo(MINE).pull("v1", &fleet.image);
    assert_eq!(gate.get("/v2/_catalog").json()["repositories"], json!([MINE]));
}

#[test]
fn replicas_have_one_ca_and_take_each_others_tokens_even_if_one_started_without_the_bucket() {
    let fleet = Fleet::new();
    let users = format!("ci:{}\n", bcrypt::hash("letmein", 4).unwrap());
    let guarded = |launch: testkit::Launch| {
        let file = launch.write("htpasswd", &users);
        launch.env("PULLGATE_HTPASSWD", file).arg("--anonymous-pull").start()
    };
    let relay = crate::support::Relay::to(fleet.bucket.server);
    relay.set(Fault::Down);
    let (one, other) = (guarded(fleet.launch()), guarded(fleet.launch()));
    let mut late = guarded(relay.attach(fleet.launch()));
    let token = one.client().authorized(basic("ci", "letmein")).get("/v2/token").json()["token"].take();
    let authority = one.get("/ca.crt").body;
    let client = |gate: &Pullgate| -> Client {
        gate.client().tls("localhost", &authority).authorized(format!("Bearer {}", token.as_str().unwrap()))
    };
    client(&other).repo(MINE).push("v1", &fleet.image);

    assert_ne!(late.get("/ca.crt").body, authority);
    relay.set(Fault::None);
    wait_until("the shared CA", || late.get("/ca.crt").body == authority);
    client(&late).repo(MINE).start_upload();
    relay.set(Fault::Down);
    late.restart();
    client(&late).get("/v2/").has_status(200);
}
