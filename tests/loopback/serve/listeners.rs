//! TLS and plain HTTP on every port.

use std::os::unix::fs::PermissionsExt;

use testkit::{Client, Image, MIB, Pullgate, TestCa, assert_mentions};

use crate::site::{APP, MINE, Site, pullgate};

fn ca_of(gate: &Pullgate) -> Vec<u8> {
    gate.get("/ca.crt").has_status(200).body
}

#[test]
fn every_port_serves_everything_over_tls_and_plain_http_in_both_address_families() {
    let site = Site::launched(Image::small("app"), |launch, _| {
        launch.listen(["127.0.0.1:0", "127.0.0.1:0", "[::1]:0"])
    });
    let ca = ca_of(&site.gate);
    site.gate.repo(MINE).push("v1", &site.image);
    for &addr in site.gate.addrs() {
        for client in [Client::new(addr), Client::new(addr).tls(&addr.ip().to_string(), &ca)] {
            client.repo(APP).pull("v1", &site.image);
            client.repo(MINE).pull("v1", &site.image);
        }
    }
}

#[test]
fn a_port_without_a_host_listens_in_both_address_families() {
    let gate = pullgate().listen([":0"]).start();
    gate.get("/v2/").has_status(200);
    Client::new((std::net::Ipv6Addr::LOCALHOST, gate.addr().port()).into()).get("/v2/").has_status(200);
}

#[test]
fn pulls_and_pushes_work_over_http2() {
    let site = Site::with_layer(3 * MIB, &[]);
    let secure = site.gate.client().tls("localhost", &ca_of(&site.gate));
    let get = secure.repo(APP).blob_call("GET", site.layer());
    for _ in ["cold", "warm"] {
        get.send_http2().delivers(site.layer());
        site.gate.wait_until_cached(site.layer());
    }
    get.header("range", "bytes=10-19").send_http2().delivers_range(site.layer(), 10..20);

    let mine = secure.repo(MINE);
    for blob in site.image.blobs() {
        mine.post_call(blob).send_http2().has_status(201);
    }
    mine.put_manifest_call("v1", &site.image.manifest).send_http2().has_status(201);
    mine.pull("v1", &site.image);
}

#[test]
fn the_authority_of_an_http2_request_counts_as_its_host() {
    let site = Site::with_yaml(|upstream| crate::yaml::mirror("a.test", &[upstream.url("")]));
    let redirected = site.gate.client().tls("localhost", &ca_of(&site.gate)).host("a.test");
    redirected.repo(APP).manifest_call("GET", "v1").send_http2().delivers(&site.image.manifest);
}

#[test]
fn the_ca_is_made_once_and_its_key_is_private() {
    let mut gate = pullgate().start();
    let ca = ca_of(&gate);
    let pem = String::from_utf8(ca.clone()).unwrap();
    assert!(pem.starts_with("-----BEGIN CERTIFICATE-----") && !pem.contains("PRIVATE"));
    assert_eq!(gate.data_dir().join("tls/ca.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);

    gate.restart();
    assert_eq!(ca_of(&gate), ca);
    gate.client().tls("localhost", &ca).get("/v2/").has_status(200);
}

#[test]
fn the_certificate_covers_this_registry_s_names_and_no_other() {
    let site = Site::with_flags(&["--alias", "registry.test"]);
    let ca = ca_of(&site.gate);
    let hostname = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    for name in [
        "localhost",
        "127.0.0.1",
        "::1",
        "registry.localhost",
        "k3d-dev.registry.localhost",
        "registry.test",
        &hostname,
    ] {
        site.gate.client().tls(name, &ca).host(name).connect().expect(name);
    }
    for name in ["docker.io", "bank.test", "sub.registry.test", "localhost.test", "192.0.2.1"] {
        assert!(site.gate.client().tls(name, &ca).host(name).connect().is_err(), "{name} is covered");
    }
}

#[test]
fn a_supplied_certificate_is_used_and_plain_http_still_works() {
    let ca = TestCa::generate();
    let identity = ca.issue(&["registry.test"]);
    let gate = pullgate()
        .arg("--tls-cert")
        .arg(&identity.cert_file)
        .arg("--tls-key")
        .arg(&identity.key_file)
        .start();
    gate.client().tls("registry.test", ca.pem().as_bytes()).get("/v2/").has_status(200);
    gate.get("/v2/").has_status(200);
}

#[test]
fn a_certificate_without_its_own_key_stops_the_start() {
    let ca = TestCa::generate();
    let (identity, other) = (ca.issue_for_loopback(), ca.issue_for_loopback());
    let launch = pullgate().arg("--tls-cert").arg(&identity.cert_file);
    assert_mentions(&launch.clone().refusal(), &["--tls-key"]);
    assert_mentions(&launch.arg("--tls-key").arg(&other.key_file).refusal(), &["key"]);
}

#[test]
fn each_reason_for_a_failed_handshake_is_logged_once() {
    let (clients, others) = (TestCa::generate(), TestCa::generate());
    let mut gate = pullgate().arg("--client-ca").arg(clients.cert_file()).start();
    let stranger = gate.client().tls("localhost", &ca_of(&gate)).presenting(&others.issue(&["node.test"]));
    for _ in 0..5 {
        assert!(stranger.call("GET", "/v2/").try_send().is_err());
        assert!(gate.client().tls("localhost", others.pem().as_bytes()).connect().is_err());
        drop(gate.client().connect());
    }
    gate.wait_for_log(&["WARN", "not from a CA in --client-ca", "127.0.0.1"]);
    gate.wait_for_log(&["INFO", "refused this server's certificate"]);
    gate.stop();
    assert_eq!(gate.log().matches("TLS handshake failed").count(), 2);
}

#[test]
fn with_tls_off_a_hello_gets_an_http_400() {
    let gate = pullgate().args(["--tls", "off"]).start();
    let mut connection = gate.client().connect().unwrap();
    connection.write([&[0x16, 3, 1, 2, 0, 1, 0, 1, 0xfc, 3, 3][..], &[0; 506]].concat());
    connection.response().has_status(400);
    gate.get("/v2/").has_status(200);
    gate.get("/ca.crt").has_status(404);
    assert!(gate.files("tls").is_empty());
}

#[test]
fn bytes_that_are_neither_protocol_end_only_their_own_connection() {
    let gate = pullgate().start();
    for rubbish in [&b"\x16\x03\x01\x00\x04junk"[..], b"\x00\xff\x00\r\n\r\n", b"GET\r\n\r\n"] {
        let mut connection = gate.client().connect().unwrap();
        connection.write(rubbish);
        connection.wait_for_close();
        gate.get("/v2/").has_status(200);
    }
}
