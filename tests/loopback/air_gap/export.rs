//! `export` and `inventory`.

use std::fs;

use testkit::disk::flip_a_byte;
use testkit::{Blob, Image, KIB, MIB, Reply, assert_mentions, wait_until};

use super::support::{V1, far, far_with, holds, unpack};
use crate::site::{APP, Site, hub};

#[test]
fn a_bundle_is_the_same_bytes_from_any_store_and_in_any_order() {
    let [mut first, second] = [Site::start(), Site::start().warmed()];
    for site in [&first, &second] {
        site.upstream.add_image(APP, "v2", &Image::small("v2"));
        site.sign(&site.image.manifest);
    }
    first.gate.stop();
    let bundle = first.export("team/app:v1 team/app:v2");
    let piped = second.gate.launch().cli("export team/app:v2 team/app:v1 -o -").output().unwrap();
    assert!(piped.status.success() && piped.stdout == fs::read(&bundle).unwrap());

    let far = far_with(&bundle).launch();
    far.run("export --all --offline -o again.tar");
    assert!(fs::read(far.path("again.tar")).unwrap() == piped.stdout);
}

#[test]
fn an_update_of_one_layer_gives_a_bundle_of_little_more_than_that_layer() {
    let site = Site::serving(Image::seeded("app", &[3 * MIB, 2 * MIB, MIB]), &[]);
    let far = far_with(&site.export(V1));
    site.gate.launch().write("inventory", far.launch().run("inventory"));
    let mut layers = site.image.layers.clone();
    layers[2] = Blob::seeded("update", MIB);
    let update = Image::of_layers("update", layers);
    site.upstream.add_image(APP, "v1", &update);

    let delta = site.export("team/app:v1 --without inventory");
    let size = fs::metadata(&delta).unwrap().len() as usize;
    println!("size of the delta: {size} bytes");
    assert!(size > MIB && size < MIB * 11 / 10);
    assert_mentions(&far.launch().remarks(&format!("import {}", delta.display())), &[V1, "has moved"]);
    hub(&far, APP).pull("v1", &update);
    hub(&far, APP).pull(&site.image.manifest.digest, &site.image);
}

#[test]
fn one_platform_keeps_the_index_digest_and_the_site_says_which_it_uses() {
    let site = Site::start();
    let index = site.add_platforms();
    let bundle = site.export("team/app:multi --platform linux/s390x");
    assert!(!index.images[1].blobs().any(|blob| holds(&unpack(&bundle), blob)));
    let far = far_with(&bundle);
    hub(&far, APP).pull_manifest("multi", &index.manifest);
    hub(&far, APP).manifest(&index.images[1].manifest.digest).is_error(404);

    let near = site.gate.launch();
    near.write("inventory", far.launch().run("inventory"));
    let export = "export team/app:multi --without inventory -o more.tar --platform";
    assert_mentions(&near.remarks(&format!("{export} linux/s390x")), &["warning", "uses linux/riscv64"]);
    assert!(!near.remarks(&format!("{export} linux/riscv64")).contains("warning"));
    far.launch().run_on("import -", &near.path("more.tar"));
    hub(&far, APP).pull_index("multi", &index);
}

#[test]
fn pulled_since_exports_what_clients_got_even_after_eviction_and_a_restart() {
    let mut site = Site::with_flags(&["--cache-size", "1MiB"]).warmed();
    let index = site.add_platforms();
    site.upstream.add_image(APP, "warmed", &Image::small("warmed"));
    site.run("warm team/app:warmed");
    site.app().head_manifest("multi").has_status(200);
    site.app().pull_manifest(&index.manifest.digest, &index.manifest);
    site.app().pull(&index.images[1].manifest.digest, &index.images[1]);
    site.upstream.add_image(APP, "multi", &Image::small("moved"));
    site.gate.wait_until_cached(&index.images[1].layers[1]);
    site.crowd_out(&index.images[1].layers[1]);
    site.gate.stop();
    let stopped = std::time::Instant::now();

    let far = far_with(&site.export("--pulled-since 1h"));
    assert_eq!(far.launch().image_names(), ["docker.io/team/app:multi", V1]);
    hub(&far, APP).pull_manifest("multi", &index.manifest);
    hub(&far, APP).pull(&index.images[1].manifest.digest, &index.images[1]);
    hub(&far, APP).manifest(&index.images[0].manifest.digest).is_error(404);

    wait_until("the pulls to be old", || stopped.elapsed().as_secs() >= 2);
    assert_mentions(&site.gate.launch().fails("export --pulled-since 1s -o x.tar"), &["nothing to export"]);
}

#[test]
fn an_image_that_cannot_be_completed_is_named_and_nothing_is_written() {
    let site = Site::with_flags(&["--no-prefetch"]);
    site.pull_tag();
    site.upstream.answer("GET /blobs/", Reply::error(404, "BLOB_UNKNOWN"));
    let near = site.gate.launch();
    near.write("old.tar", "old");
    assert_mentions(&near.fails("export --pulled-since 1h -o old.tar"), &[V1, &site.layer().digest]);
    assert_eq!(fs::read(near.path("old.tar")).unwrap(), b"old");
    assert!(near.cli("export --all -o -").output().unwrap().stdout.is_empty());
}

#[test]
fn what_is_held_exports_while_the_upstream_is_down() {
    let site = Site::start();
    let signatures = site.sign(&site.image.manifest);
    site.run("warm team/app:v1");
    site.upstream.stop();
    signatures.are_served_by(&hub(&far_with(&site.export(V1)), APP));
}

#[test]
fn a_damaged_blob_is_never_exported() {
    let site = Site::start().warmed();
    flip_a_byte(&site.gate.cached_file(site.layer()));
    let near = site.gate.launch();
    assert_mentions(&near.fails("export team/app:v1 -o b.tar"), &[V1, &site.layer().digest, "damaged"]);
    assert!(!near.path("b.tar").exists());
    hub(&far_with(&site.export(V1)), APP).pull("v1", &site.image);
}

#[test]
fn parts_fit_their_size_and_import_by_any_of_their_names() {
    let site = Site::with_layer(250 * KIB, &[]);
    let near = site.gate.launch();
    near.run("export team/app:v1 -o b.tar --split 70kB");
    near.run("export team/app:v1 -o b.tar --split 100kB");
    let parts = ["b.tar.001", "b.tar.002", "b.tar.003"].map(|name| fs::read(near.path(name)).unwrap());
    assert!(parts.iter().all(|part| part.len() <= 100_000) && !near.path("b.tar.004").exists());
    assert!(parts.concat() == fs::read(site.export(V1)).unwrap());

    for names in [&["b.tar"][..], &["b.tar.001"], &["b.tar.003", "b.tar.001", "b.tar.002"]] {
        let far = far();
        assert!(far.cli("import").args(names.iter().map(|name| near.path(name))).status().unwrap().success());
        assert_eq!(far.image_names(), [V1]);
    }
}

#[test]
fn variables_do_not_choose_what_a_command_acts_on() {
    let site = Site::start().warmed();
    let near = site.gate.launch().env("PULLGATE_ALL", "true").env("PULLGATE_OUTPUT", "x.tar");
    assert_mentions(&near.fails("export -o y.tar"), &["name some images"]);
    assert_mentions(&near.fails("export team/app:v1"), &["--output"]);
}

#[test]
fn freeing_what_a_tag_moved_from_spares_another_tag_on_it() {
    let site = Site::start();
    site.upstream.add_image(APP, "latest", &site.image);
    let far = far_with(&site.export("team/app:v1 team/app:latest"));
    site.upstream.add_image(APP, "latest", &Image::small("newer"));
    far.launch().run_on("import -", &site.export("team/app:latest"));
    far.launch().run(&format!("rm team/app@{}", site.image.manifest.digest));
    hub(&far, APP).pull("v1", &site.image);
    assert_mentions(&String::from_utf8_lossy(&far.get("/").body), &["docker.io/team/app", "imported"]);
}

#[test]
fn an_image_without_an_index_is_checked_against_the_platform() {
    let site = Site::start();
    let remarks = site.gate.launch().remarks("export team/app:v1 --platform linux/s390x -o other.tar");
    assert_mentions(&remarks, &["warning", "has no linux/s390x"]);
}
