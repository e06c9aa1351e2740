//! A store written by the first released format opens whole.
//!
//! `tests/fixtures/store-v1` was written by pullgate itself. Never change it: a new format gets a
//! fixture of its own beside it.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};
use testkit::disk::{copy_tree, files_under};
use testkit::{Blob, FakeRegistry, Repo, Response};

use super::healing::verify;
use crate::site::{APP, MINE, hub, pullgate};
use crate::yaml;

/// Checks a response against its own digest, and notes the digest.
#[track_caller]
fn receive(response: Response, seen: &mut BTreeSet<String>) -> Blob {
    let response = response.has_status(200);
    let mut blob = Blob::new(response.header("content-type"), response.body.clone());
    if response.header("docker-content-digest").starts_with("sha512:") {
        blob = blob.by_sha512();
    }
    response.delivers(&blob);
    seen.insert(blob.digest.clone());
    blob
}

/// Pulls a manifest and everything below it.
fn pull_all(repo: &Repo, reference: &str, seen: &mut BTreeSet<String>) -> Blob {
    let manifest = receive(repo.manifest(reference), seen);
    let document: Value = serde_json::from_slice(&manifest.bytes).unwrap();
    assert_eq!(document["mediaType"], manifest.media_type);
    let listed = |field: &str| document[field].as_array().into_iter().flatten();
    let digest = |descriptor: &Value| descriptor["digest"].as_str().unwrap().to_owned();
    for child in listed("manifests").map(digest) {
        pull_all(repo, &child, seen);
    }
    for blob in listed("layers").chain(document.get("config")).map(digest) {
        assert_eq!(receive(repo.get(&format!("blobs/{blob}")), seen).digest, blob);
    }
    manifest
}

fn digests_stored_in(store: &Path) -> BTreeSet<String> {
    let digests_of = |tier: &str| {
        let blobs = store.join(tier).join("blobs");
        let digest = |file: &Path| file.strip_prefix(&blobs).unwrap().to_str().unwrap().replace('/', ":");
        files_under(&blobs).iter().map(|file| digest(file)).collect::<Vec<_>>()
    };
    ["cache", "kept"].into_iter().flat_map(digests_of).collect()
}

#[test]
fn every_blob_tag_and_referrer_of_a_version_1_store_is_served() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-v1");
    let (copy, upstream) = (tempfile::tempdir().unwrap(), FakeRegistry::start());
    copy_tree(&fixture, copy.path());
    upstream.stop();
    let gate = pullgate().data_dir(copy.path()).registries(yaml::hub_at(&[&upstream])).start();

    let (app, mine, mut seen) = (hub(&gate, APP), gate.repo(MINE), BTreeSet::new());
    for tag in ["v1", "Multi"] {
        pull_all(&app, tag, &mut seen);
    }
    let pushed = pull_all(&mine, "v1", &mut seen);
    let referrer = mine.referrers(&pushed).json()["manifests"][0].take();
    assert_eq!(referrer["artifactType"], "application/vnd.test.signature");
    pull_all(&mine, referrer["digest"].as_str().unwrap(), &mut seen);

    assert_eq!(seen, digests_stored_in(&fixture));
    assert_eq!(seen.iter().filter(|digest| digest.starts_with("sha512:")).count(), 2);
    assert_eq!(app.get("tags/list").json()["tags"], json!(["Multi", "v1"]));
    assert_eq!(gate.get("/v2/_catalog").json()["repositories"], json!([MINE]));
    assert!(verify(&gate, &[]).status.success());
}
