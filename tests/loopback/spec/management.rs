//! "Content Management".

use serde_json::json;
use testkit::{Blob, Image, Launch, Pullgate};

use crate::site::{MINE, pullgate};

/// A registry with one image under the tags `v1` and `v2`.
fn with_image(launch: Launch) -> (Pullgate, Image) {
    let (gate, image) = (launch.start(), Image::small("mine"));
    for tag in ["v1", "v2"] {
        gate.repo(MINE).push(tag, &image);
    }
    (gate, image)
}

#[test]
fn deleting_a_tag_gives_202_and_removes_only_the_tag_for_good() {
    let (mut gate, image) = with_image(pullgate());
    gate.repo(MINE).pull("v1", &image);
    gate.repo(MINE).delete_manifest("v1").has_status(202);
    for _ in ["at once", "after a kill"] {
        gate.repo(MINE).manifest("v1").has_error(404, "MANIFEST_UNKNOWN");
        assert_eq!(gate.repo(MINE).get("tags/list").json()["tags"], json!(["v2"]));
        gate.repo(MINE).pull(&image.manifest.digest, &image);
        gate.restart();
    }
}

#[test]
fn deleting_a_manifest_gives_202_and_removes_it_with_its_tags_from_this_repository_only() {
    let (mut gate, image) = with_image(pullgate());
    gate.repo("dev/other").push("v1", &image);
    gate.repo(MINE).pull("v1", &image);
    gate.repo(MINE).delete_manifest(&image.manifest.digest).has_status(202);
    for _ in ["at once", "after a kill"] {
        for reference in [&image.manifest.digest, "v1", "v2"] {
            gate.repo(MINE).manifest(reference).is_error(404);
        }
        gate.repo("dev/other").pull("v1", &image);
        gate.restart();
    }
}

#[test]
fn a_deleted_referrer_is_no_longer_listed() {
    let (gate, image) = with_image(pullgate());
    let signature = Image::referring_to(&image.manifest, "application/vnd.test.signature");
    gate.repo(MINE).push_by_digest(&signature);
    gate.repo(MINE).delete_manifest(&signature.manifest.digest).has_status(202);
    assert_eq!(gate.repo(MINE).referrers(&image.manifest).json()["manifests"], json!([]));
}

#[test]
fn deleting_from_a_repository_that_does_not_exist_gives_404() {
    let (gate, image) = with_image(pullgate());
    gate.repo("dev/absent").delete_manifest(&image.manifest.digest).is_error(404);
}

#[test]
fn deleting_a_missing_tag_manifest_or_blob_gives_404() {
    let (gate, _) = with_image(pullgate());
    let missing = Blob::seeded("missing", 8);
    for reference in ["missing", &missing.digest] {
        gate.repo(MINE).delete_manifest(reference).has_error(404, "MANIFEST_UNKNOWN");
    }
    gate.repo(MINE).blob_call("DELETE", &missing).send().has_error(404, "BLOB_UNKNOWN");
}

#[test]
fn deleting_a_blob_gives_202_and_removes_it_from_this_repository_only() {
    let (gate, image) = with_image(pullgate());
    gate.repo("dev/other").push("v1", &image);
    gate.repo(MINE).blob_call("DELETE", &image.layers[0]).send().has_status(202);
    gate.repo(MINE).blob(&image.layers[0]).has_error(404, "BLOB_UNKNOWN");
    gate.repo("dev/other").pull("v1", &image);
}

#[test]
fn with_deletion_disabled_tags_manifests_and_blobs_give_405() {
    let (gate, image) = with_image(pullgate().env("REGISTRY_STORAGE_DELETE_ENABLED", "false"));
    let mine = gate.repo(MINE);
    for call in [
        mine.manifest_call("DELETE", "v1"),
        mine.manifest_call("DELETE", &image.manifest.digest),
        mine.blob_call("DELETE", &image.config),
    ] {
        call.send().has_error(405, "UNSUPPORTED");
    }
    mine.pull("v1", &image);
}
