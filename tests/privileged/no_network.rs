//! Default ports, in a network namespace that has only loopback.

use std::process::Command;

use testkit::Pullgate;

use crate::{pullgate, run};

/// Starts with no `--listen`, after running `preparation` in the new namespace.
fn start_isolated(preparation: &str, container: bool) -> Pullgate {
    let script = format!(r#"ip link set lo up && {preparation} && exec "$@""#);
    let launch = pullgate().wrapped_in(["unshare", "--net", "sh", "-c", &script, "sh"]).listen([""; 0]);
    launch.env("PULLGATE_CONTAINER", container.to_string()).start()
}

#[track_caller]
fn assert_answers(gate: &Pullgate, address: &str) {
    let inside = ["nsenter", "--net", "--target", &gate.pid().to_string()];
    let mut healthcheck: Command = pullgate().wrapped_in(inside).env("PULLGATE_LISTEN", address).command();
    testkit::wait_until("both ports", || gate.log().contains(":5001"));
    run(healthcheck.arg("healthcheck"));
}

#[test]
fn the_default_is_ports_5000_and_5001_on_loopback_in_both_families() {
    let gate = start_isolated("true", false);
    for address in ["127.0.0.1:5000", "127.0.0.1:5001", "[::1]:5000", "[::1]:5001"] {
        assert_answers(&gate, address);
    }
    assert!(!gate.log().contains("listening on :"));
}

#[test]
fn a_container_listens_on_every_interface_and_never_prints_a_wildcard_address() {
    let gate = start_isolated("true", true);
    for address in ["127.0.0.2:5000", "[::1]:5001"] {
        assert_answers(&gate, address);
    }
    assert!(!gate.log().contains("0.0.0.0"));
}

#[test]
fn the_start_needs_no_ipv6() {
    for container in [false, true] {
        let gate = start_isolated("echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6", container);
        assert_answers(&gate, "127.0.0.1:5000");
    }
}
