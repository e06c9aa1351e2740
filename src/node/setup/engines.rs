//! Docker, Podman, CRI-O, OpenShift and BuildKit, none of which can mirror every registry with one entry.

use anyhow::{Result, ensure};
use serde_json::json;

use super::plan::Plan;
use super::request::SetupRequest;

const WELL_KNOWN: [&str; 7] =
    ["docker.io", "gcr.io", "ghcr.io", "mcr.microsoft.com", "public.ecr.aws", "quay.io", "registry.k8s.io"];

pub fn docker(request: &SetupRequest) -> Result<Plan> {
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

pub fn podman(request: &SetupRequest) -> Result<Plan> {
    let host = &request.address.host;
    let insecure = if request.address.https { "" } else { "insecure = true\n" };
    let mut conf = format!("[[registry]]\nlocation = \"{host}\"\n{insecure}");
    for registry in named_in_paths(request)? {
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

pub fn crio(request: &SetupRequest) -> Result<Plan> {
    let mut plan = podman(request)?;
    plan.command("On each node, have CRI-O read it", "systemctl reload crio");
    plan.warn_of_loopback(request, "node");
    Ok(plan)
}

pub fn openshift(request: &SetupRequest) -> Result<Plan> {
    const CA_FILE: &str = "pullgate-ca.crt";
    const MERGE: &str = "merge this into image.config.openshift.io/cluster";
    let host = &request.address.host;
    let mut plan = Plan::default();
    plan.trust(request, CA_FILE);
    if request.ca.is_some() {
        // A key of a ConfigMap cannot hold a colon.
        let key = host.as_str().replace(':', "..");
        plan.command(
            "Store the CA; if the cluster has an additionalTrustedCA already, add the key to that instead",
            format!("oc create configmap pullgate-ca -n openshift-config --from-file={key}={CA_FILE}"),
        );
        let spec = "spec:\n  additionalTrustedCA:\n    name: pullgate-ca\n";
        plan.snippet(&format!("Trust it: {MERGE}"), spec.into());
    } else if !request.address.https {
        let spec = format!("spec:\n  registrySources:\n    insecureRegistries:\n      - \"{host}\"\n");
        plan.snippet(&format!("Allow plain HTTP: {MERGE}"), spec);
    }

    let policy = if request.fallback { "AllowContactingSource" } else { "NeverContactSource" };
    let entry = |registry| {
        format!(
            "    - source: {registry}\n      mirrors: [\"{host}/{registry}\"]\n      mirrorSourcePolicy: {policy}\n"
        )
    };
    let entries: String = named_in_paths(request)?.into_iter().map(entry).collect();
    let mirror_set = |by| {
        format!(
            "apiVersion: config.openshift.io/v1\nkind: Image{by}MirrorSet\nmetadata:\n  name: pullgate\n\
             spec:\n  image{by}Mirrors:\n{entries}"
        )
    };
    let sets = ["Digest", "Tag"].map(mirror_set).join("---\n");
    plan.file("Send pulls by digest and by tag to pullgate", "pullgate-mirrors.yaml", sets);
    plan.command(
        "Apply it; the Machine Config Operator updates the nodes",
        "oc apply -f pullgate-mirrors.yaml",
    );
    note_list(&mut plan, request);
    plan.offer_no_fallback(request);
    plan.warn_of_loopback(request, "node");
    Ok(plan)
}

/// Podman and CRI-O send no `ns`, so the registry travels in the repository name.
fn named_in_paths(request: &SetupRequest) -> Result<Vec<&str>> {
    let registries = request.mirrors_or(&WELL_KNOWN);
    for registry in &registries {
        ensure!(
            !registry.contains(':'),
            "Podman and CRI-O cannot mirror {registry}: a repository name cannot hold a port"
        );
    }
    Ok(registries)
}

pub fn buildkit(request: &SetupRequest) -> Result<Plan> {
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
    plan.note(format!(
        "Beware: until the first push, --cache-from {host}/myteam/cache reads Docker Hub's myteam/cache, which anyone may \
         own. Start pullgate with --local 'myteam/*' for the names of your build caches."
    ));
    plan.warn_of_loopback(request, "builder container");
    Ok(plan)
}

fn note_list(plan: &mut Plan, request: &SetupRequest) {
    if request.mirrors.is_empty() {
        plan.note("Each registry needs an entry. Choose the list with --mirror.");
    }
}
