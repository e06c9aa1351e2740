use std::path::Path;

use super::*;

/// `app` was pushed, and `self.test` is this process.
struct Known;

impl RuntimeState for Known {
    fn is_pushed(&self, repository: &Repository) -> bool {
        repository.as_str() == "app"
    }

    fn is_this_process(&self, endpoint: &Endpoint) -> bool {
        endpoint.host().name() == "self.test"
    }
}

fn resolver(yaml: &str) -> Resolver {
    Resolver {
        registries: Registries::parse(yaml, Path::new("test.yaml")).unwrap().0.into(),
        aliases: vec!["alias.test".parse().unwrap()],
        hostname: "box".into(),
        local: vec!["team".parse().unwrap()],
        ..Resolver::default()
    }
}

fn meaning(resolver: &Resolver, name: &str, namespace: &str, host: &str) -> String {
    let requested = RequestedName {
        name: name.parse().unwrap(),
        namespace: namespace.parse().ok(),
        host: host.parse().ok(),
    };
    match resolver.resolve(&requested, &Known).unwrap() {
        Target::Local(repository) => format!("local {repository}"),
        Target::Remote(remote) => format!("{:?} {}", remote.chosen_by, remote.name),
    }
}

fn urls(resolver: &Resolver, name: &str) -> Vec<String> {
    let routes = resolver.routes(&name.parse().unwrap(), &Known).unwrap();
    let describe = |route: &Route| {
        let namespace = route.namespace.as_ref().map(|ns| format!("?ns={ns}")).unwrap_or_default();
        let guard = if route.guarded { " guarded" } else { "" };
        format!("{}/{}{namespace}{guard}", route.endpoint, route.repository)
    };
    routes.iter().map(describe).collect()
}

#[test]
fn the_first_rule_that_applies_names_the_registry() {
    let resolver = resolver("mirrors: {quay.test: , 'localhost:6000': }");
    for (name, namespace, host, expected) in [
        ("app", "index.docker.io", "", "Namespace docker.io/library/app"),
        ("a.test/b", "quay.test", "", "Namespace quay.test/a.test/b"),
        ("app", "localhost:6000", "", "Namespace localhost:6000/app"),
        ("app", "", "quay.test", "local app"),
        ("team/new", "", "", "local team/new"),
        ("b.test:5000/pause", "", "quay.test", "Path b.test:5000/pause"),
        ("docker.io/alpine", "", "", "Path docker.io/library/alpine"),
        ("pause", "", "quay.test", "HostHeader quay.test/pause"),
        ("alpine", "", "unlisted.test", "Default docker.io/library/alpine"),
    ] {
        assert_eq!(meaning(&resolver, name, namespace, host), expected);
    }
}

#[test]
fn our_own_names_are_ignored_on_any_port() {
    let resolver = resolver("mirrors: {'k3d.test:5001': {endpoint: ['http://self.test:5000']}}");
    for ours in ["alias.test:1", "box:2", "localhost:3", "x.localhost", "requested.test:4", "k3d.test:5001"] {
        assert_eq!(meaning(&resolver, "app", ours, "requested.test:5000"), "local app");
        assert_eq!(meaning(&resolver, &format!("{ours}/app"), "", "requested.test:5000"), "local app");
        assert_eq!(meaning(&resolver, "quay.test/b", ours, "requested.test:5000"), "Path quay.test/b");
    }
}

#[test]
fn a_registry_that_is_mirrored_through_us_does_not_become_docker_hub() {
    let resolver = resolver("mirrors: {quay.test: {endpoint: [self.test]}}");
    assert_eq!(meaning(&resolver, "a/b", "quay.test", ""), "Namespace quay.test/a/b");
    assert_eq!(meaning(&resolver, "app", "quay.test", ""), "local app");
    assert_eq!(urls(&resolver, "quay.test/a/b"), ["https://quay.test/v2/a/b"]);
}

#[test]
fn listed_endpoints_get_the_rewrite_and_the_fallback_does_not() {
    let routes = |endpoints: &str| {
        let yaml =
            format!("mirrors: {{r.test: {{endpoint: [{endpoints}], rewrite: {{'^a/(.*)': 'x/a/$1'}}}}}}");
        urls(&resolver(&yaml), "r.test/a/b")
    };
    let (mirror, own, fallback) =
        ("https://m.test/v2/x/a/b?ns=r.test", "https://r.test/v2/x/a/b", "https://r.test/v2/a/b");
    assert_eq!(routes("m.test"), [mirror, fallback]);
    assert_eq!(routes("m.test, r.test"), [mirror, fallback]);
    assert_eq!(routes("r.test"), [own]);
    assert_eq!(routes("r.test, m.test"), [own, mirror]);
    assert_eq!(routes(""), [fallback]);
}

#[test]
fn only_a_host_that_the_file_names_escapes_the_guard() {
    let resolver = resolver("{mirrors: {'*': {endpoint: [m.test]}, '127.0.0.1:1': }, configs: {c.test: }}");
    assert_eq!(urls(&resolver, "127.0.0.1:1/a"), ["http://127.0.0.1:1/v2/a"]);
    assert_eq!(urls(&resolver, "m.test/a"), ["https://m.test/v2/a"]);
    assert_eq!(urls(&resolver, "c.test/a")[1], "https://c.test/v2/a");
    assert_eq!(urls(&resolver, "c.test:22/a")[1], "https://c.test:22/v2/a guarded");
    assert_eq!(urls(&resolver, "127.0.0.1:2/a")[1], "https://127.0.0.1:2/v2/a guarded");
}

#[test]
fn without_the_default_endpoint_only_listed_ones_remain() {
    let resolver =
        Resolver { no_default_endpoint: true, ..resolver("mirrors: {r.test: {endpoint: [m.test]}}") };
    assert_eq!(urls(&resolver, "r.test/a"), ["https://m.test/v2/a?ns=r.test"]);
    let other: RemoteName = "other.test/a".parse().unwrap();
    assert_eq!(resolver.routes(&other, &Known), Err(Unroutable::Unlisted(other.registry.clone())));
    assert_eq!(resolver.require_listed(&other.registry), Err(Unroutable::Unlisted(other.registry)));
}

#[test]
fn a_rewrite_cannot_climb_out_of_the_api() {
    let resolver = resolver("mirrors: {r.test: {endpoint: [m.test], rewrite: {'^(.*)': '../$1'}}}");
    assert!(matches!(resolver.routes(&"r.test/a".parse().unwrap(), &Known), Err(Unroutable::BadRewrite(..))));
}
