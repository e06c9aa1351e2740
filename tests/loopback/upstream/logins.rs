//! Passwords: how they are written, asked for and kept from others.

use testkit::{FakeRegistry, Reply, basic};

use crate::site::{Site, hub};
use crate::yaml;

#[test]
fn a_basic_login_is_sent_once_asked_for_and_its_realm_is_never_fetched() {
    let password = "p".repeat(2048);
    let (site, realm) = (Site::with_login("AWS", &password), FakeRegistry::start());
    let challenge = format!(r#"Basic realm="{}",service="ecr.amazonaws.com""#, realm.url("/"));
    site.upstream.on("", move |request, reply| {
        if request.header("authorization") == Some(&basic("AWS", &password)) {
            reply
        } else {
            Reply::challenge(&challenge)
        }
    });
    site.pull();
    assert_eq!(realm.connections(), 0);
    let anonymous =
        site.upstream.requests("").iter().filter(|request| request.header("authorization").is_none()).count();
    assert!(anonymous <= 1, "{anonymous} requests went without the login");
}

#[test]
fn an_open_registry_is_asked_for_nothing_but_the_content() {
    let site = Site::start();
    site.pull();
    assert_eq!(site.upstream.count(""), 1 + site.image.blobs().count());
}

#[test]
fn a_login_may_be_given_in_base64_and_may_hold_colons() {
    let encoded = basic("robot", "hunter:2").replace("Basic ", "");
    let site = Site::with_yaml(|upstream| {
        yaml::hub_at(&[upstream]) + &yaml::config(&upstream.host(), &format!("auth: {{ auth: {encoded:?} }}"))
    });
    site.upstream.require_login("robot", "hunter:2");
    site.pull();
}

#[test]
fn a_password_that_looks_like_a_number_is_taken_as_typed() {
    let site = Site::with_yaml(|upstream| {
        yaml::hub_at(&[upstream])
            + &yaml::config(&upstream.host(), "auth: { username: no, password: 0012.50 }")
    });
    site.upstream.require_login("no", "0012.50");
    site.pull();
}

#[test]
fn a_login_belongs_to_the_endpoint_s_host_and_port() {
    for key in ["docker.io", "127.0.0.1"] {
        let site = Site::with_yaml(|upstream| {
            yaml::hub_at(&[upstream]) + &yaml::config(key, "auth: { username: robot, password: hunter2 }")
        });
        site.upstream.require_login("robot", "hunter2");
        site.app().manifest("v1").has_error(403, "DENIED");
        assert!(!site.upstream.was_sent_a_password());
    }
}

#[test]
fn a_wrong_password_is_not_tried_over_and_over_and_the_challenge_is_not_relayed() {
    let site = Site::with_login("robot", "wrong");
    site.upstream.require_login("robot", "hunter2");
    let denial = site.app().manifest("v1").has_error(403, "DENIED").mentions(&["401"]);
    assert_eq!(denial.headers.get("www-authenticate"), None);
    assert!(site.upstream.count("") <= 3);
}

#[test]
fn an_expired_password_is_reported_in_the_upstream_s_words_and_the_cache_serves_on() {
    let site = Site::with_login("AWS", "twelve-hours").warmed();
    site.upstream.answer("", Reply::with_content(403, "text/plain", "Your authorization token has expired."));
    site.pull();
    site.app().manifest("v2").has_error(403, "DENIED").mentions(&["token has expired"]);
}

#[test]
fn basic_challenges_are_understood_however_they_are_written() {
    let challenges: [&[&str]; 5] = [
        &["Negotiate", r#"Basic realm="r""#],
        &[r#"Negotiate, NTLM, Basic realm="r", charset="UTF-8""#],
        &[r#"BASIC realm="r""#],
        &["Basic realm=/"],
        &["Basic"],
    ];
    for lines in challenges {
        let site = Site::with_login("robot", "hunter2");
        let mut refusal = Reply::status(401);
        lines.iter().for_each(|line| refusal.headers.append("WWW-Authenticate", line));
        site.upstream.on("", move |request, reply| {
            if request.header("authorization") == Some(&basic("robot", "hunter2")) {
                reply
            } else {
                refusal.clone()
            }
        });
        site.pull();
    }
}

#[test]
fn a_client_s_own_credentials_are_neither_forwarded_nor_logged() {
    let mut site = Site::with_flags(&["--log-level", "debug"]);
    let (tokens, storage) = (site.token_service(), site.storage_service());
    let login = basic("someone", "their-hub-password");
    for repo in [hub(&site.gate, "team/app"), site.gate.repo("team/app")] {
        let with_login = |call: testkit::Call| {
            call.header("authorization", &login).header("cookie", "their-session").send()
        };
        with_login(repo.manifest_call("GET", "v1")).delivers(&site.image.manifest);
        with_login(repo.blob_call("GET", site.layer())).delivers(site.layer());
    }
    site.gate.stop();
    let everything = format!(
        "{:?} {}",
        [&site.upstream, &tokens, &storage].map(|server| server.requests("")),
        site.gate.log()
    );
    assert!(!everything.contains(&login["Basic ".len()..]) && !everything.contains("their-"));
}

#[test]
fn a_warning_says_when_a_login_is_lent_to_the_whole_network() {
    let warns = |site: &mut Site| {
        site.gate.stop();
        site.gate
            .log()
            .lines()
            .any(|line| line.contains("WARN") && (line.contains("credentials") || line.contains("login")))
    };
    let mut site = Site::with_login("robot", "hunter2");
    assert!(!warns(&mut site));
    site.gate.restart_with(|launch| launch.listen([":0"]));
    assert!(warns(&mut site));
}
