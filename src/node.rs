//! Reads and writes the settings of a node's container runtimes.

pub mod cache_dir;
pub mod containerd;
pub mod engines;
mod mirror;
pub mod rancher;
pub mod setup;
pub mod standby;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use toml::{Table, Value};

pub use self::mirror::{API_ROOT, Mirror};
use crate::config::read_text;
use crate::oci::Host;
use crate::telemetry::diagnosis::Check;

/// How the detail of a check starts when pullgate is none of a registry's mirrors.
const GOES_PAST: &str = "goes past pullgate";

/// The runtime that a node's kubelet pulls with.
#[derive(Clone, Copy, PartialEq)]
pub enum KubeletRuntime {
    /// The containerd inside k3s or RKE2.
    Embedded,
    Containerd,
    Crio,
    Docker,
}

pub struct Node {
    /// Where the node's `/` is found.
    root: PathBuf,
    /// The ways in which a runtime may name pullgate.
    addresses: Vec<Host>,
    /// The base URLs of pullgate that runtimes were found to use, each with the lists of CA files that they
    /// verify it by.
    pub in_use: BTreeMap<String, BTreeSet<Vec<PathBuf>>>,
    /// The standby addresses that `setup --apply` wrote, by base URL.
    pub standbys: BTreeMap<String, Mirror>,
}

impl Node {
    pub fn new(root: PathBuf, addresses: Vec<Host>) -> Self {
        Self { root, addresses, in_use: BTreeMap::new(), standbys: BTreeMap::new() }
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    /// `None` without a kubelet. containerd is the kubelet's default.
    pub fn kubelet_runtime(&self) -> Option<KubeletRuntime> {
        let installed = ["k3s", "rke2"].map(|name| rancher::Distribution::find(self, name));
        if installed.iter().flatten().any(|it| it.external_runtime.is_none()) {
            return Some(KubeletRuntime::Embedded);
        }
        let mut settings: String =
            installed.into_iter().flatten().flat_map(|it| it.external_runtime).collect();
        if settings.is_empty() && !self.has("/var/lib/kubelet") && !self.has("/etc/kubernetes/kubelet.conf") {
            return None;
        }
        for file in ["kubeadm-flags.env", "config.yaml", "instance-config.yaml"] {
            settings += &read_text(&self.path("/var/lib/kubelet").join(file)).unwrap_or_default();
        }
        Some(match () {
            () if settings.contains("containerd.sock") => KubeletRuntime::Containerd,
            () if settings.contains("cri-dockerd") || self.has("/run/cri-dockerd.sock") => {
                KubeletRuntime::Docker
            }
            () if self.has("/etc/crio") => KubeletRuntime::Crio,
            () => KubeletRuntime::Containerd,
        })
    }

    pub fn is_pullgate(&self, mirror: &Mirror) -> bool {
        let host = &mirror.host;
        self.addresses.iter().any(|address| {
            let is_same = address.name() == host.name() || (address.is_loopback() && host.is_loopback());
            is_same && address.port().is_none_or(|own| own == mirror.port())
        })
    }

    /// Whether `registry` is pullgate itself, as in the names of pushed images.
    pub fn is_own_name(&self, registry: &str) -> bool {
        Mirror::parse(registry).is_some_and(|mirror| self.is_pullgate(&mirror))
    }

    /// Judges the mirrors that `file` has a runtime try for `registry`, in their order.
    pub fn route(&mut self, runtime: &str, registry: &str, mirrors: &[Mirror], file: &Path) -> Check {
        let (file, advice) = (file.display(), self.setup_advice(runtime));
        let Some(index) = mirrors.iter().position(|mirror| self.is_pullgate(mirror)) else {
            let place = mirrors.first().map_or("the registry itself".into(), Mirror::to_string);
            return Check::warning(registry, format!("{GOES_PAST}, to {place} ({file})"), advice);
        };
        let (ours, base) = (&mirrors[index], mirrors[index].base());
        self.in_use.entry(base.clone()).or_default().extend(ours.authorities.clone().filter(|_| ours.https));
        let advice = format!("write the mirror as {base}, with no path and no override_path");
        match ours.path.strip_prefix("/v2/") {
            _ if ours.path == API_ROOT => {}
            Some(prefix) if prefix == registry => {}
            // A rewrite on pullgate may expect it.
            Some(prefix) if !ours.path.ends_with(API_ROOT) => {
                let detail = format!("reaches pullgate with {prefix}/ in front of every name ({file})");
                return Check::warning(registry, detail, advice);
            }
            _ => {
                let detail = format!("asks for {ours}/NAME, where pullgate answers 404 ({file})");
                return Check::failed(registry, detail, advice);
            }
        }
        match index {
            0 => Check::ok(registry, format!("goes through {base} ({file})")),
            _ => {
                let detail = format!("reaches pullgate only when {} fails ({file})", mirrors[0]);
                Check::warning(registry, detail, "list pullgate first")
            }
        }
    }

    pub fn setup_advice(&self, runtime: &str) -> String {
        let address = self.addresses.first().map(Host::as_str).unwrap_or_default();
        format!(
            "see `pullgate setup {runtime} --address {address}`; if pullgate is elsewhere, pass --address"
        )
    }

    /// A complaint, if `file` is newer than what the daemon made when it started.
    pub fn awaits_restart(&self, file: &Path, made_at_start: &str, unit: &str) -> Option<Check> {
        let modified = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
        (modified(file)? > modified(&self.path(made_at_start))?).then(|| {
            let detail = format!("{} has changed since {unit} started", file.display());
            Check::warning("restart", detail, format!("systemctl restart {unit}"))
        })
    }
}

pub fn unreadable(error: anyhow::Error) -> Check {
    Check::failed("settings", error, "correct the file, or run doctor as a user who may read it")
}

pub fn read_toml(path: &Path) -> Result<Table> {
    parse_toml(&read_text(path)?, path)
}

fn parse_toml(text: &str, path: &Path) -> Result<Table> {
    // The library's own message quotes the line, which may hold a password.
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().unwrap_or_default().start).unwrap_or_default();
        anyhow!("{}:{}: {}", path.display(), 1 + before.matches('\n').count(), error.message())
    })
}

/// What is in a directory, by name. One that is missing holds nothing.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| anyhow!("cannot read {}: {error}", directory.display()))?,
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

pub fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

pub fn texts(list: Option<&Value>) -> impl Iterator<Item = &str> {
    items(list).iter().filter_map(Value::as_str)
}
