//! `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`.

use testkit::{FakeRegistry, Image, Reply, TestCa, basic};

use crate::site::{APP, Site, hub, pullgate, registry_with};
use crate::yaml;

/// A plain HTTP proxy that answers from its own copy of the image.
fn proxy_with_image() -> FakeRegistry {
    registry_with(&Image::small("app"))
}

#[test]
fn an_https_endpoint_is_reached_through_the_proxy_in_either_letter_case() {
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let upstream = registry_with(&image).with_tls(&ca.issue(&["mirror.test"]), None);
    for variable in ["HTTPS_PROXY", "https_proxy"] {
        let proxy = FakeRegistry::start();
        proxy.answer("CONNECT mirror.test:443", Reply::tunnel(upstream.addr()));
        let launch = pullgate()
            .registries(yaml::mirror("docker.io", &["mirror.test".into()]))
            .env("SSL_CERT_FILE", ca.cert_file());
        let mut gate = launch.env(variable, format!("http://squid:proxy-secret@{}", proxy.host())).start();
        hub(&gate, APP).pull("v1", &image);

        assert_eq!(
            proxy.requests("")[0].header("proxy-authorization").unwrap(),
            basic("squid", "proxy-secret")
        );
        assert!(upstream.requests("").iter().all(|request| request.header("proxy-authorization").is_none()));
        gate.stop();
        assert!(gate.log().contains(&proxy.host()) && !gate.log().contains("proxy-secret"));
    }
}

#[test]
fn each_scheme_has_its_own_variable() {
    for (variable, proxied) in [("HTTP_PROXY", true), ("http_proxy", true), ("HTTPS_PROXY", false)] {
        let proxy = proxy_with_image();
        let site = Site::launched(Image::small("app"), |launch, _| launch.env(variable, proxy.url("")));
        site.pull();
        assert_eq!(
            (proxy.count(site.upstream.url("/v2/")) > 0, site.upstream.count("") == 0),
            (proxied, proxied)
        );
    }
}

#[test]
fn the_proxy_is_chosen_anew_for_each_hop() {
    let proxy = proxy_with_image();
    let site = Site::launched(Image::small("app"), |launch, upstream| {
        launch.env("HTTP_PROXY", proxy.url("")).env("NO_PROXY", upstream.host())
    });
    let (tokens, storage) = (site.token_service(), site.storage_service());
    site.pull();
    assert_eq!(proxy.count(site.upstream.url("/")), 0);
    assert_eq!(proxy.count(tokens.url("/token")), 1);
    assert_eq!(proxy.count(storage.url("/v2/")), site.image.blobs().count());
    assert_eq!(tokens.connections() + storage.connections(), 0);
}

#[test]
fn no_proxy_takes_names_suffixes_addresses_and_networks() {
    let cases = [
        ("127.0.0.1", "NO_PROXY", "other.test, 127.0.0.1", true),
        ("127.0.0.1", "no_proxy", "127.0.0.0/8", true),
        ("127.0.0.1", "NO_PROXY", "*", true),
        ("127.0.0.1", "NO_PROXY", "127.0.1.0/24,127.0.0.1:1", false),
        ("mirror.localhost", "NO_PROXY", ".localhost", true),
        ("mirror.localhost", "NO_PROXY", "LOCALHOST", true),
        ("mirror.localhost", "NO_PROXY", "ror.localhost", false),
    ];
    for (host, variable, exceptions, direct) in cases {
        let proxy = proxy_with_image();
        let site = Site::launched(Image::small("app"), |launch, upstream| {
            let endpoint = format!("http://{host}:{}", upstream.addr().port());
            launch
                .registries(yaml::mirror("docker.io", &[endpoint]))
                .env("HTTP_PROXY", proxy.url(""))
                .env(variable, exceptions)
        });
        site.pull();
        assert_eq!(proxy.connections() == 0, direct, "{host} with {variable}={exceptions}");
    }
}

#[test]
fn a_proxy_that_resets_every_connection_stops_neither_the_start_nor_the_cache() {
    let mut site = Site::start().warmed();
    let proxy = FakeRegistry::start();
    proxy.answer("", Reply::hang_up());
    site.gate
        .restart_with(|launch| launch.env("HTTP_PROXY", proxy.url("")).env("HTTPS_PROXY", proxy.url("")));
    assert_eq!(proxy.connections(), 0);
    site.pull();
    site.app().manifest("uncached").is_error(503).mentions(&["proxy"]);
}
