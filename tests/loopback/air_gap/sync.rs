//! `serve --sync`

use testkit::{Image, KIB, assert_mentions, wait_until};

use super::support::image_set;
use crate::site::{APP, Site, pullgate};

fn syncing(set: &str, flags: &[&str]) -> Site {
    Site::launched(Image::seeded("app", &[600 * KIB]), |launch, _| {
        let path = launch.write("set.yaml", image_set(set));
        launch.arg("--sync").arg(path).args(flags)
    })
}

#[test]
fn a_new_tag_is_warm_before_anyone_asks_for_it() {
    let site =
        syncing("images: [{repository: team/app, tags: 'v*', latest: 1}]", &["--sync-interval", "300ms"]);
    site.gate.wait_until_cached(site.layer());
    let next = Image::small("next");
    site.upstream.add_image(APP, "v2", &next);
    next.blobs().for_each(|blob| site.gate.wait_until_cached(blob));
    site.gate.wait_for_metric(r#"sync_images state="warm""#, 1);
    assert!(site.gate.metric("sync_last_success_timestamp_seconds") > 1e9);
    assert_eq!(site.upstream.count(site.layer()), 1);
    site.upstream.stop();
    site.app().pull("v2", &next);
}

#[test]
fn a_changed_file_is_synced_at_once_as_far_as_the_cap_allows_and_a_broken_one_is_ignored() {
    let site = syncing("images: [team/app:v1]", &["--cache-size", "1MiB"]);
    site.gate.wait_for_log(&["synced"]);
    let (large, small) = (Image::seeded("large", &[600 * KIB]), Image::small("small"));
    site.upstream.add_image(APP, "large", &large);
    site.upstream.add_image(APP, "small", &small);
    site.gate.launch().write(
        "set.yaml",
        image_set("images: [team/app:v1, team/app:large, team/app:small, team/app:absent]"),
    );
    site.gate.wait_for_metric(r#"sync_images state="failed""#, 2);
    let page = || String::from_utf8_lossy(&site.gate.get("/").body).into_owned();
    wait_until("the page to have the pass", || page().contains("2 warm and 2 failed"));
    assert_mentions(&page(), &["team/app:large", "does not fit --cache-size"]);
    assert_eq!(site.upstream.count(&large.layers[0]), 0);
    [site.layer(), &small.layers[0]].into_iter().for_each(|blob| site.gate.wait_until_cached(blob));

    site.gate.launch().write("set.yaml", image_set("imagez: []"));
    site.gate.wait_for_metric(r#"configuration_ok configuration="sync""#, 0);
    assert_mentions(&site.gate.launch().fails("check --sync set.yaml --json"), &["would not start"]);
}

#[test]
fn a_broken_set_or_offline_stops_the_start() {
    let launch = pullgate();
    let path = launch.write("set.yaml", image_set("images: [A]"));
    assert_mentions(&launch.clone().arg("--sync").arg(&path).refusal(), &["set.yaml: line 3"]);
    assert_mentions(&launch.args(["--offline", "--sync"]).arg(&path).refusal(), &["--offline"]);
}
