//! The settings of containerd, by itself and inside k3s and RKE2.

mod config_file;
mod hosts_dir;
mod hosts_file;

use std::path::Path;

use anyhow::Result;
use toml::{Table, Value};

pub use self::config_file::{Config, DEFAULT_CONFIG_PATH, Release, config_path};
pub use self::hosts_dir::{examine_directory, registry_directories};
use super::{API_ROOT, KubeletRuntime, Mirror, Node, texts};
use crate::telemetry::diagnosis::{Check, Verdict};

pub const HOSTS_DIR: &str = "/etc/containerd/certs.d";
pub const HOSTS_FILE: &str = "hosts.toml";
/// How the files of `setup --apply` start. Later versions must know the files of earlier ones by it.
pub const MARK: &str = "# Written by pullgate setup --apply";
pub const LIST_WARNING: &str = "has a list as config_path, with which containerd 2.2 may read no hosts.toml, so \
                                that every pull goes past pullgate";

/// The table of `config_path` in version 2 of `config.toml`, which containerd 2 reads as well.
pub const REGISTRY_TABLE_V2: &str = "io.containerd.grpc.v1.cri";
pub const REGISTRY_TABLE_V3: &str = "io.containerd.cri.v1.images";

const CONFIG: &str = "/etc/containerd/config.toml";
const PROGRAMS: [&str; 2] = ["/usr/local/bin/containerd", "/usr/bin/containerd"];

/// Which containerd reads the files.
#[derive(Clone, Copy)]
pub struct Runtime {
    /// Its target in `setup`.
    pub name: &'static str,
    /// Whether it is that of k3s and RKE2.
    pub is_fork: bool,
    /// The oldest release that it may be.
    pub oldest: Release,
}

impl Runtime {
    pub fn named(name: &'static str) -> Self {
        Self { name, is_fork: name != "containerd", oldest: Release::V1 }
    }
}

/// `None` if it is absent, or serves only Docker.
pub fn standalone(node: &mut Node) -> Result<Option<Vec<Check>>> {
    let program = PROGRAMS.into_iter().find(|program| node.has(program));
    let is_installed = program.is_some()
        || ["/etc/containerd", "/run/containerd", "/var/lib/containerd"].iter().any(|it| node.has(it));
    let serves_kubelet = is_installed && node.kubelet_runtime() == Some(KubeletRuntime::Containerd);
    let may_serve_one = node.has(CONFIG) && !node.has("/var/lib/docker") && node.kubelet_runtime().is_none();
    // Beside another runtime's kubelet, hosts files alone may be those of nerdctl or ctr.
    let has_hosts = node.has(HOSTS_DIR) && (node.has(CONFIG) || node.kubelet_runtime().is_none());
    if !serves_kubelet && !may_serve_one && !has_hosts {
        return Ok(None);
    }
    let config = if node.has(CONFIG) { Config::read(node, Path::new(CONFIG))? } else { Config::default() };
    if config.disables_cri() {
        let detail =
            format!("{} disables the CRI plugin, which the kubelet pulls with", node.path(CONFIG).display());
        let advice = "take it out of disabled_plugins, and restart containerd";
        return Ok(serves_kubelet.then(|| vec![Check::failed("settings", detail, advice)]));
    }
    let oldest = program.and_then(|program| Release::of_program(&node.path(program))).unwrap_or(Release::V1);
    let mut checks = examine(node, Runtime { oldest, ..Runtime::named("containerd") }, &config, HOSTS_DIR)?;
    checks.extend(
        config
            .files()
            .find_map(|file| node.awaits_restart(file, "/run/containerd/containerd.sock", "containerd")),
    );
    Ok(Some(checks))
}

/// The containerd that `distribution` runs, with the `config.toml` that it wrote beside `hosts_dir`.
pub fn embedded(node: &mut Node, distribution: &'static str, hosts_dir: &str) -> Result<Vec<Check>> {
    let (runtime, file) = (Runtime::named(distribution), Path::new(hosts_dir).with_file_name("config.toml"));
    if !node.path(&file).exists() {
        return hosts_dir::examine(node, runtime, hosts_dir);
    }
    let config = Config::read(node, &file)?;
    examine(node, runtime, &config, hosts_dir)
}

fn examine(node: &mut Node, mut runtime: Runtime, config: &Config, usual_dir: &str) -> Result<Vec<Check>> {
    runtime.oldest = runtime.oldest.max(config.oldest_release());
    let path = config.files().next().map_or_else(|| node.path(CONFIG), Path::to_owned);
    let (file, registry) = (path.display(), config.registry(runtime.oldest));
    let conflict = |other| {
        let advice = format!("containerd refuses that: remove {other}");
        Ok(vec![Check::failed("settings", format!("{file} sets both config_path and {other}"), advice)])
    };
    let logins = registry.get("configs").and_then(Value::as_table).into_iter().flat_map(Table::values);
    let has_inline_tls = logins.filter_map(|host| host.get("tls")).next().is_some();
    let is_new = runtime.oldest > Release::V1;

    let (warning, directories) = match (config_path(&registry), config_file::inline_mirrors(&registry)) {
        (Some(_), Some(_)) => return conflict("registry.mirrors"),
        (Some(_), None) if has_inline_tls && !is_new => {
            return conflict("the tls tables under registry.configs");
        }
        (None, Some(mirrors)) => {
            let route = |(registry, mirror): (&String, &Value)| {
                let mirrors: Vec<_> = texts(mirror.get("endpoint")).filter_map(inline_mirror).collect();
                node.route(runtime.name, registry, &mirrors, &path)
            };
            return Ok(mirrors.iter().map(route).collect());
        }
        (Some(directories), None) if directories.contains(':') => {
            let verdict = if is_new && !config.pulls_locally() { Verdict::Failed } else { Verdict::Warning };
            let advice = verdict("name a single directory, and restart containerd".into());
            (Some(Check::new("config_path", format!("{file} {LIST_WARNING}"), advice)), directories)
        }
        (Some(directory), None) => (None, directory),
        (None, None) => {
            let detail = match config.missed_by(runtime.oldest) {
                Some(why) => why,
                None if config.files().next().is_none() => {
                    format!("there is no {file}, so no hosts.toml is read")
                }
                None => format!(
                    "{file} sets no config_path in the table for its version, so no hosts.toml is read"
                ),
            };
            let place = if runtime.is_fork {
                "in the template of that file"
            } else {
                "as `pullgate setup containerd` shows"
            };
            // The default of 2.2 is a list, which works only without the transfer service.
            let may_work = runtime.oldest >= Release::V2_2 && config.pulls_locally();
            let check =
                Check::failed("config_path", detail, format!("set config_path = \"{usual_dir}\" {place}"));
            if may_work { (None, DEFAULT_CONFIG_PATH) } else { (Some(check), usual_dir) }
        }
    };
    Ok(warning.into_iter().chain(hosts_dir::examine(node, runtime, directories)?).collect())
}

/// Here any path replaces `/v2`, and loopback is plain HTTP unless a scheme is written.
fn inline_mirror(url: &str) -> Option<Mirror> {
    let mut mirror = Mirror::parse(url)?;
    mirror.https &= url.contains("://") || !mirror.host.is_loopback();
    if mirror.path.is_empty() && !url.ends_with('/') {
        mirror.path = API_ROOT.into();
    }
    Some(mirror)
}
