//! `--offline`.

use testkit::Image;

use crate::site::{APP, MINE, Site, hub};
use crate::yaml;

#[test]
fn offline_serves_what_is_held_and_explains_a_miss_without_dialling() {
    let mut site = Site::start().warmed();
    let uncached = site.add_blob("uncached", 10);
    site.gate.restart_with(|launch| launch.arg("--offline"));
    let connections = site.upstream.connections();

    site.pull();
    site.app().get("tags/list").has_status(200).mentions(&["v1"]);
    site.app().manifest("v2").has_error(404, "MANIFEST_UNKNOWN").mentions(&["offline"]);
    site.app().blob(&uncached).has_error(404, "BLOB_UNKNOWN").mentions(&["offline"]);
    site.app().head_blob(&uncached).has_status(404);
    site.app().referrers(&site.image.manifest);
    assert_eq!(site.upstream.connections(), connections);
}

#[test]
fn offline_takes_pushes_only_when_they_are_allowed() {
    let mut site = Site::with_flags(&["--offline"]);
    site.gate.repo(MINE).post_call(site.layer()).send().is_error(405).mentions(&["--allow-push"]);
    site.gate.restart_with(|launch| launch.arg("--allow-push"));
    site.gate.repo(MINE).push("v1", &site.image);
    site.gate.repo(MINE).pull("v1", &site.image);
}

#[test]
fn only_offline_finds_a_pushed_image_under_its_host_its_name_or_its_rewritten_name() {
    let mut site = Site::with_yaml(|upstream| yaml::hub_at(&[upstream]) + &yaml::rancher_rewrite());
    let loaded = [
        ("docker.io/rancher/a", "rancher/a"),
        ("rancher/b", "rancher/b"),
        ("docker-internal/rancher/c", "rancher/c"),
    ];
    for (pushed_as, asked_as) in loaded {
        site.gate.repo(pushed_as).push("v1", &Image::small(asked_as));
        hub(&site.gate, asked_as).manifest("v1").is_error(404);
    }
    site.gate.restart_with(|launch| launch.arg("--offline"));
    for (_, asked_as) in loaded {
        hub(&site.gate, asked_as).pull("v1", &Image::small(asked_as));
    }
}

#[test]
fn a_manifest_is_not_served_as_a_blob_unless_it_is_one_too() {
    let mut site = Site::start().warmed();
    let manifest = site.image.manifest.clone();
    let assert_no_blob = |site: &Site| {
        for repo in [site.app(), site.gate.repo(APP)] {
            repo.head_blob(&manifest).has_status(404);
            repo.blob(&manifest).has_error(404, "BLOB_UNKNOWN");
        }
    };
    assert_no_blob(&site);

    // An artifact may hold a manifest as one of its files.
    let archive = Image::of_layers("archive", vec![manifest.clone()]);
    site.upstream.add_image("team/archive", "v1", &archive);
    hub(&site.gate, "team/archive").pull("v1", &archive);
    site.gate.launch().run(&format!("pin {APP}:v1"));
    assert_no_blob(&site);

    site.gate.stop();
    site.gate.restart_with(|launch| launch.arg("--offline"));
    assert_no_blob(&site);
    hub(&site.gate, "team/archive").pull("v1", &archive);
}
