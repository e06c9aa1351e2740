//! Docker, Podman and BuildKit, none of which can mirror every registry with one entry.

use anyhow::{Result, ensure};
use serde_json::json;

use super::plan::Plan;
use super::request::Request;

const WELL_KNOWN: [&str; 7] =
    ["docker.io", "gcr.io", "ghcr.io", "mcr.microsoft.com", "public.ecr.aws", "quay.io", "registry.k8s.io"];

pub fn docker(request: &Request) -> Result<Plan> {
    let host = &request.address.host;
    let by_name = format!("pull from others by name, as in {host}/quay.io/coreos/etcd");
    ensure!(request.fallback, "Docker cannot be kept from falling back to Docker Hub: drop --no-fallback");
    ensure!(
        request.mirrors.iter().all(|registry| registry == "docker.io"),
        "Docker mirrors only docker.io: {by_name}"
    );

    let mut plan = Plan::default();
    plan.trust(request, &format!("/etc/docker/certs.d/{host}/ca.crt"));
    let mut settings = json!({ "registry-mirrors": [request.address.to_string()] });
    if !request.address.https {
        settings["insecure-registries"] = json!([host.to_string()]);
    }
    plan.file("Merge this into the daemon's settings", "/etc/docker/daemon.json", format!("{settings:#}\n"));
    plan.command("Restart Docker", "systemctl restart docker");
    plan.note(format!("Docker mirrors only Docker Hub: {by_name}."));
    Ok(plan)
}

pub fn podman(request: &Request) -> Result<Plan> {
    let host = &request.address.host;
    let insecure = if request.address.https { "" } else { "insecure = true\n" };
    let mut conf = format!("[[registry]]\nlocation = \"{host}\"\n{insecure}");
    for registry in request.mirrors_or(&WELL_KNOWN) {
        // Podman sends no `ns`, so the registry travels in the repository name.
        ensure!(
            !registry.contains(':'),
            "Podman cannot mirror {registry}: a repository name cannot hold a port"
        );
        let through_pullgate = format!("location = \"{host}/{registry}\"\n{insecure}");
        conf += &if request.fallback {
            format!("\n[[registry]]\nlocation = \"{registry}\"\n[[registry.mirror]]\n{through_pullgate}")
        } else {
            format!("\n[[registry]]\nprefix = \"{registry}\"\n{through_pullgate}")
        };
    }

    let mut plan = Plan::default();
    plan.trust(request, &format!("/etc/containers/certs.d/{host}/ca.crt"));
    plan.file(
        "Send pulls to pullgate; CRI-O, Buildah and Skopeo read this too",
        "/etc/containers/registries.conf.d/50-pullgate.conf",
        conf,
    );
    note_list(&mut plan, request);
    plan.offer_no_fallback(request);
    Ok(plan)
}

pub fn buildkit(request: &Request) -> Result<Plan> {
    const CA_PATH: &str = "/etc/buildkit/pullgate-ca.crt";
    const CONFIG_PATH: &str = "/etc/buildkit/buildkitd.toml";
    ensure!(request.fallback, "BuildKit cannot be kept from falling back to a registry: drop --no-fallback");

    let host = &request.address.host;
    let mut config = format!("[registry.\"{host}\"]\n  http = {}\n", !request.address.https);
    if request.ca.is_some() {
        config += &format!("  ca = [\"{CA_PATH}\"]\n");
    }
    for registry in request.mirrors_or(&WELL_KNOWN) {
        config += &format!("\n[registry.\"{registry}\"]\n  mirrors = [\"{host}\"]\n");
    }

    let mut plan = Plan::default();
    plan.trust(request, CA_PATH);
    plan.file("Merge this into BuildKit's settings", CONFIG_PATH, config);
    plan.command(
        "Restart buildkitd, or create a builder that reads the file",
        format!("docker buildx create --use --driver docker-container --config {CONFIG_PATH}"),
    );
    note_list(&mut plan, request);
    plan.warn_of_loopback(request, "builder container");
    Ok(plan)
}

fn note_list(plan: &mut Plan, request: &Request) {
    if request.mirrors.is_empty() {
        plan.note("Each registry needs an entry. Choose the list with --mirror.");
    }
}
