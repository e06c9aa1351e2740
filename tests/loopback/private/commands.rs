//! Commands on private images. They never have a client's login, so they work on what is cached.

use testkit::{Blob, Image, assert_mentions, media_type};

use super::support::*;
use crate::site::pullgate;

#[test]
fn it_is_listed_pinned_unpinned_and_removed_under_its_usual_name_and_stays_private() {
    let registry = Registry::start(Scheme::Token);
    let (gate, name) = (registry.gate(LONG_TTL), format!("{}/{SECRET}:v1", registry.host()));
    let (cli, state) = (gate.launch(), || {
        let images = gate.launch().images();
        assert_eq!(
            (images.len(), &images[0]["name"], &images[0]["private"]),
            (1, &name.clone().into(), &true.into())
        );
        images[0]["kept"].clone()
    });
    is_final_refusal(registry.repo_as(&gate, None, SECRET).manifest("v1"));
    assert_eq!(cli.run("missing").trim(), name);
    registry.pull_as_alice(&gate);
    assert!(state().is_null() && cli.run("missing").is_empty());

    cli.run(&format!("pin {name}"));
    assert_eq!(state(), "pinned");
    assert_mentions(&cli.run("ls"), &["pinned,private"]);
    registry.server.add_image(SECRET, "v1", &registry.other);
    registry.repo_as(&gate, ALICE, SECRET).pull("v1", &registry.image);
    [None, Some(BOB)]
        .into_iter()
        .for_each(|login| registry.assert_gets_nothing(&registry.repo_as(&gate, login, SECRET)));

    cli.run(&format!("unpin {name}"));
    assert!(state().is_null());
    registry.assert_gets_nothing(&registry.repo_as(&gate, None, SECRET));
    assert_mentions(&cli.run(&format!("rm {name}")), &[&registry.image.manifest.digest]);
    assert!(cli.images().is_empty() && !gate.has_cached(&registry.image.layers[0]));
}

#[test]
fn export_takes_it_only_when_it_is_named_and_then_warns() {
    let registry = Registry::start(Scheme::Token);
    let (gate, name) = (registry.gate(LONG_TTL), format!("{}/{SECRET}:v1", registry.host()));
    registry.pull_as_alice(&gate);
    registry.repo(gate.client(), PUBLIC).pull("v1", &registry.other);
    let imported = |selection: &str, warning: &str| {
        assert_mentions(
            &gate.launch().remarks(&format!("export {selection} -o out.tar")),
            &[warning, SECRET],
        );
        let site = pullgate();
        site.run(&format!("import {}", gate.launch().path("out.tar").display()));
        site.image_names()
    };
    for selection in ["--all", "--pulled-since 1h"] {
        assert_eq!(imported(selection, "left out"), [name.replace(SECRET, PUBLIC)]);
    }
    assert_eq!(imported(&name, "is private"), [name.as_str()]);
}

#[test]
fn pinning_one_that_is_not_whole_says_why_it_cannot_be_fetched() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(LONG_TTL);
    registry.repo_as(&gate, ALICE, SECRET).pull_manifest("v1", &registry.image.manifest);
    let complaint = gate.launch().fails(&format!("pin {}/{SECRET}:v1", registry.host()));
    assert_mentions(&complaint, &["private", "client's login"]);
}

#[test]
fn an_imported_image_under_the_same_name_stands_for_everyone() {
    let registry = Registry::start(Scheme::Basic);
    let (gate, host) = (registry.gate(LONG_TTL), registry.host());
    registry.pull_as_alice(&gate);
    let operator = pullgate().registries(
        crate::yaml::mirror(&host, &[registry.server.url("")])
            + &crate::yaml::login(&registry.server, ALICE.0, ALICE.1),
    );
    registry.server.add_image(SECRET, "v2", &registry.other);
    operator.run(&format!("export {host}/{SECRET}:v2 -o v2.tar"));
    gate.launch().run(&format!("import {}", operator.path("v2.tar").display()));
    registry.server.add_image(SECRET, "v2", &registry.image);
    registry.repo(gate.client(), SECRET).pull("v2", &registry.other);
    registry.repo_as(&gate, ALICE, SECRET).pull("v2", &registry.other);
    is_challenge(registry.repo(gate.client(), SECRET).blob(&registry.image.layers[0]));
}

#[test]
fn complete_images_fetches_its_skipped_layers_with_the_clients_login() {
    let registry = Registry::start(Scheme::Token);
    let gate = registry.gate(&["--complete-images"]);
    registry.repo_as(&gate, ALICE, SECRET).pull_manifest("v1", &registry.image.manifest);
    registry.image.blobs().for_each(|blob| gate.wait_until_cached(blob));
    registry.assert_gets_nothing(&registry.repo_as(&gate, None, SECRET));
}

#[test]
fn an_import_must_bring_what_only_a_private_image_has_and_the_inventory_asks_for_it() {
    let registry = Registry::start(Scheme::Basic);
    let (gate, name) = (registry.gate(LONG_TTL), format!("{}/{PUBLIC}:copy", registry.host()));
    registry.pull_as_alice(&gate);
    registry.server.add_image(PUBLIC, "copy", &registry.image);
    let (site, outside) = (gate.launch(), registry.listed_by(pullgate()));
    let export = |inventory: String| {
        std::fs::write(outside.path("site.txt"), inventory).unwrap();
        outside.run(&format!("export {name} --without site.txt -o delta.tar"));
        format!("import {}", outside.path("delta.tar").display())
    };
    outside.run(&format!("warm {name}"));
    let only_names = export(outside.run("inventory"));
    assert_mentions(&site.fails(&only_names), &["lacks"]);
    site.run(&format!("pin {}/{SECRET}:v1", registry.host()));
    assert_mentions(&site.fails(&only_names), &["lacks"]);

    std::fs::remove_file(outside.path("delta.tar")).unwrap();
    site.run(&export(site.run("inventory")));
    registry.server.stop();
    registry.repo(gate.client(), PUBLIC).pull("copy", &registry.image);
}

#[test]
fn explain_shows_it_as_cached_and_private() {
    let registry = Registry::start(Scheme::Basic);
    let gate = registry.gate(LONG_TTL);
    registry.pull_as_alice(&gate);
    let explanation = gate.launch().run(&format!("explain {}/{SECRET}:v1", registry.host()));
    assert_mentions(&explanation, &[&registry.image.manifest.digest, "(private)"]);
}

#[test]
fn a_delta_cannot_copy_from_a_private_layer_into_a_public_image() {
    let registry = Registry::start(Scheme::Basic);
    let (gate, host) = (registry.gate(LONG_TTL), registry.host());
    let (secret, outside) = (Image::seeded("secret", &[50_000]), registry.listed_by(pullgate()));
    let copy =
        Image::of_layers("copy", vec![Blob::new(media_type::OCI_LAYER, secret.layers[0].bytes.slice(9..))]);
    registry.server.add_image(SECRET, "large", &secret);
    registry.repo_as(&gate, ALICE, SECRET).pull("large", &secret);
    gate.wait_until_cached(&secret.layers[0]);
    registry.server.add_image(PUBLIC, "old", &secret);
    registry.server.add_image(PUBLIC, "copy", &copy);
    outside.run(&format!("warm {host}/{PUBLIC}:old"));
    outside.write("site.txt", outside.run("inventory"));
    outside.run(&format!("export {host}/{PUBLIC}:copy --without site.txt --delta -o update.tar"));
    let refusal = gate.launch().fails(&format!("import {}", outside.path("update.tar").display()));
    assert_mentions(&refusal, &["which this site lacks", &secret.layers[0].digest]);
}
