//! Pushed and cached content in one store.

use testkit::{Blob, Image, Index, KIB, Reply, wait_until};

use crate::site::{APP, MINE, NEVER_GIVE_UP, Site, hub};

const SMALL_CACHE: &[&str] = &["--cache-size", "1MiB"];

/// Kills pullgate, removes the whole cache and takes the upstream away.
fn lose_all_but_pushed_content(site: &mut Site) {
    site.gate.kill();
    site.upstream.stop();
    std::fs::remove_dir_all(site.gate.data_dir().join("cache")).unwrap();
    site.gate.restart();
}

/// An image that adds a layer to the site's, with its new blobs uploaded to `repository`.
fn derived_image(site: &Site, repository: &str) -> Image {
    let image = Image::of_layers("derived", vec![site.layer().clone(), Blob::seeded("on top", KIB)]);
    for blob in [&image.config, &image.layers[1]] {
        site.gate.repo(repository).upload(blob).has_status(201);
    }
    image
}

#[test]
fn a_layer_that_was_skipped_mounted_or_uploaded_again_outlives_the_cache_the_upstream_and_a_kill() {
    type Supply = fn(&Site) -> testkit::Response;
    let ways: [(&str, Supply); 3] = [
        (APP, |site| site.gate.repo(APP).head_blob(site.layer()).has_status(200)),
        (MINE, |site| site.gate.repo(MINE).mount(site.layer(), APP).has_status(201)),
        (MINE, |site| site.gate.repo(MINE).upload(site.layer()).has_status(201)),
    ];
    for (repository, supply_shared_layer) in ways {
        let mut site = Site::start().warmed();
        supply_shared_layer(&site);
        let image = derived_image(&site, repository);
        site.gate.repo(repository).put_manifest("derived", &image.manifest).has_status(201);
        lose_all_but_pushed_content(&mut site);
        site.gate.repo(repository).pull("derived", &image);
    }
}

#[test]
fn a_pushed_image_that_shares_layers_survives_their_eviction() {
    let site = Site::with_flags(SMALL_CACHE).warmed();
    let image = derived_image(&site, MINE);
    site.gate.repo(MINE).mount(site.layer(), APP).has_status(201);
    site.gate.repo(MINE).put_manifest("v1", &image.manifest).has_status(201);
    site.crowd_out(&site.cache_blob("newest", KIB));
    site.upstream.stop();
    site.gate.repo(MINE).pull("v1", &image);
}

#[test]
fn a_skipped_layer_that_was_only_known_from_a_manifest_is_fetched_before_the_201() {
    let mut site = Site::start();
    site.gate.repo(APP).pull_manifest("v1", &site.image.manifest);
    site.gate.repo(APP).head_blob(site.layer()).describes(site.layer());
    assert_eq!(site.upstream.count(site.layer().digest.as_str()), 0);
    let image = derived_image(&site, APP);
    site.gate.repo(APP).put_manifest("derived", &image.manifest).has_status(201);
    lose_all_but_pushed_content(&mut site);
    site.gate.repo(APP).pull("derived", &image);
}

#[test]
fn a_skipped_layer_that_cannot_be_had_fails_the_push_and_is_then_reported_missing() {
    let site = Site::start();
    let app = site.gate.repo(APP);
    app.pull_manifest("v1", &site.image.manifest);
    app.head_blob(site.layer()).has_status(200);
    site.upstream.stop();
    let image = derived_image(&site, APP);
    app.put_manifest("derived", &image.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    app.head_blob(site.layer()).has_status(404);
    app.push("derived", &image);
    app.pull("derived", &image);
}

#[test]
fn skipped_children_of_a_pushed_index_are_kept_too() {
    let mut site = Site::start();
    let app = site.gate.repo(APP);
    let index = Index::new([("amd64", site.image.clone())]);
    app.head_manifest(&site.image.manifest.digest).has_status(200);
    app.put_manifest("multi", &index.manifest).has_status(201);
    lose_all_but_pushed_content(&mut site);
    site.gate.repo(APP).pull_index("multi", &index);
}

#[test]
fn a_push_that_probes_blobs_first_waits_for_a_silent_upstream_only_once() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    site.upstream.fall_silent();
    let (mine, image) = (site.gate.repo(MINE), Image::small("mine"));
    for blob in image.blobs() {
        mine.head_blob(blob).has_status(404);
        mine.upload(blob).has_status(201);
        mine.head_blob(blob).describes(blob);
    }
    mine.put_manifest("v1", &image.manifest).has_status(201);
    mine.pull("v1", &image);
    assert!(site.upstream.count("/blobs/") <= 1);
}

#[test]
fn a_manifest_probe_gets_a_404_when_the_upstream_cannot_be_reached_while_a_get_tells_why() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    site.upstream.fall_silent();
    site.gate.repo(MINE).head_manifest("v1").has_status(404);
    site.upstream.stop();
    site.gate.repo(MINE).head_manifest("v1").has_status(404);
    site.gate.repo(MINE).manifest("v1").is_error(503);
    hub(&site.gate, MINE).head_manifest("v1").has_status(503);
}

#[test]
fn docker_hub_s_401_for_an_unknown_repository_becomes_404_only_for_a_bare_name() {
    let site = Site::start();
    site.upstream.answer("", Reply::error(401, "UNAUTHORIZED"));
    site.gate.repo(MINE).head_manifest("v1").has_status(404);
    site.gate.repo(MINE).manifest("v1").is_error(404).mentions(&["401"]);
    hub(&site.gate, MINE).manifest("v1").is_error(403);
}

#[test]
fn a_pushed_repository_hides_the_upstream_s_from_clients_without_ns_and_says_so() {
    let site = Site::start().warmed();
    let (app, mine) = (site.gate.repo(APP), Image::small("mine"));
    app.push_blobs(&mine);
    app.pull("v1", &site.image);
    app.push("v2", &mine);
    site.gate.wait_for_log(&["WARN", APP]);

    app.manifest("v1").is_error(404);
    assert_eq!(app.get("tags/list").json()["tags"], serde_json::json!(["v2"]));
    site.pull();
    site.gate.repo("docker.io/team/app").pull("v1", &site.image);
    site.app().manifest("v2").is_error(404);
}

#[test]
fn a_pushed_tag_moves_at_once_whatever_the_ttl() {
    let site = Site::with_flags(&["--tag-ttl", "1h"]);
    for image in ["first", "second"].map(Image::small) {
        site.gate.repo(MINE).push("prod", &image);
        site.gate.repo(MINE).pull("prod", &image);
    }
}

#[test]
fn a_name_with_a_dotted_first_segment_is_local_once_pushed() {
    let (site, image) = (Site::start(), Image::small("component"));
    for name in ["unsigned/component-descriptors/kyma.project.io/module/keda", "kyma.test/module/keda"] {
        site.gate.repo(name).push("v1", &image);
        site.gate.repo(name).pull("v1", &image);
    }
    assert_eq!(site.upstream.connections(), 0);
}

#[test]
fn local_repositories_are_never_looked_for_upstream() {
    let site = Site::with_flags(&["--local", "team/*", "--local", "exact"]);
    for name in [APP, "team/deep/er", "exact"] {
        site.gate.repo(name).manifest("v1").is_error(404);
        site.gate.repo(name).blob(site.layer()).is_error(404);
    }
    assert_eq!(site.upstream.connections(), 0);
    site.upstream.add_image("teams/app", "v1", &site.image);
    site.gate.repo("teams/app").pull("v1", &site.image);
    site.pull();
}

#[test]
fn a_mount_or_a_manifest_gives_no_access_to_a_blob_of_another_repository() {
    let site = Site::start().warmed();
    let (mine, secret) = (site.gate.repo(MINE), Blob::seeded("secret", KIB));
    site.gate.repo("dev/private").upload(&secret).has_status(201);
    for blob in [site.layer(), &secret] {
        mine.mount(blob, "public/other").has_status(202);
        let claim = Image::of_layers("claim", vec![blob.clone()]);
        mine.upload(&claim.config).has_status(201);
        mine.put_manifest("v1", &claim.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
        mine.blob(blob).is_error(404);
    }
}

#[test]
fn a_push_under_a_false_digest_does_not_poison_the_cache() {
    let site = Site::start();
    let forged = |genuine: &Blob, bytes| Blob { bytes, ..genuine.clone() };
    let (app, other) = (site.gate.repo(APP), Image::small("forgery"));
    app.push_blobs(&other);
    app.upload(&forged(site.layer(), other.layers[0].bytes.clone())).has_error(400, "DIGEST_INVALID");
    let manifest = forged(&site.image.manifest, other.manifest.bytes);
    app.put_manifest(&manifest.digest, &manifest).has_error(400, "DIGEST_INVALID");
    app.pull(&manifest.digest, &site.image);
}

#[test]
fn pushed_content_stands_outside_the_cap() {
    let site = Site::with_flags(SMALL_CACHE).warmed();
    let image = Image::seeded("large", &[4 * testkit::MIB]);
    site.gate.repo(MINE).push("v1", &image);
    site.upstream.stop();
    site.gate.repo(MINE).pull("v1", &image);
    site.pull();
    wait_until("the staging area to empty", || site.gate.files("staging").is_empty());
}

#[test]
fn an_offline_push_keeps_a_layer_that_its_head_found_under_another_name() {
    let (gate, image) =
        (crate::site::pullgate().args(["--offline", "--allow-push"]).start(), Image::small("loaded"));
    gate.repo("team/app").push("v1", &image);
    let hosted = gate.repo("quay.test/team/app");
    for blob in image.blobs() {
        hosted.head_blob(blob).has_status(200);
    }
    hosted.put_manifest("v2", &image.manifest).has_status(201);
    hosted.pull("v2", &image);
}

#[test]
fn a_refused_index_does_not_make_the_repository_local() {
    let site = Site::start().warmed();
    let absent = Image::small("absent").manifest;
    let index = testkit::Index::listing(vec![site.image.manifest.descriptor(), absent.descriptor()]);
    site.gate.repo(APP).put_manifest("both", &index).is_error(400).mentions(&[&absent.digest]);
    site.gate.repo(APP).pull("v1", &site.image);
}

#[test]
fn a_refused_push_hides_nothing_that_can_be_pulled() {
    let site = Site::start().warmed();
    let (app, absent, later) = (site.gate.repo(APP), Image::small("absent"), Image::small("later"));
    let index = Index::listing([&absent, &site.image, &later].map(|it| it.manifest.descriptor()).into());
    app.put_manifest("multi", &index).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    let wrong = Index::listing(vec![site.image.manifest.descriptor()]);
    app.put_manifest("multi", &wrong.edited(|json| json["manifests"][0]["size"] = 1.into())).is_error(400);

    site.upstream.add_image(APP, "later", &later);
    app.pull_manifest("later", &later.manifest);
    let image = Image::new(absent.config, later.layers.clone());
    app.put_manifest("v2", &image.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");
    for (tag, image) in [("v1", &site.image), ("later", &later)] {
        app.head_manifest(&image.manifest.digest).has_status(200);
        image.blobs().for_each(|blob| _ = app.head_blob(blob).has_status(200));
        app.pull(tag, image);
    }
}

#[test]
fn one_retry_of_an_index_succeeds_however_many_of_its_parts_could_not_be_had() {
    for is_down in [false, true] {
        let site = Site::with_flags(&["--no-prefetch"]).warmed();
        let (app, [first, last]) = (site.gate.repo(APP), ["first", "last"].map(Image::small));
        for image in [&first, &last] {
            site.upstream.add_manifest(APP, &image.manifest.digest, &image.manifest);
            app.head_manifest(&image.manifest.digest).has_status(200);
        }
        if is_down {
            site.upstream.stop();
        }
        let index = Index::new([("arm64", first), ("amd64", site.image.clone()), ("s390x", last)]);
        app.put_manifest("multi", &index.manifest).has_error(400, "MANIFEST_BLOB_UNKNOWN");

        let is_found = |image: &Image| app.head_manifest(&image.manifest.digest).status == 200;
        assert_eq!(index.images.iter().map(is_found).collect::<Vec<_>>(), [false, true, false]);
        for image in [&index.images[0], &index.images[2]] {
            image.blobs().for_each(|blob| _ = app.head_blob(blob).has_status(404));
        }
        for image in [&index.images[0], &index.images[2]] {
            app.push_by_digest(image);
        }
        app.put_manifest("multi", &index.manifest).has_status(201);
        app.pull_index("multi", &index);
    }
}
