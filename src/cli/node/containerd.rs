//! The settings of containerd, by itself and inside k3s and RKE2.

use std::path::{Path, PathBuf};

use anyhow::Result;
use toml::{Table, Value};

use super::{Node, list, read_toml, texts};
use crate::config::{Endpoint, Registries};
use crate::diagnosis::Check;

pub const HOSTS_DIR: &str = "/etc/containerd/certs.d";
pub const HOSTS_FILE: &str = "hosts.toml";
pub const LIST_TROUBLE: &str = "has a list as config_path, with which containerd 2.2 may read no hosts.toml, so \
                                that every pull goes past pullgate";

/// The table of `config_path` in version 2 of `config.toml`, which containerd 2 reads as well.
pub const REGISTRY_TABLE_V2: &str = "io.containerd.grpc.v1.cri";
pub const REGISTRY_TABLE_V3: &str = "io.containerd.cri.v1.images";

const CONFIG: &str = "/etc/containerd/config.toml";
const CAPABILITIES: [&str; 4] = ["pull", "resolve", "push", "referrers"];

/// `None` if it is absent, or serves only Docker.
pub fn standalone(node: &mut Node) -> Result<Option<Vec<Check>>> {
    let came_with_docker = node.has("/var/lib/docker") && !node.has("/var/lib/kubelet");
    if !node.has(HOSTS_DIR) && (!node.has(CONFIG) || came_with_docker) {
        return Ok(None);
    }
    let file = node.path(CONFIG);
    let config = if file.exists() { read_toml(&file)? } else { Table::new() };
    if texts(config.get("disabled_plugins")).any(|plugin| plugin == "cri" || plugin == REGISTRY_TABLE_V2) {
        return Ok(None);
    }
    let settings = settings_with_imports(node, Path::new(CONFIG), &config)?;
    let directories = config_path(&settings);
    let inline = settings.get("mirrors").and_then(Value::as_table).filter(|mirrors| !mirrors.is_empty());
    let mut checks = Vec::new();
    match (directories, inline) {
        (Some(_), Some(_)) => {
            let detail = format!("{} sets both config_path and registry.mirrors", file.display());
            checks.push(Check::failed(
                "settings",
                detail,
                "containerd refuses that: remove registry.mirrors",
            ));
        }
        (None, Some(mirrors)) => checks.extend(mirrors.iter().map(|(registry, mirror)| {
            let endpoints: Vec<_> = texts(mirror.get("endpoint")).flat_map(str::parse).collect();
            node.route("containerd", registry, &endpoints, &file)
        })),
        (Some(directories), None) => {
            if directories.contains(':') {
                let detail = format!("{} {LIST_TROUBLE}", file.display());
                let advice = "name a single directory, and restart containerd";
                checks.push(Check::warning("config_path", detail, advice));
            }
            for directory in directories.split(':') {
                checks.extend(hosts_files(node, "containerd", directory)?);
            }
        }
        (None, None) => {
            let detail =
                format!("{} sets no config_path, so before 2.2 no hosts.toml is read", file.display());
            let advice = format!("set config_path = \"{HOSTS_DIR}\" as `pullgate setup containerd` shows");
            // Version 3 of the file is containerd 2's, which may be new enough.
            let may_be_new = config.get("version").and_then(Value::as_integer).is_none_or(|it| it >= 3);
            checks.push(if may_be_new {
                Check::warning("config_path", detail, advice)
            } else {
                Check::failed("config_path", detail, advice)
            });
            checks.extend(hosts_files(node, "containerd", HOSTS_DIR)?);
        }
    }
    checks.extend(node.awaits_restart(&file, "/run/containerd/containerd.sock", "containerd"));
    Ok(Some(checks))
}

/// What counts is the files that `distribution` wrote from its `registries.yaml` when it last started.
pub fn rancher(node: &mut Node, distribution: &str) -> Result<Option<Vec<Check>>> {
    let (agent, settings) =
        (format!("/var/lib/rancher/{distribution}/agent"), format!("/etc/rancher/{distribution}"));
    if !node.has(&agent) && !node.has(&settings) {
        return Ok(None);
    }
    let directory = rancher_hosts_dir(distribution);
    let mut checks = hosts_files(node, distribution, &directory)?;
    let file = node.path(format!("{settings}/registries.yaml"));
    // One that names files of the node's cannot always be read from elsewhere.
    let Ok((registries, _)) = Registries::default().with_file(&file) else { return Ok(Some(checks)) };

    let named = registries.mirrors.iter().map(|(registry, mirror)| (registry.as_str(), mirror));
    let mut mirrors: Vec<_> = named.chain(registries.wildcard.iter().map(|mirror| ("*", mirror))).collect();
    mirrors.retain(|(_, mirror)| mirror.endpoints.first().is_some_and(|first| node.is_pullgate(first)));
    mirrors.sort_by_key(|(registry, _)| *registry);
    for (registry, mirror) in mirrors {
        if !checks.iter().any(|check| check.name == registry && check.is_ok()) {
            let detail = format!("{} sends it to pullgate, but {directory} does not", file.display());
            let advice = format!("restart {distribution}, which reads that file only when it starts");
            checks.retain(|check| check.name != registry);
            checks.push(Check::failed(registry, detail, advice));
        }
        if !mirror.rewrites.is_empty() {
            let detail = format!("{} rewrites names before pullgate sees them", file.display());
            checks.push(Check::warning(registry, detail, "keep rewrites on pullgate alone, lest both apply"));
        }
    }
    Ok(Some(checks))
}

pub fn rancher_hosts_dir(distribution: &str) -> String {
    format!("/var/lib/rancher/{distribution}/agent{HOSTS_DIR}")
}

/// The `config_path` that the node's `file` sets, itself or by an import.
pub fn read_config_path(node: &Node, file: &Path) -> Result<Option<String>> {
    let settings = settings_with_imports(node, file, &read_toml(&node.path(file))?)?;
    Ok(config_path(&settings).map(String::from))
}

fn config_path(settings: &Table) -> Option<&str> {
    settings.get("config_path").and_then(Value::as_str).filter(|path| !path.is_empty())
}

fn settings_with_imports(node: &Node, file: &Path, config: &Table) -> Result<Table> {
    let mut settings = registry_settings(config).cloned().unwrap_or_default();
    for import in imports(node, file, config)? {
        settings.extend(registry_settings(&read_toml(&import)?).cloned().unwrap_or_default());
    }
    Ok(settings)
}

fn registry_settings(config: &Table) -> Option<&Table> {
    let plugins = config.get("plugins")?;
    let tables = [REGISTRY_TABLE_V3, REGISTRY_TABLE_V2, "cri"].into_iter();
    tables.filter_map(|table| plugins.get(table)?.get("registry")).find_map(Value::as_table)
}

/// The files that `imports` names, by path or with one `*` in the last part.
fn imports(node: &Node, file: &Path, config: &Table) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for import in texts(config.get("imports")) {
        let pattern = node.path(file.with_file_name("").join(import));
        let pattern_text = pattern.to_string_lossy();
        let is_named = |file: &PathBuf| match (file.to_string_lossy(), pattern_text.split_once('*')) {
            (name, Some((start, end))) => name.starts_with(start) && name.ends_with(end),
            (_, None) => *file == pattern,
        };
        files.extend(list(pattern.parent().unwrap_or(&pattern))?.into_iter().filter(is_named));
    }
    Ok(files)
}

/// One check for each registry's directory.
fn hosts_files(node: &mut Node, runtime: &str, directory: &str) -> Result<Vec<Check>> {
    let directories = registry_directories(&node.path(directory))?;
    Ok(directories.iter().map(|directory| examine_directory(node, runtime, directory)).collect())
}

pub fn registry_directories(hosts_dir: &Path) -> Result<Vec<PathBuf>> {
    Ok(list(hosts_dir)?.into_iter().filter(|path| path.is_dir()).collect())
}

/// The check is named for the registry that `directory` is for, or `*`.
pub fn examine_directory(node: &mut Node, runtime: &str, directory: &Path) -> Check {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    let registry = match name.strip_suffix('_').and_then(|name| name.rsplit_once('_')) {
        _ if name == "_default" => "*".into(),
        Some((host, port)) => format!("{host}:{port}"),
        None => name.into_owned(),
    };
    let file = directory.join(HOSTS_FILE);
    // Even a directory with only certificates in it keeps `_default` from applying.
    let hosts = match if file.exists() { read_hosts(&file) } else { Ok(Vec::new()) } {
        Ok(hosts) => hosts,
        Err(error) => {
            return Check::failed(registry, error, "correct the file: containerd ignores all of it");
        }
    };
    let endpoints: Vec<_> = hosts.iter().map(|(endpoint, _)| endpoint.clone()).collect();
    let check = node.route(runtime, &registry, &endpoints, &file);
    if check.is_ok() && hosts.first().is_some_and(|(_, resolves)| !resolves) {
        let detail = format!("tags are looked up past pullgate ({})", file.display());
        return Check::warning(registry, detail, "add \"resolve\" to the capabilities");
    }
    check
}

/// Whether the containerd of k3s and RKE2 would rewrite names for the first endpoint in `file`.
pub fn rewrites_names(file: &Path) -> bool {
    let top = read_toml(file).unwrap_or_default();
    let first = top.get("host").and_then(Value::as_table).and_then(|hosts| hosts.values().next());
    first.and_then(|host| host.get("rewrite")?.as_table()).is_some_and(|rules| !rules.is_empty())
}

/// The endpoints that containerd pulls from, in order, each with whether it is asked about tags.
fn read_hosts(file: &Path) -> Result<Vec<(Endpoint, bool)>> {
    let top = Value::Table(read_toml(file)?);
    let tables = top.get("host").and_then(Value::as_table).into_iter().flatten();
    let server = top.get("server").and_then(Value::as_str).map(|url| (url, &top));
    let mut hosts = Vec::new();
    for (url, settings) in tables.map(|(url, settings)| (url.as_str(), settings)).chain(server) {
        let listed: Vec<_> = texts(settings.get("capabilities")).map(str::to_ascii_lowercase).collect();
        if let Some(unknown) = listed.iter().find(|it| !CAPABILITIES.contains(&it.as_str())) {
            anyhow::bail!("{}: {unknown:?} is no capability", file.display());
        }
        let can = |capability| listed.is_empty() || listed.iter().any(|it| it == capability);
        hosts.extend(url.parse().ok().filter(|_| can("pull")).map(|endpoint| (endpoint, can("resolve"))));
    }
    Ok(hosts)
}
