//! `pin`, `unpin` and `rm`, and what collection and verification make of kept images.

use testkit::disk::flip_a_byte;
use testkit::{Image, assert_mentions, wait_until};

use super::support::{V1, far, far_with};
use crate::site::{APP, MINE, Site, hub};

const SMALL_CACHE: &[&str] = &["--cache-size", "1MiB"];

#[test]
fn a_pinned_image_outlives_eviction_and_the_whole_cache_and_is_not_asked_about() {
    let mut site = Site::with_flags(SMALL_CACHE);
    let signatures = site.sign(&site.image.manifest);
    site.run("pin team/app:v1");
    site.crowd_out(&site.cache_blob("canary", 10));
    site.upstream.add_image(APP, "v1", &Image::small("moved"));
    site.gate.stop();
    std::fs::remove_dir_all(site.gate.data_dir().join("cache")).unwrap();
    site.gate.restart();
    site.upstream.forget_requests();

    site.pull();
    signatures.are_served_by(&site.app());
    assert_eq!(site.upstream.count("/"), 0);
    assert_eq!(site.gate.launch().images()[0]["kept"], "pinned");
    hub(&site.gate, "team/other").blob(site.layer()).is_error(404);
}

#[test]
fn unpin_returns_an_image_and_its_signatures_to_the_cache() {
    let site = Site::with_flags(SMALL_CACHE);
    site.sign(&site.image.manifest);
    site.run("pin team/app:v1");
    site.run("unpin team/app:v1");
    assert!(site.gate.files("kept").is_empty() && site.gate.has_cached(site.layer()));
    assert_mentions(&site.gate.launch().fails("unpin team/app:v1"), &[V1, "not pinned"]);

    let moved = Image::small("moved");
    site.upstream.add_image(APP, "v1", &moved);
    site.app().pull("v1", &moved);
    site.crowd_out(site.layer());
}

#[test]
fn rm_frees_what_no_other_image_needs() {
    let site = Site::start();
    let sibling = Image::of_layers("sibling", vec![site.layer().clone()]);
    site.upstream.add_image(APP, "v2", &sibling);
    site.upstream.add_image("team/other", "v1", &site.image);
    let signatures = site.sign(&site.image.manifest);
    site.run("warm team/app:v1 team/app:v2 team/other:v1");
    let far = far_with(&site.export("--all"));
    site.upstream.stop();

    for gate in [&site.gate, &far] {
        let is_stored = |blob| gate.cached_file(blob).exists() || gate.kept_file(blob).exists();
        gate.launch().run("rm team/app:v1");
        assert_eq!(gate.launch().image_names(), ["docker.io/team/app:v2", "docker.io/team/other:v1"]);
        assert!(!hub(gate, APP).manifest("v1").is_clean_success());
        assert!(!is_stored(&signatures.tagged.config) && !is_stored(&signatures.referrer.config));
        hub(gate, "team/other").pull(&site.image.manifest.digest, &site.image);

        gate.launch().run(&format!("rm team/other@{}", site.image.manifest.digest));
        assert!(!is_stored(&site.image.layers[1]) && !is_stored(&site.image.manifest));
        hub(gate, APP).pull(&sibling.manifest.digest, &sibling);
        assert_mentions(&gate.launch().fails("rm team/app:never"), &["team/app:never", "no such image"]);
    }
    assert_mentions(&far.launch().fails("unpin team/app:v2"), &["imported", "rm"]);
}

#[test]
fn collection_spares_imports_and_rm_spares_pushes() {
    let site = Site::start();
    let far = far().args(["--allow-push", "--gc-grace", "2s"]).start();
    far.launch().run(&format!("import {}", site.export(V1).display()));
    let (mine, litter) = (Image::of_layers("mine", vec![site.layer().clone()]), Image::small("litter"));
    far.repo(MINE).push("v1", &mine);
    far.repo(MINE).upload(&litter.config).has_status(201);
    wait_until("a collection", || !far.kept_file(&litter.config).exists());
    hub(&far, APP).pull("v1", &site.image);

    far.launch().run("rm team/app:v1");
    far.repo(MINE).pull("v1", &mine);
    assert!(!far.kept_file(&site.image.layers[1]).exists());
}

#[test]
fn verify_names_a_damaged_import_and_importing_again_repairs_it() {
    let site = Site::start();
    let import = format!("import {}", site.export(V1).display());
    let mut far = far().start();
    far.launch().run(&import);
    let verdict =
        |far: &testkit::Pullgate| String::from_utf8(far.launch().cli("verify").output().unwrap().stdout);

    flip_a_byte(&far.kept_file(site.layer()));
    assert_mentions(&verdict(&far).unwrap(), &[V1, "import or pin it again"]);
    far.launch().run(&import);
    hub(&far, APP).pull("v1", &site.image);

    std::fs::write(&far.files("kept/images")[0], "{").unwrap();
    far.restart_with(|launch| launch.args(["--gc-grace", "2s"]));
    far.wait_for_log(&["cannot collect", "team+app/v1"]);
    assert!(far.kept_file(site.layer()).exists());
    assert_mentions(&verdict(&far).unwrap(), &["team+app/v1"]);
    far.launch().run(&import);
    far.launch().run("verify");
}

#[test]
fn rm_of_an_import_leaves_a_cached_image_the_layer_that_it_was_served_from_it() {
    let source = Site::start();
    let sibling = Image::of_layers("sibling", vec![source.layer().clone()]);
    source.upstream.add_image(APP, "v2", &sibling);
    let site = Site::start();
    site.run(&format!("import {}", source.export("team/app:v2").display()));
    site.pull();
    site.gate.wait_until_cached(&site.image.layers[1]);
    site.upstream.stop();
    site.run("rm team/app:v2");
    site.pull();
}

/// Pins while there is no cache, so that nothing is linked there.
fn pin_past_the_cache(site: &mut Site, image: &str) {
    site.gate.stop();
    site.run(&format!("pin --cache-size 0 {image}"));
    site.gate.restart();
}

#[test]
fn unpin_leaves_a_cached_image_its_layer_and_evicts_nothing_for_one_that_cannot_fit() {
    for is_pulled in [false, true] {
        let mut site = Site::with_flags(SMALL_CACHE);
        let layers = vec![site.layer().clone(), testkit::Blob::seeded("large", 2 * testkit::MIB)];
        let large = Image::of_layers("large", layers);
        site.upstream.add_image(APP, "large", &large);
        pin_past_the_cache(&mut site, "team/app:large");
        site.pull();
        site.gate.wait_until_cached(&site.image.config);
        site.gate.wait_until_cached(&site.image.layers[1]);
        if is_pulled {
            site.app().pull("large", &large);
        }
        site.upstream.stop();
        site.run("unpin team/app:large");
        assert!(site.gate.files("kept").is_empty() && !site.gate.has_cached(&large.layers[1]));
        site.pull();
    }
}

#[test]
fn a_pinned_image_that_clients_pulled_is_cached_after_unpin_even_if_it_came_past_the_cache() {
    let mut site = Site::with_flags(SMALL_CACHE);
    pin_past_the_cache(&mut site, "team/app:v1");
    site.pull();
    site.upstream.stop();
    site.run("unpin team/app:v1");
    site.app().pull(&site.image.manifest.digest, &site.image);
}

#[test]
fn a_tag_that_was_pinned_while_the_cache_turned_over_is_there_after_unpin() {
    let mut site = Site::with_flags(SMALL_CACHE);
    site.run("pin team/app:v1");
    site.crowd_out(&site.cache_blob("canary", 10));
    site.pull();
    site.upstream.stop();
    site.run("unpin team/app:v1");
    site.gate.restart();
    site.pull();
}
