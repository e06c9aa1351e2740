//! `warm` and `ls`.

use serde_json::{Value, json};
use testkit::real::images::ARCHITECTURE;
use testkit::{FakeRegistry, Image, Index, KIB, MIB, Reply, assert_mentions};

use super::support::V1;
use crate::site::{APP, Site, hub, pullgate, registry_with};
use crate::yaml;

#[test]
fn warm_takes_this_platform_and_its_signatures_with_a_server_or_without() {
    for has_server in [true, false] {
        let mut site = Site::start();
        let index = Index::seeded("multi", &["s390x", ARCHITECTURE]);
        site.upstream.add_index(APP, "multi", &index);
        let signatures = [&index.manifest, &index.images[1].manifest].map(|subject| site.sign(subject));
        if !has_server {
            site.gate.stop();
        }
        assert_eq!(
            site.run("warm team/app:multi"),
            format!("docker.io/team/app:multi\t{}", index.manifest.digest)
        );
        assert_eq!(site.upstream.count(format!("GET {}", index.images[0].manifest.digest)), 0);

        site.gate.restart_with(|launch| launch.arg("--offline"));
        site.app().pull_manifest("multi", &index.manifest);
        site.app().pull(&index.images[1].manifest.digest, &index.images[1]);
        signatures.iter().for_each(|it| it.are_served_by(&site.app()));
    }
}

#[test]
fn platforms_can_be_chosen_and_an_absent_one_is_explained() {
    let site = Site::start();
    site.add_platforms();
    let launch = site.gate.launch();
    assert_mentions(&launch.fails("warm team/app:multi"), &["linux/s390x", "linux/riscv64", "--platform"]);
    site.run("warm team/app:multi --platform linux/s390x");
    assert_eq!(launch.images()[0]["platforms"], json!(["linux/s390x"]));
    site.run("warm team/app:multi --platform all");
    assert_eq!(launch.images()[0]["platforms"], json!(["linux/riscv64", "linux/s390x"]));
}

#[test]
fn names_come_from_lists_and_yaml_and_go_through_rewrites() {
    let site = Site::with_yaml(|upstream| yaml::hub_at(&[upstream]) + &yaml::rancher_rewrite());
    site.upstream.add_image("docker-internal/rancher/pause", "3.6", &Image::small("pause"));
    let launch = site.gate.launch();
    launch.write("images.txt", "\u{feff}# RKE2\r\n\r\ndocker.io/rancher/pause:3.6  # sandbox\r\n");
    let chart = launch.write("chart", "---\nkind: Pod\nspec:\n  containers:\n  - image: \"team/app:v1\"\n");
    launch.run_on("warm -f images.txt -f -", &chart);
    assert_eq!(launch.image_names(), ["docker.io/rancher/pause:3.6", V1]);
}

#[test]
fn one_failure_does_not_stop_the_rest() {
    let site = Site::start();
    let broken = Image::small("broken");
    site.upstream.add_image(APP, "broken", &broken);
    site.upstream.answer(format!("GET {}", broken.layers[1].digest), Reply::error(404, "BLOB_UNKNOWN"));
    let output =
        site.gate.launch().cli("warm --json team/app:gone team/app:broken team/app:v1").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_mentions(report["images"][0]["error"].as_str().unwrap(), &["404"]);
    assert_mentions(report["images"][1]["error"].as_str().unwrap(), &[&broken.layers[1].digest]);
    assert_eq!(report["images"][2], json!({"name": V1, "digest": site.image.manifest.digest, "error": null}));
    assert!(site.image.blobs().all(|blob| site.gate.has_cached(blob)));
}

#[test]
fn layers_are_fetched_at_once_and_a_killed_warm_resumes() {
    let mut site = Site::serving(Image::seeded("app", &[4 * MIB, 4 * MIB]), &[]);
    site.gate.stop();
    let patterns: Vec<_> = site.image.layers.iter().map(|layer| format!("GET {}", layer.digest)).collect();
    let _gates: Vec<_> = patterns.iter().map(|it| site.upstream.hold(it.as_str(), 2 * MIB)).collect();
    let mut warm = site.gate.launch().cli("warm team/app:v1").spawn().unwrap();
    testkit::wait_until("both layers to be half here", || {
        let sizes = site.gate.files("cache/partial").into_iter().filter_map(|file| file.metadata().ok());
        sizes.filter(|it| it.len() >= MIB as u64).count() == 2
    });
    warm.kill().and_then(|()| warm.wait()).unwrap();
    site.upstream.behave();
    site.upstream.forget_requests();

    site.run("warm team/app:v1");
    for pattern in &patterns {
        assert!(site.upstream.requests(pattern.as_str())[0].range().is_some_and(|(first, _)| first >= MIB));
    }
    assert_eq!(site.gate.launch().images()[0]["complete"], true);
}

#[test]
fn a_set_that_cannot_fit_fails_before_it_evicts_and_can_be_pinned() {
    let site = Site::with_flags(&["--cache-size", "1MiB"]).warmed();
    let large = Image::seeded("large", &[600 * KIB, 600 * KIB, 2 * MIB]);
    site.upstream.add_image(APP, "large", &large);
    assert_mentions(&site.gate.launch().fails("warm team/app:large"), &["--cache-size", "1MiB"]);
    assert!(site.image.blobs().all(|blob| site.gate.has_cached(blob)));
    assert!(large.layers.iter().all(|layer| !site.gate.has_cached(layer)));

    site.run("pin team/app:large");
    site.upstream.stop();
    site.app().pull("large", &large);
}

#[test]
fn a_registry_that_the_operator_names_is_listed_only_meanwhile() {
    let image = Image::small("inside");
    let inside: FakeRegistry = registry_with(&image);
    inside.add_image(APP, "v2", &Image::small("other"));
    let gate = pullgate().with_default_endpoint().start();
    gate.launch().run(&format!("warm {}/team/app:v1", inside.host()));
    let repo = gate.client().host("gate.test").repo(APP).ns(inside.host());
    repo.pull(&image.manifest.digest, &image);
    repo.manifest("v2").is_error(403);
}

#[test]
fn ls_shows_size_platforms_completeness_last_pull_and_source() {
    let site = Site::start();
    let launch = site.gate.launch();
    site.upstream.add_image(APP, "v2", &Image::small("v2"));
    site.run("warm team/app:v2");
    hub(&site.gate, APP).pull_manifest("v1", &site.image.manifest);
    let [part, warmed] = &launch.images()[..] else { panic!("{:?}", launch.images()) };
    assert_eq!((&part["complete"], &warmed["complete"]), (&json!(false), &json!(true)));
    assert!(part["lastPull"].is_string() && warmed["lastPull"].is_null());

    site.run("warm team/app:v1");
    let size: usize = site.image.blobs().chain([&site.image.manifest]).map(|blob| blob.size()).sum();
    assert_eq!(launch.images()[0]["size"], size);
    assert_mentions(&site.run("ls"), &[V1, "linux/amd64", "yes", "cached", &site.upstream.host()]);
    assert_mentions(&pullgate().fails("ls"), &["not a pullgate data directory"]);
}
