//! One line for each request, and no secret in any.

use serde_json::{Value, json};
use testkit::{Image, Pullgate, Reply, assert_mentions, basic};

use crate::site::{APP, NEVER_GIVE_UP, Site, hub};
use crate::yaml;

fn rewriting_site(flags: &[&str]) -> Site {
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        launch.registries(yaml::hub_at(&[upstream]) + &yaml::rancher_rewrite()).args(flags)
    });
    site.upstream.add_image("docker-internal/rancher/pause", "v1", &site.image);
    site
}

/// Stops the server, so that its log is whole, and parses every line.
fn request_lines(gate: &mut Pullgate) -> Vec<Value> {
    gate.stop();
    let lines: Vec<Value> = gate.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    for line in &lines {
        assert!(["time", "level", "message"].iter().all(|field| line[field].is_string()), "{line}");
    }
    lines.into_iter().filter(|line| line["message"] == "request").collect()
}

#[test]
fn a_request_s_line_has_the_name_asked_the_endpoint_the_name_sent_and_the_cache_result() {
    let site = rewriting_site(&[]);
    hub(&site.gate, "rancher/pause").pull_manifest("v1", &site.image.manifest);
    let line = site.gate.wait_for_log(&["request", "/manifests/v1"]);
    assert_mentions(
        &line,
        &[
            "GET",
            "200",
            "docker.io/rancher/pause",
            &site.upstream.host(),
            "docker-internal/rancher/pause",
            "miss",
        ],
    );
}

#[test]
fn json_lines_carry_the_same_as_fields_and_each_request_has_one() {
    let mut site = rewriting_site(&["--log-format", "json"]);
    let (pause, manifest) = (hub(&site.gate, "rancher/pause"), &site.image.manifest);
    for reference in ["v1", "v1", &manifest.digest] {
        pause.pull_manifest(reference, manifest);
    }
    site.upstream.stop();
    pause.pull_manifest("v1", manifest);
    pause.manifest("v2").is_error(503);

    let lines = request_lines(&mut site.gate);
    let mut results: Vec<_> =
        lines.iter().filter_map(|line| line["cache"].as_str().filter(|_| line["status"] == 200)).collect();
    results.sort();
    assert_eq!((lines.len(), results), (5, vec!["hit", "miss", "revalidated", "stale"]));

    let miss = lines.iter().find(|line| line["cache"] == "miss" && line["status"] == 200).unwrap();
    let fields = ["method", "bytes", "name", "upstream_name"].map(|field| miss[field].clone());
    assert_eq!(
        fields,
        [
            json!("GET"),
            json!(manifest.size()),
            json!("docker.io/rancher/pause"),
            json!("docker-internal/rancher/pause")
        ]
    );
    assert!(miss["ms"].is_number() && miss["client"].as_str().unwrap().contains("127.0.0.1"));
    assert_mentions(miss["endpoint"].as_str().unwrap(), &[&site.upstream.host()]);
    let failure = lines.iter().find(|line| line["status"] == 503).unwrap();
    assert_mentions(failure["error"].as_str().unwrap(), &["refused"]);
}

#[test]
fn what_an_upstream_or_a_client_sends_cannot_forge_a_line() {
    for format in ["text", "json"] {
        let mut site = Site::with_flags(&["--log-format", format]);
        site.upstream.answer("", Reply::with_content(403, "text/plain", "no\nFORGED \u{1b}[2J\""));
        site.app().manifest("v1").is_error(403);
        site.gate.repo(APP).ns("a\nFORGED").manifest("v1").is_error(400);
        site.app().manifest("v1%0AFORGED").is_error(404);
        site.gate.stop();
        let log = site.gate.log();
        assert!(!log.contains("\nFORGED") && !log.contains('\u{1b}'), "{log}");
    }
}

#[test]
fn no_password_token_or_signature_is_logged_or_shown_at_any_level() {
    let mut site = Site::launched(Image::small("app"), |launch, upstream| {
        launch
            .registries(yaml::hub_at(&[upstream]) + &yaml::login(upstream, "robot", "hunter2"))
            .args(["--log-level", "debug"])
    });
    let (tokens, storage) = (site.token_service(), site.storage_service());
    site.pull();

    let lost = site.add_blob("lost", 10);
    let mut errors = vec![site.app().blob(&lost).is_error(404)];
    storage.stop();
    errors.push(site.app().blob(&lost).is_error(503));
    tokens.on("", |request, _| {
        Reply::with_content(200, "application/json", format!(r#"{{"token":"{}","#, request.token()))
    });
    errors.push(hub(&site.gate, "team/other").manifest("v1").is_error(502));

    site.gate.stop();
    let everything = format!("{} {errors:?}", site.gate.log());
    for secret in ["hunter2", &basic("robot", "hunter2")["Basic ".len()..], "granted", "signed-"] {
        assert!(!everything.contains(secret), "{secret} is in {everything}");
    }
}

#[test]
fn a_client_that_leaves_before_its_answer_is_logged_with_what_it_asked_for() {
    let site = Site::with_flags(NEVER_GIVE_UP);
    let _answer = site.upstream.hold_headers(site.layer());
    let client = site.app().blob_call("GET", site.layer()).begin();
    site.upstream.wait_for_request(site.layer());
    drop(client);
    site.gate.wait_for_log(&["status=499", "name=docker.io/team/app", "the client left"]);
}
