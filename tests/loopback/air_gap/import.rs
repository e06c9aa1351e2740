//! Importing bundles.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Stdio};

use serde_json::json;
use testkit::{Blob, Image, MIB, Pullgate, assert_mentions, wait_until};

use super::support::{V1, far, far_with, holds, unpack};
use crate::site::{APP, Site, hub};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/loopback/air_gap");

#[test]
fn an_import_is_served_under_its_names_online_and_offline_with_no_cache() {
    let site = Site::start();
    let signatures = site.sign(&site.image.manifest);
    let import = format!("import {}", site.export(V1).display());
    for launch in [far(), crate::site::pullgate()] {
        launch.run(&import);
        let gate = launch.args(["--cache-size", "0"]).start();
        for repo in [hub(&gate, APP), gate.repo(APP), gate.repo("docker.io/team/app")] {
            repo.pull("v1", &site.image);
            signatures.are_served_by(&repo);
            assert_eq!(repo.get("tags/list").json()["tags"], json!([signatures.tag, "v1"]));
        }
        assert!(!gate.repo(APP).ns("quay.test").manifest("v1").is_clean_success());
        assert!(gate.files("cache").is_empty());
    }
}

#[test]
fn an_import_obeys_deny_and_is_not_missed() {
    let site = Site::start();
    let signatures = site.sign(&site.image.manifest);
    let mut far = far_with(&site.export(V1));
    assert_mentions(
        &far.launch().run(&format!("explain {V1} --offline")),
        &["(imported)", "3 of its 3 blobs"],
    );
    far.restart_with(|launch| launch.args(["--deny", "docker.io/team/*"]));
    let repo = hub(&far, APP);
    let replies = [repo.manifest("v1"), repo.manifest("v2"), repo.blob(site.layer()), repo.get("tags/list")];
    for reply in replies.into_iter().chain([repo.referrers(&signatures.subject)]) {
        reply.is_error(403);
    }
    assert_eq!(far.launch().run("missing"), "");
}

#[test]
fn importing_twice_changes_nothing() {
    let site = Site::start();
    let bundle = site.export(V1);
    let far = far_with(&bundle);
    let contents = || far.files("kept").into_iter().map(|file| (fs::read(&file).unwrap(), file)).collect();
    let before: Vec<_> = contents();
    far.launch().run_on("import -", &bundle);
    assert!(before == contents() && far.files("staging").is_empty());
}

/// An import that has been given `beginning`, and waits for the rest.
fn begin_import(gate: &Pullgate, beginning: &[u8]) -> (Child, ChildStdin) {
    let mut import = gate.launch().cli("import -").stdin(Stdio::piped()).spawn().unwrap();
    let mut input = import.stdin.take().unwrap();
    input.write_all(beginning).unwrap();
    (import, input)
}

#[test]
fn an_image_appears_only_when_whole_and_the_server_serves_meanwhile() {
    let site = Site::start();
    let large = Image::seeded("large", &[4 * MIB]);
    site.upstream.add_image(APP, "large", &large);
    let far = far_with(&site.export(V1));
    let bundle = fs::read(site.export("team/app:large")).unwrap();
    let (most, rest) = bundle.split_at(bundle.len() - 2048);
    for is_killed in [true, false] {
        let (mut import, mut input) = begin_import(&far, most);
        wait_until("the import to be under way", || !far.files("staging").is_empty());
        hub(&far, APP).pull("v1", &site.image);
        hub(&far, APP).manifest("large").is_error(404);
        if is_killed { import.kill() } else { input.write_all(rest) }.unwrap();
        drop(input);
        assert_eq!(import.wait().unwrap().success(), !is_killed);
        wait_until("staged files to go", || far.files("staging").is_empty());
    }
    hub(&far, APP).pull("large", &large);
}

#[test]
fn an_import_keeps_a_layer_that_it_passed_over_when_the_image_that_had_it_is_removed() {
    let site = Site::start();
    // A bundle is sorted by digest, so once this one is arriving, the shared layer has gone by.
    let mut layers = (0..).map(|seed| Blob::seeded(&format!("later {seed}"), 2 * MIB));
    let later = layers.find(|it| it.digest > site.layer().digest).unwrap();
    let next = Image::of_layers("next", vec![site.layer().clone(), later]);
    site.upstream.add_image(APP, "next", &next);
    let bundle = fs::read(site.export("team/app:next")).unwrap();
    let (most, rest) = bundle.split_at(bundle.len() - 2048);

    let imported = far_with(&site.export(V1));
    site.run("rm team/app:next");
    for gate in [&imported, &site.gate] {
        let (mut import, mut input) = begin_import(gate, most);
        let is_later = |file: &PathBuf| file.metadata().is_ok_and(|it| it.len() >= MIB as u64);
        wait_until("the later layer to arrive", || gate.files("staging").iter().any(is_later));
        gate.launch().run(&format!("rm {V1}"));
        input.write_all(rest).unwrap();
        drop(input);
        assert!(import.wait().unwrap().success());
        hub(gate, APP).pull("next", &next);

        gate.launch().run("rm team/app:next");
        assert_eq!(gate.files("kept/blobs"), Vec::<PathBuf>::new());
    }
}

#[test]
fn memory_stays_flat_for_a_bundle_that_is_larger_than_the_cache() {
    let site = Site::with_layer(96 * MIB, &["--cache-size", "1MiB"]);
    let far = far().start();
    let before = [&site.gate, &far].map(|gate| gate.peak_memory());
    far.launch().run_on("import -", &site.export(V1));
    for (gate, before) in [&site.gate, &far].into_iter().zip(before) {
        assert!(gate.peak_memory() - before < 48 * MIB, "it grew from {before} to {}", gate.peak_memory());
    }
    hub(&far, APP).pull("v1", &site.image);
}

/// The image in the fixtures, which were written by the first release and must never change.
fn fixture_image() -> Image {
    Image::of_layers("fixture", vec![Blob::new(testkit::media_type::OCI_LAYER, "format 1")])
}

#[test]
fn a_bundle_and_an_inventory_of_format_1_open() {
    let site = Site::serving(fixture_image(), &[]);
    let bundle = format!("{FIXTURES}/bundle-1.tar");
    let far = far_with(bundle.as_ref());
    hub(&far, APP).pull("v1", &site.image);
    assert!(fs::read(site.export(V1)).unwrap() == fs::read(bundle).unwrap());

    let inventory = format!("{FIXTURES}/inventory-1.txt");
    assert_eq!(far.launch().run("inventory"), fs::read_to_string(&inventory).unwrap().trim());
    let delta = unpack(&site.export(&format!("{V1} --without {inventory}")));
    assert!(holds(&delta, &site.image.manifest) && !site.image.blobs().any(|blob| holds(&delta, blob)));
}
