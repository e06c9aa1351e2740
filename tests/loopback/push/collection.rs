//! Unreferenced pushed blobs and abandoned uploads are collected while serving.

use std::time::{SystemTime, UNIX_EPOCH};

use testkit::{Blob, Image, Index, KIB, Pullgate, wait_until};

use crate::site::{APP, MINE, Site, pullgate};

/// The grace period is cut short only after the pushing, which a busy machine could make outlast it.
fn shorten_grace(gate: &mut Pullgate) {
    gate.restart_with(|launch| launch.args(["--gc-grace", "1s"]));
}

/// Returns once everything that was garbage at the time of the call has had its turn.
fn wait_for_collection(gate: &Pullgate) {
    let marker = Blob::seeded("marker", 10);
    gate.repo("dev/marker").post_call(&marker).send().has_status(201);
    wait_until("a collection", || !gate.kept_file(&marker).exists());
}

#[test]
fn unreferenced_blobs_and_abandoned_uploads_go_while_the_rest_is_served() {
    let mut gate = pullgate().start();
    let (image, orphan) = (Image::small("mine"), Blob::seeded("orphan", KIB));
    gate.repo(MINE).push("v1", &image);
    shorten_grace(&mut gate);
    let mine = gate.repo(MINE);
    mine.post_call(&orphan).send().has_status(201);
    let abandoned = mine.start_upload();

    wait_until("the garbage to go", || {
        mine.pull("v1", &image);
        !gate.kept_file(&orphan).exists() && gate.files("kept/uploads").is_empty()
    });
    mine.blob(&orphan).is_error(404);
    gate.get(&abandoned).has_error(404, "BLOB_UPLOAD_UNKNOWN");
}

#[test]
fn blobs_whose_manifest_is_yet_to_come_are_spared_within_the_grace_period() {
    let mut gate = pullgate().start();
    let (image, elder) = (Image::small("mine"), Blob::seeded("elder", 10));
    gate.repo(MINE).push_blobs(&image);
    gate.repo("dev/elder").upload(&elder).has_status(201);
    gate.restart_with(|launch| launch.args(["--gc-grace", "8s"]));
    for (repository, uploaded) in [("dev+elder", UNIX_EPOCH), ("dev+mine", SystemTime::now())] {
        for link in gate.files(&format!("kept/pushed/{repository}")) {
            std::fs::File::open(link).unwrap().set_modified(uploaded).unwrap();
        }
    }
    wait_until("a collection", || !gate.kept_file(&elder).exists());
    gate.repo(MINE).put_manifest("v1", &image.manifest).has_status(201);
    gate.repo(MINE).pull("v1", &image);
}

#[test]
fn untagged_manifests_children_and_referrers_are_not_garbage() {
    let mut site = Site::with_flags(&["--cache-size", "1MiB"]);
    let (index, successor) = (Index::seeded("multi", &["amd64", "arm64"]), Image::small("successor"));
    let signature = Image::referring_to(&index.manifest, "application/vnd.test.signature");
    for image in index.images.iter().chain([&signature, &successor]) {
        site.gate.repo(MINE).push_by_digest(image);
    }
    shorten_grace(&mut site.gate);
    wait_for_collection(&site.gate);
    let mine = site.gate.repo(MINE);
    for manifest in [&index.manifest, &successor.manifest] {
        mine.put_manifest("v1", manifest).has_status(201);
    }
    site.crowd_out(&site.cache_blob("newest", KIB));
    wait_for_collection(&site.gate);

    site.upstream.stop();
    mine.pull_index(&index.manifest.digest, &index);
    mine.pull(&signature.manifest.digest, &signature);
}

#[test]
fn deleting_a_manifest_frees_the_blobs_that_no_other_repository_uses() {
    let mut gate = pullgate().start();
    let doomed = Image::small("doomed");
    let survivor = Image::of_layers("survivor", vec![doomed.layers[0].clone()]);
    gate.repo(MINE).push("v1", &doomed);
    gate.repo("dev/other").push("v1", &survivor);
    shorten_grace(&mut gate);
    gate.repo(MINE).delete_manifest(&doomed.manifest.digest).has_status(202);

    let freed = [&doomed.manifest, &doomed.config, &doomed.layers[1]];
    wait_until("the space to be freed", || freed.iter().all(|blob| !gate.kept_file(blob).exists()));
    gate.repo("dev/other").pull("v1", &survivor);
}

#[test]
fn uploads_left_by_a_killed_process_are_collected() {
    let mut gate = pullgate().start();
    gate.client().call("PATCH", &gate.repo(MINE).start_upload()).body("part").send().has_status(202);
    gate.repo(MINE).upload(&Blob::seeded("orphan", KIB)).has_status(201);
    shorten_grace(&mut gate);
    wait_until("the leftovers to go", || gate.files("kept").is_empty());
}

#[test]
fn a_damaged_manifest_or_link_neither_stops_collection_nor_costs_an_image_its_layers() {
    let mut gate = pullgate().start();
    let (damaged, image) = (Image::small("damaged"), Image::small("sound"));
    gate.repo("dev/damaged").push("v1", &damaged);
    gate.repo(MINE).push("v1", &image);
    gate.stop();
    testkit::disk::truncate(&gate.kept_file(&damaged.manifest), 0);
    testkit::disk::truncate(&gate.files("kept/pushed/dev+damaged/tags")[0], 0);

    shorten_grace(&mut gate);
    wait_for_collection(&gate);
    gate.repo(MINE).pull("v1", &image);
    assert!(damaged.blobs().all(|blob| gate.kept_file(blob).exists()));
}

#[test]
fn what_a_push_took_from_the_cache_goes_back_there() {
    let abandoned_mount = |site: &Site| drop(site.gate.repo(MINE).mount(site.layer(), APP).has_status(201));
    let abandoned_upload = |site: &Site| site.gate.repo(MINE).push_blobs(&site.image);
    let deleted_push = |site: &Site| {
        site.gate.repo(MINE).push("v1", &site.image);
        site.gate.repo(MINE).delete_manifest(&site.image.manifest.digest).has_status(202);
    };
    let refused_push = |site: &Site| {
        let image = Image::of_layers("refused", vec![site.layer().clone(), Blob::seeded("absent", KIB)]);
        site.gate.repo(APP).upload(&image.config).has_status(201);
        site.gate.repo(APP).put_manifest("v2", &image.manifest).is_error(400);
    };
    let ways: [fn(&Site); 4] = [abandoned_mount, abandoned_upload, deleted_push, refused_push];
    crate::site::in_parallel(ways.len(), |way| {
        let mut site = Site::start().warmed();
        ways[way](&site);
        assert!(site.gate.kept_file(site.layer()).exists());
        site.upstream.stop();
        shorten_grace(&mut site.gate);
        wait_until("a collection", || site.gate.files("kept").is_empty());
        site.pull();
        site.gate.restart();
        site.pull();
    });
}
