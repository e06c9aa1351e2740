//! containerd's `hosts.toml` files, which kind uses too.

use super::plan::Plan;
use super::request::{Address, Request};

pub const HOSTS_DIR: &str = "/etc/containerd/certs.d";

/// The table of `config_path` in version 2 of `config.toml`, which containerd 2 reads as well.
pub const REGISTRY_TABLE_V2: &str = "io.containerd.grpc.v1.cri";
pub const REGISTRY_TABLE_V3: &str = "io.containerd.cri.v1.images";

const CA_NAME: &str = "pullgate-ca.crt";

pub fn plan(request: &Request) -> Plan {
    let mut plan = Plan::default();
    add_hosts_files(&mut plan, request, &request.address, HOSTS_DIR);
    for (version, table) in [(2, REGISTRY_TABLE_V2), (3, REGISTRY_TABLE_V3)] {
        plan.file(
            &format!(
                "If the file says version = {version}: merge this in, and remove any inline registry.mirrors"
            ),
            "/etc/containerd/config.toml",
            config_path(table),
        );
    }
    plan.command("Restart containerd, if config.toml changed", "systemctl restart containerd");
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
pub fn add_hosts_files(plan: &mut Plan, request: &Request, endpoint: &Address, directory: &str) {
    plan.trust(request, &format!("{directory}/{CA_NAME}"));
    let ca = request.ca.as_ref().map(|_| format!("ca = \"{HOSTS_DIR}/{CA_NAME}\"\n")).unwrap_or_default();
    // `server` replaces the registry itself as the last resort. containerd 1.6 discards a file that has
    // no `host` table, so the endpoint is named there as well.
    let hosts_toml = |settings: &str, fallback: bool| {
        let server = if fallback { String::new() } else { format!("server = \"{endpoint}\"\n{settings}\n") };
        format!("{server}[host.\"{endpoint}\"]\n{settings}")
    };

    let mirror = hosts_toml(&format!("capabilities = [\"pull\", \"resolve\"]\n{ca}"), request.fallback);
    for registry in request.mirrors_or(&["_default"]) {
        let subject = if request.mirrors.is_empty() {
            "every registry without a directory of its own"
        } else {
            registry
        };
        plan.file(&format!("Mirror {subject}"), format!("{directory}/{registry}/hosts.toml"), &mirror);
    }
    plan.file(
        "Reach the images pushed to pullgate",
        format!("{directory}/{}/hosts.toml", request.address.host),
        hosts_toml(&ca, false),
    );
}
