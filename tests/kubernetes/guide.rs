//! `docs/kubernetes.md`, followed as it is written.

use std::fs;
use std::os::unix::fs::symlink;

use testkit::disk::snapshot;
use testkit::real::{Release, Run, Sandbox};
use testkit::{assert_mentions, wait_until};

use crate::support::{
    CACHE_DIR, DirectRegistry, GREETING, PROJECT, RANCHER_IMAGE, Upstream, rollout_status, run_pod,
    start_cluster_with_image,
};

/// The guide's Helm commands get no default endpoint, and a shorter wait at uninstall.
const PRELUDE: &str = r#"
helm() { command helm "$@" --set flags.no-default-endpoint=true,node.uninstall.wait=5s; }
pullgate() { "$PULLGATE" "$@"; }
"#;

/// The first block or span of code in the guide that has `words`.
#[track_caller]
fn code_with(words: &str) -> String {
    let guide = fs::read_to_string(format!("{PROJECT}/docs/kubernetes.md")).unwrap();
    let code = guide.split('`').skip(1).step_by(2).find(|code| code.contains(words));
    code.expect("the guide has no such code").trim_start_matches("sh\n").into()
}

#[track_caller]
fn follow(sandbox: &Sandbox, code: &str) -> String {
    let mut shell = sandbox.command("bash -euc");
    shell.env("PULLGATE", env!("CARGO_BIN_EXE_pullgate")).arg(format!("{PRELUDE}{code}")).succeeds()
}

#[test]
fn the_guide_installs_and_removes_pullgate_with_helm_and_without() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster_with_image(&sandbox, &[Release::System; 1]);
    let node = &cluster.nodes[0];
    let before = snapshot(&node.path("/etc/containerd"));
    let assert_restored = || {
        assert_eq!(snapshot(&node.path("/etc/containerd")), before);
        assert!(snapshot(&node.path(CACHE_DIR)).is_empty());
    };
    let (upstream, direct) = (Upstream::start(), DirectRegistry::start(&sandbox));
    symlink(format!("{PROJECT}/deploy"), sandbox.path("deploy")).unwrap();
    for file in ["config/rancher-rewrite.yaml", "registries.yaml"] {
        sandbox.write(file, upstream.registries());
    }

    assert_mentions(&follow(&sandbox, &code_with("kubectl create namespace")), &["_default/hosts.toml"]);
    assert_eq!(run_pod(&cluster, node), GREETING);
    let explanation = follow(&sandbox, &code_with("pullgate explain").replace("REF", RANCHER_IMAGE));
    assert_mentions(&explanation, &["docker-internal/rancher/greeter"]);
    sandbox.run(&code_with("helm uninstall"));
    cluster.wait_for("--namespace pullgate pods --all", "delete");
    assert_restored();

    node.remove_image(RANCHER_IMAGE);
    follow(&sandbox, &code_with("apply -f deploy/kubernetes/daemonset.yaml"));
    rollout_status(&sandbox, "daemonset").args(["--namespace", "pullgate"]).succeeds();
    assert_eq!(run_pod(&cluster, node), GREETING);
    let removal = code_with("delete -f deploy/kubernetes/daemonset.yaml");
    let (stop, removal) = removal.split_once('\n').unwrap();
    let (restore, tidy) = removal.trim_end().rsplit_once('\n').unwrap();
    follow(&sandbox, stop);
    // The node is still set up for a pullgate that is gone, and falls back to the registry.
    node.pull(&direct.image).unwrap();
    follow(&sandbox, restore);
    wait_until("the Job's command to see that the node is done", || {
        let step = "exec daemonset/pullgate-uninstall -- pullgate chart wait 1s pullgate-uninstall";
        let output = sandbox.command(&format!("kubectl --namespace pullgate {step}")).output().unwrap();
        output.stdout.ends_with(b" 1 addresses\n")
    });
    follow(&sandbox, tidy);
    assert_restored();

    cluster.kubectl("apply --dry-run=server --filename deploy/kubernetes/site.yaml");
    assert_mentions(&follow(&sandbox, &code_with("--set mode=site")), &["https://mirror.example.com"]);
}
