//! k3d and kind, whose nodes are containers. Under a name that ends in `.localhost`, pullgate runs as one more
//! container on their network, and the name works on the host too. Any other address is a pullgate elsewhere.

use super::address::{Address, DEFAULT_PORT};
use super::containerd;
use super::k3s::{self, NO_FALLBACK_OPTION};
use super::plan::{Plan, indent};
use super::request::SetupRequest;
use crate::node::containerd::{HOSTS_DIR, REGISTRY_TABLE_V2};

const IMAGE: &str = "pullgate:latest";
const VOLUME: &str = "pullgate-data:/var/lib/registry";

/// The ports that the image listens on unasked.
const IMAGE_PORTS: [u16; 2] = [DEFAULT_PORT, 5001];

/// The pullgate container beside the nodes.
struct Container<'a> {
    name: &'a str,
    host_port: u16,
}

impl<'a> Container<'a> {
    fn wanted_by(request: &'a SetupRequest) -> Option<Self> {
        let Address { https, host } = &request.address;
        let host_port = host.port().unwrap_or(if *https { 443 } else { 80 });
        request.address.is_under_localhost().then(|| Self { name: host.name(), host_port })
    }

    /// Whether pods, which dial the host's port number, need the container to listen on one more.
    fn needs_extra_port(&self) -> bool {
        !IMAGE_PORTS.contains(&self.host_port)
    }
}

/// Starts the plan, and returns the address that nodes dial.
fn begin(request: &SetupRequest) -> (Plan, Address) {
    let mut plan = Plan::default();
    plan.offer_no_fallback(request);
    if !request.address.is_under_localhost() {
        plan.warn_of_loopback(request, "node");
        return (plan, request.address.clone());
    }
    plan.note(format!("The image {IMAGE} comes from: docker build -f deploy/Dockerfile -t {IMAGE} ."));
    plan.note(format!(
        "Push to {}/NAME and use the same reference in the cluster. If the host cannot resolve {1}, \
         add \"127.0.0.1 {1}\" to /etc/hosts.",
        request.address.host,
        request.address.host.name(),
    ));
    (plan, request.address.with_port(DEFAULT_PORT))
}

pub fn k3d(request: &SetupRequest) -> Plan {
    const CA_ON_NODE: &str = "/etc/rancher/k3s/pullgate-ca.crt";
    const NODES: &str = "nodeFilters: [\"server:*\", \"agent:*\"]";
    let (mut plan, endpoint) = begin(request);
    plan.trust(request, "pullgate-ca.crt");

    let mut config = String::from("apiVersion: k3d.io/v1alpha5\nkind: Simple\nregistries:\n");
    if let Some(container @ Container { name, host_port }) = Container::wanted_by(request) {
        let mut create = format!(
            "name: {name}\nhost: 127.0.0.1\nhostPort: \"{host_port}\"\nimage: {IMAGE}\nvolumes:\n  - {VOLUME}\n"
        );
        if container.needs_extra_port() {
            create += "enforcePortMatch: true\n";
            plan.note("enforcePortMatch needs k3d 5.9. Ports 5000 and 5001 work without it.");
        }
        config += &format!("  create:\n{}", indent(&create, 2));
    }
    config += &format!("  config: |\n{}", indent(&k3s::registries_yaml(request, &endpoint, CA_ON_NODE), 2));
    if request.ca.is_some() {
        config += &format!("volumes:\n  - volume: ${{PWD}}/pullgate-ca.crt:{CA_ON_NODE}\n    {NODES}\n");
    }
    if !request.fallback {
        config += &format!(
            "options:\n  k3s:\n    extraArgs:\n      - arg: --{NO_FALLBACK_OPTION}\n        {NODES}\n"
        );
    }
    plan.file("Describe the cluster", "k3d.yaml", config);
    plan.command("Create it", "k3d cluster create --config k3d.yaml");
    plan
}

pub fn kind(request: &SetupRequest) -> Plan {
    let (mut plan, endpoint) = begin(request);
    containerd::add_hosts_files(&mut plan, request, &endpoint, "kind-hosts");
    plan.file(
        "Describe the cluster; every node needs the mount",
        "kind.yaml",
        format!(
            "apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
containerdConfigPatches:
  - |
{}nodes:
  - role: control-plane
    extraMounts:
      - hostPath: ./kind-hosts
        containerPath: {HOSTS_DIR}
",
            indent(&containerd::config_path(REGISTRY_TABLE_V2), 2)
        ),
    );
    plan.command("Create it", "kind create cluster --config kind.yaml");
    if let Some(container @ Container { name, host_port }) = Container::wanted_by(request) {
        let extra_port = if container.needs_extra_port() {
            format!(" --env REGISTRY_HTTP_ADDR=:{host_port}")
        } else {
            String::new()
        };
        plan.command(
            "Start pullgate on the cluster's network",
            format!(
                "docker run --detach --name {name} --network kind --restart unless-stopped \
                 --publish 127.0.0.1:{host_port}:{DEFAULT_PORT} --volume {VOLUME}{extra_port} {IMAGE}"
            ),
        );
    }
    plan
}
