//! Standing in for `registry:2`: its variables and its volume.

use std::fs;

use testkit::{Client, Image, ReservedPort, TestCa, wait_until};

use crate::site::{APP, MINE, pullgate, registry_with};

#[test]
fn registry_http_addr_is_one_more_port() {
    let port = ReservedPort::on_loopback();
    let gate = pullgate().env("REGISTRY_HTTP_ADDR", format!(":{}", port.addr.port())).start();
    gate.wait_for_log(&[&format!("listening on :{}", port.addr.port())]);
    wait_until("both sockets", || gate.log().matches("listening on").count() == 2);
    gate.get("/v2/").has_status(200);
    Client::new(port.addr).get("/v2/").has_status(200);
}

#[test]
fn registry_http_addr_may_repeat_a_port_that_is_listened_on_anyway() {
    let port = ReservedPort::on_loopback();
    let address = format!(":{}", port.addr.port());
    pullgate().listen([&address]).env("REGISTRY_HTTP_ADDR", &address).start().get("/v2/").has_status(200);
}

#[test]
fn the_proxy_variables_make_a_mirror_with_a_login_that_still_takes_pushes() {
    let image = Image::small("app");
    let upstream = registry_with(&image);
    upstream.require_login("robot", "hunter2");
    let launch = pullgate().env("REGISTRY_PROXY_REMOTEURL", upstream.url(""));
    let mut gate =
        launch.env("REGISTRY_PROXY_USERNAME", "robot").env("REGISTRY_PROXY_PASSWORD", "hunter2").start();
    gate.repo(APP).pull("v1", &image);
    gate.repo(MINE).push("v1", &Image::small("mine"));
    gate.stop();
    assert!(!gate.log().contains("hunter2"));
}

#[test]
fn the_delete_variable_switches_deletes_on_and_off() {
    for (enabled, status) in [("true", 202), ("false", 405)] {
        let gate = pullgate().env("REGISTRY_STORAGE_DELETE_ENABLED", enabled).start();
        let image = Image::small("mine");
        gate.repo(MINE).push("v1", &image);
        gate.repo(MINE).delete_manifest(&image.manifest.digest).has_status(status);
    }
}

#[test]
fn a_login_that_only_the_old_registry_would_require_is_warned_of() {
    let launch = pullgate().env("REGISTRY_AUTH_HTPASSWD_PATH", "/auth/htpasswd");
    launch.clone().start().wait_for_log(&["WARN", "REGISTRY_AUTH", "--htpasswd"]);
    launch.fails("check --strict");

    let ca = TestCa::generate();
    launch.env("PULLGATE_CLIENT_CA", ca.cert_file()).run("check --strict");
}

#[test]
fn data_of_the_old_registry_is_left_untouched() {
    let volume = tempfile::tempdir().unwrap();
    let old_files = ["docker/registry/v2/blobs/sha256/ab/abcd/data", "scheduler-state.json", "lost+found/1"];
    for name in old_files {
        let path = volume.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, name).unwrap();
    }
    let mut gate =
        pullgate().data_dir(volume.path()).args(["--gc-grace", "1s", "--cache-size", "1MiB"]).start();
    let unreferenced = testkit::Blob::seeded("unreferenced", 10);
    gate.repo(MINE).post_call(&unreferenced).send().has_status(201);
    wait_until("a collection", || !gate.kept_file(&unreferenced).exists());
    gate.restart();
    for name in old_files {
        assert_eq!(fs::read_to_string(volume.path().join(name)).unwrap(), name);
    }
}
