//! `pullgate doctor`, on endpoints and the disk.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use serde_json::Value;
use tempfile::TempDir;
use testkit::cluster::{Addresses, PEER_SECRET};
use testkit::{FakeRegistry, Launch, Reply, TestCa, assert_mentions, basic};

use super::files::with_helper;
use crate::command::run;
use crate::site::{login_page, pullgate};
use crate::yaml;

pub struct Report(Value);

/// Runs doctor on a node with the files under `root`. It must fail exactly when a check does.
#[track_caller]
pub fn doctor_on(root: &TempDir, launch: &Launch, args: &[&str]) -> Report {
    let args = [&["doctor", "--json", "--node-root", root.path().to_str().unwrap()], args].concat();
    let outcome = run(launch, &args);
    let report = Report(outcome.json());
    drop(if report.has_failure() { outcome.failed() } else { outcome.succeeded() });
    report
}

fn doctor(launch: &Launch, args: &[&str]) -> Report {
    doctor_on(&TempDir::new().unwrap(), launch, args)
}

impl Report {
    pub fn has_failure(&self) -> bool {
        self.0.to_string().contains(r#""result":"failed""#)
    }

    /// Requires the checks of the section about `subject` to be these, as in `dns:ok tcp:failed`, and
    /// to say `words`.
    #[track_caller]
    pub fn finds(&self, subject: &str, expected: &str, words: &[&str]) -> &Self {
        let is_about = |section: &&Value| section["subject"].as_str().unwrap().contains(subject);
        let section = self.0.as_array().unwrap().iter().find(is_about);
        let checks = &section.unwrap_or_else(|| panic!("no {subject} in {:#}", self.0))["checks"];
        let brief = |check: &Value| format!("{}:{}", check["name"], check["result"]).replace('"', "");
        let found: Vec<_> = checks.as_array().unwrap().iter().map(brief).collect();
        assert!(found.join(" ").ends_with(expected), "{checks:#}");
        assert_mentions(&checks.to_string(), words);
        self
    }
}

fn dated(offset: Duration) -> FakeRegistry {
    let registry = FakeRegistry::start();
    registry
        .on("", move |_, reply| reply.header("date", httpdate::fmt_http_date(SystemTime::now() + offset)));
    registry
}

fn listing(registry: &FakeRegistry, settings: &str) -> Launch {
    pullgate().registries(yaml::hub_at(&[registry]) + &yaml::config(&registry.host(), settings))
}

#[test]
fn a_healthy_endpoint_passes_every_step() {
    let ca = TestCa::generate();
    let registry = dated(Duration::ZERO).with_tls(&ca.issue_for_loopback(), None);
    let host = format!("localhost:{}", registry.addr().port());
    let file = yaml::mirror("docker.io", &[format!("https://{host}")])
        + &yaml::config(&host, &format!("tls: {{ ca_file: {:?} }}", ca.cert_file()));
    doctor(&pullgate().registries(file), &["--cache-size", "1MiB", "--min-free", "1MiB"])
        .finds(&host, "dns:ok tcp:ok tls:ok api:ok clock:ok login:ok", &["127.0.0.1"])
        .finds("data directory", "access:ok space:ok", &[])
        .finds("runtimes", "all:skipped", &[]);
}

#[test]
fn each_endpoint_is_reported_up_to_the_step_that_fails_with_what_to_try() {
    let ca = TestCa::generate();
    let [closed, plain, portal, silent, misplaced] = [(); 5].map(|()| FakeRegistry::start());
    let untrusted = FakeRegistry::start().with_tls(&TestCa::generate().issue_for_loopback(), None);
    let misnamed = FakeRegistry::start().with_tls(&ca.issue(&["other.test"]), None);
    closed.stop();
    portal.answer("", login_page());
    silent.fall_silent();
    misplaced.answer("", Reply::status(404));
    let mut endpoints =
        [&closed, &portal, &silent, &misplaced, &untrusted, &misnamed].map(|it| it.url("")).to_vec();
    endpoints.push(format!("https://{}", plain.host()));
    let launch =
        pullgate().registries(yaml::mirror("docker.io", &endpoints)).env("SSL_CERT_FILE", ca.cert_file());
    doctor(&launch, &["--upstream-timeout", "3s"])
        .finds(&closed.host(), "tcp:failed", &["refused", "firewall"])
        .finds(&untrusted.host(), "tcp:ok tls:failed", &["UnknownIssuer", "ca_file"])
        .finds(&misnamed.host(), "tls:failed", &["other.test", "reissued"])
        .finds(&plain.host(), "tls:failed", &["http://"])
        .finds(&portal.host(), "api:failed", &["web page"])
        .finds(&silent.host(), "api:failed", &["no answer"])
        .finds(&misplaced.host(), "api:failed", &["404", "replaces /v2"]);
}

#[test]
fn a_basic_login_is_tried() {
    let registry = FakeRegistry::start();
    registry.require_login("robot", "right");
    let with = |password| listing(&registry, &format!("auth: {{ username: robot, password: {password} }}"));
    doctor(&with("right"), &[]).finds("endpoint", "login:ok", &["robot"]);
    doctor(&with("wrong"), &[]).finds("endpoint", "login:failed", &["401", "rotated"]);
    doctor(&listing(&registry, ""), &[]).finds("endpoint", "login:failed", &["required", ".auth"]);
    let helped = |script| with_helper(listing(&registry, ""), &registry.host(), script);
    doctor(&helped(r#"echo '{"Username": "robot", "Secret": "right"}'"#), &[]).finds(
        "endpoint",
        "login:ok",
        &[],
    );
    doctor(&helped("exit 1"), &[]).finds("endpoint", "login:failed", &["docker-credential-test failed"]);
}

#[test]
fn a_login_is_tried_at_the_token_server_without_a_scope() {
    let (registry, tokens) = (FakeRegistry::start(), FakeRegistry::start());
    registry.answer(
        "",
        Reply::challenge(&format!(
            r#"Bearer realm="{}",scope="repository:user/image:pull""#,
            tokens.url("/token")
        )),
    );
    tokens.on("", |request, reply| match request.header("authorization") {
        Some(login) if login != basic("robot", "right") => Reply::error(401, "UNAUTHORIZED"),
        _ => reply,
    });
    let with = |password| listing(&registry, &format!("auth: {{ username: robot, password: {password} }}"));
    doctor(&with("right"), &[]).finds("endpoint", "login:ok", &["accepted"]);
    doctor(&with("wrong"), &[]).finds("endpoint", "login:failed", &[&tokens.host()]);
    doctor(&listing(&registry, ""), &[]).finds("endpoint", "login:ok", &["anonymous"]);
    assert_eq!(tokens.count("scope"), 0);
    tokens.stop();
    doctor(&with("right"), &[]).finds("endpoint", "login:failed", &["token server must be reachable"]);
}

#[test]
fn a_clock_that_differs_from_the_endpoint_s_is_reported() {
    let [little, much] = [600, 7200].map(|seconds| dated(Duration::from_secs(seconds)));
    doctor(&pullgate().registries(yaml::hub_at(&[&little, &much])), &[])
        .finds(&little.host(), "clock:warning login:ok", &["behind", "NTP"])
        .finds(&much.host(), "clock:failed login:ok", &["behind"]);
}

#[test]
fn behind_a_proxy_it_is_the_proxy_that_is_dialled() {
    let proxy = FakeRegistry::start();
    doctor(&pullgate().env("HTTP_PROXY", proxy.url("")), &["http://inside.test"]).finds(
        "inside.test",
        "proxy:ok dns:skipped tcp:ok tls:skipped api:ok clock:skipped login:ok",
        &[&proxy.host()],
    );
}

#[test]
fn only_listed_or_named_endpoints_are_dialled() {
    let [listed, named, registry] = [(); 3].map(|()| FakeRegistry::start());
    let file = yaml::mirror(&registry.host(), &[listed.url("")]) + &yaml::login(&registry, "robot", "any");
    let launch = pullgate().registries(file);
    doctor(&launch, &["--offline"]).finds("endpoints", "all:skipped", &["--offline"]);
    doctor(&launch, &[&named.host()]).finds(&named.host(), "login:ok", &[]);
    assert_eq!(listed.connections(), 0);
    doctor(&launch, &[]).finds(&listed.host(), "login:ok", &[]);
    assert_eq!(registry.connections(), 0);
}

#[test]
fn a_data_directory_that_is_unusable_or_too_small_is_reported() {
    let launch = pullgate();
    doctor(&launch, &["--min-free", "900TiB"]).finds("data", "space:failed", &["--min-free"]);
    doctor(&launch, &["--min-free", "1MiB", "--cache-size", "900TiB"]).finds(
        "data",
        "space:warning",
        &["--cache-size"],
    );
    let file = launch.write("file", "");
    let outcome =
        run(&launch.data_dir(&file), &["doctor", "--node-root", file.with_file_name("").to_str().unwrap()]);
    outcome.failed().mentions(&["FAIL  access  cannot write to", "try: pass a directory"]);
}

#[test]
fn every_peer_is_tried_and_those_that_fail_are_named_with_the_cause() {
    let addresses = Addresses::reserve(4);
    let [me, well, stranger, dead] = addresses.all[..] else { unreachable!() };
    let node = |address| pullgate().listen([address]).peers(&addresses.all);
    let with_another_secret = node(stranger);
    with_another_secret.write("peer-secret", "not what the others have");
    let (well, _stranger) = (node(well).start(), with_another_secret.start());
    let examine = |secret: &str, peers: &[SocketAddr]| {
        let (launch, peers) = (pullgate(), peers.iter().map(SocketAddr::to_string).collect::<Vec<_>>());
        let file = launch.write("secret", secret);
        let flags = ["--listen", &me.to_string(), "--peer", &peers.join(",")];
        let report = doctor(&launch.env("PULLGATE_PEER_SECRET_FILE", file), &flags);
        assert!(!report.0.to_string().contains(secret));
        report
    };

    let causes = ["1 of 3 answer", &format!("{stranger}: it has another secret"), &format!("{dead}: Conn")];
    let mixed = "secret:ok address:ok peers:ok peers:warning peers:warning";
    examine(PEER_SECRET, &addresses.all).finds("peers", mixed, &causes);
    drop(well);
    examine(PEER_SECRET, &addresses.all).finds(
        "peers",
        "address:ok peers:failed peers:failed",
        &["firewall"],
    );
    examine(PEER_SECRET, &[me]).finds("peers", "address:ok peers:skipped", &["no other node"]);
    examine(PEER_SECRET, &[dead]).finds("peers", "address:skipped peers:failed", &[&me.to_string()]);
    examine("hunter2", &[dead]).finds("peers", "secret:failed", &["16 characters"]);
    doctor(&pullgate(), &["--peer", &dead.to_string()]).finds(
        "peers",
        "flags:failed",
        &["--peer-secret-file"],
    );
}
