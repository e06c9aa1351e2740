//! Unreferenced pushed blobs and abandoned uploads are collected while serving.

use testkit::{Blob, Image, Index, KIB, Pullgate, wait_until};

use crate::site::{MINE, Site, pullgate};

const BRIEF_GRACE: &[&str] = &["--gc-grace", "2s"];

/// Returns once everything that was garbage at the time of the call has had its turn.
fn wait_for_collection(gate: &Pullgate) {
    let marker = Blob::seeded("marker", 10);
    gate.repo("dev/marker").upload(&marker).has_status(201);
    wait_until("a collection", || !gate.kept_file(&marker).exists());
}

#[test]
fn unreferenced_blobs_and_abandoned_uploads_go_after_the_grace_period_and_the_rest_stays() {
    let gate = pullgate().args(BRIEF_GRACE).start();
    let (mine, image, orphan) = (gate.repo(MINE), Image::small("mine"), Blob::seeded("orphan", KIB));
    mine.push("v1", &image);
    mine.upload(&orphan).has_status(201);
    let abandoned = mine.start_upload();
    gate.client().call("PATCH", &abandoned).body("part").send().has_status(202);

    wait_until("the garbage to go", || {
        mine.pull("v1", &image);
        !gate.kept_file(&orphan).exists() && gate.files("kept/uploads").is_empty()
    });
    mine.blob(&orphan).is_error(404);
    gate.get(&abandoned).has_error(404, "BLOB_UPLOAD_UNKNOWN");
}

#[test]
fn blobs_and_children_are_spared_within_the_grace_period_while_collections_run() {
    let gate = pullgate().args(["--gc-grace", "6s"]).start();
    let (mine, index) = (gate.repo(MINE), Index::seeded("multi", &["amd64", "arm64"]));
    let elder = Blob::seeded("elder", 10);
    mine.upload(&elder).has_status(201);
    // Whichever collection takes the elder blob finds the others unreferenced but too young.
    std::thread::sleep(std::time::Duration::from_secs(5));
    index.images.iter().for_each(|image| mine.push_blobs(image));
    wait_until("a collection", || !gate.kept_file(&elder).exists());
    for image in &index.images {
        mine.put_manifest(&image.manifest.digest, &image.manifest).has_status(201);
    }
    mine.put_manifest("v1", &index.manifest).has_status(201);
    mine.pull_index("v1", &index);
}

#[test]
fn untagged_manifests_children_and_referrers_are_not_garbage() {
    let site = Site::with_flags(&[BRIEF_GRACE, &["--cache-size", "1MiB"]].concat());
    let (mine, index) = (site.gate.repo(MINE), Index::seeded("multi", &["amd64", "arm64"]));
    let signature = Image::referring_to(&index.manifest, "application/vnd.test.signature");
    for image in index.images.iter().chain([&signature]) {
        mine.push_by_digest(image);
    }
    wait_for_collection(&site.gate);
    mine.put_manifest("v1", &index.manifest).has_status(201);
    mine.push("v1", &Image::small("successor"));
    site.crowd_out(&site.cache_blob("newest", KIB));
    wait_for_collection(&site.gate);

    site.upstream.stop();
    mine.pull_index(&index.manifest.digest, &index);
    mine.pull(&signature.manifest.digest, &signature);
}

#[test]
fn deleting_a_manifest_frees_the_blobs_that_no_other_repository_uses() {
    let gate = pullgate().args(BRIEF_GRACE).start();
    let doomed = Image::small("doomed");
    let survivor = Image::of_layers("survivor", vec![doomed.layers[0].clone()]);
    gate.repo(MINE).push("v1", &doomed);
    gate.repo("dev/other").push("v1", &survivor);
    gate.repo(MINE).delete_manifest(&doomed.manifest.digest).has_status(202);

    let freed = [&doomed.manifest, &doomed.config, &doomed.layers[1]];
    wait_until("the space to be freed", || freed.iter().all(|blob| !gate.kept_file(blob).exists()));
    gate.repo("dev/other").pull("v1", &survivor);
}

#[test]
fn uploads_left_by_a_killed_process_are_collected() {
    let mut gate = pullgate().args(BRIEF_GRACE).start();
    gate.client().call("PATCH", &gate.repo(MINE).start_upload()).body("part").send().has_status(202);
    gate.repo(MINE).upload(&Blob::seeded("orphan", KIB)).has_status(201);
    gate.restart();
    wait_until("the leftovers to go", || gate.files("kept").is_empty());
}

#[test]
fn a_damaged_manifest_or_link_neither_stops_collection_nor_costs_an_image_its_layers() {
    let mut gate = pullgate().args(BRIEF_GRACE).start();
    let (damaged, image) = (Image::small("damaged"), Image::small("sound"));
    gate.repo("dev/damaged").push("v1", &damaged);
    gate.repo(MINE).push("v1", &image);
    gate.stop();
    testkit::disk::truncate(&gate.kept_file(&damaged.manifest), 0);
    testkit::disk::truncate(&gate.files("kept/pushed/dev+damaged/tags")[0], 0);

    gate.restart();
    wait_for_collection(&gate);
    gate.repo(MINE).pull("v1", &image);
    assert!(damaged.blobs().all(|blob| gate.kept_file(blob).exists()));
}
