//! A failure counts against the narrowest thing that it proves.

use testkit::{FakeRegistry, Image, Reply, wait_until};

use crate::site::{
    APP, IMPATIENT, NEVER_GIVE_UP, Site, hub, let_background_work_run, login_page, registry_with, throttled,
};
use crate::yaml;

/// Moves `team/app:v1`, and asserts that the next pull sees it.
#[track_caller]
fn assert_tag_is_current(site: &Site, seed: &str) {
    let moved = Image::small(seed);
    site.upstream.add_image(APP, "v1", &moved);
    site.app().pull("v1", &moved);
}

#[test]
fn a_429_on_manifest_gets_leaves_layers_tag_checks_and_lists_alone() {
    let site = Site::with_flags(&["--no-prefetch"]);
    site.pull_tag();
    site.upstream.add_image(APP, "v2", &Image::small("second"));
    site.upstream.answer("GET /manifests/", throttled(600));
    site.app().manifest("v2").is_error(429);
    for number in 0..3 {
        hub(&site.gate, &format!("team/other{number}")).manifest("v1").is_error(429);
    }
    site.pull_layer();
    site.pull_tag().has_cache_status("hit; detail=revalidated");
    site.app().get("tags/list").has_cache_status("fwd=miss");
}

#[test]
fn a_429_without_retry_after_is_tried_again_and_stops_no_other_repository() {
    let site = Site::start();
    site.upstream.add_image("scanner/db", "v1", &site.image);
    site.upstream.times(2, "/scanner/", |_, _| Reply::error(429, "TOOMANYREQUESTS"));
    hub(&site.gate, "scanner/db").pull("v1", &site.image);

    site.upstream.answer("/limited/", Reply::error(429, "TOOMANYREQUESTS"));
    hub(&site.gate, "limited/db").manifest("v1").is_error(429);
    assert!(site.upstream.count("/limited/") <= 5);
    site.pull();
}

#[test]
fn a_registry_that_limits_every_repository_is_left_alone_but_the_mirrors_other_registries_are_not() {
    let site = Site::with_yaml(|mirror| yaml::mirror("*", &[mirror.url("")]));
    site.upstream.answer("ns=docker.io", throttled(600));
    for number in 0..30 {
        hub(&site.gate, &format!("team/app{number}")).manifest("v1").is_error(429);
    }
    assert!(site.upstream.count("ns=docker.io") <= 6, "{} requests", site.upstream.count("ns=docker.io"));
    site.gate.repo(APP).ns("other.test").pull("v1", &site.image);
}

#[test]
fn errors_in_other_repositories_tags_and_blobs_leave_a_tag_current() {
    for failure in [Reply::status(502), Reply::hang_up(), login_page()] {
        let site = Site::start().warmed();
        let broken = site.add_blob("broken", 10);
        site.upstream.answer("bad", failure.clone());
        site.upstream.answer(&broken, failure);
        for number in 0..4 {
            assert!(hub(&site.gate, &format!("team/bad{number}")).manifest("v1").status >= 500);
        }
        assert!(site.app().manifest("bad-tag").status >= 500);
        assert!(!site.app().blob(&broken).is_clean_success());
        site.upstream.wait_for_request("/v2/");
        let_background_work_run();
        assert_tag_is_current(&site, "moved");
        assert_eq!(site.gate.metric("endpoint_up"), 1.0);
    }
}

#[test]
fn a_storage_service_that_is_down_leaves_tags_current() {
    let site = Site::start().warmed();
    let (storage, blob) = (FakeRegistry::start(), site.add_blob("stored", 10));
    storage.stop();
    site.upstream.redirect(&blob, &storage);
    site.app().blob(&blob).is_error(503);
    let_background_work_run();
    assert_tag_is_current(&site, "moved");
}

#[test]
fn a_tag_that_hangs_is_served_stale_and_leaves_the_others_current() {
    let site = Site::with_flags(NEVER_GIVE_UP).warmed();
    site.upstream.add_manifest(APP, "hangs", &site.image.manifest);
    site.app().pull_manifest("hangs", &site.image.manifest);
    site.upstream.answer("/hangs", Reply::silence());
    for round in ["first", "second"] {
        site.app().pull_manifest("hangs", &site.image.manifest).has_cache_status("hit; detail=stale");
        assert_tag_is_current(&site, round);
    }
}

#[test]
fn an_endpoint_that_hangs_for_one_repository_is_passed_over_for_that_one_only() {
    let (preferred, image) = (Image::small("preferred"), Image::small("app"));
    let first = registry_with(&preferred);
    first.answer("/team/hangs/", Reply::silence());
    let site = Site::launched(image, |launch, second| {
        launch.registries(yaml::hub_at(&[&first, second])).args(["--upstream-timeout", "2s"])
    });
    for number in 0..10 {
        let tag = format!("v{number}");
        site.upstream.add_manifest("team/hangs", &tag, &site.image.manifest);
        hub(&site.gate, "team/hangs").pull_manifest(&tag, &site.image.manifest);
    }
    assert_eq!(first.count("/team/hangs/manifests/"), 2);
    site.app().pull("v1", &preferred);
}

#[test]
fn an_endpoint_is_down_once_it_fails_a_ping_too() {
    let site = Site::with_flags(IMPATIENT).warmed();
    site.upstream.answer("", Reply::status(502));
    site.pull_tag().has_cache_status("hit; detail=stale");
    site.gate.wait_for_metric("endpoint_up", 0);
    site.upstream.forget_requests();
    site.pull_tag().has_cache_status("hit; detail=stale");
    assert_eq!(site.upstream.count("/manifests/"), 0);
    site.upstream.behave();
    wait_until("the endpoint to be back", || site.pull_tag().header("cache-status").ends_with("revalidated"));
}

#[test]
fn a_slow_registrys_tag_moves_although_its_checks_keep_timing_out() {
    let site = Site::with_flags(NEVER_GIVE_UP).warmed();
    let moved = Image::small("moved");
    site.upstream.on("HEAD /manifests/", |_, reply| {
        // Longer than the time that a check gets after others have timed out.
        std::thread::sleep(std::time::Duration::from_millis(4500));
        reply
    });
    site.pull_tag().has_cache_status("hit; detail=stale");
    site.upstream.add_image(APP, "v1", &moved);
    wait_until("the tag to move", || site.app().manifest("v1").body == moved.manifest.bytes);
}

#[test]
fn an_endpoint_that_fails_every_ping_is_found_to_be_up_by_a_tag_check() {
    for ping in [login_page(), Reply::status(500)] {
        let (site, moved) = (Site::start().warmed(), Image::small("moved"));
        site.upstream
            .on("/v2/", move |request, reply| if request.path() == "/v2/" { ping.clone() } else { reply });
        site.upstream.answer("/team/bad/", Reply::status(502));
        hub(&site.gate, "team/bad").manifest("v1").is_error(503);
        wait_until("the ping to fail", || site.gate.metric("endpoint_up") == 0.0);
        site.upstream.add_image(APP, "v1", &moved);
        wait_until("the tag to move", || site.app().manifest("v1").body == moved.manifest.bytes);
    }
}

#[test]
fn an_empty_tag_list_from_one_endpoint_does_not_hide_the_cached_tags_of_one_that_is_down() {
    let first = FakeRegistry::start();
    first.answer("/tags/list", Reply::json(200, &serde_json::json!({"name": APP, "tags": []})));
    let site = Site::with_yaml(|second| yaml::hub_at(&[&first, second])).warmed();
    site.upstream.stop();
    assert_eq!(site.app().get("tags/list").json()["tags"], serde_json::json!(["v1"]));
}
