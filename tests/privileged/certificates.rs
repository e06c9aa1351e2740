//! Certificates that OpenSSL makes, and wrong clocks.

use std::path::PathBuf;
use std::process::Command;

use testkit::real::Run;
use testkit::{Launch, Pullgate, wait_until};

use crate::pullgate;

const EC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

fn ca_of(gate: &Pullgate) -> Vec<u8> {
    gate.get("/ca.crt").has_status(200).body
}

fn shell(launch: &Launch, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(launch.path("."));
    command
}

fn make_ca(launch: &Launch, name: &str, key: &str) {
    let files = format!("-keyout {name}.key -out {name}.crt");
    shell(launch, &format!("openssl req -x509 -nodes -newkey {key} -subj /CN=ca.test {files}")).succeeds();
}

/// Writes `NAME.crt` and `NAME.key`. False where OpenSSL is too new to make version 1.
fn make_version_1(launch: &Launch, name: &str, key: &str, ca: &str, clock: &str) -> bool {
    let script = format!(
        "openssl req -nodes -newkey {key} -subj /CN=node.test -keyout {name}.key |
         faketime -f '{clock}' openssl x509 -req -CA {ca}.crt -CAkey {ca}.key -set_serial 2 -days 2 -out {name}.crt
         openssl x509 -in {name}.crt -noout -text"
    );
    shell(launch, &script).succeeds().contains("Version: 1")
}

/// The status that curl gets for `/v2/`, or 000. OpenSSL checks a CA's dates, which rustls does not.
fn curl(gate: &Pullgate, arguments: &str) -> String {
    let (launch, url) = (gate.launch(), format!("https://{}/v2/", gate.addr()));
    launch.write("own.crt", ca_of(gate));
    let script =
        format!("curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' --cacert own.crt {arguments} {url}");
    String::from_utf8(shell(&launch, &script).output().unwrap().stdout).unwrap()
}

#[test]
fn a_version_1_client_certificate_is_a_login_if_it_is_current_and_a_listed_ca_signed_it() {
    for key in [EC, "rsa:2048"] {
        let launch = pullgate();
        make_ca(&launch, "ca", key);
        make_ca(&launch, "namesake", key);
        let is_version_1 = make_version_1(&launch, "good", key, "ca", "+0");
        let gate = launch.clone().arg("--client-ca").arg(launch.path("ca.crt")).start();
        for version in ["--tls-max 1.2", "--tlsv1.3"] {
            assert_eq!(curl(&gate, &format!("{version} --cert good.crt --key good.key")), "200");
        }
        let untrusted = if is_version_1 { "version 1" } else { "certificate" };
        for (ca, clock, reason) in
            [("ca", "-9d", "expired"), ("ca", "+9d", "not valid yet"), ("namesake", "+0", untrusted)]
        {
            make_version_1(&launch, "bad", EC, ca, clock);
            assert_eq!(curl(&gate, "--cert bad.crt --key bad.key"), "000");
            gate.wait_for_log(&["WARN", "TLS handshake failed", reason]);
        }
    }
}

#[test]
fn a_version_1_certificate_is_no_login_without_its_key() {
    let launch = pullgate();
    make_ca(&launch, "ca", EC);
    make_version_1(&launch, "good", EC, "ca", "+0");
    let gate = launch.clone().arg("--client-ca").arg(launch.path("ca.crt")).start();
    let ping = |key| {
        let identity = testkit::Identity { cert_file: launch.path("good.crt"), key_file: launch.path(key) };
        testkit::ca::ping_presenting(gate.addr(), &ca_of(&gate), &identity)
    };
    assert!(ping("good.key").unwrap().starts_with("HTTP/1.1 200"));
    assert!(ping("ca.key").is_err());
}

/// The clock is shifted by whatever is in the file that this returns.
fn with_clock(launch: Launch, shift: &str) -> (Launch, PathBuf) {
    let library = Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).succeeds();
    let file = launch.write("clock", shift);
    let launch = launch.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", &file);
    (launch.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1"), file)
}

#[test]
fn a_ca_made_under_a_wrong_clock_is_good_once_the_clock_is_right() {
    for shift in ["-30y", "+30y"] {
        let (launch, clock) = with_clock(pullgate(), shift);
        let gate = launch.start();
        let ca = ca_of(&gate);
        if shift == "-30y" {
            gate.wait_for_log(&["WARN", "the clock is not set"]);
            assert_eq!(curl(&gate, ""), "200");
        } else {
            assert_eq!(curl(&gate, ""), "000");
        }
        std::fs::rename(gate.launch().write("right", "+0"), clock).unwrap();
        assert_eq!((curl(&gate, ""), ca_of(&gate)), ("200".into(), ca));
    }
}

/// Gives the stored CA twenty years from a wrong start, as version 0.1.0 would have.
fn misdate_ca(launch: &Launch, shift: &str) {
    let sign = "openssl x509 -in data/tls/ca.crt -signkey data/tls/ca.key -days 7300 -out dated.crt";
    shell(launch, &format!("faketime -f '{shift}' {sign}; mv dated.crt data/tls/ca.crt")).succeeds();
}

#[test]
fn a_stored_ca_with_wrong_dates_is_renewed_with_its_key() {
    for shift in ["-30y", "+5y"] {
        let mut gate = pullgate().start();
        let trusted = gate.launch().write("trusted.crt", ca_of(&gate));
        misdate_ca(&gate.launch(), shift);
        gate.restart();
        gate.wait_for_log(&["WARN", "renewed", "/ca.crt"]);
        assert_eq!(curl(&gate, ""), "200");
        assert_eq!(curl(&gate, &format!("--cacert {}", trusted.display())), "200");

        let renewed = ca_of(&gate);
        gate.restart();
        assert!(ca_of(&gate) == renewed && !gate.log().contains("renewed"));
    }
}

#[test]
fn a_stored_ca_is_renewed_when_the_clock_is_put_right_while_the_server_runs() {
    let mut gate = pullgate().start();
    misdate_ca(&gate.launch(), "+5y");
    let (launch, clock) = with_clock(gate.launch(), "+5y");
    gate.restart_with(|_| launch);
    assert!(!gate.log().contains("renewed"));
    std::fs::rename(gate.launch().write("right", "+0"), clock).unwrap();
    wait_until("the CA to be renewed", || curl(&gate, "") == "200");
}

#[test]
fn a_supplied_certificate_that_is_out_of_date_gets_a_warning() {
    let launch = pullgate();
    make_ca(&launch, "ca", EC);
    make_version_1(&launch, "old", EC, "ca", "-9d");
    let launch = launch.clone().arg("--tls-cert").arg(launch.path("old.crt"));
    let gate = launch.clone().arg("--tls-key").arg(launch.path("old.key")).start();
    gate.wait_for_log(&["WARN", "--tls-cert is valid only from"]);
}
