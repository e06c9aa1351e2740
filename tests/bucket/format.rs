//! The bucket's format. `tests/fixtures/bucket-v1` is a bucket as version 1 wrote it, and never changes.

use std::path::Path;

use serde_json::json;
use testkit::disk::files_under;
use testkit::{Blob, Image, assert_mentions};

use crate::site::{APP, MINE, NEVER_GIVE_UP, hub, let_background_work_run};
use crate::support::{Fault, Fleet, Relay};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bucket-v1");

fn image(seed: &str) -> Image {
    Image::seeded(seed, &[64])
}

#[test]
fn a_version_1_bucket_is_served_whole_and_written_to() {
    let fleet = Fleet::new();
    fleet.upstream.stop();
    copy_fixture(&fleet, &[""]);
    let gate = fleet.replica();
    let (mine, pushed) = (gate.repo(MINE), image("pushed"));
    // The first is in the snapshot, and the second in the journal.
    mine.pull("v1", &pushed);
    mine.pull("v2", &image("later"));
    assert_eq!(mine.get("tags/list").json()["tags"], json!(["v1", "v2"]));
    assert_eq!(
        mine.referrers(&pushed.manifest).json()["manifests"][0]["artifactType"],
        "application/x-signature"
    );
    hub(&gate, APP).pull("cached", &image("cached"));
    hub(&gate, APP).pull("pinned", &image("pinned"));
    hub(&gate, APP).manifest("removed").is_error(503);
    assert!(gate.launch().images().iter().any(|it| it["kept"] == "pinned"));

    let (upload, blob) = (&fleet.bucket.list("uploads/")[0].0, Blob::seeded("unfinished", 64));
    let closing = mine.closing_call(&format!("/v2/{MINE}/blobs/{upload}"), &blob);
    closing.body(blob.bytes.slice(32..)).send().has_status(201);
    mine.push("v3", &fleet.image);
    gate.launch().run("verify");
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let fleet = Fleet::new();
    fleet.bucket.write("format", "pullgate bucket 2\n");
    assert_mentions(&fleet.launch().refusal(), &["pullgate bucket 2", "use a newer pullgate"]);
    assert_eq!(fleet.bucket.list("").len(), 1);
}

#[test]
fn a_prefix_with_somebody_elses_objects_where_collection_looks_is_refused() {
    let fleet = Fleet::new();
    fleet.bucket.write("photos/cat", "cat");
    fleet.bucket.write("uploads/dog", "dog");
    assert_mentions(&fleet.launch().refusal(), &["under uploads/", "use another prefix"]);
    assert_eq!(fleet.bucket.list("").len(), 2);
    fleet.bucket.delete("uploads/dog");
    fleet.replica().repo(MINE).push("v1", &fleet.image);
}

#[test]
fn a_running_replica_stops_writing_to_a_journal_of_a_newer_format() {
    let fleet = Fleet::new();
    let gate = fleet.replica();
    gate.repo(MINE).push("v1", &fleet.image);
    let sealed = fleet.bucket.read("journal").unwrap();
    let json = str::from_utf8(&sealed).unwrap().split_once('\n').unwrap().1;
    let json = json.replacen('{', r#"{"format":"pullgate bucket 2","#, 1);
    let newer = format!("{}\n{json}", testkit::sha256(json.as_bytes()));
    fleet.bucket.write("journal", newer.clone());
    gate.repo(MINE).put_manifest("v2", &fleet.image.manifest).mentions(&["use a newer pullgate"]);
    assert_eq!(fleet.bucket.read("journal").unwrap(), newer);
    gate.repo(MINE).pull("v1", &fleet.image);
}

#[test]
fn writes_that_arrive_while_a_new_bucket_comes_up_wait_for_its_format() {
    for step in ["list-type=2", "/journal HTTP", "pullgate bucket 1"] {
        let fleet = Fleet::new();
        let relay = Relay::to(fleet.bucket.server);
        relay.set(Fault::Down);
        let gates = [(); 2].map(|()| relay.attach(fleet.launch()).args(NEVER_GIVE_UP).start());
        let held = relay.hold(step);
        relay.wait_for_strike();
        let writes = gates.each_ref().map(|gate| {
            let mine = gate.repo(MINE);
            hub(gate, APP).pull("v1", &fleet.image);
            [
                (mine.call("POST", "blobs/uploads/").begin(), 202),
                (mine.post_call(&fleet.image.config).begin(), 201),
            ]
        });
        let_background_work_run();
        let early: Vec<_> = fleet.bucket.list("").into_iter().filter(|(key, _)| key != "journal").collect();
        assert_eq!(early, [], "{step}");

        held.open();
        writes.into_iter().flatten().for_each(|(mut write, status)| _ = write.response().has_status(status));
        fleet.wait_until_shared();
        gates[0].repo(MINE).push("v1", &fleet.image);
        gates[1].repo(MINE).pull("v1", &fleet.image);
    }
}

#[test]
fn a_replica_that_started_without_the_bucket_writes_nothing_among_somebody_elses_objects() {
    for (key, text) in [("uploads/dog", "dog"), ("format", "pullgate bucket 2\n")] {
        let fleet = Fleet::new();
        fleet.bucket.write(key, text);
        let relay = Relay::to(fleet.bucket.server);
        relay.set(Fault::Down);
        let gate = relay.attach(fleet.launch()).start();
        relay.set(Fault::None);
        gate.repo(MINE).call("POST", "blobs/uploads/").send().mentions(&["another prefix"]);
        gate.repo(MINE).post_call(&fleet.image.config).send().mentions(&["another prefix"]);
        assert_eq!(fleet.bucket.list("").len(), 1);
    }
}

/// The fixture's objects whose keys begin so.
fn copy_fixture(fleet: &Fleet, starts: &[&str]) {
    for file in files_under(Path::new(FIXTURE)) {
        let key = file.strip_prefix(FIXTURE).unwrap().to_str().unwrap();
        if starts.iter().any(|start| key.starts_with(start)) {
            fleet.bucket.write(key, std::fs::read(&file).unwrap());
        }
    }
}

#[test]
fn a_bucket_that_was_left_without_a_format_is_taken_if_all_in_it_is_pullgates() {
    for starts in [&["uploads/"][..], &["kept/"], &["cache/"], &["uploads/", "kept/", "cache/", "journal"]] {
        let fleet = Fleet::new();
        copy_fixture(&fleet, starts);
        let gate = fleet.replica();
        gate.repo(MINE).push("v3", &fleet.image);
        assert_eq!(fleet.bucket.read("format").unwrap(), "pullgate bucket 1\n");
        if starts.contains(&"journal") {
            gate.repo(MINE).pull("v1", &image("pushed"));
        }
    }
}

#[test]
fn a_bucket_without_a_format_is_refused_if_anything_in_it_may_be_of_value() {
    let blob = crate::support::cached_key(&Blob::seeded("a model", 10));
    for (starts, key, why) in [
        (&["uploads/"][..], "uploads/6f1c1d0e-52c8-4f0b-9d57-0c7b1f6f3a11", "under uploads/"),
        (&["kept/"], "kept/notes", "under kept/"),
        (&["cache/"], "cache/blobs/thumbnail", "under cache/"),
        (&[], &blob, "under cache/"),
        (&["kept/"], "secrets/authority", "has lost its format and its journal"),
    ] {
        let fleet = Fleet::new();
        copy_fixture(&fleet, starts);
        fleet.bucket.write(key, "something");
        let before = fleet.bucket.list("");
        assert_mentions(&fleet.launch().refusal(), &[why]);
        assert_eq!(fleet.bucket.list(""), before);
    }
}
