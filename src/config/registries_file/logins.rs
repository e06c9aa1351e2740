//! Finds logins and TLS settings that miss the endpoint that they were meant for.

use std::collections::BTreeMap;

use super::report::FileReport;
use crate::config::nearest;
use crate::config::{Endpoint, Registries};
use crate::oci::Host;

/// The line on which each host is first named.
pub type Lines = BTreeMap<Host, u64>;

pub fn review(registries: &Registries, endpoints: &Lines, configs: &Lines, report: &mut FileReport) {
    for (host, &line) in configs {
        if let Some(meant) = endpoint_meant(registries, endpoints, host) {
            let effect = "so it applies only when that host is asked directly";
            report.warn(
                line,
                format!("configs key {host} matches no endpoint, {effect}; did you mean {meant}?"),
            );
        }
    }
    for (host, &line) in endpoints.iter().filter(|_| registries.wildcard_config.is_some()) {
        let is_tls = registries.endpoints().any(|it| it.host() == host && it.as_str().starts_with("https:"));
        if is_tls && registries.config_for(host).is_none_or(|config| config.tls.is_none()) {
            let advice = format!("if it needs them, add configs.\"{host}\".tls");
            report.warn(
                line,
                format!("{host} does not get the certificates of configs.\"*\", as in k3s; {advice}"),
            );
        }
    }
    let has_login = |host: &Host| registries.config_for(host).is_some_and(|it| it.credentials.is_some());
    for (host, &line) in endpoints
        .iter()
        .filter(|(host, _)| !has_login(host) && registries.docker.login_for(host, "").is_none())
    {
        let is_registry = |other: &Host| registries.mirrors.contains_key(other);
        let namesakes = configs.keys().filter(|other| share_a_domain(host, other) && !is_registry(other));
        let neighbours = namesakes.chain(fellow_mirrors(registries, host)).filter(|other| has_login(other));
        if let Some(neighbour) = nearest(host.as_str(), neighbours.map(Host::as_str)) {
            let advice = format!("if it needs one, add configs.\"{host}\".auth");
            report.warn(line, format!("{host} has no login in this file, though {neighbour} has; {advice}"));
        }
    }
}

/// For a `configs` key that matches no endpoint. Most such keys are right: they are for a registry that is dialled
/// directly, and naming a mirror would invite sending it that registry's password.
fn endpoint_meant<'a>(registries: &'a Registries, endpoints: &'a Lines, key: &Host) -> Option<&'a str> {
    if endpoints.keys().any(|host| host == key || (host.is_docker_hub() && key.is_docker_hub())) {
        return None;
    }
    let lacks_entry = |host: &&Host| registries.named_config(host).is_none();
    match registries.mirrors.get(&key.clone().canonical()) {
        // Certificates put under a registry's name were usually meant for its mirror.
        Some(mirror) => {
            let config = registries.named_config(key)?;
            let is_only_tls = config.tls.is_some() && config.credentials.is_none();
            mirror
                .endpoints
                .first()
                .map(Endpoint::host)
                .filter(|_| is_only_tls)
                .filter(lacks_entry)
                .map(Host::as_str)
        }
        None => {
            let near = endpoints.keys().filter(lacks_entry).filter(|host| is_misspelling(key, host));
            nearest(key.as_str(), near.map(Host::as_str))
        }
    }
}

/// A port on only one of the two, one letter wrong, or a word too many or too few, as in `qa-oci` for `oci`.
fn is_misspelling(key: &Host, endpoint: &Host) -> bool {
    /// Short names differ by a letter on purpose: `gcr.io` and `ghcr.io`.
    const SHORT_NAME_BYTES: usize = 9;
    if key.name() == endpoint.name() {
        return key.port().is_none() || endpoint.port().is_none();
    }
    let letters = |host: &Host| host.name().replace(|c: char| c.is_ascii_digit(), "");
    let is_typo = key.name().len() > SHORT_NAME_BYTES
        && strsim::damerau_levenshtein(key.name(), endpoint.name()) == 1
        && letters(key) != letters(endpoint);
    let has_extra_word = |long: &Host, short: &Host| {
        let word = long.name().strip_suffix(short.name()).and_then(|start| start.strip_suffix('-'));
        word.is_some_and(|word| !["mirror", "cache", "proxy"].iter().any(|role| word.contains(role)))
    };
    key.port() == endpoint.port()
        && (is_typo || has_extra_word(key, endpoint) || has_extra_word(endpoint, key))
}

/// As `oci.corp.test` does with `qa-oci.corp.test`, and with itself on another port.
fn share_a_domain(one: &Host, other: &Host) -> bool {
    fn domain(host: &Host) -> Option<&str> {
        let (_, domain) = host.name().split_once('.').filter(|_| host.ip().is_none())?;
        domain.contains('.').then_some(domain)
    }
    let is_namesake = one.name() == other.name() && !one.is_loopback();
    is_namesake || domain(one).is_some_and(|own| Some(own) == domain(other))
}

/// The hosts that mirror a registry together with `host`. The registry itself is no mirror.
fn fellow_mirrors<'a>(registries: &'a Registries, host: &'a Host) -> impl Iterator<Item = &'a Host> {
    let named = registries.mirrors.iter().map(|(registry, mirror)| (Some(registry), mirror));
    named.chain(registries.wildcard.iter().map(|mirror| (None, mirror))).flat_map(
        move |(registry, mirror)| {
            let is_mirror = move |endpoint: &&Endpoint| !registry.is_some_and(|it| endpoint.is_on(it));
            let hosts = mirror.endpoints.iter().filter(is_mirror).map(Endpoint::host);
            hosts.clone().any(|other| other == host).then_some(hosts).into_iter().flatten()
        },
    )
}
