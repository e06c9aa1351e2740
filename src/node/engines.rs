//! The settings of Docker, and those that CRI-O and Podman share.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use toml::Value;

use crate::config::read_text;
use crate::node::{API_ROOT, Mirror, Node, items, list, read_toml};
use crate::oci::Host;
use crate::telemetry::diagnosis::Check;

const DOCKER_CERTS: &str = "/etc/docker/certs.d";
const REGISTRIES_CONF: &str = "/etc/containers/registries.conf";

pub fn docker(node: &mut Node) -> Result<Option<Vec<Check>>> {
    let file = node.path("/etc/docker/daemon.json");
    if !file.exists() && !node.has("/var/lib/docker") {
        return Ok(None);
    }
    let text = if file.exists() { read_text(&file)? } else { String::new() };
    let settings: serde_json::Value = serde_json::from_str(if text.trim().is_empty() { "{}" } else { &text })
        .with_context(|| format!("{} is not JSON", file.display()))?;
    let texts = |key: &str| settings[key].as_array().into_iter().flatten().filter_map(|it| it.as_str());
    let mut mirrors = Vec::new();
    for url in texts("registry-mirrors") {
        let Some(mut mirror) = Mirror::parse(url).filter(|_| url.contains("://")) else {
            let detail = format!("{} has a mirror that is no http:// or https:// URL", file.display());
            return Ok(Some(vec![Check::failed(
                "settings",
                detail,
                "correct it: dockerd does not start so",
            )]));
        };
        mirror.path += API_ROOT;
        // An entry with a slash is a network, which the host may be in.
        let is_insecure = mirror.host.is_loopback()
            || mirror.host.is_localhost_name()
            || texts("insecure-registries").any(|it| it == mirror.host.as_str() || it.contains('/'));
        mirror.authorities = (!is_insecure).then(|| authorities(node, &[DOCKER_CERTS], &mirror.host));
        mirrors.push(mirror);
    }
    let mut checks = vec![node.route("docker", "docker.io", &mirrors, &file)];
    checks.extend(node.awaits_restart(&file, "/run/docker.pid", "docker"));
    Ok(Some(checks))
}

pub fn containers(node: &mut Node) -> Result<Option<Vec<Check>>> {
    let mut files = list(&node.path(format!("{REGISTRIES_CONF}.d")))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "conf"));
    files.splice(..0, node.has(REGISTRIES_CONF).then(|| node.path(REGISTRIES_CONF)));
    if files.is_empty() && !node.has("/etc/crio") {
        return Ok(None);
    }
    // A later file replaces an earlier one's entry for the same prefix.
    let mut checks = BTreeMap::new();
    for file in &files {
        for registry in items(read_toml(file)?.get("registry")) {
            let Some(prefix) = text(registry, "prefix").or(text(registry, "location")) else { continue };
            let sources = items(registry.get("mirror")).iter().chain([registry]);
            let (sources, mirrors): (Vec<_>, Vec<_>) =
                sources.filter_map(|source| Some((source, mirror(node, source)?))).unzip();
            let mut check = node.route("podman", prefix, &mirrors, file);
            if check.is_ok()
                && let Some((detail, advice)) = bypass(node, registry, prefix, sources[0])
            {
                check = Check::warning(prefix, format!("{detail} ({})", file.display()), advice);
            }
            checks.insert(prefix.to_owned(), check);
        }
    }
    Ok(Some(checks.into_values().collect()))
}

fn text<'a>(table: &'a Value, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str().filter(|text| !text.is_empty())
}

fn is_set(table: &Value, key: &str) -> bool {
    table.get(key).and_then(Value::as_bool) == Some(true)
}

fn mirror(node: &Node, source: &Value) -> Option<Mirror> {
    let host: Host = text(source, "location")?.split('/').next()?.parse().ok()?;
    let authorities = Some(authorities(node, &["/etc/containers/certs.d", DOCKER_CERTS], &host));
    Some(Mirror { https: !is_set(source, "insecure"), host, path: API_ROOT.into(), authorities })
}

/// Why some pulls miss pullgate although it is the `first` source for `prefix`, and the remedy.
fn bypass(node: &Node, registry: &Value, prefix: &str, first: &Value) -> Option<(&'static str, String)> {
    let (host, path) = text(first, "location").map(|it| it.split_once('/').unwrap_or((it, "")))?;
    // They send no `ns`, and a name without a registry is Docker Hub's or pullgate's own.
    let (name, namespace) = prefix.split_once('/').unwrap_or((prefix, ""));
    let is_named = path == prefix || (path == namespace && (name == "docker.io" || node.is_own_name(name)));
    let only = if is_set(registry, "mirror-by-digest-only") {
        Some("digest-only")
    } else {
        text(first, "pull-from-mirror")
    };
    let use_for_all = "remove mirror-by-digest-only and pull-from-mirror".into();
    match only {
        _ if is_set(registry, "blocked") => Some(("is blocked", "remove blocked = true".into())),
        _ if !is_named => Some((
            "reaches pullgate under another registry's name",
            format!("give each registry an entry, with a location such as {host}/REGISTRY"),
        )),
        Some("digest-only") => Some(("pulls by tag go past pullgate", use_for_all)),
        Some("tag-only") => Some(("pulls by digest go past pullgate", use_for_all)),
        _ => None,
    }
}

/// The CA files for `host` in directories laid out as Docker's.
fn authorities(node: &Node, directories: &[&str], host: &Host) -> Vec<PathBuf> {
    let files =
        directories.iter().flat_map(|it| list(&node.path(it).join(host.as_str())).unwrap_or_default());
    files.filter(|file| file.extension().is_some_and(|extension| extension == "crt")).collect()
}
