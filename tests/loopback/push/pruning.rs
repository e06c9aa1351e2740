//! Listing, removing and pruning pushed images. These run on a bucket too.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use serde_json::Value;
use testkit::{Blob, Image, Index, KIB, Launch, Pullgate, Repo, assert_mentions, wait_until};

use super::retention::retaining;
use crate::site::{MINE, pullgate};

pub fn pushed(launch: &Launch) -> Vec<Value> {
    serde_json::from_value(json(launch, "ls --pushed")["images"].take()).unwrap()
}

pub fn pushed_names(launch: &Launch) -> Vec<String> {
    pushed(launch).iter().map(|image| image["name"].as_str().unwrap().into()).collect()
}

pub fn json(launch: &Launch, line: &str) -> Value {
    serde_json::from_str(&launch.run(&format!("{line} --json"))).unwrap()
}

/// All builds have the same first layer.
pub fn build(number: usize) -> Image {
    Image::of_layers(
        &number.to_string(),
        vec![Blob::seeded("base", 64 * KIB), Blob::seeded(&number.to_string(), 8 * KIB)],
    )
}

/// As Docker does it: a blob that is there is not uploaded again.
pub fn push_build(repo: &Repo, tag: &str, image: &Image) {
    for blob in image.blobs().filter(|blob| repo.head_blob(blob).status == 404) {
        repo.upload(blob).has_status(201);
    }
    repo.put_manifest(tag, &image.manifest).has_status(201);
}

pub fn own_bytes(image: &Image) -> usize {
    image.manifest.size() + image.config.size() + image.layers[1].size()
}

#[track_caller]
pub fn assert_gone(repo: &Repo, image: &Image) {
    repo.head_manifest(&image.manifest.digest).has_status(404);
    repo.head_blob(&image.config).has_status(404);
}

fn push_index(repo: &Repo, tag: &str, index: &Index) {
    index.images.iter().for_each(|image| drop(repo.push_by_digest(image)));
    repo.put_manifest(tag, &index.manifest).has_status(201);
}

/// In both of cosign's forms.
fn sign(repo: &Repo, subject: &Blob) -> [Image; 2] {
    let [tagged, referrer] = [
        Image::small(&subject.digest),
        Image::referring_to(subject, "application/vnd.dev.sigstore.bundle.v0.3+json"),
    ];
    repo.push(&format!("{}.sig", subject.digest.replace(':', "-")), &tagged);
    repo.push_by_digest(&referrer);
    [tagged, referrer]
}

/// Runs `work` while a client pulls the tag `dev` again and again, as containerd does, and must never fail.
pub fn while_pulling(gate: &Pullgate, builds: &[Image], work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (is_done, mine) = (AtomicBool::new(false), gate.repo(MINE));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let digest =
                    mine.head_manifest("dev").has_status(200).header("docker-content-digest").to_owned();
                let image = builds.iter().find(|it| it.manifest.digest == digest).unwrap();
                mine.pull_manifest(&digest, &image.manifest);
                for blob in image.blobs() {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                    mine.pull_blob(blob);
                }
            }
        });
        let _stop = Stop(&is_done);
        work();
    });
}

#[test]
fn ls_shows_tags_overwritten_builds_platforms_sizes_and_times_but_no_parts() {
    let gate = pullgate().start();
    let (mine, launch, index) = (gate.repo(MINE), gate.launch(), Index::seeded("multi", &["amd64", "arm64"]));
    (0..2).for_each(|number| push_build(&mine, "dev", &build(number)));
    push_index(&mine, "multi", &index);
    sign(&mine, &index.manifest);
    mine.pull("dev", &build(1));

    let old = format!("{MINE}@{}", build(0).manifest.digest);
    assert_eq!(pushed_names(&launch), [format!("{MINE}:dev"), format!("{MINE}:multi"), old.clone()]);
    let [dev, multi, untagged] = pushed(&launch).try_into().unwrap();
    assert_eq!(dev["digest"], build(1).manifest.digest);
    assert_eq!(dev["size"], own_bytes(&build(1)) + 64 * KIB);
    assert_eq!(dev["platforms"], serde_json::json!(["linux/amd64"]));
    assert_eq!(multi["platforms"], serde_json::json!(["linux/amd64", "linux/arm64"]));
    assert!(dev["lastPull"].as_str().unwrap() >= dev["pushed"].as_str().unwrap());
    assert!(untagged["tag"].is_null() && untagged["lastPull"].is_null());
    assert_mentions(&launch.run("ls --pushed"), &["LAST PULL", "linux/amd64,linux/arm64", &old]);
    assert!(launch.images().is_empty());
}

#[test]
fn plain_rm_only_points_to_the_flag() {
    let gate = pullgate().start();
    for name in ["app", MINE] {
        gate.repo(name).push("dev", &build(0));
        assert_mentions(
            &gate.launch().fails(&format!("rm {name}:dev")),
            &[&format!("rm --pushed {name}:dev")],
        );
        gate.repo(name).pull("dev", &build(0));
    }
}

#[test]
fn rm_removes_a_tag_a_digest_or_a_repository() {
    let gate = pullgate().start();
    let (mine, other, launch) = (gate.repo(MINE), gate.repo("dev/mine/other"), gate.launch());
    let index = Index::seeded("multi", &["amd64", "arm64"]);
    (0..3).for_each(|number| push_build(&mine, &format!("v{number}"), &build(number)));
    push_index(&mine, "multi", &index);
    other.push("v2", &build(2));

    assert_mentions(&launch.remarks(&format!("rm --pushed localhost:5000/{MINE}:v0")), &["prune --untagged"]);
    mine.manifest("v0").has_status(404);
    mine.pull(&build(0).manifest.digest, &build(0));
    let report = json(&launch, &format!("rm --pushed {MINE}@{}", build(1).manifest.digest));
    assert_eq!(report["freed"], own_bytes(&build(1)));
    assert_gone(&mine, &build(1));
    let refused =
        launch.fails(&format!("rm --pushed {MINE}:v1 dev/absent {MINE}@{}", index.images[0].manifest.digest));
    assert_mentions(&refused, &["3 of 3", "ls --pushed", &format!("part of {}", index.manifest.digest)]);
    mine.pull_index("multi", &index);

    launch.write("list", format!("{MINE}\r\n{MINE}:multi\r\n"));
    assert_mentions(&launch.fails("rm --pushed -f list"), &[&format!("{MINE}:latest"), "1 of 2"]);
    launch.run(&format!("rm --pushed {MINE}"));
    assert_eq!(pushed_names(&launch), ["dev/mine/other:v2"]);
    assert_eq!(gate.get("/v2/_catalog").json()["repositories"], serde_json::json!(["dev/mine/other"]));
    other.pull("v2", &build(2));
    push_build(&mine, "v0", &build(0));
    assert_eq!(mine.get("tags/list").json()["tags"], serde_json::json!(["v0"]));
}

#[test]
fn prune_frees_what_a_dry_run_announces_even_if_it_was_just_pulled() {
    let gate = pullgate().start();
    let (mine, launch) = (gate.repo(MINE), gate.launch());
    for number in 0..3 {
        push_build(&mine, "dev", &build(number));
        mine.head_manifest("dev").has_status(200);
        mine.pull("dev", &build(number));
    }
    gate.repo("dev/other").push("1", &build(1));
    let announced = json(&launch, "prune --untagged --dry-run");
    assert_eq!(announced["freed"], own_bytes(&build(0)));
    assert_eq!((announced["images"].as_array().unwrap().len(), pushed(&launch).len()), (2, 4));
    assert_eq!(json(&launch, "prune --untagged"), announced);
    (0..2).for_each(|number| assert_gone(&mine, &build(number)));
    mine.pull("dev", &build(2));
    gate.repo("dev/other").pull("1", &build(1));
    assert_mentions(&launch.remarks("prune --untagged"), &["0 images removed", "0B freed"]);
}

#[test]
fn prune_keeps_children_and_signatures_with_their_image_and_removes_them_with_it() {
    let gate = pullgate().start();
    let (mine, old) = (gate.repo(MINE), Index::seeded("old", &["amd64", "arm64"]));
    let new = Index::new([("amd64", Image::small("new")), ("arm64", old.images[1].clone())]);
    let signatures = [&old, &new].map(|index| {
        push_index(&mine, "dev", index);
        [sign(&mine, &index.manifest), sign(&mine, &index.images[0].manifest)].concat()
    });
    gate.launch().run("prune --untagged");
    signatures[0].iter().chain([&old.images[0]]).for_each(|image| assert_gone(&mine, image));
    mine.pull_index("dev", &new);
    signatures[1].iter().for_each(|image| mine.pull(&image.manifest.digest, image));
    assert_eq!(mine.referrers(&new.manifest).json()["manifests"].as_array().unwrap().len(), 1);
    assert_eq!(mine.referrers(&old.manifest).json()["manifests"], serde_json::json!([]));
}

#[test]
fn prune_spares_a_pull_under_way_until_it_ends() {
    let gate = pullgate().start();
    let (mine, launch, old) = (gate.repo(MINE), gate.launch(), build(0));
    push_build(&mine, "dev", &old);
    mine.pull_manifest("dev", &old.manifest);
    push_build(&mine, "dev", &build(1));
    assert_mentions(&launch.remarks("prune --untagged"), &["spared", &old.manifest.digest, "0B freed"]);
    old.blobs().for_each(|blob| drop(mine.pull_blob(blob)));
    wait_until("the old build to go", || launch.run("prune --untagged").contains(&old.manifest.digest));
}

#[test]
fn prune_spares_an_index_between_the_platforms_of_a_copy() {
    let gate = pullgate().start();
    let (mine, launch, index) = (gate.repo(MINE), gate.launch(), Index::seeded("old", &["amd64", "arm64"]));
    push_index(&mine, "dev", &index);
    mine.pull_manifest("dev", &index.manifest);
    mine.pull_manifest(&index.images[0].manifest.digest, &index.images[0].manifest);
    push_build(&mine, "dev", &build(1));
    assert_mentions(&launch.remarks("prune --untagged"), &["spared", &index.manifest.digest]);
    index.images.iter().for_each(|image| mine.pull(&image.manifest.digest, image));
}

#[test]
fn prune_spares_a_pull_that_was_cut_off_in_its_last_layer() {
    let gate = pullgate().start();
    let old = Image::of_layers("old", vec![Blob::seeded("large", 32 << 20)]);
    let (mine, launch) = (gate.repo(MINE), gate.launch());
    push_build(&mine, "dev", &old);
    mine.pull_manifest("dev", &old.manifest);
    mine.pull_blob(&old.config);
    drop(mine.blob_call("GET", &old.layers[0]).open());
    push_build(&mine, "dev", &build(1));
    gate.wait_for_log(&["the client left"]);
    assert_mentions(&launch.remarks("prune --untagged"), &["spared", &old.manifest.digest]);
    mine.pull_blob(&old.layers[0]);
}

#[test]
fn prune_says_how_much_it_leaves_for_a_push() {
    let gate = pullgate().start();
    gate.repo(MINE).push("dev", &build(0));
    gate.repo(MINE).upload(&Blob::seeded("next", 64 * KIB)).has_status(201);
    assert_mentions(&gate.launch().remarks("prune --untagged"), &["64KiB of blobs are left"]);
}

#[test]
fn prune_spares_all_that_a_push_under_way_relies_on() {
    let gate = pullgate().start();
    let (mine, launch) = (gate.repo(MINE), gate.launch());
    let (old, child, slow) =
        (Index::seeded("old", &["arm64"]), Image::small("child"), Blob::seeded("slow", KIB));
    let upload = mine.start_upload();
    let upload = gate.client().call("PATCH", &upload).body(slow.bytes.clone()).send().has_status(202);
    push_index(&mine, "dev", &old);
    (0..2).for_each(|number| push_build(&mine, "dev", &build(number)));

    let last = Image::of_layers("last", vec![build(0).layers[1].clone(), slow.clone()]);
    mine.push_by_digest(&child);
    mine.head_manifest(&old.images[0].manifest.digest).has_status(200);
    mine.head_blob(&last.layers[0]).has_status(200);
    mine.upload(&last.config).has_status(201);
    assert_mentions(&launch.run("prune --untagged"), &[&build(0).manifest.digest, &old.manifest.digest]);

    mine.closing_call(upload.header("location"), &slow).send().has_status(201);
    mine.put_manifest(&last.manifest.digest, &last.manifest).has_status(201);
    let index = Index::new([("amd64", child), ("arm64", old.images[0].clone()), ("s390x", last)]);
    mine.put_manifest("dev", &index.manifest).has_status(201);
    mine.pull_index("dev", &index);
}

#[test]
fn a_registrys_repositories_are_imported_as_pushed_ones_beside_later_pushes() {
    let gate = pullgate().start();
    let (launch, index) = (gate.launch(), Index::seeded("multi", &["amd64", "arm64"]));
    let (first, second) = (build(0), build(1));
    write_registry(&launch, &[&first], "app", "1", &first.manifest);
    write_registry(&launch, &[&second], "app", "dev", &second.manifest);
    write_registry(&launch, &Vec::from_iter(&index.images), MINE, "m", &index.manifest);
    assert_mentions(&launch.remarks("import old"), &["--pushed"]);
    gate.repo("app").push("dev", &build(2));
    gate.wait_for_log(&["hides imported", "--pushed", "tags=2"]);

    assert_mentions(&launch.remarks("import --pushed old"), &["app:dev stays at", "3 images imported"]);
    launch.run("rm app:1 app:dev dev/mine:m");
    gate.repo("app").push("2", &build(3));
    assert_eq!(gate.repo("app").get("tags/list").json()["tags"], serde_json::json!(["1", "2", "dev"]));
    for (reference, number) in [("1", 0), (&second.manifest.digest, 1), ("dev", 2)] {
        gate.repo("app").pull(reference, &build(number));
    }
    gate.repo(MINE).pull_index("m", &index);
}

#[test]
fn an_import_keeps_the_order_in_which_a_registrys_tags_were_pushed() {
    let tags = ["c", "e", "a", "f", "b", "d"];
    let gate = retaining(pullgate(), "{match: app, keepLast: 2, untagged: 1s}").start();
    let launch = gate.launch();
    for (number, tag) in tags.iter().enumerate() {
        let image = build(number);
        let link = write_registry(&launch, &[&image], "app", tag, &image.manifest);
        let pushed = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1000 + number as u64);
        std::fs::File::open(link).unwrap().set_modified(pushed).unwrap();
    }
    launch.run("import --pushed old");
    wait_until("retention", || pushed_names(&launch).len() == 2);
    assert_eq!(gate.repo("app").get("tags/list").json()["tags"], serde_json::json!(["b", "d"]));
}

/// Into the storage directory `old` of a distribution registry. Returns the tag's file.
fn write_registry(
    launch: &Launch,
    images: &[&Image],
    name: &str,
    tag: &str,
    root: &Blob,
) -> std::path::PathBuf {
    let write = |path: String, bytes: &[u8]| {
        let path = launch.path(&format!("old/docker/registry/v2/{path}"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, bytes).unwrap();
        path
    };
    for blob in images.iter().flat_map(|it| it.blobs().chain([&it.manifest])).chain([root]) {
        write(format!("blobs/sha256/{}/{}/data", &blob.digest[7..9], &blob.digest[7..]), &blob.bytes);
    }
    write(format!("repositories/{name}/_manifests/tags/{tag}/current/link"), root.digest.as_bytes())
}
