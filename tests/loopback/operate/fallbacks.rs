//! Pulls that go round pullgate are visible, and a request can be found in the log.

use std::collections::HashSet;

use testkit::{FakeRegistry, Image, Reply, TestCa};

use crate::site::{APP, MINE, Site, hub, throttled};

fn counts(site: &Site) -> Vec<(String, f64)> {
    let samples = site
        .gate
        .samples()
        .into_iter()
        .filter(|(name, count)| name.contains("client_fallbacks") && *count > 0.0);
    let mut counts: Vec<_> =
        samples.map(|(name, count)| (name.split('"').nth(1).unwrap().to_owned(), count)).collect();
    counts.sort_by(|one, other| one.0.cmp(&other.0));
    counts
}

#[test]
fn each_refusal_and_failure_is_counted_by_cause_and_shown_with_its_image() {
    let site = Site::with_flags(&["--deny", "banned/*"]).warmed();
    site.upstream.answer("/broken/", Reply::status(500));
    site.upstream.answer("/limited/", throttled(60));
    site.upstream.answer("/classified/", Reply::error(403, "DENIED"));
    for name in ["banned/app", "broken/app", "limited/app", "classified/app", "absent/app"] {
        assert!(hub(&site.gate, name).manifest("v7").status >= 400);
    }
    site.gate.repo(APP).ns("unlisted.test").manifest("v7").has_status(403);
    let damaged = site.add_blob("damaged", testkit::MIB);
    site.upstream.on(&damaged, |_, reply| reply.corrupt());
    assert!(!site.app().blob(&damaged).is_clean_success());
    site.gate.wait_for_log(&[&damaged.digest, "fallback="]);

    let mut found = counts(&site);
    // The wrong bytes may be found out before or after the headers have left.
    found.retain(|(cause, _)| cause != "aborted");
    let causes: Vec<_> = found.iter().map(|(cause, _)| cause.as_str()).collect();
    assert_eq!(causes, ["needs_login", "not_found", "policy", "rate_limited", "unlisted", "upstream"]);
    assert_eq!(site.gate.metric("client_fallbacks_total"), 7.0);
    let page = String::from_utf8(site.gate.get("/").body).unwrap();
    let section = page.split("id=\"fallbacks\"").nth(1).unwrap().split("</section>").next().unwrap();
    testkit::assert_mentions(
        section,
        &["banned/app", "broken/app", "limited/app", "unlisted.test/", ":v7", "needs_login"],
    );
    assert!(!page.contains("classified"));
    site.gate.wait_for_log(&["classified/app", "fallback=needs_login"]);
}

#[test]
fn pushes_stale_copies_and_lists_are_not_fallbacks() {
    let site = Site::start().warmed();
    let (mine, image) = (site.gate.repo(MINE), Image::small("mine"));
    mine.head_blob(&image.config).has_status(404);
    mine.head_manifest("v1").has_status(404);
    mine.push("v1", &image);
    mine.manifest("absent").has_status(404);
    site.upstream.stop();
    site.pull();
    hub(&site.gate, "absent/app").get("tags/list").has_status(503);
    assert_eq!(counts(&site), []);
    assert!(site.gate.samples().iter().any(|(name, _)| name.contains(r#"cause="needs_login""#)));
}

#[test]
fn a_refused_image_costs_one_round_and_its_403_is_written_for_the_tenant() {
    let (site, tokens) = (Site::start(), FakeRegistry::start());
    site.upstream.answer("/v2/", Reply::challenge(&format!(r#"Bearer realm="{}""#, tokens.url("/token"))));
    site.app().head_manifest("v1").has_status(403);
    let reply =
        site.app().manifest("v1").has_error(403, "DENIED").mentions(&[APP, "pull secret", "not used"]);
    assert_eq!(site.upstream.count("") + tokens.count(""), 3);
    let body = String::from_utf8_lossy(&reply.body);
    assert!(!body.contains(&site.upstream.host()) && !body.contains("configs"), "{body}");
    site.gate.wait_for_log(&[reply.header("x-request-id"), &site.upstream.host(), "configs."]);

    site.upstream.behave();
    site.pull();
}

#[test]
fn every_reply_has_an_id_of_its_own_that_is_in_the_log() {
    let site = Site::start();
    let replies = [
        site.pull_tag(),
        site.pull_tag(),
        site.pull_layer(),
        site.gate.get("/v2/"),
        site.gate.get("/nowhere"),
    ];
    let ids: HashSet<_> = replies.iter().map(|reply| reply.header("x-request-id")).collect();
    assert_eq!(ids.len(), replies.len());
    for reply in &replies {
        site.gate.wait_for_log(&[
            &format!("status={} ", reply.status),
            &format!("id={}", reply.header("x-request-id")),
        ]);
    }
}

#[test]
fn the_log_says_whose_certificate_pushed_or_deleted_which_digest() {
    let clients = TestCa::generate();
    let site = Site::with_flags(&["--client-ca", clients.cert_file().to_str().unwrap()]);
    let client = site.gate.client().tls("localhost", &site.gate.get("/ca.crt").body);
    let (mine, image) =
        (client.presenting(&clients.issue(&["builder.test"])).repo(MINE), Image::small("mine"));
    mine.push("v1", &image);
    mine.delete_manifest("v1").has_status(202);
    for method in ["method=PUT", "method=DELETE"] {
        site.gate.wait_for_log(&[
            method,
            "manifests/v1",
            "user=\"testkit ",
            &format!("digest={}", image.manifest.digest),
        ]);
    }
}
