//! Whether this machine's container runtimes are configured to pull through pullgate.

pub mod containerd;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use toml::{Table, Value};

use crate::config::{Endpoint, read_text};
use crate::diagnosis::Check;
use crate::oci::Host;

pub struct Node {
    /// Where the node's `/` is found.
    root: PathBuf,
    /// The ways in which a runtime may name pullgate.
    addresses: Vec<Host>,
    /// The base URLs of pullgate that runtimes were found to use.
    pub in_use: BTreeSet<String>,
}

impl Node {
    pub fn new(root: PathBuf, addresses: Vec<Host>) -> Self {
        Self { root, addresses, in_use: BTreeSet::new() }
    }

    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    pub fn has(&self, path: &str) -> bool {
        self.path(path).exists()
    }

    pub fn is_pullgate(&self, endpoint: &Endpoint) -> bool {
        let host = endpoint.host();
        let port = host.port().unwrap_or(if endpoint.as_str().starts_with("https:") { 443 } else { 80 });
        self.addresses.iter().any(|address| {
            let is_same = address.name() == host.name() || (address.is_loopback() && host.is_loopback());
            is_same && address.port().is_none_or(|own| own == port)
        })
    }

    /// Judges the endpoints that `file` has a runtime try for `registry`, in their order.
    pub fn route(&mut self, runtime: &str, registry: &str, endpoints: &[Endpoint], file: &Path) -> Check {
        let (file, advice) = (file.display(), self.setup_advice(runtime));
        let Some(index) = endpoints.iter().position(|endpoint| self.is_pullgate(endpoint)) else {
            let place = endpoints.first().map_or("the registry itself".into(), Endpoint::to_string);
            return Check::warning(registry, format!("goes past pullgate, to {place} ({file})"), advice);
        };
        let (scheme, _) = endpoints[index].as_str().split_once(':').unwrap_or_default();
        let base = format!("{scheme}://{}", endpoints[index].host());
        self.in_use.insert(base.clone());
        match index {
            0 => Check::ok(registry, format!("goes through {base} ({file})")),
            _ => {
                let detail = format!("reaches pullgate only when {} fails ({file})", endpoints[0]);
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
    let text = read_text(path)?;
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
