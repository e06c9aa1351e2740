//! The plain manifests in `deploy/kubernetes`.

use std::fs;

use testkit::disk::snapshot;
use testkit::real::{Run, Sandbox};
use testkit::wait_until;

use crate::support::{
    CACHE_DIR, DirectRegistry, GREETING, PEER_SECRET, PROJECT, Upstream, rollout_status, run_pod,
    start_cluster, template,
};

const UPDATE: &str = "UPDATE_DOCS=1 scripts/test kubernetes manifests_are_current";
const REGISTRIES: &str = "--set registries.existingSecret=pullgate-registries";

fn path(name: &str) -> String {
    format!("{PROJECT}/deploy/kubernetes/{name}.yaml")
}

#[test]
fn the_manifests_are_current() {
    for (name, arguments) in [
        ("daemonset", format!("--no-hooks {REGISTRIES} --set peers.existingSecret=pullgate-peers")),
        ("daemonset-uninstall", "--show-only templates/uninstall.yaml".into()),
        ("site", format!("--set mode=site {REGISTRIES}")),
    ] {
        let mut text =
            format!("# Rendered from the chart by `{UPDATE}`.\n# docs/kubernetes.md says how to use it.\n");
        // Versions of Helm differ in their blank lines.
        let is_kept = |line: &&str| !line.trim().is_empty() && !line.starts_with("# Source:");
        text.extend(template(&arguments).succeeds().lines().filter(is_kept).flat_map(|line| [line, "\n"]));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(path(name), &text).unwrap();
        }
        assert!(fs::read_to_string(path(name)).unwrap() == text, "{name}.yaml is stale; run: {UPDATE}");
    }
}

#[test]
fn kubectl_alone_installs_and_removes_the_daemonset_and_the_registry_stays_as_fallback() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, 1, "privileged");
    let node = &cluster.nodes[0];
    let before = snapshot(&node.path("/etc/containerd"));
    let (upstream, direct) = (Upstream::start(), DirectRegistry::start(&sandbox));
    sandbox.write("registries.yaml", upstream.registries());
    cluster.kubectl("create secret generic pullgate-registries --from-file registries.yaml");
    cluster.kubectl(&format!("create secret generic pullgate-peers --from-literal secret={PEER_SECRET}"));
    let with_file =
        |verb: &str, name| sandbox.command(&format!("kubectl {verb} --filename")).arg(path(name)).succeeds();

    with_file("apply", "daemonset");
    rollout_status(&sandbox, "daemonset").succeeds();
    assert_eq!(run_pod(&cluster, node), GREETING);

    with_file("delete --cascade=foreground", "daemonset");
    node.pull(&direct.image).unwrap();

    with_file("apply", "daemonset-uninstall");
    cluster.kubectl("rollout status daemonset/pullgate-uninstall --timeout 170s");
    wait_until("the Job's command to see that the node is done", || {
        let step = "exec daemonset/pullgate-uninstall -- pullgate chart wait 1s pullgate-uninstall";
        sandbox.command(&format!("kubectl {step}")).output().unwrap().stdout.ends_with(b" 1 addresses\n")
    });
    with_file("delete", "daemonset-uninstall");
    assert_eq!(snapshot(&node.path("/etc/containerd")), before);
    assert!(snapshot(&node.path(CACHE_DIR)).is_empty());

    with_file("apply --dry-run=server", "site");
}
