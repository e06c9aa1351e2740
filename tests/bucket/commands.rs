//! Commands, run on one replica or on none.

use testkit::{Image, Index, assert_mentions};

use crate::site::{APP, MINE, hub};
use crate::support::{Fleet, alone};
use crate::yaml;

const V1: &str = "docker.io/team/app:v1";

#[test]
fn an_import_is_on_every_replica_when_it_ends_and_so_is_its_removal() {
    let fleet = Fleet::new();
    let outside = alone().registries(yaml::hub_at(&[&fleet.upstream]));
    outside.run(&format!("export {V1} -o all.tar"));
    let [one, other] = [(); 2].map(|()| fleet.launch().arg("--offline").start());
    hub(&other, APP).manifest("v1").has_status(404);
    one.launch().run(&format!("import {}", outside.path("all.tar").display()));
    hub(&other, APP).pull("v1", &fleet.image);
    assert_mentions(
        &one.launch().run(&format!("explain {V1} --offline")),
        &["(imported)", "3 of its 3 blobs"],
    );
    { one }.kill();

    // A machine that is no replica, and has nothing on its disk.
    let visitor = fleet.launch();
    assert_eq!(visitor.images()[0]["complete"], true);
    let next = Image::of_layers("next", fleet.image.layers.clone());
    fleet.upstream.add_image(APP, "v2", &next);
    outside.write("site.txt", visitor.run("inventory") + "\n");
    outside.run("export docker.io/team/app:v2 --without site.txt -o delta.tar");
    fleet.launch().run(&format!("import {}", outside.path("delta.tar").display()));
    hub(&other, APP).pull("v2", &next);
    fleet.launch().run(&format!("export {V1} --offline -o again.tar"));

    fleet.launch().run(&format!("rm {V1}"));
    hub(&other, APP).manifest("v1").has_status(404);
    hub(&other, APP).blob(&fleet.image.config).has_status(404);
    assert!(
        !other.cached_file(&fleet.image.manifest).exists() && other.cached_file(&next.layers[0]).exists()
    );
    hub(&other, APP).pull("v2", &next);
}

#[test]
fn a_pin_holds_a_tag_on_every_replica_until_any_of_them_unpins_it() {
    let fleet = Fleet::new();
    let (one, other, moved) = (fleet.replica(), fleet.replica(), Image::small("moved"));
    one.launch().run(&format!("pin {V1}"));
    fleet.upstream.add_image(APP, "v1", &moved);
    fleet.upstream.forget_requests();
    hub(&other, APP).pull("v1", &fleet.image);
    assert_eq!(fleet.upstream.count(""), 0);
    other.launch().run(&format!("unpin {V1}"));
    hub(&one, APP).pull("v1", &moved);
}

#[test]
fn rm_takes_a_cached_image_out_of_the_bucket_and_off_every_disk() {
    let fleet = Fleet::new();
    let (running, mut stopped) = (fleet.replica(), fleet.replica());
    [&running, &stopped].iter().for_each(|gate| hub(gate, APP).pull("v1", &fleet.image));
    stopped.stop();
    fleet.wait_until_shared();
    fleet.upstream.stop();
    // This one never had it.
    fleet.launch().run(&format!("rm {V1}"));

    stopped.restart();
    for gate in [&running, &stopped, &fleet.replica()] {
        hub(gate, APP).manifest("v1").is_error(503);
        hub(gate, APP).blob(&fleet.image.layers[0]).is_error(503);
    }
    fleet.upstream.resume();
    hub(&running, APP).pull("v1", &fleet.image);
    fleet.wait_until_shared();
}

#[test]
fn a_data_directory_moves_into_the_bucket_with_its_cache_and_its_ca() {
    let fleet = Fleet::new();
    let (index, taken) = (Index::seeded("pushed", &["amd64", "arm64"]), Image::small("taken"));
    let (pinned, signature) =
        (Image::small("pinned"), Image::referring_to(&index.manifest, "application/x-signature"));
    fleet.upstream.add_image(APP, "pinned", &pinned);
    let mut old = alone().registries(yaml::hub_at(&[&fleet.upstream])).start();
    index.images.iter().chain([&signature]).for_each(|image| _ = old.repo(MINE).push_by_digest(image));
    old.repo(MINE).put_manifest("v1", &index.manifest).has_status(201);
    old.repo(MINE).push("taken", &fleet.image);
    old.launch().run("pin docker.io/team/app:pinned");
    old.launch().run(&format!("warm {V1}"));
    let authority = old.get("/ca.crt").body;
    old.stop();
    fleet.upstream.stop();
    fleet.launch().args(["--tls", "off"]).start().repo(MINE).push("taken", &taken);

    let attached = fleet.bucket.attach(old.launch());
    assert_mentions(&attached.fails("ls"), &["pullgate serve --bucket"]);
    let nowhere = testkit::ReservedPort::on_loopback();
    let cut_off = attached.clone().env("AWS_ENDPOINT_URL", format!("http://{}", nowhere.addr));
    assert_mentions(&cut_off.refusal(), &["cannot move", "it is unchanged"]);
    let mut moved = attached.start();
    moved.wait_for_log(&["the bucket has another dev/mine:taken", &fleet.image.manifest.digest]);
    fleet.wait_until_shared();
    moved.stop();
    assert!(moved.cached_file(&pinned.layers[0]).exists());
    assert_mentions(
        &moved.launch().run("explain localhost/dev/mine:v1"),
        &["was pushed", &index.manifest.digest],
    );

    let newcomer = fleet.replica();
    newcomer.repo(MINE).pull_index("v1", &index);
    newcomer.repo(MINE).pull("taken", &taken);
    newcomer.repo(MINE).pull(&fleet.image.manifest.digest, &fleet.image);
    assert_eq!(
        newcomer.repo(MINE).referrers(&index.manifest).json()["manifests"][0]["digest"],
        signature.manifest.digest
    );
    hub(&newcomer, APP).pull("pinned", &pinned);
    hub(&newcomer, APP).pull("v1", &fleet.image);
    assert_eq!(newcomer.get("/ca.crt").body, authority);

    // What is deleted afterwards does not come back from the old directory.
    newcomer.repo(MINE).delete_manifest("v1").has_status(202);
    moved.restart();
    moved.repo(MINE).manifest("v1").has_status(404);
    moved.stop();
    assert_mentions(&old.launch().remarks("ls"), &["was a replica of", &fleet.bucket.url()]);

    // The way back.
    let entries = std::fs::read_dir(old.data_dir()).unwrap().map(|entry| entry.unwrap().path());
    let aside = entries.into_iter().find(|path| path.to_string_lossy().contains("/moved-")).unwrap();
    std::fs::rename(aside, old.data_dir().join("kept")).unwrap();
    old.restart();
    old.repo(MINE).pull_index("v1", &index);
    hub(&old, APP).pull("pinned", &pinned);
    old.launch().run("verify");
}

#[test]
fn a_move_that_leaves_something_out_says_to_keep_the_directory() {
    let fleet = Fleet::new();
    let mut old = alone().registries(yaml::hub_at(&[&fleet.upstream])).start();
    old.launch().run(&format!("pin {V1}"));
    old.stop();
    std::fs::remove_file(old.kept_file(&fleet.image.layers[0])).unwrap();
    let moved = fleet.bucket.attach(old.launch()).start();
    moved.wait_for_log(&["lacks what was damaged; keep", "/moved-"]);
    assert!(!moved.log().contains("may be deleted"));
}

#[test]
fn a_delta_is_rebuilt_from_a_base_that_only_the_bucket_has() {
    let (fleet, content) = (Fleet::new(), testkit::seeded_bytes("app", 100_000));
    let layer = |start: usize| {
        testkit::Blob::new(testkit::media_type::OCI_LAYER, crate::site::gzip(&content[start..]))
    };
    let [old, new] = [0, 100].map(|start| Image::of_layers("app", vec![layer(start)]));
    let outside = alone().registries(yaml::hub_at(&[&fleet.upstream]));
    fleet.upstream.add_image(APP, "old", &old);
    fleet.upstream.add_image(APP, "new", &new);
    outside.run("export team/app:old -o first.tar");
    fleet.launch().run_on("import -", &outside.path("first.tar"));
    outside.write("site.txt", fleet.launch().run("inventory"));
    outside.run("export team/app:new --without site.txt --delta -o update.tar");
    assert!(outside.path("update.tar").metadata().unwrap().len() < 20_000);
    fleet.upstream.stop();
    fleet.launch().run_on("import -", &outside.path("update.tar"));
    hub(&fleet.launch().arg("--offline").start(), APP).pull("new", &new);
}
