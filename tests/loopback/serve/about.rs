//! What the program says about itself, and to systemd.

use std::os::unix::net::UnixDatagram;

use testkit::{PATIENCE, assert_mentions};

use crate::site::pullgate;

const QUESTIONS: [&str; 5] = ["--version", "--help", "serve --help", "man", "completions zsh"];

#[test]
fn the_version_is_the_packages() {
    assert_eq!(pullgate().run("--version"), concat!("pullgate ", env!("CARGO_PKG_VERSION")));
}

#[test]
fn an_env_file_that_cannot_be_read_stops_work_but_not_help() {
    let launch = pullgate().env("PULLGATE_ENV_FILE", "/missing/env");
    for question in QUESTIONS {
        assert_mentions(&launch.run(question), &["pullgate"]);
    }
    assert_mentions(&launch.fails("check"), &["/missing/env"]);
}

#[test]
fn the_man_page_and_completions_hold_nothing_of_this_machines_settings() {
    let plain = pullgate();
    let configured = plain.clone().env("PULLGATE_ENV_FILE", plain.write("env", "PULLGATE_CACHE_SIZE=77GiB"));
    for question in ["man", "completions bash", "completions zsh", "completions fish"] {
        assert_eq!(configured.run(question), plain.run(question));
    }
}

#[test]
fn an_unknown_shell_is_answered_with_the_known_ones() {
    assert_mentions(&pullgate().fails("completions csh"), &["csh", "bash, zsh, fish"]);
}

#[test]
fn systemd_hears_of_a_server_that_listens_and_not_of_one_that_cannot() {
    let launch = pullgate();
    let systemd = UnixDatagram::bind(launch.path("notify")).unwrap();
    let launch = launch.clone().env("NOTIFY_SOCKET", launch.path("notify"));
    let mut message = [0; 64];

    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    launch.clone().listen([taken.local_addr().unwrap()]).refusal();
    systemd.set_nonblocking(true).unwrap();
    assert!(systemd.recv(&mut message).is_err());

    let _gate = launch.start();
    systemd.set_nonblocking(false).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1");
}

#[test]
fn a_notify_socket_that_is_gone_does_not_stop_the_server() {
    let gate = pullgate().env("NOTIFY_SOCKET", "/missing/notify").start();
    gate.wait_for_log(&["WARN", "NOTIFY_SOCKET"]);
    gate.get("/v2/").has_status(200);
}
