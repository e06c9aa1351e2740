//! Rewriting repository names on the way to an endpoint.

use testkit::{FakeRegistry, Image, Pullgate, Reply};

use crate::site::{Site, hub, pullgate};
use crate::yaml;

/// A registry that can stand as its own default endpoint, which is plain HTTP on loopback. Its
/// address is not pullgate's, so that the name is not taken for one of pullgate's own.
pub(super) fn origin() -> FakeRegistry {
    FakeRegistry::start_on([127, 0, 0, 2])
}

fn assert_rancher_pause_is_rewritten(gate: &Pullgate, registry: &str, upstream: &FakeRegistry) {
    let (tokens, image) = (FakeRegistry::start(), Image::small("pause"));
    upstream.require_token_from(&tokens);
    upstream.add_image("docker-internal/rancher/pause", "3.6", &image);
    gate.repo("rancher/pause").ns(registry).pull("3.6", &image);
    gate.repo(&format!("{registry}/rancher/pause")).pull("3.6", &image);

    assert_eq!(upstream.count("/v2/rancher/"), 0);
    let scopes: Vec<_> = tokens.requests("").iter().flat_map(|request| request.parameters("scope")).collect();
    assert_eq!(scopes, ["repository:docker-internal/rancher/pause:pull"]);
}

#[test]
fn a_name_and_its_token_scope_are_rewritten_for_a_docker_hub_mirror() {
    let site = Site::with_yaml(|upstream| yaml::hub_at(&[upstream]) + &yaml::rancher_rewrite());
    assert_rancher_pause_is_rewritten(&site.gate, "docker.io", &site.upstream);
}

#[test]
fn a_name_and_its_token_scope_are_rewritten_on_a_registry_s_own_endpoint() {
    for launch in [pullgate(), pullgate().with_default_endpoint()] {
        let registry = origin();
        let gate = launch
            .registries(yaml::mirror(&registry.host(), &[registry.url("")]) + &yaml::rancher_rewrite())
            .start();
        assert_rancher_pause_is_rewritten(&gate, &registry.host(), &registry);
    }
}

#[test]
fn the_fallback_gets_the_original_name_and_none_of_the_mirror_s_credentials() {
    for listed_last in [false, true] {
        let (mirror, registry, tokens, image) =
            (FakeRegistry::start(), origin(), origin(), Image::small("alpine"));
        mirror.require_login("robot", "hunter2");
        mirror.answer("", Reply::status(503));
        registry.require_token_from(&tokens);
        registry.add_image("library/alpine", "3", &image);
        let endpoints = [mirror.url(""), registry.url("")];
        let file = yaml::mirror(&registry.host(), &endpoints[..1 + usize::from(listed_last)])
            + &yaml::rewrite(&[("^(.*)$", "dockerhub/$1")])
            + &yaml::login(&mirror, "robot", "hunter2");

        let gate = pullgate().with_default_endpoint().registries(file).start();
        gate.repo("library/alpine").ns(registry.host()).pull("3", &image);
        assert!(mirror.count("/v2/dockerhub/library/alpine/manifests/3") > 0);
        assert_eq!(registry.count("ns="), 0);
        assert!(
            mirror.was_sent_a_password() && !registry.was_sent_a_password() && !tokens.was_sent_a_password()
        );
    }
}

#[test]
fn the_fallback_can_be_switched_off() {
    let (mirror, registry) = (FakeRegistry::start(), origin());
    mirror.answer("", Reply::error(401, "UNAUTHORIZED"));
    let file =
        yaml::mirror(&registry.host(), &[mirror.url("")]) + &yaml::login(&registry, "robot", "hunter2");
    let gate = pullgate().registries(file).start();
    gate.repo("team/app").ns(registry.host()).manifest("v1").has_error(403, "DENIED").mentions(&["401"]);
    gate.wait_for_log(&[&mirror.host(), "401"]);
    assert_eq!(registry.connections(), 0);
}

/// The repository that the upstream is asked for when a client asks Docker Hub for `name`.
pub(super) fn name_sent(site: &Site, name: &str) -> String {
    hub(&site.gate, name).manifest("absent").is_error(404);
    site.upstream.requests("/manifests/").last().unwrap().repository().unwrap().into()
}

pub(super) fn with_rules(rules: &[(&str, &str)]) -> Site {
    Site::with_yaml(|upstream| yaml::hub_at(&[upstream]) + &yaml::rewrite(rules))
}

#[test]
fn the_first_matching_rule_in_the_file_wins_at_every_start() {
    let mut site =
        with_rules(&[("^rancher/(.*)", "first/$1"), ("^(.*)", "second/$1"), ("^first/(.*)", "third/$1")]);
    for _ in 0..20 {
        assert_eq!(name_sent(&site, "rancher/x"), "first/x");
        assert_eq!(name_sent(&site, "other/x"), "second/other/x");
        site.gate.restart();
    }
}

#[test]
fn rules_see_the_library_prefix_are_unanchored_and_leave_other_names_alone() {
    let site = with_rules(&[("^library/(.*)", "official/${1}_hub"), ("old", "new")]);
    assert_eq!(name_sent(&site, "nginx"), "official/nginx_hub");
    assert_eq!(name_sent(&site, "old/bold"), "new/bnew");
    assert_eq!(name_sent(&site, "team/app"), "team/app");
}

#[test]
fn a_rewrite_that_yields_no_valid_name_is_an_error_and_is_not_sent() {
    let site = with_rules(&[("^team/(x*)app", "inner/$1-app")]);
    let error = site.app().manifest("v1").mentions(&["inner/-app"]);
    assert!(error.status >= 400, "{error:?}");
    assert_eq!(site.upstream.connections(), 0);
}
