//! The settings of Docker, and those that CRI-O and Podman share.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use toml::Value;

use crate::cli::node::{Node, items, list, read_toml};
use crate::config::{Endpoint, read_text};
use crate::diagnosis::Check;

const REGISTRIES_CONF: &str = "/etc/containers/registries.conf";

pub fn docker(node: &mut Node) -> Result<Option<Vec<Check>>> {
    let file = node.path("/etc/docker/daemon.json");
    if !file.exists() && !node.has("/var/lib/docker") {
        return Ok(None);
    }
    let text = if file.exists() { read_text(&file)? } else { String::new() };
    let settings: serde_json::Value = serde_json::from_str(if text.trim().is_empty() { "{}" } else { &text })
        .with_context(|| format!("{} is not JSON", file.display()))?;
    let mirrors = settings["registry-mirrors"].as_array().into_iter().flatten();
    let mirrors: Vec<_> = mirrors.filter_map(|mirror| mirror.as_str()?.parse().ok()).collect();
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
            let sources: Vec<_> = items(registry.get("mirror")).iter().chain([registry]).collect();
            let endpoints: Vec<_> = sources.iter().copied().filter_map(endpoint).collect();
            let mut check = node.route("podman", prefix, &endpoints, file);
            let by_digest_only = registry.get("mirror-by-digest-only").and_then(Value::as_bool) == Some(true)
                || text(sources[0], "pull-from-mirror") == Some("digest-only");
            if check.is_ok() && by_digest_only {
                let detail = format!("pulls by tag go past pullgate ({})", file.display());
                check = Check::warning(prefix, detail, "remove mirror-by-digest-only and pull-from-mirror");
            }
            checks.insert(prefix.to_owned(), check);
        }
    }
    Ok(Some(checks.into_values().collect()))
}

fn text<'a>(table: &'a Value, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str().filter(|text| !text.is_empty())
}

fn endpoint(source: &Value) -> Option<Endpoint> {
    let host = text(source, "location")?.split('/').next()?;
    let is_insecure = source.get("insecure").and_then(Value::as_bool) == Some(true);
    format!("{}://{host}", if is_insecure { "http" } else { "https" }).parse().ok()
}
