//! A policy on nodes that can also reach the registry by themselves: one with containerd 1.6, one with containerd 2.

use serde_json::json;
use testkit::real::images::{ARCHITECTURE, greeter};
use testkit::real::{Cluster, Node, Release, Run, Sandbox};
use testkit::{Client, Image, assert_mentions, wait_until};

use crate::support::{DirectRegistry, PEER_SECRET, install, rollout_status, start_cluster, upgrade};

const APP: &str = "direct.test/app:1";
const SERVERS: &str = "pods --selector app.kubernetes.io/component=daemonset";
const RELOADED: &str = r#"pullgate_reloads_total{configuration="policy",result="ok"} 1"#;
const WAITING: &str = r#"pullgate_policy_waiting_tags{mode="enforce",reason="min_age"}"#;

/// An image that prints its name.
struct Version {
    name: &'static str,
    image: Image,
}

impl Version {
    fn new(name: &'static str) -> Self {
        Self { name, image: greeter(ARCHITECTURE, name) }
    }

    fn digest(&self) -> &str {
        &self.image.manifest.digest
    }

    /// Runs a new pod of `reference` on each of `nodes` at once, and leaves the nodes without the image.
    #[track_caller]
    fn assert_runs_as(&self, reference: &str, cluster: &Cluster, nodes: &[Node]) {
        for node in nodes {
            let container = json!({ "name": "app", "image": reference, "imagePullPolicy": "Always" });
            cluster.apply(&json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": { "name": node.name, "namespace": "default" },
                "spec": { "nodeName": node.name, "restartPolicy": "Never", "containers": [container] },
            }));
        }
        cluster.wait_for("--namespace default pods --all", "jsonpath={.status.phase}=Succeeded");
        let by_digest = format!("{}@{}", reference.split_once(':').unwrap().0, self.digest());
        for Node { name, .. } in nodes {
            assert_eq!(cluster.kubectl(&format!("logs --namespace default {name}")), self.name, "on {name}");
            let pod = cluster.get(&format!("--namespace default pod/{name}"));
            assert_eq!(pod["status"]["containerStatuses"][0]["imageID"], by_digest, "on {name}");
        }
        cluster.kubectl("delete --namespace default pods --all");
        for node in nodes {
            node.remove_image(reference);
            wait_until("the image to leave the node", || {
                !node.ctr("content list").succeeds().contains(self.digest())
            });
        }
    }
}

/// A field of each pullgate's pod. The upgrade check's pod is not among them.
fn of_servers(cluster: &Cluster, field: &str) -> Vec<String> {
    let fields = cluster.kubectl(&format!("get {SERVERS} --output jsonpath={{.items[*].{field}}}"));
    let fields: Vec<_> = fields.split_whitespace().map(String::from).collect();
    assert_eq!(fields.len(), cluster.nodes.len());
    fields
}

#[track_caller]
fn wait_for_sample(cluster: &Cluster, sample: &str) {
    for address in of_servers(cluster, "status.podIP") {
        let server = Client::new(format!("{address}:5000").parse().unwrap());
        wait_until(sample, || {
            String::from_utf8_lossy(&server.get("/metrics").body).lines().any(|line| line == sample)
        });
    }
}

#[track_caller]
fn wait_for_servers(sandbox: &Sandbox, cluster: &Cluster) {
    rollout_status(sandbox, "daemonset").succeeds();
    wait_for_sample(cluster, r#"pullgate_peers{state="up"} 1"#);
}

/// Whether a node's containerd has asked the registry itself about `repository`.
fn was_asked_by(node: &Node, direct: &DirectRegistry, repository: &str) -> bool {
    let words = [&format!("{} ", node.address), &format!(" /v2/{repository}/"), "\"containerd/"];
    direct.registry.daemon().log().lines().any(|line| words.iter().all(|word| line.contains(word)))
}

#[test]
fn a_tag_that_moves_reaches_no_node_until_it_is_approved_though_nodes_have_a_fallback() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, &[Release::System, Release::Two], "privileged");
    let (both, (first, second)) = (&cluster.nodes[..], cluster.nodes.split_at(1));
    let direct = DirectRegistry::start(&sandbox);
    let [former, moved, denied] = ["former", "moved", "denied"].map(Version::new);
    direct.registry.add_image("app", "1", &former.image);
    direct.registry.add_image("denied", "1", &denied.image);

    let policy = "images:\n  - {match: direct.test, minAge: 72h}\ndeny: [direct.test/denied:1]\n";
    let mut values = json!({
        "registries": direct.registries(),
        "policy": { "yaml": policy },
        "flags": { "no-default-endpoint": true },
        "peers": { "secret": PEER_SECRET },
    });
    assert_mentions(&install(&sandbox, &values), &["nodes HAVE a fallback"]);
    wait_for_servers(&sandbox, &cluster);

    // This is what the notes warn of. So a refusal of the moved tag would let it through too.
    denied.assert_runs_as("direct.test/denied:1", &cluster, both);
    assert!(both.iter().all(|node| was_asked_by(node, &direct, "denied")));

    former.assert_runs_as(APP, &cluster, first);
    direct.registry.add_image("app", "1", &moved.image);
    // The node that never pulled the tag is the one that finds it moved.
    former.assert_runs_as(APP, &cluster, second);
    former.assert_runs_as(APP, &cluster, first);
    wait_for_sample(&cluster, &format!("{WAITING} 1"));

    // Together, so that neither can learn from the other's memory.
    let containers = || of_servers(&cluster, "status.containerStatuses[0].containerID");
    let before = containers();
    cluster.kubectl(&format!("delete {SERVERS}"));
    wait_until("new pods", || cluster.get(SERVERS)["items"].as_array().unwrap().len() == both.len());
    cluster.wait_for(SERVERS, "condition=Ready");
    wait_for_servers(&sandbox, &cluster);
    let restarted = containers();
    assert!(restarted.iter().all(|id| !before.contains(id)));
    former.assert_runs_as(APP, &cluster, both);
    wait_for_sample(&cluster, &format!("{WAITING} 1"));

    let secret = || cluster.get("secret pullgate-policy")["data"].take();
    let stored = secret();
    values["policy"]["yaml"] = format!("{policy}aprove: [direct.test/app@{}]\n", moved.digest()).into();
    assert_mentions(&upgrade(&sandbox, &values).fails(), &["pre-upgrade", "pullgate-check"]);
    assert_mentions(&cluster.kubectl("logs job/pullgate-check"), &["policy.yaml:4", "approve"]);
    assert_eq!(secret(), stored);

    values["policy"]["yaml"] = format!("{policy}approve: [direct.test/app@{}]\n", moved.digest()).into();
    install(&sandbox, &values);
    // A change to a pod makes the kubelet refresh its Secrets at once.
    cluster.kubectl(&format!("annotate {SERVERS} refreshed=1"));
    wait_for_sample(&cluster, RELOADED);
    moved.assert_runs_as(APP, &cluster, both);
    wait_for_sample(&cluster, &format!("{WAITING} 0"));
    assert_eq!(containers(), restarted);
    assert!(!both.iter().any(|node| was_asked_by(node, &direct, "app")));
}
