//! Where the directories in containerd's `config_path` send each registry.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::hosts_file::{HostEntry, HostsFile};
use super::{HOSTS_FILE, MARK, Runtime};
use crate::node::{Node, list};
use crate::oci::Host;
use crate::telemetry::diagnosis::Check;

/// The checks for each registry's directory that containerd would use.
pub fn examine(node: &mut Node, runtime: Runtime, config_path: &str) -> Result<Vec<Check>> {
    let (mut checks, mut seen) = (Vec::new(), Vec::new());
    for root in config_path.split(':').filter(|root| !root.is_empty()) {
        for directory in registry_directories(&node.path(root))? {
            let registry = registry_of(&directory);
            if !seen.contains(&registry) {
                checks.extend(examine_fully(node, runtime, &directory));
                seen.push(registry);
            }
        }
        // It applies to all that later directories name.
        if seen.iter().any(|registry| registry == "*") {
            break;
        }
    }
    Ok(checks)
}

/// Without `r:5000` where there is `r_5000_`, which containerd prefers.
pub fn registry_directories(hosts_dir: &Path) -> Result<Vec<PathBuf>> {
    let is_hidden = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.rsplit_once(':').is_some_and(|(host, port)| hosts_dir.join(format!("{host}_{port}_")).exists())
    };
    Ok(list(hosts_dir)?.into_iter().filter(|path| path.is_dir() && !is_hidden(path)).collect())
}

/// The registry that `directory` is for, or `*`. One that is itself named `*` is for none.
fn registry_of(directory: &Path) -> String {
    let name = directory.file_name().unwrap_or_default().to_string_lossy();
    match name.strip_suffix('_').and_then(|name| name.rsplit_once('_')) {
        _ if name == "_default" => "*".into(),
        _ if name == "*" => "*/".into(),
        Some((host, port)) => format!("{host}:{port}"),
        None => name.into_owned(),
    }
}

/// Whether names reach pullgate first and unchanged. The check is named for the registry.
pub fn examine_directory(node: &mut Node, runtime: Runtime, directory: &Path) -> Check {
    let (check, hosts) = route(node, runtime, directory);
    let file = directory.join(HOSTS_FILE);
    rewrite_warning(runtime, &check.name, &hosts, &file).filter(|_| check.is_ok()).unwrap_or(check)
}

fn route(node: &mut Node, runtime: Runtime, directory: &Path) -> (Check, HostsFile) {
    let (registry, file) = (registry_of(directory), directory.join(HOSTS_FILE));
    // Even a directory with only certificates in it keeps `_default` from applying.
    let mut hosts = match if file.exists() { HostsFile::read(node, &file) } else { Ok(HostsFile::default()) }
    {
        Ok(hosts) => hosts,
        Err(error) => {
            let check = Check::failed(registry, error, "correct the file: containerd ignores all of it");
            return (check, HostsFile::default());
        }
    };
    hosts.hosts.retain(|host| !(runtime.is_fork && is_embedded_mirror(host)));
    let able =
        |capability| hosts.hosts.iter().filter(move |host| host.can(capability)).map(|host| &host.mirror);
    let mut check = node.route(runtime.name, &registry, &able("pull").cloned().collect::<Vec<_>>(), &file);
    let file = file.display();
    if check.is_ok() && !able("resolve").next().is_some_and(|first| node.is_pullgate(first)) {
        let advice = "list pullgate first, with \"resolve\" among its capabilities";
        check = Check::warning(registry, format!("tags are looked up past pullgate ({file})"), advice);
    } else if let Some((_, why)) =
        hosts.needs.filter(|(release, _)| check.is_ok() && runtime.oldest < *release)
    {
        check = Check::warning(registry, format!("{why} ({file})"), node.setup_advice(runtime.name));
    }
    (check, hosts)
}

/// k3s and RKE2 put their own mirror first, which serves only what the nodes have already.
fn is_embedded_mirror(host: &HostEntry) -> bool {
    host.mirror.https && host.mirror.host.is_loopback() && matches!(host.mirror.port(), 6443 | 9345)
}

fn rewrite_warning(runtime: Runtime, registry: &str, hosts: &HostsFile, file: &Path) -> Option<Check> {
    let effect = if runtime.is_fork {
        "rewrites names before pullgate sees them"
    } else {
        "has rewrites, which only the containerd of k3s and RKE2 applies"
    };
    let detail = format!("{effect} ({})", file.display());
    hosts
        .hosts
        .first()?
        .has_rewrites
        .then(|| Check::warning(registry, detail, "keep rewrites on pullgate alone"))
}

/// Adds what takes all of the node's files to tell, and what does not keep a pull from pullgate.
fn examine_fully(node: &mut Node, runtime: Runtime, directory: &Path) -> Vec<Check> {
    let ((check, hosts), path) = (route(node, runtime, directory), directory.join(HOSTS_FILE));
    let (registry, file) = (check.name.clone(), path.display());
    // An absolute link cannot be followed from below another root.
    let mut named = hosts.hosts.iter().flat_map(|host| &host.files);
    if let Some(missing) = named.find(|path| fs::symlink_metadata(path).is_err()) {
        let detail = format!("every pull fails, because {} is missing ({file})", missing.display());
        return vec![Check::failed(registry, detail, "put it there, or correct the path")];
    }
    if !check.is_ok() {
        return vec![check];
    }
    if hosts.first_line.starts_with(MARK) {
        let others: Vec<_> =
            hosts.hosts.iter().map(|it| &it.mirror).filter(|it| !node.is_pullgate(it)).collect();
        node.standbys.extend(others.into_iter().map(|mirror| (mirror.base(), mirror.clone())));
    }
    if !can_name_images(&registry) {
        let advice =
            "name the directory as images name their registry: docker.io, HOST:PORT, or _default for all";
        return vec![Check::warning(
            registry,
            format!("is not where containerd looks for a registry ({file})"),
            advice,
        )];
    }
    let fallback = fallback_warning(&registry, &hosts, &path)
        .filter(|_| runtime.is_fork && !node.is_own_name(&registry));
    fallback.into_iter().chain([check]).chain(rewrite_warning(runtime, &registry, &hosts, &path)).collect()
}

/// Image names say `docker.io` for Docker Hub, and a host with no dot or port is taken for a namespace there.
fn can_name_images(registry: &str) -> bool {
    let is_usual = |host: Host| host.canonical().as_str() == registry;
    registry == "*"
        || (registry.parse().is_ok_and(is_usual)
            && (registry.contains(['.', ':']) || registry == "localhost"))
}

/// The containerd of k3s and RKE2 goes on to the registry itself only if the file has a `server` key.
fn fallback_warning(registry: &str, hosts: &HostsFile, file: &Path) -> Option<Check> {
    // They leave it out themselves only under --disable-default-registry-endpoint.
    if hosts.has_server_key || hosts.first_line.starts_with("# File generated by ") {
        return None;
    }
    let detail = format!(
        "nothing can be pulled from {registry} while pullgate is down: {} has no server key",
        file.display()
    );
    Some(if hosts.first_line.starts_with(MARK) {
        Check::failed("fallback", detail, "run `pullgate setup --apply` again, or upgrade the chart")
    } else {
        Check::warning("fallback", detail, "add server = \"\" at its top, or name pullgate as the server")
    })
}
