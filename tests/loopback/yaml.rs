//! Pieces of `registries.yaml`, to be joined with `+`.

use testkit::FakeRegistry;

pub fn mirror(registry: &str, endpoints: &[String]) -> String {
    format!("mirrors:\n{}", another_mirror(registry, endpoints))
}

pub fn another_mirror(registry: &str, endpoints: &[String]) -> String {
    format!("  {registry:?}:\n    endpoint: {endpoints:?}\n")
}

/// Sends Docker Hub to `endpoints`.
pub fn hub_at(endpoints: &[&FakeRegistry]) -> String {
    mirror("docker.io", &endpoints.iter().map(|endpoint| endpoint.url("")).collect::<Vec<_>>())
}

/// Rules for the mirror just before.
pub fn rewrite(rules: &[(&str, &str)]) -> String {
    rules.iter().fold("    rewrite:\n".into(), |yaml, (from, to)| format!("{yaml}      '{from}': '{to}'\n"))
}

/// `rancher/x` is kept at `docker-internal/rancher/x`.
pub fn rancher_rewrite() -> String {
    rewrite(&[("^rancher/(.*)", "docker-internal/rancher/$1")])
}

pub fn config(host: &str, settings: &str) -> String {
    format!("configs:\n  {host:?}: {{ {settings} }}\n")
}

pub fn login(registry: &FakeRegistry, user: &str, password: &str) -> String {
    config(&registry.host(), &format!("auth: {{ username: {user:?}, password: {password:?} }}"))
}
