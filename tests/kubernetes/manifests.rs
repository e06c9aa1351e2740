//! The plain manifests in `deploy/kubernetes`.

use std::fs;

use testkit::real::Run;

use crate::support::{PROJECT, template};

const UPDATE: &str = "UPDATE_DOCS=1 scripts/test kubernetes manifests_are_current";
const REGISTRIES: &str = "--set registries.existingSecret=pullgate-registries";

#[test]
fn the_manifests_are_current() {
    for (name, arguments) in [
        ("daemonset", format!("--no-hooks {REGISTRIES} --set peers.existingSecret=pullgate-peers")),
        ("daemonset-uninstall", "--show-only templates/uninstall.yaml".into()),
        ("site", format!("--no-hooks --set mode=site {REGISTRIES}")),
    ] {
        let path = format!("{PROJECT}/deploy/kubernetes/{name}.yaml");
        let mut text =
            format!("# Rendered from the chart by `{UPDATE}`.\n# docs/kubernetes.md says how to use it.\n");
        // Versions of Helm differ in their blank lines.
        let is_kept = |line: &&str| !line.trim().is_empty() && !line.starts_with("# Source:");
        text.extend(template(&arguments).succeeds().lines().filter(is_kept).flat_map(|line| [line, "\n"]));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == text, "{name}.yaml is stale; run: {UPDATE}");
    }
}
