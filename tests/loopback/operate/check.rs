//! `pullgate check`. Each lint's own cases are beside the code.

use serde_json::{Value, json};

use super::files::with_docker_config;
use crate::command::run;
use crate::site::pullgate;

/// The login is under a key that no endpoint has.
const SLIP: &str = r#"mirrors:
  docker.io:
    endpoint:
      - "https://oci.internal.test"
    rewrite:
      "^rancher/(.*)": "docker-internal/rancher/$1"
configs:
  "qa-oci.internal.test":
    auth:
      username: robot
      password: hunter2
"#;

fn findings(file: impl AsRef<[u8]>) -> Value {
    let launch = pullgate();
    let path = launch.write("saved.yaml", file);
    let mut findings =
        run(&launch.env("PULLGATE_REGISTRIES", path), &["check", "--json"]).json()["findings"].take();
    findings.as_array_mut().unwrap().iter_mut().for_each(|finding| finding["file"] = Value::Null);
    findings
}

#[test]
fn a_login_under_the_wrong_host_is_found_and_its_line_shown() {
    let launch = pullgate().registries(SLIP);
    run(&launch, &["check"]).succeeded().mentions(&[
        "registries.yaml:4: warning: oci.internal.test has no login",
        "registries.yaml:8: warning: configs key qa-oci.internal.test matches no endpoint",
        "did you mean oci.internal.test?\n    8 |   \"qa-oci.internal.test\":\n",
        "errors: 0, warnings: 2,",
    ]);
    run(&launch, &["check", "--strict"]).failed();
    let mended = launch.registries(SLIP.replace("qa-", ""));
    run(&mended, &["check", "--strict"]).succeeded().mentions(&["errors: 0, warnings: 0,"]);
}

#[test]
fn a_login_from_the_docker_config_counts_and_an_open_listener_is_pointed_out() {
    let config = json!({ "auths": { "oci.internal.test": { "username": "robot", "password": "hunter2" } } });
    let launch = with_docker_config(pullgate().registries(SLIP), &config);
    run(&launch, &["check"]).mentions(&["matches no endpoint", "warnings: 1,"]);
    run(&launch, &["check", "--listen", ":5000"]).mentions(&["open listener", "warnings: 2,"]);
}

#[test]
fn serve_logs_what_check_finds() {
    let file = SLIP.replace("  docker.io", "  Docker.io");
    let (findings, gate) = (findings(&file), pullgate().registries(file).start());
    assert_eq!(findings.as_array().unwrap().len(), 3);
    for finding in findings.as_array().unwrap() {
        let level = if finding["severity"] == "note" { "INFO" } else { "WARN" };
        let place = format!("registries.yaml:{}: ", finding["line"]);
        gate.wait_for_log(&[level, &place, finding["message"].as_str().unwrap()]);
    }
}

#[test]
fn every_error_is_reported_once_and_fails_the_check() {
    let file = SLIP.replace("https:", "ftp:").replace("$1", "$2") + "    tls: {ca_file: /missing.pem}\n";
    let found = run(&pullgate().registries(file), &["check", "--json"]).failed().json();
    let errors = found["findings"].as_array().unwrap().iter().filter(|it| it["severity"] == "error");
    assert_eq!(errors.map(|error| error["line"].clone()).collect::<Value>(), json!([4, 6, 12]));
}

#[test]
fn the_other_files_that_serve_reads_are_checked_too() {
    let launch = pullgate();
    let not_pem = launch.write("not.pem", "hello");
    let with_certificate =
        launch.clone().env("PULLGATE_TLS_CERT", &not_pem).env("PULLGATE_TLS_KEY", &not_pem);
    run(&with_certificate, &["check"]).failed().mentions(&["not.pem holds no PEM certificate"]);
    run(&launch, &["check", "--registries", "/missing.yaml"])
        .failed()
        .mentions(&["/missing.yaml", "errors: 1,"]);
    let others = launch.clone().env("PULLGATE_HTPASSWD", &not_pem).env("PULLGATE_DOCKER_CONFIG", &not_pem);
    run(&others, &["check"]).failed().mentions(&[
        "not.pem:1: expected user:hash",
        "not valid JSON",
        "errors: 2,",
    ]);
    let variables = launch.write("variables", "\nPULLGATE_CACHE_SISE=1GiB\n");
    let outcome = run(&launch.env("PULLGATE_ENV_FILE", variables), &["check"]);
    outcome.succeeded().mentions(&["variables:2: ", "did you mean PULLGATE_CACHE_SIZE?"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", SLIP.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.as_bytes(), &utf16, SLIP.replace('\n', " \t\n").as_bytes(), SLIP.trim().as_bytes()]
    {
        assert_eq!(findings(saved), findings(SLIP));
    }
}
