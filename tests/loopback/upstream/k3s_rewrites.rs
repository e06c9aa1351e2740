//! A `registries.yaml` gives the URLs that it gives in k3s. The unit tests compare many more rules with Go.

use testkit::{FakeRegistry, Image, TestCa};

use super::rewrites::{name_sent, origin, with_rules};
use crate::site::{APP, hub, pullgate, registry_with};
use crate::yaml;

#[test]
fn the_rewritten_path_is_cleaned_and_so_is_the_token_scope() {
    let (site, tokens) =
        (with_rules(&[("^(?:library|)(.*)", "/stage/./old/../hub/$1/")]), FakeRegistry::start());
    let image = Image::small("web");
    site.upstream.require_token_from(&tokens);
    site.upstream.add_image("stage/hub/web", "v1", &image);
    hub(&site.gate, "library/web").pull("v1", &image);
    let scopes: Vec<_> = tokens.requests("").iter().flat_map(|request| request.parameters("scope")).collect();
    assert_eq!(scopes, ["repository:stage/hub/web:pull"]);
}

#[test]
fn rules_are_read_as_in_k3s() {
    let site = with_rules(&[(r"^\\Qa.b\\E/(\\pL+)$", "quoted/$1"), ("^[x&&y]/(?P<1st>.*)", "class/${1st}")]);
    for (name, sent) in [("a.b/c", "quoted/c"), ("a-b/c", "a-b/c"), ("y/c", "class/c")] {
        assert_eq!(name_sent(&site, name), sent);
    }
}

/// k3s takes an endpoint for the registry's own only if the scheme is the same too.
#[test]
fn the_registry_under_another_scheme_is_a_mirror_and_gets_the_rewrite() {
    let file = yaml::mirror("r.test", &["m.test".into(), "http://r.test".into()]) + &yaml::rancher_rewrite();
    let explanation = crate::command::run(&pullgate().registries(file), &["explain", "r.test/rancher/a:1"]);
    explanation.succeeded().mentions(&["http://r.test/v2/docker-internal/rancher/a/"]);
}

#[test]
fn the_wildcard_config_gives_certificates_to_a_registry_but_not_to_a_mirror() {
    let (ca, image) = (TestCa::generate(), Image::small("app"));
    let registry = origin().with_tls(&ca.issue(&["127.0.0.2"]), None);
    registry.add_image(APP, "v1", &image);
    let mirror = registry_with(&image).with_tls(&ca.issue_for_loopback(), None);
    let start = |tls: &str| {
        let own = yaml::another_mirror(&registry.host(), &[registry.url("")]);
        let settings = format!("auth: {{ username: robot, password: hunter2 }}, tls: {{ {tls} }}");
        pullgate().registries(yaml::hub_at(&[&mirror]) + &own + &yaml::config("*", &settings)).start()
    };

    let lax = start("insecure_skip_verify: true");
    lax.wait_for_log(&["WARN", "insecure_skip_verify", "no effect"]);
    lax.repo(APP).ns(registry.host()).manifest("v1").is_error(503).mentions(&["issuer"]);

    let gate = start(&format!("ca_file: {:?}", ca.cert_file()));
    gate.repo(APP).ns(registry.host()).pull("v1", &image);
    hub(&gate, APP).manifest("v1").is_error(503).mentions(&["issuer"]);
    registry.require_login("robot", "hunter2");
    gate.repo(APP).ns(registry.host()).manifest("v2").is_error(403);
    assert!(!registry.was_sent_a_password());
}

#[test]
fn the_wildcard_config_does_not_displace_an_endpoint_s_own_ca_at_its_storage_service() {
    let (own, other, image) = (TestCa::generate(), TestCa::generate(), Image::small("app"));
    let [mirror, storage] = [(); 2].map(|()| registry_with(&image).with_tls(&own.issue_for_loopback(), None));
    mirror.redirect("GET /blobs/", &storage);
    let configs = yaml::config(&mirror.host(), &format!("tls: {{ ca_file: {:?} }}", own.cert_file()))
        + &format!("  '*': {{ tls: {{ ca_file: {:?} }} }}\n", other.cert_file());
    hub(&pullgate().registries(yaml::hub_at(&[&mirror]) + &configs).start(), APP).pull("v1", &image);
}
