//! `copy`, into another pullgate. The tests in `clients` copy into Debian's registry.

use testkit::{FakeRegistry, Image, Pullgate, Reply, assert_mentions};

use super::support::{V1, far, far_with};
use crate::site::{APP, Site, hub, pullgate, throttled};
use crate::yaml;

fn destination() -> Pullgate {
    far().arg("--allow-push").start()
}

fn uploads(registry: &Pullgate) -> usize {
    registry.log().lines().filter(|line| line.contains("PUT") && line.contains("/blobs/uploads/")).count()
}

#[test]
fn images_keep_their_digests_and_signatures_and_each_blob_is_sent_once() {
    let (site, to) = (Site::start(), destination());
    let (index, sibling) = (site.add_platforms(), Image::of_layers("sibling", site.image.layers.clone()));
    site.upstream.add_image("team/sibling", "1", &sibling);
    let signatures = site.sign(&index.manifest);
    let line = format!("copy {V1} team/app:multi team/sibling:1 --to http://{}/site", to.addr());
    let printed = site.run(&line);
    to.repo("site/team/app").pull("v1", &site.image);
    to.repo("site/team/app").pull_index("multi", &index);
    to.repo("site/team/sibling").pull("1", &sibling);
    signatures.are_served_by(&to.repo("site/team/app"));
    let images =
        [&site.image, &sibling, &signatures.referrer, &signatures.tagged].into_iter().chain(&index.images);
    let blobs: std::collections::HashSet<_> = images.flat_map(|it| it.blobs()).map(|it| &it.digest).collect();
    site.run(&line);
    to.get("/metrics");
    testkit::wait_until("the log to have every upload", || uploads(&to) >= blobs.len());
    assert_eq!(uploads(&to), blobs.len());

    // What it prints leads from the original names to the copies.
    site.upstream.stop();
    hub(&pullgate().registries(printed).start(), "team/sibling").pull("1", &sibling);
}

#[test]
fn an_offline_store_is_copied_with_the_login_for_the_destination() {
    let site = Site::start();
    let signatures = site.sign(&site.image.manifest);
    let (to, from) = (crate::operate::files::with_users(far()).start(), far());
    from.run_on("import -", &site.export(V1));
    let line = format!("copy --all --offline --to http://{}", to.addr());
    assert_mentions(&from.fails(&line), &["need a login under configs"]);
    from.registries(yaml::config(&to.addr().to_string(), "auth: {username: ci, password: letmein}"))
        .run(&line);
    let mut to = to;
    to.stop();
    let open = far().data_dir(to.data_dir()).start();
    open.repo(APP).pull("v1", &site.image);
    signatures.are_served_by(&open.repo(APP));
}

#[test]
fn two_registries_with_one_repository_name_need_keep_registry() {
    let (other, image, to) = (FakeRegistry::start(), Image::small("other"), destination());
    other.add_image(APP, "v1", &image);
    let site = Site::with_yaml(|upstream| {
        yaml::hub_at(&[upstream]) + &yaml::another_mirror("r.test:5000", &[other.url("")])
    });
    let line = format!("copy {V1} r.test:5000/team/app:v1 --to http://{}/site", to.addr());
    assert_mentions(&site.gate.launch().fails(&line), &["would both be site/team/app", "--keep-registry"]);
    assert_eq!(to.get("/v2/_catalog").json()["repositories"], serde_json::json!([]));
    let printed = site.run(&format!("{line} --keep-registry"));
    to.repo("site/docker.io/team/app").pull("v1", &site.image);
    pullgate().registries(printed).start().repo(APP).ns("r.test:5000").pull("v1", &image);
}

#[test]
fn a_destination_that_stumbles_is_asked_again_and_one_that_refuses_is_quoted() {
    let (site, to) = (Site::start(), FakeRegistry::start());
    to.answer("POST", Reply::status(202).header("location", "/upload?state=1"));
    to.answer("PUT", Reply::status(201));
    to.once("POST", |_, _| throttled(1));
    to.times(2, "PUT /upload", |_, _| Reply::status(503));
    let line = format!("copy {V1} --to {}", to.url(""));
    site.run(&line);
    assert_eq!(to.count("PUT /upload?state=1&digest="), site.image.blobs().count() + 2);
    assert_eq!(to.count("PUT /manifests/v1"), 1);

    to.answer("PUT /upload", Reply::error(403, "QUOTA"));
    to.forget_requests();
    assert_mentions(&site.gate.launch().fails(&line), &[V1, "QUOTA"]);
    assert_eq!(to.count("PUT /manifests/"), 0);
}

#[test]
fn a_file_goes_straight_from_its_set_to_the_registry() {
    let (site, to) = (Site::start(), destination());
    site.gate.launch().write("notes.txt", "notes");
    site.gate
        .launch()
        .write("set.yaml", super::support::image_set("files: [{name: site/notes, path: notes.txt}]"));
    site.run(&format!("copy -f set.yaml --to http://{}", to.addr()));
    to.launch().run("extract site/notes");
    assert_eq!(std::fs::read(to.launch().path("notes.txt")).unwrap(), b"notes");
    let onward = far_with(&site.export("-f set.yaml"));
    assert_eq!(
        onward.repo("site/notes").manifest("latest").body,
        to.repo("site/notes").manifest("latest").body
    );
}
