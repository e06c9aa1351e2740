//! containerd's `hosts.toml` files, which kind uses too.

use super::address::Address;
use super::plan::Plan;
use super::request::SetupRequest;
use crate::node::containerd::{HOSTS_DIR, HOSTS_FILE, REGISTRY_TABLE_V2, REGISTRY_TABLE_V3};

pub const CA_NAME: &str = "pullgate-ca.crt";
const CONFIG: &str = "/etc/containerd/config.toml";

pub fn plan(request: &SetupRequest) -> Plan {
    let mut plan = Plan::default();
    add_hosts_files(&mut plan, request, &request.address, HOSTS_DIR);
    // Without a version, containerd before 2.3 would ignore this table.
    plan.file(
        "If there is no such file, create it",
        CONFIG,
        format!("version = 2\n{}", config_path(REGISTRY_TABLE_V2)),
    );
    for (version, table) in [("2", REGISTRY_TABLE_V2), ("3 or more", REGISTRY_TABLE_V3)] {
        plan.file(
            &format!(
                "If the file says version = {version}: merge this in, and remove any inline registry.mirrors"
            ),
            CONFIG,
            config_path(table),
        );
    }
    plan.command("Restart containerd, if config.toml changed", "systemctl restart containerd");
    plan.note(
        "A config.toml with no version line needs version = 2 at its top, and the long names of plugins.",
    );
    plan.note(format!("ctr reads these files only when given --hosts-dir {HOSTS_DIR}."));
    plan.offer_no_fallback(request);
    plan.warn_of_loopback(request, "node");
    plan
}

pub fn config_path(table: &str) -> String {
    format!("[plugins.\"{table}\".registry]\n  config_path = \"{HOSTS_DIR}\"\n")
}

/// Adds the files that make a node dial `endpoint`. They go under `directory`, which the node sees as
/// [`HOSTS_DIR`].
pub fn add_hosts_files(plan: &mut Plan, request: &SetupRequest, endpoint: &Address, directory: &str) {
    plan.trust(request, &format!("{directory}/{CA_NAME}"));
    for NewHostsFile { purpose, registry, content } in hosts_files(request, endpoint, HOSTS_DIR) {
        plan.file(&purpose, format!("{directory}/{registry}/{HOSTS_FILE}"), content);
    }
}

pub struct NewHostsFile {
    purpose: String,
    /// The name of its directory.
    pub registry: String,
    pub content: String,
}

/// The files that make a node dial `endpoint`, if it finds them and the request's CA in `hosts_dir`.
pub fn hosts_files(request: &SetupRequest, endpoint: &Address, hosts_dir: &str) -> Vec<NewHostsFile> {
    let ca = request.ca.as_ref().map(|_| format!("ca = \"{hosts_dir}/{CA_NAME}\"\n")).unwrap_or_default();
    let connection = ca + &request.identity.hosts_toml();
    // `server` replaces the registry itself as the last resort. containerd 1.6 discards a file that has
    // no `host` table, so the endpoint is named there as well. An empty `server` is the registry itself, which
    // the containerd of k3s and RKE2 leaves out if the key is missing.
    let hosts_toml = |settings: &str, fallback: bool| {
        let server = if fallback {
            "server = \"\"\n\n".into()
        } else {
            format!("server = \"{endpoint}\"\n{settings}\n")
        };
        format!("{server}[host.\"{endpoint}\"]\n{settings}")
    };

    let pull_only = format!("capabilities = [\"pull\", \"resolve\"]\n{connection}");
    let mut mirror = hosts_toml(&pull_only, request.fallback);
    if let Some(standby) = &request.standby {
        // An address that has lost its route answers nothing, and containerd would wait 30 s for it.
        mirror += &format!("\n[host.\"{standby}\"]\n{pull_only}dial_timeout = \"2s\"\n");
    }
    let mirror_file = |registry: &str| {
        let subject = if request.mirrors.is_empty() {
            "every registry without a directory of its own"
        } else {
            registry
        };
        NewHostsFile {
            purpose: format!("Mirror {subject}"),
            registry: registry.into(),
            content: mirror.clone(),
        }
    };
    let own_file = NewHostsFile {
        purpose: "Reach the images pushed to pullgate".into(),
        registry: request.address.host.to_string(),
        content: hosts_toml(&connection, false),
    };
    request.mirrors_or(&["_default"]).into_iter().map(mirror_file).chain([own_file]).collect()
}
