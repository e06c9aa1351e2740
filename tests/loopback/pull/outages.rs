//! Serving while the upstream is gone, silent, failing or throttling.

use std::time::Duration;

use testkit::{Image, Reply, wait_until};

use crate::site::{APP, NEVER_GIVE_UP, Site, hub, login_page, throttled, timed};

#[test]
fn a_cached_image_pulls_after_a_kill_with_the_upstream_gone() {
    let mut site = Site::start().warmed();
    site.gate.kill();
    site.upstream.stop();
    site.gate.restart();
    site.pull_tag().has_cache_status("hit; detail=stale");
    site.pull();
}

#[test]
fn a_cached_image_pulls_within_two_and_a_half_seconds_after_a_kill_with_the_upstream_silent() {
    let mut site = Site::with_flags(NEVER_GIVE_UP).warmed();
    site.upstream.fall_silent();
    // A busy machine can only add to the time, so one prompt pull shows the deadline.
    let prompt = (0..5).any(|_| {
        site.gate.restart();
        timed(|| site.pull()) < Duration::from_millis(2500)
    });
    assert!(prompt);
}

#[test]
fn the_ping_and_cached_digests_need_no_upstream() {
    let mut site = Site::start().warmed();
    site.upstream.fall_silent();
    let connections = site.upstream.connections();
    site.gate.restart();
    site.gate.get("/v2/").has_status(200);
    site.app().pull(&site.image.manifest.digest, &site.image);
    site.app().head_blob(site.layer()).describes(site.layer());
    assert_eq!(site.upstream.connections(), connections);
}

#[test]
fn only_the_first_pull_waits_for_a_silent_upstream_and_its_return_is_noticed() {
    let site = Site::with_flags(&["--upstream-timeout", "3s"]);
    let tags: Vec<_> = (0..20).map(|number| format!("t{number}")).collect();
    for tag in &tags {
        site.upstream.add_manifest(APP, tag, &site.image.manifest);
        site.app().pull(tag, &site.image);
    }
    site.upstream.forget_requests();
    site.upstream.fall_silent();
    for tag in &tags {
        site.app().pull_manifest(tag, &site.image.manifest).has_cache_status("hit; detail=stale");
    }
    assert_eq!(site.upstream.count("/manifests/"), 1);

    let moved = Image::small("moved");
    site.upstream.add_image(APP, "t1", &moved);
    site.upstream.behave();
    wait_until("the moved tag", || site.app().manifest("t1").body == moved.manifest.bytes);
}

#[test]
fn a_held_tag_is_served_through_any_failure_and_an_unknown_one_is_never_not_found() {
    let failures = [
        (Reply::status(500), 503),
        (Reply::with_content(502, "text/html", "<h1>Bad gateway</h1>"), 503),
        (Reply::error(503, "UNAVAILABLE"), 503),
        (Reply::hang_up(), 503),
        (Reply::raw("SSH-2.0-OpenSSH_9.2\r\n"), 503),
        (login_page(), 502),
        (throttled(60), 429),
    ];
    for (failure, status) in failures {
        let site = Site::start().warmed();
        site.upstream.answer("", failure);
        site.pull_tag().has_cache_status("hit; detail=stale");
        site.app().manifest("uncached").is_error(status).mentions(&[&site.upstream.host()]);
    }
}

#[test]
fn a_miss_ends_in_an_error_when_the_upstream_stays_silent() {
    let site = Site::with_flags(&["--upstream-timeout", "300ms"]);
    site.upstream.fall_silent();
    site.app().manifest("v1").is_error(503);
    site.app().blob(site.layer()).is_error(503);
}

#[test]
fn a_miss_still_tries_an_endpoint_that_was_down() {
    let site = Site::start();
    site.upstream.stop();
    site.app().manifest("v1").is_error(503);
    site.app().blob(site.layer()).is_error(503);
    site.upstream.resume();
    site.pull();
}

#[test]
fn one_quick_failure_is_retried_unnoticed() {
    for failure in [Reply::status(503), Reply::hang_up()] {
        let site = Site::start();
        for pattern in ["/manifests/v1", &site.layer().digest] {
            let failure = failure.clone();
            site.upstream.once(pattern, move |_, _| failure.clone());
        }
        site.pull();
    }
}

#[test]
fn a_throttling_registry_or_token_service_is_left_alone_while_the_cache_serves() {
    for from_token_service in [false, true] {
        let site = Site::start().warmed();
        let tokens = from_token_service.then(|| site.token_service());
        let throttler = tokens.as_ref().unwrap_or(&site.upstream);
        throttler.answer("", throttled(60));
        for number in 0..20 {
            site.pull();
            let refusal = site.app().manifest(&format!("uncached{number}")).has_error(429, "TOOMANYREQUESTS");
            assert!((1..=60).contains(&refusal.header("retry-after").parse::<u32>().unwrap()));
        }
        assert_eq!(throttler.count(""), 1);
    }
}

#[test]
fn a_retry_after_given_as_a_date_is_obeyed() {
    let site = Site::start();
    let date = httpdate::fmt_http_date(std::time::SystemTime::now() + Duration::from_secs(120));
    site.upstream.answer("", throttled(0).header("retry-after", date));
    for _ in 0..5 {
        let refusal = site.app().manifest("v1").is_error(429);
        assert!(refusal.header("retry-after").parse::<u32>().unwrap() > 30);
    }
    assert_eq!(site.upstream.count(""), 1);
}

#[test]
fn a_short_retry_after_is_waited_out() {
    let site = Site::start();
    site.upstream.once("/manifests/", |_, _| throttled(1));
    assert!(timed(|| site.pull()) >= Duration::from_secs(1));
    assert_eq!(site.upstream.count("/manifests/"), 2);
}

#[test]
fn a_throttled_endpoint_is_used_again_when_its_time_is_up() {
    let site = Site::start();
    site.upstream.answer("", throttled(1));
    site.app().manifest("v1").is_error(429);
    site.upstream.behave();
    wait_until("the endpoint to be used again", || site.app().manifest("v1").status == 200);
}

#[test]
fn a_refusal_of_one_name_does_not_mark_the_endpoint_down() {
    let site = Site::start().warmed();
    for status in [401, 403, 404] {
        site.upstream.answer(format!("/team/{status}/"), Reply::error(status, "DENIED"));
        hub(&site.gate, &format!("team/{status}")).manifest("v1").is_error(status.max(403));
        site.pull_tag().has_cache_status("hit; detail=revalidated");
    }
}

#[test]
fn a_huge_or_endless_error_page_becomes_a_small_error_and_the_log_names_its_source() {
    let page = Reply::with_content(403, "text/html", "<p>blocked</p>".repeat(75_000));
    for reply in [page.clone(), page.chunked().stall_at(testkit::MIB)] {
        let site = Site::with_flags(NEVER_GIVE_UP);
        site.upstream.answer("", reply);
        let error = site.app().manifest("v1").has_error(403, "DENIED").mentions(&["403"]);
        site.gate.wait_for_log(&[&site.upstream.host(), "403"]);
        assert!(error.body.len() < 4096, "{error:?}");
    }
}
