//! The `registries.yaml` of k3s and RKE2 nodes, which k3d and Rancher embed.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::address::Address;
use super::plan::{Plan, indent};
use super::request::SetupRequest;

pub const NO_FALLBACK_OPTION: &str = "disable-default-registry-endpoint";

const SEND_PULLS: &str = "On every node, send pulls to pullgate";

pub fn k3s(request: &SetupRequest) -> Plan {
    let mut plan = Plan::default();
    add_node_steps(&mut plan, request, "k3s", SEND_PULLS);
    add_advice(&mut plan, request);
    plan
}

pub fn rke2(request: &SetupRequest) -> Plan {
    let mut plan = Plan::default();
    let registries = add_node_steps(&mut plan, request, "rke2", SEND_PULLS);
    plan.file(
        "Under Rancher: its agent pulls the RKE2 installer by itself, and reads this file",
        "/etc/rancher/agent/registries.yaml",
        registries,
    );
    plan.snippet(
        "Under Rancher: merge this into the cluster (clusters.provisioning.cattle.io), \
         from which Rancher overwrites both registries.yaml files",
        rancher_spec(request),
    );
    plan.note(
        "Provisioning needs a pullgate outside the cluster: a node pulls the installer, the RKE2 runtime \
         and the system images before any pod can run.",
    );
    add_advice(&mut plan, request);
    plan
}

/// Adds the steps that make `distribution` itself send the request's mirrors to pullgate.
pub fn add_remedy(plan: &mut Plan, request: &SetupRequest, distribution: &str) {
    let purpose = "Give pullgate the nodes' present file, with its rewrites and passwords. Then, on every node, \
                   put these entries in place of those for the same registries";
    add_node_steps(plan, request, distribution, purpose);
    plan.snippet(
        "Under Rancher, which overwrites that file: make the change in the cluster instead",
        rancher_spec(request),
    );
    plan.note(format!(
        "These entries are {distribution}'s, so --undo leaves them. A registry that is dropped from both mirrors \
         and configs needs none, once --apply has run again."
    ));
    if request.identity.header.is_some() {
        plan.warnings.push(format!(
            "{distribution}'s registries.yaml cannot carry --node-login, so these registries need --client-cert"
        ));
    }
    let host = &request.address.host;
    if host.ip().is_some() && !host.is_loopback() {
        plan.warnings.push(format!(
            "if {host} is this node's own address, as with node.expose, the printed entries are for this node \
             alone: give each node its own. Rancher's spec is one for all, so it needs an address that all share."
        ));
    }
    if !request.fallback {
        plan.warnings.push(format!(
            "with {NO_FALLBACK_OPTION} and only pullgates inside the cluster, a node cannot pull from these \
             registries while none runs: not to start the cluster, and not after an uninstall. Keep the system's \
             images and pullgate's loaded on every node, and revert these steps before you uninstall."
        ));
    }
}

/// Returns the text of the node's `registries.yaml`.
fn add_node_steps(plan: &mut Plan, request: &SetupRequest, distribution: &str, purpose: &str) -> String {
    let directory = format!("/etc/rancher/{distribution}");
    let ca_path = format!("{directory}/pullgate-ca.crt");
    plan.trust(request, &ca_path);
    let registries = registries_yaml(request, &request.address, &ca_path);
    plan.file(purpose, format!("{directory}/registries.yaml"), &registries);
    if !request.fallback {
        plan.file(
            "On every node, switch off containerd's fallback",
            format!("{directory}/config.yaml.d/50-pullgate.yaml"),
            format!("{NO_FALLBACK_OPTION}: true\n"),
        );
    }
    let (name, unit) = if distribution == "k3s" { ("k3s", "k3s") } else { ("RKE2", "rke2-server") };
    plan.command(
        &format!("Restart {name} on each node (the unit is {distribution}-agent on agents)"),
        format!("systemctl restart {unit}"),
    );
    registries
}

fn add_advice(plan: &mut Plan, request: &SetupRequest) {
    plan.note(
        "Keep rewrites and upstream passwords on pullgate alone: give the nodes' present registries.yaml \
         to pullgate serve --registries. A rewrite left on a node would be applied twice.",
    );
    plan.offer_no_fallback(request);
    plan.warn_of_loopback(request, "node");
}

/// A file that makes a node dial `endpoint`, and find the request's CA at `ca_path`.
pub fn registries_yaml(request: &SetupRequest, endpoint: &Address, ca_path: &str) -> String {
    let mut yaml = mirrors(request, endpoint);
    let mut tls: Vec<_> = request.ca.iter().map(|_| format!("ca_file: {ca_path}")).collect();
    if let Some((cert, key)) = &request.identity.certificate {
        tls.extend([format!("cert_file: \"{cert}\""), format!("key_file: \"{key}\"")]);
    }
    if !tls.is_empty() {
        yaml += &configs(request, endpoint, &format!("tls:\n  {}", tls.join("\n  ")));
    }
    yaml
}

fn mirrors(request: &SetupRequest, endpoint: &Address) -> String {
    let own_name = request.address.host.to_string();
    let mut registries = request.mirrors_or(&["*"]);
    // Without the wildcard, pushed images need an entry to be pulled over plain HTTP.
    registries.extend((!request.mirrors.is_empty()).then_some(own_name.as_str()));
    let endpoints: String = request.endpoints(endpoint).map(|it| format!("      - \"{it}\"\n")).collect();
    let entry = |registry| format!("  \"{registry}\":\n    endpoint:\n{endpoints}");
    format!("mirrors:\n{}", registries.into_iter().map(entry).collect::<String>())
}

fn configs(request: &SetupRequest, endpoint: &Address, settings: &str) -> String {
    let entry = |endpoint: &Address| format!("  \"{}\":\n{}", endpoint.host, indent(settings, 2));
    format!("configs:\n{}", request.endpoints(endpoint).map(entry).collect::<String>())
}

fn rancher_spec(request: &SetupRequest) -> String {
    let mut registries = mirrors(request, &request.address);
    let mut settings: Vec<_> =
        request.ca.iter().map(|pem| format!("caBundle: {}", STANDARD.encode(pem))).collect();
    if request.identity.certificate.is_some() {
        settings.push(
            "tlsSecretName: pullgate-client  # Create it, of type kubernetes.io/tls, beside the cluster"
                .into(),
        );
    }
    if !settings.is_empty() {
        registries += &configs(request, &request.address, &settings.join("\n"));
    }
    let mut spec = format!("spec:\n  rkeConfig:\n    registries:\n{}", indent(&registries, 3));
    if !request.fallback {
        spec += &format!("    machineGlobalConfig:\n      {NO_FALLBACK_OPTION}: true\n");
    }
    spec
}
