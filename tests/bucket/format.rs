//! The bucket's format. `tests/fixtures/bucket-v1` is a bucket as version 1 wrote it, and never changes.

use std::path::Path;

use serde_json::json;
use testkit::disk::files_under;
use testkit::{Blob, Image, assert_mentions};

use crate::site::{APP, MINE, hub};
use crate::support::Fleet;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bucket-v1");

fn image(seed: &str) -> Image {
    Image::seeded(seed, &[64])
}

#[test]
fn a_version_1_bucket_is_served_whole_and_written_to() {
    let fleet = Fleet::new();
    fleet.upstream.stop();
    for file in files_under(Path::new(FIXTURE)) {
        fleet
            .bucket
            .write(file.strip_prefix(FIXTURE).unwrap().to_str().unwrap(), std::fs::read(&file).unwrap());
    }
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
