//! The space on disk after many builds under one tag, and after `prune --cache`.

use testkit::{Image, KIB, MIB, Pullgate, assert_mentions, wait_until};

use super::pruning::{build, json, own_bytes, push_build, pushed_names, while_pulling};
use super::retention::retaining;
use crate::site::{APP, MINE, Site, pullgate};

fn has_only(gate: &Pullgate, image: &Image) -> bool {
    let sizes =
        gate.files("kept/blobs").into_iter().filter_map(|it| Some(it.metadata().ok()?.len() as usize));
    sizes.sum::<usize>() == own_bytes(image) + image.layers[0].size() && gate.files("kept/pushed").len() == 5
}

#[test]
fn a_hundred_rebuilds_leave_the_space_of_one_after_prune_and_no_pull_fails() {
    let (gate, builds) = (pullgate().start(), (0..100).map(build).collect::<Vec<_>>());
    let (mine, launch) = (gate.repo(MINE), gate.launch());
    push_build(&mine, "dev", &builds[0]);
    while_pulling(&gate, &builds, || {
        std::thread::scope(|scope| {
            let pushing =
                scope.spawn(|| builds[1..].iter().for_each(|image| push_build(&mine, "dev", image)));
            while !pushing.is_finished() {
                launch.run("prune --untagged");
            }
        });
    });
    launch.run("prune --untagged");
    assert!(has_only(&gate, &builds[99]), "{:?}", gate.files("kept"));
}

#[test]
fn a_hundred_rebuilds_leave_the_space_of_one_under_retention_and_no_pull_fails() {
    let (gate, builds) = (retaining(pullgate(), "{match: dev, untagged: 1s}").start(), (0..100).map(build));
    let builds: Vec<_> = builds.collect();
    push_build(&gate.repo(MINE), "dev", &builds[0]);
    while_pulling(&gate, &builds, || {
        builds[1..].iter().for_each(|image| push_build(&gate.repo(MINE), "dev", image));
        wait_until("the space to be freed", || has_only(&gate, &builds[99]));
    });
}

#[test]
fn what_an_older_release_pushed_gets_its_whole_time_from_the_first_pass() {
    let mut gate = pullgate().start();
    for name in [MINE, "marker"] {
        (0..2).for_each(|number| push_build(&gate.repo(name), "dev", &build(number)));
    }
    gate.stop();
    for link in gate.files("kept/pushed/dev+mine/manifests") {
        std::fs::write(&link, r#"{"mediaType":"application/vnd.oci.image.manifest.v1+json"}"#).unwrap();
        std::fs::File::open(link).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    gate.restart_with(|launch| {
        retaining(launch, "{match: dev, untagged: 1h}, {match: marker, untagged: 1s}")
    });
    gate.wait_for_log(&["retention removed", "marker"]);
    let listing = gate.launch().run("ls --pushed");
    assert_mentions(&listing, &[&format!("{MINE}@{}", build(0).manifest.digest), "1970-01-01"]);
    assert_mentions(&gate.launch().run("prune --untagged"), &[&build(0).manifest.digest]);
}

#[test]
fn a_damaged_repository_is_not_pruned_but_can_be_removed_without_a_server() {
    let mut gate = pullgate().start();
    (0..2).for_each(|number| push_build(&gate.repo(MINE), "dev", &build(number)));
    gate.stop();
    std::fs::write(&gate.files("kept/pushed/dev+mine/tags")[0], "?").unwrap();
    assert_mentions(&gate.launch().remarks("prune --untagged"), &["damaged", "0B freed"]);
    assert_eq!(pushed_names(&gate.launch()).len(), 2);
    gate.launch().run(&format!("rm --pushed {MINE}"));
    assert!(gate.files("kept/pushed").is_empty() && gate.files("kept/blobs").is_empty());
}

#[test]
fn prune_cache_empties_a_running_servers_cache_and_nothing_else() {
    let site = Site::start().warmed();
    let (launch, pinned) = (site.gate.launch(), Image::small("pinned"));
    site.upstream.add_image("team/pinned", "1", &pinned);
    launch.run("pin team/pinned:1");
    site.gate.repo(MINE).push("dev", &build(0));
    site.pull();

    let announced = json(&launch, "prune --cache --dry-run");
    assert!(site.gate.has_cached(site.layer()) && announced["freed"].as_u64().unwrap() > 43 * KIB as u64);
    assert_eq!(announced["images"][0]["name"], format!("docker.io/{APP}:v1"));
    assert_eq!(json(&launch, "prune --cache"), announced);
    assert!(site.gate.files("cache/blobs").is_empty());

    site.upstream.stop();
    site.app().manifest("v1").is_error(503);
    site.app().manifest(&site.image.manifest.digest).is_error(503);
    site.gate.repo("team/pinned").pull("1", &pinned);
    site.gate.repo(MINE).pull("dev", &build(0));
    site.upstream.resume();
    wait_until("the upstream to be asked again", || site.app().manifest("v1").status == 200);
    site.pull();
}

#[test]
fn prune_cache_breaks_no_pull_even_in_an_outage() {
    let site = Site::serving(Image::seeded("app", &[KIB, 16 * MIB, KIB]), &[]).warmed();
    let (launch, layers) = (site.gate.launch(), &site.image.layers);
    site.upstream.stop();
    site.pull_tag();
    assert_mentions(&launch.remarks("prune --cache"), &["spared", APP]);
    site.app().pull_blob(&layers[0]);
    let download = site.app().blob_call("GET", &layers[1]).open().read_to(KIB);
    launch.run("prune --cache");
    download.finish().delivers(&layers[1]);
    site.app().pull_blob(&layers[2]);
    site.app().pull_blob(&site.image.config);
    wait_until("the cache to be empty", || launch.run("prune --cache").contains(APP));
}
