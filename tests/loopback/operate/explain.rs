//! `pullgate explain`

use serde_json::{Value, json};
use testkit::{FakeRegistry, Image, Index, Launch, wait_for};

use super::files::with_helper;
use crate::command::{Outcome, run};
use crate::site::{APP, MINE, Site, hub, pullgate};
use crate::yaml;

fn explain(launch: &Launch, args: &[&str]) -> Outcome {
    run(launch, &[&["explain"], args].concat())
}

fn each(explanation: &Value, field: &str) -> Value {
    explanation["endpoints"]
        .as_array()
        .unwrap()
        .iter()
        .map(|endpoint| endpoint.pointer(field).cloned())
        .collect()
}

#[test]
fn the_rewritten_url_is_printed_with_the_rule_and_the_login() {
    let file = yaml::mirror("docker.io", &["oci.internal.test".into()])
        + &yaml::rancher_rewrite()
        + &yaml::config("oci.internal.test", "auth: { username: robot, password: hunter2 }");
    let launch = pullgate().registries(file);
    explain(&launch, &["rancher/pause:3.6"]).succeeded().mentions(&[
        "docker.io/rancher/pause:3.6",
        "nothing names another",
        "^rancher/(.*) -> docker-internal/rancher/$1",
        "registries.yaml:5",
        "1. https://oci.internal.test/v2/docker-internal/rancher/pause/manifests/3.6?ns=docker.io\n",
        "user \"robot\"",
        "2. https://registry-1.docker.io/v2/rancher/pause/manifests/3.6\n",
    ]);
    explain(&launch, &["alpine"])
        .succeeded()
        .mentions(&["no rule matches", "/v2/library/alpine/manifests/latest"]);
    assert!(!launch.write("any", "").with_file_name("data").exists(), "explain made a data directory");
}

#[test]
fn the_urls_are_those_that_the_server_asks_for() {
    let (first, second) = (FakeRegistry::start(), FakeRegistry::start());
    let file = yaml::mirror("*", &[first.url("/v2/proxy"), second.url("")]) + &yaml::rancher_rewrite();
    let gate = pullgate().registries(file).start();
    let through_us = format!("localhost:{}/quay.test/rancher/x:1", gate.addr().port());
    for (args, repo) in [
        (&["rancher/x:1"][..], gate.repo("rancher/x")),
        (&["x:1"], gate.repo("x")),
        (&["quay.test:5000/rancher/x:1"], gate.repo("quay.test:5000/rancher/x")),
        (&[&through_us], gate.repo("quay.test/rancher/x")),
        (&["a.test/x:1", "--ns", "b.test"], gate.repo("a.test/x").ns("b.test")),
    ] {
        repo.manifest("1").is_error(404);
        let asked = [&first, &second].map(|it| it.url(&it.requests("").pop().unwrap().target));
        let explanation =
            explain(&gate.launch(), &[args, &["--json", "--no-default-endpoint"]].concat()).json();
        assert_eq!(each(&explanation, "/url"), json!(asked));
    }
}

#[test]
fn live_tries_every_endpoint_and_fails_if_none_has_the_image() {
    let (locked, closed) = (FakeRegistry::start(), FakeRegistry::start());
    locked.require_login("robot", "hunter2");
    closed.stop();
    let site = Site::with_yaml(|upstream| yaml::hub_at(&[&locked, upstream, &closed]));
    let launch = site.gate.launch().env("PULLGATE_NO_DEFAULT_ENDPOINT", "true");
    explain(&launch, &["team/app:v1"]).succeeded();
    assert_eq!(locked.connections() + site.upstream.connections(), 0);

    let digest = &site.image.manifest.digest;
    let explanation = explain(&launch, &["team/app:v1", "--live", "--json"]).succeeded().json();
    assert_eq!(each(&explanation, "/live/digest"), json!([null, digest, null]));
    assert_eq!(site.upstream.count("GET"), 0, "a GET costs quota");
    explain(&launch, &[&format!("team/app@{digest}"), "--live"]).succeeded().mentions(&["401", "refused"]);
    explain(&launch, &["team/app:v2", "--live"]).failed().mentions(&["404"]);
}

#[test]
fn what_is_held_is_shown_with_its_source_and_age_beside_a_server_or_without() {
    let (mut site, index) =
        (Site::with_flags(&["--no-prefetch"]), Index::seeded("multi", &["amd64", "arm64"]));
    site.upstream.add_index(APP, "multi", &index);
    let launch = site.gate.launch();
    let held = |reference| explain(&launch, &[reference, "--json"]).json()["held"].take();
    assert_eq!(held("team/app:multi"), Value::Null);

    let image = &index.images[0];
    hub(&site.gate, APP).pull_manifest("multi", &index.manifest);
    hub(&site.gate, APP).pull(&image.manifest.digest, image);
    let blobs = json!({ "held": image.blobs().count(), "of": image.blobs().count() });
    let found =
        wait_for("the blobs to be held", || Some(held("team/app:multi")).filter(|it| it["blobs"] == blobs));
    assert_eq!(
        (&found["digest"], &found["manifests"]),
        (&json!(index.manifest.digest), &json!({ "held": 1, "of": 2 }))
    );
    assert!(
        humantime::parse_rfc3339(found["since"].as_str().unwrap()).unwrap().elapsed().unwrap().as_secs()
            < 600
    );

    site.gate.stop();
    let source = site.upstream.url("/v2");
    explain(&launch, &["team/app:multi"])
        .mentions(&[&index.manifest.digest, &format!("from {source}/team/app")]);
    explain(&launch, &[&format!("team/app@{}", image.manifest.digest)])
        .mentions(&[&format!("from {source}")]);
    assert_eq!(held(&format!("team/other@{}", image.manifest.digest)), Value::Null);
    let rewritten =
        launch.clone().registries(yaml::hub_at(&[&site.upstream]) + &yaml::rewrite(&[("^team", "new")]));
    explain(&rewritten, &["team/app:multi"]).mentions(&["not served", "another rewrite"]);
}

#[test]
fn a_pushed_repository_hides_the_upstream_only_from_clients_that_name_no_registry() {
    let (site, mine) = (Site::start(), Image::small("mine"));
    site.gate.repo(MINE).push("v1", &mine);
    let launch = site.gate.launch();
    let explanation = explain(&launch, &["dev/mine:v1", "--json"]).succeeded().json();
    assert_eq!(
        (&explanation["registry"], &explanation["held"]["digest"]),
        (&Value::Null, &json!(mine.manifest.digest))
    );
    explain(&launch, &["localhost:5000/dev/mine:v1"]).mentions(&["was pushed", &mine.manifest.digest]);
    explain(&launch, &["dev/mine:v1", "--ns", "docker.io"]).mentions(&[&site.upstream.url("/v2/dev/mine/")]);
    explain(&launch, &["dev/other", "--local", "dev/*"]).mentions(&["--local", "nothing"]);
}

#[test]
fn nobody_is_asked_about_a_pinned_image() {
    let site = Site::start();
    let launch = site.gate.launch();
    launch.run("pin team/app:v1");
    let explanation = explain(&launch, &["team/app:v1", "--json"]).succeeded().json();
    assert_eq!(explanation["endpoints"], json!([]));
    explain(&launch, &["team/app:v1"]).mentions(&["nobody", "(pinned)", &site.image.manifest.digest]);
}

#[test]
fn a_name_that_would_be_refused_fails_with_the_reason() {
    let launch = pullgate();
    explain(&launch, &["a.test/x", "--no-default-endpoint"]).failed().mentions(&["a.test has no endpoint"]);
    explain(&launch, &["a.test/x", "--deny", "a.test"]).failed().mentions(&["--deny"]);
    explain(&launch, &["Rancher/Pause"]).failed().mentions(&["lower-case"]);
    explain(&launch, &["a.test/x", "--offline", "--live"]).failed().mentions(&["--offline"]);
    explain(&launch, &["a.test/x"]).succeeded().mentions(&["only at public addresses"]);
}

#[test]
fn a_credential_helper_is_named_but_not_run() {
    let launch = with_helper(pullgate(), "a.test", "touch ran");
    explain(&launch, &["a.test/x"]).succeeded().mentions(&["docker-credential-test"]);
    assert!(!launch.write("any", "").with_file_name("ran").exists());
}
