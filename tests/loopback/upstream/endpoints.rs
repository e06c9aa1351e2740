//! How endpoints are written, ordered and fallen back from.

use std::net::Ipv6Addr;

use testkit::{FakeRegistry, Image, Reply, TestCa, wait_until};

use crate::site::{APP, IMPATIENT, Site, hub, pullgate, registry_with, throttled};
use crate::yaml;

/// The site's upstream is listed after `first`.
pub fn behind(first: &FakeRegistry, image: Image, flags: &[&str]) -> Site {
    Site::launched(image, |launch, second| launch.registries(yaml::hub_at(&[first, second])).args(flags))
}

#[test]
fn the_first_endpoint_that_has_the_image_serves_it() {
    let preferred = Image::small("preferred");
    let first = registry_with(&preferred);
    let site = behind(&first, Image::small("app"), &[]);
    site.app().pull("v1", &preferred);
    assert_eq!(site.upstream.connections(), 0);
}

#[test]
fn any_failure_of_one_endpoint_leads_to_the_next() {
    let failures = [
        Reply::error(404, "MANIFEST_UNKNOWN"),
        Reply::error(403, "UNAUTHORIZED"),
        Reply::challenge(r#"Basic realm="private""#),
        Reply::status(400),
        Reply::status(500),
        throttled(60),
        Reply::hang_up(),
        Reply::silence(),
    ];
    for failure in failures {
        let first = FakeRegistry::start();
        first.answer("", failure);
        behind(&first, Image::small("app"), IMPATIENT).pull();
        assert!(first.count("/manifests/v1") > 0);
    }
}

#[test]
fn a_dead_endpoint_is_skipped_and_used_again_when_it_recovers() {
    let first = FakeRegistry::start();
    first.fall_silent();
    let site = behind(&first, Image::small("app"), IMPATIENT);
    site.pull();
    for number in 0..10 {
        site.cache_blob(&format!("blob {number}"), 10);
    }
    assert_eq!(first.count("/v2/team/"), 1);

    let preferred = Image::small("preferred");
    first.add_image(APP, "v1", &preferred);
    first.behave();
    wait_until("the first endpoint to be used", || {
        site.app().manifest("v1").body == preferred.manifest.bytes
    });
}

#[test]
fn when_all_endpoints_fail_the_error_and_the_log_name_each_url_and_result() {
    let (first, second) = (FakeRegistry::start(), FakeRegistry::start());
    first.answer("", Reply::error(401, "UNAUTHORIZED"));
    second.stop();
    let gate = pullgate().registries(yaml::hub_at(&[&first, &second]) + &yaml::rancher_rewrite()).start();
    let [first_url, second_url] =
        [&first, &second].map(|endpoint| endpoint.url("/v2/docker-internal/rancher/x/manifests/v1"));
    let causes = [&first_url, "401", &second_url, "refused"];
    hub(&gate, "rancher/x").manifest("v1").is_error(503).mentions(&causes);
    gate.wait_for_log(&causes);
}

#[test]
fn one_endpoint_saying_not_found_does_not_hide_another_s_outage() {
    let first = FakeRegistry::start();
    let site = behind(&first, Image::small("app"), &[]);
    site.upstream.stop();
    site.app().manifest("v1").is_error(503);
}

#[test]
fn an_endpoint_listed_twice_is_asked_once() {
    let site = Site::with_yaml(|upstream| {
        yaml::mirror("docker.io", &["", "/", "/v2"].map(|path| upstream.url(path)))
    });
    site.app().manifest("missing").is_error(404);
    assert_eq!(site.upstream.count("GET /manifests/"), 1);
}

#[test]
fn the_wildcard_serves_every_registry_that_has_no_entry_of_its_own() {
    let own = FakeRegistry::start();
    let site = Site::with_yaml(|upstream| {
        yaml::mirror("*", &[upstream.url("")]) + &yaml::another_mirror("own.test", &[own.url("")])
    });
    site.gate.repo(APP).ns("own.test").manifest("v1").is_error(404);
    assert_eq!(site.upstream.connections(), 0);
    for registry in ["docker.io", "any.test", "other.test:8443"] {
        site.gate.repo(APP).ns(registry).pull("v1", &site.image);
    }
}

#[test]
fn an_endpoint_s_path_replaces_v2() {
    let shapes = [
        ("/", "/v2"),
        ("/v2/", "/v2"),
        ("/v2/docker.io/", "/v2/docker.io"),
        ("/local/docker", "/local/docker"),
        ("/v2/org/build/cng", "/v2/org/build/cng"),
    ];
    for (written, requested) in shapes {
        let site = Site::with_yaml(|upstream| yaml::mirror("docker.io", &[upstream.url(written)]));
        site.upstream.add_image(&format!("{requested}/library/alpine"), "3", &site.image);
        site.gate.repo("alpine").pull("3", &site.image);
        assert_eq!(site.upstream.requests("")[0].path(), format!("{requested}/library/alpine/manifests/3"));
    }
}

#[test]
fn an_api_path_before_v2_works_with_its_token_service_and_a_wrong_form_shows_the_url() {
    const API: &str = "/artifactory/api/docker/hub";
    let site = Site::with_yaml(|upstream| {
        yaml::mirror("right.test", &[upstream.url(&format!("{API}/v2"))])
            + &yaml::another_mirror("wrong.test", &[upstream.url(API)])
    });
    site.upstream.add_image(&format!("{API}/v2/x"), "v1", &site.image);
    let challenge = format!(
        r#"Bearer realm="{}",scope="repository:x:pull""#,
        site.upstream.url(&format!("{API}/v2/token"))
    );
    site.upstream.on("/v2/x/", move |request, reply| match request.token_scope() {
        Some("repository:x:pull") => reply,
        _ => Reply::challenge(&challenge),
    });
    site.gate.repo("right.test/x").pull("v1", &site.image);
    let tried = site.upstream.url(&format!("{API}/x/manifests/v1"));
    site.gate.repo("wrong.test/x").manifest("v1").is_error(404).mentions(&[&tried]);
}

#[test]
fn a_loopback_endpoint_without_a_scheme_is_plain_http_at_whichever_address_answers() {
    for host in ["127.0.0.1", "localhost"] {
        Site::with_yaml(|upstream| {
            yaml::mirror("docker.io", &[format!("{host}:{}", upstream.addr().port())])
        })
        .pull();
    }
}

#[test]
fn any_other_endpoint_without_a_scheme_is_https() {
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let upstream = registry_with(&image).with_tls(&ca.issue(&["mirror.localhost"]), None);
    let host = format!("mirror.localhost:{}", upstream.addr().port());
    let settings = format!("tls: {{ ca_file: {:?} }}", ca.cert_file());
    let file = yaml::mirror("docker.io", std::slice::from_ref(&host)) + &yaml::config(&host, &settings);
    hub(&pullgate().registries(file).start(), APP).pull("v1", &image);
}

#[test]
fn ipv6_literals_work_as_endpoint_configs_key_ns_and_host() {
    let (upstream, image) = (FakeRegistry::start_on(Ipv6Addr::LOCALHOST), Image::small("app"));
    upstream.add_image(APP, "v1", &image);
    upstream.require_login("robot", "hunter2");
    for endpoint in [upstream.url(""), upstream.host()] {
        let file = yaml::mirror("[::1]:8443", &[endpoint]) + &yaml::login(&upstream, "robot", "hunter2");
        let gate = pullgate().registries(file).start();
        gate.repo(APP).ns("[::1]:8443").pull("v1", &image);
        gate.client().host("[::1]:8443").repo(APP).pull("v1", &image);
    }
}
