//! The chart's DaemonSet mode, from `helm install` to `helm uninstall`.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::process::Stdio;

use serde_json::json;
use testkit::disk::snapshot;
use testkit::real::{Cluster, Node, Release, Run, Sandbox};
use testkit::{Client, Image, assert_mentions, wait_until};

use crate::support::{
    CACHE_DIR, DirectRegistry, GREETING, PEER_SECRET, RANCHER_IMAGE, Upstream, assert_servers_are_confined,
    install, rollout_status, run_pod, servers, start_cluster, upgrade,
};

const LOCAL_PORT: &str = "http://127.0.0.1:5050/healthz";

#[test]
fn nodes_pull_through_it_from_install_to_uninstall() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, &[Release::System; 2], "privileged");
    let (first, second) = (&cluster.nodes[0], &cluster.nodes[1]);
    // The second node has no certs.d at all.
    first.write("/etc/containerd/certs.d/theirs.test/hosts.toml", "[host.\"https://elsewhere.test\"]\n");
    let linked_cache = second.path("/var/lib/other-disk");
    fs::create_dir(&linked_cache).unwrap();
    symlink("/var/lib/other-disk", second.path(CACHE_DIR)).unwrap();
    let settings = || [first, second].map(|node| snapshot(&node.path("/etc/containerd")));
    let before = settings();
    let upstream = Upstream::start();
    // The other one is the pause image's too.
    let layer = upstream.image.layers[1].digest.clone();
    assert!(first.pull(RANCHER_IMAGE).is_err());

    let mut values = json!({
        "registries": { "yaml": upstream.registries() },
        "flags": { "no-default-endpoint": true },
        "peers": { "secret": PEER_SECRET },
        "node": { "uninstall": { "wait": "10s" } },
    });
    install(&sandbox, &values);
    rollout_status(&sandbox, "daemonset").succeeds();
    assert_servers_are_confined(&cluster, 65532);
    let setup_log = cluster.kubectl(&format!("logs {} --container setup", pod_on(&cluster, first)));
    assert_mentions(&setup_log, &["warning: theirs.test", "goes past pullgate"]);
    assert!(first.reaches(LOCAL_PORT) && !second.reaches(&format!("http://{}:5050/healthz", first.address)));
    assert!(TcpStream::connect((first.address.as_str(), 5050)).is_err());

    for server in servers(&cluster) {
        wait_until("the pods to find each other", || {
            String::from_utf8_lossy(&server.get("/metrics").body).contains("pullgate_peers{state=\"up\"} 1")
        });
    }
    assert_eq!(run_pod(&cluster, first), GREETING);
    second.pull(RANCHER_IMAGE).unwrap();
    let log = upstream.registry.daemon().log();
    let is_download =
        |line: &&str| line.contains("\"GET ") && line.contains(&layer) && line.contains("\" 200 ");
    assert_eq!(log.lines().filter(is_download).count(), 1);

    // A new user must get the cache of the old one.
    values["podSecurityContext"] = json!({ "runAsUser": 1000680000, "runAsGroup": 0 });
    install(&sandbox, &values);
    pull_throughout_the_rollout(&sandbox, first);
    assert_servers_are_confined(&cluster, 1000680000);

    drop(upstream);
    first.remove_image(RANCHER_IMAGE);
    wait_until("the layer to leave the node", || !first.ctr("content list").succeeds().contains(&layer));
    assert_eq!(run_pod(&cluster, first), GREETING);

    let caches = [first.path(CACHE_DIR), linked_cache];
    assert!(caches.iter().all(|cache| cache.join("format").exists()));
    cluster.kubectl("taint nodes --all dedicated=test:NoSchedule");
    sandbox.run("helm uninstall pullgate");
    assert_eq!(settings(), before);
    cluster.wait_for("pods --all", "delete");
    assert!(caches.iter().all(|cache| snapshot(cache).is_empty()));
    assert!(cluster.nodes.iter().all(|node| !node.reaches(LOCAL_PORT)));
    assert_eq!(cluster.kubectl("get daemonsets,jobs,services,secrets --output name"), "");
}

fn pod_on(cluster: &Cluster, node: &Node) -> String {
    cluster.kubectl(&format!("get pods --field-selector spec.nodeName={} --output name", node.name))
}

/// No pull is retried, and only a pullgate knows the rewrite.
fn pull_throughout_the_rollout(sandbox: &Sandbox, node: &Node) {
    let mut rollout = rollout_status(sandbox, "daemonset").stdout(Stdio::null()).spawn().unwrap();
    let mut while_down = 0;
    while rollout.try_wait().unwrap().is_none() {
        node.remove_image(RANCHER_IMAGE);
        let was_down = !node.reaches(LOCAL_PORT);
        node.pull(RANCHER_IMAGE).unwrap();
        while_down += usize::from(was_down && !node.reaches(LOCAL_PORT));
    }
    assert!(rollout.wait().unwrap().success());
    assert!(while_down > 0, "no pull fell within the restart of the node's own pullgate");
}

#[test]
fn the_port_can_be_exposed_and_the_fallback_switched_off() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, &[Release::System; 1], "privileged");
    let node = &cluster.nodes[0];
    let upstream = Upstream::start();
    let direct = DirectRegistry::start(&sandbox);
    node.pull(&direct.image).unwrap();
    node.remove_image(&direct.image);

    let notes = install(
        &sandbox,
        &json!({
            "registries": { "yaml": upstream.registries() },
            "flags": { "no-default-endpoint": true },
            "node": { "expose": true, "fallback": false, "port": 5111 },
        }),
    );
    assert_mentions(&notes, &["do NOT share downloads", "peers.existingSecret"]);
    rollout_status(&sandbox, "daemonset").succeeds();
    node.pull(RANCHER_IMAGE).unwrap();
    assert_mentions(&node.pull(&direct.image).unwrap_err(), &["5111"]);

    let outsider = Client::new(format!("{}:5111", node.address).parse().unwrap());
    outsider.repo("rancher/greeter").pull("1", &upstream.image);
    outsider.repo("mine").put_manifest("1", &Image::small("mine").manifest).mentions(&["read-only"]);
    let explanation =
        cluster.kubectl(&format!("exec daemonset/pullgate -- pullgate explain {RANCHER_IMAGE}"));
    assert_mentions(&explanation, &["docker-internal/rancher/greeter"]);

    let secret = || cluster.get("secret pullgate-registries")["data"].take();
    let before = secret();
    let broken = json!({ "registries": { "yaml": "mirrors:\n  docker.io:\n    endpoint: [\n" } });
    assert_mentions(&upgrade(&sandbox, &broken).fails(), &["pre-upgrade", "pullgate-check"]);
    assert_mentions(&cluster.kubectl("logs job/pullgate-check"), &["registries.yaml:", "would not start"]);
    assert_eq!(secret(), before);

    cluster.kubectl("delete daemonset pullgate --cascade=foreground");
    assert_mentions(&node.pull(&direct.image).unwrap_err(), &["5111"]);
}
