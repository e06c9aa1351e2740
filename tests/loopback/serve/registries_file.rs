//! Loading `registries.yaml` as people type it, and refusing a broken one.

use serde_json::json;
use testkit::{MIB, assert_mentions};

use crate::site::{Site, pullgate};
use crate::yaml;

#[track_caller]
fn assert_refused(file: &str, words: &[&str]) {
    let message = pullgate().registries(file).refusal();
    assert_mentions(&message, &["registries.yaml"]);
    assert_mentions(&message, words);
}

fn with_rule(pattern: &str, replacement: &str) -> String {
    yaml::mirror("docker.io", &["http://127.0.0.1:1".into()]) + &yaml::rewrite(&[(pattern, replacement)])
}

#[test]
fn empty_files_and_null_entries_are_accepted() {
    let files = [
        "",
        "# nothing yet\n",
        "---\n",
        "mirrors:\nconfigs:\n",
        "mirrors:\n  \"*\":\n  docker.io:\n",
        "mirrors:\n  a.test:\n    endpoint:\n    rewrite:\nconfigs:\n  a.test:\n    auth:\n    tls:\n  b.test:\n",
    ];
    for file in files {
        pullgate().registries(file).start().get("/v2/").has_status(200);
    }
}

#[test]
fn json_is_accepted() {
    Site::with_yaml(|upstream| {
        json!({ "mirrors": { "docker.io": { "endpoint": [upstream.url("")] } } }).to_string()
    })
    .pull();
}

#[test]
fn a_file_from_a_windows_editor_is_accepted() {
    Site::with_yaml(|upstream| format!("\u{feff}{}", yaml::hub_at(&[upstream]).replace('\n', "\r\n"))).pull();
}

#[test]
fn anchors_and_merge_keys_are_accepted() {
    let site = Site::with_yaml(|upstream| {
        format!(
            "mirrors:\n  a.test: &shared\n    endpoint: [{:?}]\n  docker.io:\n    <<: *shared\n",
            upstream.url("")
        )
    });
    site.pull();
}

#[test]
fn an_unknown_key_is_reported_with_its_line_and_the_nearest_valid_key() {
    let site = Site::with_yaml(|upstream| {
        yaml::hub_at(&[upstream]) + "  a.test:\n    endpoint\": [\"http://127.0.0.1:1\"]\n"
    });
    let warning = site.gate.wait_for_log(&["WARN", "endpoint\""]);
    assert!(warning.contains("line 5") || warning.contains("yaml:5"), "{warning}");
    assert!(warning.matches("endpoint").count() >= 2, "{warning}");
    site.pull();
}

#[test]
fn a_broken_file_stops_the_start_with_its_line() {
    let files = [
        "mirrors:\n  docker.io:\n    endpoint: \"unclosed\n",
        "mirrors:\n  docker.io:\n\tendpoint: []\n",
        "mirrors:\n  docker.io:\n    endpoint: { not: a list }\n",
        "mirrors:\n  docker.io:\n    endpoint: [\"ftp://127.0.0.1\"]\n",
        "mirrors:\n  docker.io:\n    endpoint: [\"http://127.0.0.1:port\"]\n",
        "configs:\n  a.test:\n    auth: { auth: \"not base64\" }\n",
    ];
    for file in files {
        let message = pullgate().registries(file).refusal();
        assert!(message.contains("line 3") || message.contains("yaml:3"), "{file} gave {message}");
    }
}

#[test]
fn a_bad_rewrite_rule_is_refused_by_name() {
    assert_refused(&with_rule("a/b", "c/$1"), &["a/b", "group"]);
    assert_refused(&with_rule("^(?!x)(.*)", "c/$1"), &["^(?!x)(.*)", "look"]);
    assert_refused(&with_rule("^a/(.*", "c/$1"), &["^a/(.*"]);
    assert_refused(&with_rule("^a/(.*)", "c/$1_x"), &["^a/(.*)", "${1}"]);
}

#[test]
fn missing_or_useless_tls_files_are_refused_by_name() {
    let launch = pullgate();
    let ca = testkit::TestCa::generate();
    let not_pem = launch.write("not.pem", "hello");
    assert_refused(&yaml::config("a.test", "tls: { ca_file: /missing/ca.pem }"), &["/missing/ca.pem"]);
    assert_refused(&yaml::config("a.test", &format!("tls: {{ ca_file: {not_pem:?} }}")), &["not.pem"]);
    assert_refused(
        &yaml::config("a.test", &format!("tls: {{ cert_file: {:?} }}", ca.cert_file())),
        &["ca.crt", "private key"],
    );
}

#[test]
fn a_file_that_was_named_but_is_missing_stops_the_start() {
    assert_mentions(
        &pullgate().args(["--registries", "/missing/mirrors.yaml"]).refusal(),
        &["/missing/mirrors.yaml"],
    );
}

#[test]
fn an_error_does_not_quote_a_password() {
    let files = [
        "configs:\n  a.test:\n    auth:\n      password: hunter2\n     username: robot\n",
        "configs:\n  a.test:\n    auth: hunter2\n",
        "configs:\n  a.test:\n    auth: { auth: hunter2! }\n",
        "mirrors:\n  a.test:\n    endpoint: [\"ftp://robot:hunter2@127.0.0.1\"]\n",
    ];
    for file in files {
        let message = pullgate().registries(file).refusal();
        assert!(!message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_file_over_a_mebibyte_is_refused() {
    let comment = |size: usize| format!("#{}\n", "x".repeat(size - 2));
    pullgate().registries(comment(MIB)).start();
    assert_refused(&comment(MIB + 1), &[]);
}

#[test]
fn aliases_that_multiply_without_end_are_refused() {
    let level = |n: usize| format!("l{n}: &l{n} [{}]\n", format!("*l{},", n - 1).repeat(10));
    assert_refused(&format!("l0: &l0 [x]\n{}", (1..12).map(level).collect::<String>()), &[]);
}
