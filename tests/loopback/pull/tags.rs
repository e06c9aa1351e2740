//! Keeping tags fresh at little cost to the upstream.

use std::sync::atomic::{AtomicUsize, Ordering};

use testkit::{Image, Index, Reply, wait_until};

use crate::site::{APP, Site, in_parallel, let_background_work_run, throttled};

#[test]
fn an_unchanged_tag_costs_one_head_and_no_get() {
    let site = Site::start().warmed();
    site.pull();
    assert_eq!(site.upstream.count("HEAD /manifests/v1"), 1);
    assert_eq!(site.upstream.count(""), 1);
}

#[test]
fn cache_status_tells_a_miss_a_hit_and_a_checked_tag_apart() {
    let site = Site::start();
    site.pull_tag().has_cache_status("fwd=miss");
    site.pull_tag().has_cache_status("hit; detail=revalidated");
    site.app().manifest(&site.image.manifest.digest).has_cache_status("hit");
    site.pull_layer().has_cache_status("fwd=miss");
    site.gate.wait_until_cached(site.layer());
    site.pull_layer().has_cache_status("hit");
}

#[test]
fn a_moved_tag_is_seen_at_once_and_the_old_digest_stays() {
    let site = Site::start().warmed();
    let [second, third] = ["second", "third"].map(Image::small);
    site.upstream.add_image(APP, "v1", &second);
    site.app().head_manifest("v1").describes(&second.manifest);
    site.upstream.add_image(APP, "v1", &third);
    site.app().pull("v1", &third);

    site.upstream.stop();
    site.app().pull(&site.image.manifest.digest, &site.image);
    site.app().pull("v1", &third);
}

#[test]
fn a_tag_is_trusted_without_asking_while_its_ttl_lasts() {
    let site = Site::with_flags(&["--tag-ttl", "1h"]).warmed();
    site.upstream.add_image(APP, "v1", &Image::small("moved"));
    site.pull_tag().has_cache_status("hit");
    assert_eq!(site.upstream.count(""), 0);
}

#[test]
fn a_moved_tag_is_seen_once_its_ttl_is_over() {
    let site = Site::with_flags(&["--tag-ttl", "300ms"]).warmed();
    let moved = Image::small("moved");
    site.upstream.add_image(APP, "v1", &moved);
    wait_until("the tag to move", || site.app().manifest("v1").body == moved.manifest.bytes);
}

#[test]
fn concurrent_checks_of_one_tag_are_merged() {
    let site = Site::start().warmed();
    let answer = site.upstream.hold_headers("HEAD /manifests/v1");
    let waiting: Vec<_> = (0..32).map(|_| site.app().manifest_call("GET", "v1").begin()).collect();
    site.upstream.wait_for_request("HEAD");
    let_background_work_run();
    let asked_while_waiting = site.upstream.count("/manifests/");
    answer.open();
    for mut client in waiting {
        client.response().delivers(&site.image.manifest);
    }
    assert_eq!(asked_while_waiting, 1);
}

#[test]
fn two_hundred_pulls_of_an_index_spend_two_manifest_gets_of_the_quota() {
    let site = Site::start();
    let index = Index::seeded("quota", &["amd64", "arm64"]);
    site.upstream.add_index(APP, "multi", &index);
    let spent = AtomicUsize::new(0);
    site.upstream.on("GET /manifests/", move |_, reply| match spent.fetch_add(1, Ordering::SeqCst) {
        spent @ 0..2 => reply.header("ratelimit-remaining", format!("{};w=21600", 1 - spent)),
        _ => throttled(60),
    });

    let child = &index.images[0].manifest;
    in_parallel(8, |_| {
        for _ in 0..25 {
            site.app().pull_manifest("multi", &index.manifest);
            site.app().pull_manifest(&child.digest, child);
        }
    });
    assert_eq!(site.upstream.count("GET /manifests/"), 2);
}

#[test]
fn a_tag_that_a_head_vouched_for_can_be_fetched_with_the_upstream_gone() {
    for holds_other_tags in [false, true] {
        let site = if holds_other_tags { Site::start().warmed() } else { Site::start() };
        let manifest = Image::small("only inspected").manifest;
        site.upstream.add_manifest(APP, "v2", &manifest);
        site.app().head_manifest("v2").describes(&manifest);
        site.upstream.stop();
        site.app().head_manifest("v2").describes(&manifest);
        site.app().pull_manifest(&manifest.digest, &manifest);
    }
}

#[test]
fn a_tag_is_not_vouched_for_when_its_manifest_cannot_be_had() {
    let site = Site::start().warmed();
    site.upstream.add_image(APP, "v2", &Image::small("v2"));
    site.upstream.answer("GET /manifests/", Reply::error(404, "MANIFEST_UNKNOWN"));
    site.app().head_manifest("v2").has_status(404);
}

#[test]
fn a_tag_is_not_vouched_for_once_its_manifest_is_evicted() {
    let mut site = Site::with_flags(&["--cache-size", "1MiB"]).warmed();
    site.crowd_out(&site.image.manifest);
    site.upstream.stop();
    // Until the restart the manifest could still be served from memory.
    site.gate.restart();
    site.app().head_manifest("v1").has_status(503);
}

#[test]
fn a_tag_deleted_upstream_is_still_served_unless_tags_are_strict() {
    for (refusal, strict_status) in
        [(Reply::error(404, "MANIFEST_UNKNOWN"), 404), (Reply::error(403, "DENIED"), 403)]
    {
        let mut site = Site::start().warmed();
        site.upstream.answer("", refusal);
        site.pull_tag().has_cache_status("hit; detail=stale");
        site.gate.wait_for_log(&["WARN", APP]);
        site.pull();

        site.gate.restart_with(|launch| launch.arg("--strict-tags"));
        site.app().manifest("v1").is_error(strict_status);
        site.app().pull(&site.image.manifest.digest, &site.image);
    }
}

#[test]
fn a_tag_whose_login_went_bad_is_still_served_unless_tags_are_strict() {
    let mut site = Site::start().warmed();
    let tokens = site.token_service();
    tokens.answer("", Reply::error(401, "UNAUTHORIZED"));
    site.pull_tag().has_cache_status("hit; detail=stale");

    site.gate.restart_with(|launch| launch.arg("--strict-tags"));
    site.app().manifest("v1").has_error(403, "DENIED");
    site.app().pull(&site.image.manifest.digest, &site.image);
}

#[test]
fn strict_tags_are_still_served_through_an_outage() {
    let site = Site::with_flags(&["--strict-tags"]).warmed();
    site.upstream.stop();
    site.pull_tag().has_cache_status("hit; detail=stale");
}

#[test]
fn a_tag_that_was_missing_is_found_as_soon_as_it_exists() {
    let site = Site::start();
    let tag = format!("{}.sig", site.image.manifest.digest.replace(':', "-"));
    site.app().manifest(&tag).has_error(404, "MANIFEST_UNKNOWN");
    let signature = Image::small("signature");
    site.upstream.add_image(APP, &tag, &signature);
    site.app().pull(&tag, &signature);
}

#[test]
fn tags_that_differ_only_in_case_are_different_tags() {
    let mut site = Site::start().warmed();
    let upper = Image::small("upper");
    site.upstream.add_image(APP, "V1", &upper);
    site.app().pull("V1", &upper);
    site.gate.stop();
    site.upstream.stop();
    site.gate.restart();
    site.pull();
    site.app().pull("V1", &upper);
}
