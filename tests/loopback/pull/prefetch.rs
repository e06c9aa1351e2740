//! Fetching ahead of the client, and the cap on bandwidth.

use std::time::Duration;

use testkit::{Image, KIB, MIB, Reply};

use crate::site::{APP, NEVER_GIVE_UP, Site, in_parallel, let_background_work_run, timed};

fn six_layers(flags: &[&str]) -> Site {
    Site::serving(Image::seeded("six", &[64 * KIB; 6]), flags)
}

/// How often each layer was downloaded.
fn downloads(site: &Site) -> Vec<usize> {
    let_background_work_run();
    site.image.layers.iter().map(|layer| site.upstream.count(layer)).collect()
}

#[test]
fn inspecting_an_image_fetches_its_manifest_and_config_but_no_layer() {
    let site = six_layers(&[]);
    site.app().head_manifest("v1").has_status(200);
    site.gate.wait_until_cached(&site.image.config);
    site.app().pull_manifest(&site.image.manifest.digest, &site.image.manifest);
    site.app().pull_blob(&site.image.config).has_cache_status("hit");
    site.app().head_blob(site.layer()).describes(site.layer());
    assert_eq!(downloads(&site), [0; 6]);
    assert_eq!(site.upstream.count("GET"), 2);
}

#[test]
fn a_layer_request_fetches_the_layers_after_it_and_none_before() {
    let site = six_layers(&[]);
    site.pull_tag();
    site.app().pull_blob(&site.image.layers[2]);
    for layer in &site.image.layers[3..] {
        site.gate.wait_until_cached(layer);
        site.app().pull_blob(layer).has_cache_status("hit");
    }
    assert_eq!(downloads(&site), [0, 0, 1, 1, 1, 1]);
}

#[test]
fn layers_are_prefetched_for_a_manifest_that_came_from_the_cache() {
    let mut site = six_layers(&[]);
    site.pull_tag();
    site.gate.stop();
    site.gate.restart();
    site.pull_tag();
    site.app().pull_blob(&site.image.layers[4]);
    site.gate.wait_until_cached(&site.image.layers[5]);
}

#[test]
fn prefetch_can_be_switched_off() {
    let site = six_layers(&["--no-prefetch"]);
    site.pull_tag();
    site.pull_layer();
    assert_eq!(downloads(&site), [1, 0, 0, 0, 0, 0]);
    assert_eq!(site.upstream.count(&site.image.config), 0);
}

#[test]
fn a_client_that_catches_up_with_the_prefetch_shares_its_downloads() {
    let site = six_layers(NEVER_GIVE_UP);
    let rest = site.upstream.hold(&site.image.layers[1], KIB);
    site.pull_tag();
    site.pull_layer();
    site.upstream.wait_for_request(&site.image.layers[1]);
    let download = site.app().blob_call("GET", &site.image.layers[1]).open();
    rest.open();
    download.finish().delivers(&site.image.layers[1]);
    site.pull();
    assert_eq!(downloads(&site), [1; 6]);
}

#[test]
fn asked_for_work_does_not_queue_behind_stuck_prefetches() {
    let site = Site::serving(Image::seeded("many", &[KIB; 100]), NEVER_GIVE_UP);
    let (last, middle) = site.image.layers[1..].split_last().unwrap();
    for layer in middle {
        site.upstream.answer(layer, Reply::silence());
    }
    site.pull_tag();
    site.pull_layer();
    site.upstream.wait_for_request(&middle[0]);
    site.app().pull_blob(last);
    site.cache_blob("unrelated", KIB);
}

#[test]
fn a_failed_prefetch_does_not_fail_the_later_request() {
    let site = six_layers(&[]);
    let config = &site.image.config;
    site.upstream.answer(config, Reply::error(404, "BLOB_UNKNOWN"));
    site.pull_tag();
    site.upstream.wait_for_request(config);
    let_background_work_run();
    site.upstream.behave();
    site.pull();
}

#[test]
fn a_layer_shared_with_another_repository_s_image_does_not_prefetch_that_image() {
    let site = six_layers(&[]);
    site.upstream.add_blob("team/other", site.layer());
    site.pull_tag();
    crate::site::hub(&site.gate, "team/other").pull_blob(site.layer());
    assert_eq!(downloads(&site), [1, 0, 0, 0, 0, 0]);
}

#[test]
fn connections_to_the_upstream_are_reused() {
    let site = Site::start();
    for number in 0..20 {
        site.cache_blob(&format!("blob {number}"), KIB);
        site.upstream.add_manifest(APP, &format!("t{number}"), &site.image.manifest);
        site.app().manifest(&format!("t{number}")).has_status(200);
    }
    assert!(site.upstream.connections() <= 5, "{} connections", site.upstream.connections());
}

#[test]
fn the_bandwidth_limit_is_shared_by_all_downloads() {
    let site = Site::serving(Image::seeded("thin", &[MIB; 3]), &["--bandwidth-limit", "1MiB"]);
    let took = timed(|| drop(in_parallel(3, |number| site.app().pull_blob(&site.image.layers[number]))));
    // The first second's allowance may be spent at once.
    assert!(took > Duration::from_millis(1900), "3 MiB took {took:?}");
}

#[test]
fn the_bandwidth_limit_does_not_apply_to_hits() {
    let mut site = Site::with_layer(8 * MIB, &[]).warmed();
    site.gate.restart_with(|launch| launch.args(["--bandwidth-limit", "1KiB"]));
    site.pull_layer();
}

#[test]
fn an_open_range_from_zero_counts_as_a_pull_and_a_peek_at_a_layer_does_not() {
    for (range, expected) in [("bytes=0-", [1; 6]), ("bytes=-51", [1, 0, 0, 0, 0, 0])] {
        let site = six_layers(&[]);
        site.pull_tag();
        site.app().blob_call("GET", site.layer()).header("range", range).send().has_status(206);
        testkit::wait_until("the expected downloads", || downloads(&site) == expected);
    }
}
