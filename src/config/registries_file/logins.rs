//! Finds logins and TLS settings that miss the endpoint that they were meant for.

use std::collections::BTreeMap;

use super::keys::nearest;
use super::report::Report;
use crate::config::{Endpoint, Registries};
use crate::oci::Host;

/// The line on which each host is first named.
pub type Lines = BTreeMap<Host, u64>;

pub fn review(registries: &Registries, endpoints: &Lines, configs: &Lines, report: &mut Report) {
    for (host, &line) in configs {
        if let Some(meant) = endpoint_meant(registries, endpoints, host) {
            let effect = "so it applies only when that host is asked directly";
            report.warn(
                line,
                format!("configs key {host} matches no endpoint, {effect}; did you mean {meant}?"),
            );
        }
    }
    let has_login = |host: &Host| registries.config_for(host).is_some_and(|it| it.credentials.is_some());
    for (host, &line) in endpoints
        .iter()
        .filter(|(host, _)| !has_login(host) && registries.docker.login_for(host, "").is_none())
    {
        let namesakes = configs.keys().filter(|other| share_a_domain(host, other));
        let neighbours = namesakes.chain(fellow_mirrors(registries, host)).filter(|other| has_login(other));
        if let Some(neighbour) = nearest(host.as_str(), neighbours.map(Host::as_str)) {
            let advice = format!("if it needs one, add configs.\"{host}\".auth");
            report.warn(line, format!("{host} has no login in this file, though {neighbour} has; {advice}"));
        }
    }
}

/// For a `configs` key that matches no endpoint.
fn endpoint_meant<'a>(registries: &'a Registries, endpoints: &'a Lines, key: &Host) -> Option<&'a str> {
    if endpoints.keys().any(|host| host == key || (host.is_docker_hub() && key.is_docker_hub())) {
        return None;
    }
    match registries.mirrors.get(&key.clone().canonical()) {
        // Settings put under a registry's name were usually meant for its mirror, if it has one.
        Some(mirror) => mirror.endpoints.first().map(|endpoint| endpoint.host().as_str()),
        None => nearest(key.as_str(), endpoints.keys().map(Host::as_str)),
    }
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
