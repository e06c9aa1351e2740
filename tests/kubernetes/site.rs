//! The chart's site mode, under the `restricted` Pod Security level.

use std::fs::{self, File};
use std::net::IpAddr;
use std::process::Command;

use serde_json::{Value, json};
use testkit::real::{Cluster, Minio, Release, Run, Sandbox};
use testkit::{Client, Image, Launch, ReservedPort, TestCa, assert_mentions, basic, wait_until};

use crate::support::{
    GREETING, RANCHER_IMAGE, Upstream, assert_servers_are_confined, install, rollout_status, run_pod,
    servers, start_cluster,
};

const USER: u32 = 1000680000;
const NODE_PORT: u16 = 30500;

fn site_values() -> Value {
    json!({
        "mode": "site",
        "flags": { "no-default-endpoint": true },
        "podSecurityContext": { "runAsUser": USER, "runAsGroup": null, "fsGroup": USER },
        "site": { "service": { "type": "NodePort", "nodePort": NODE_PORT } },
    })
}

/// Installs or upgrades, and returns a client of the Service once only the new pods are behind it.
#[track_caller]
fn roll_out(sandbox: &Sandbox, cluster: &Cluster, values: &Value) -> Client {
    install(sandbox, values);
    rollout_status(sandbox, "deployment").succeeds();
    let address = format!("{}:{NODE_PORT}", cluster.nodes[0].address);
    wait_until("the Service to answer", || cluster.nodes[0].reaches(&format!("http://{address}/readyz")));
    assert_servers_are_confined(cluster, USER);
    Client::new(address.parse().unwrap())
}

fn add_volume(cluster: &Cluster) {
    fs::create_dir_all(cluster.nodes[0].path("/var/lib/volume")).unwrap();
    let on_any_node = json!({ "matchExpressions": [{ "key": "kubernetes.io/os", "operator": "Exists" }] });
    cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": { "name": "volume" },
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": { "storage": "50Gi" },
            "local": { "path": "/var/lib/volume" },
            "nodeAffinity": { "required": { "nodeSelectorTerms": [on_any_node] } },
        },
    }));
}

#[test]
fn an_offline_mirror_takes_an_import_feeds_a_node_and_takes_pushes_once_they_are_switched_on() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, &[Release::System; 1], "restricted");
    let node = &cluster.nodes[0];
    add_volume(&cluster);
    let upstream = Upstream::start();
    let outside = Launch::new(env!("CARGO_BIN_EXE_pullgate")).registries(upstream.registries());
    outside.run(&format!("export {RANCHER_IMAGE} -o bundle.tar"));
    drop(upstream.registry);

    let mut values = site_values();
    values["site"]["offline"] = true.into();
    values["site"]["ingress"] = json!({ "enabled": true, "host": "mirror.test", "tlsSecret": "certificate" });
    values["networkPolicy"] = json!({ "enabled": true, "from": [{ "ipBlock": { "cidr": "192.0.2.0/24" } }] });
    let site = roll_out(&sandbox, &cluster, &values);
    let mut import = sandbox.command("kubectl exec --stdin deployment/pullgate -- pullgate import -");
    import.stdin(File::open(outside.path("bundle.tar")).unwrap()).succeeds();
    let pushed = Image::small("mine");
    site.repo("mine").post_call(&pushed.config).send().mentions(&["read-only"]);

    let root = node.path("");
    outside.run(&format!(
        "setup containerd --apply --node-root {} --address {}:{NODE_PORT}",
        root.display(),
        node.address
    ));
    assert_eq!(run_pod(&cluster, node), GREETING);

    let ca = TestCa::generate();
    let identity = ca.issue(&["mirror.test"]);
    let (certificate, key) = (identity.cert_file.display(), identity.key_file.display());
    cluster.kubectl(&format!("create secret tls certificate --cert {certificate} --key {key}"));
    values["tls"] = json!({ "existingSecret": "certificate" });
    values["site"]["push"] = true.into();
    values["site"]["htpasswd"] =
        json!({ "users": Command::new("htpasswd").args(["-nbB", "ci", "s3cret"]).succeeds() });
    let site = roll_out(&sandbox, &cluster, &values).tls("mirror.test", ca.pem().as_bytes());
    site.repo("mine").post_call(&pushed.config).send().is_error(401);
    let site = site.authorized(basic("ci", "s3cret"));
    site.repo("mine").push("1", &pushed);
    site.repo("mine").ns("mirror.test").pull("1", &pushed);
    site.repo("rancher/greeter").pull("1", &upstream.image);

    sandbox.run("helm uninstall pullgate");
    assert_eq!(cluster.get("persistentvolumeclaim/pullgate")["metadata"].get("deletionTimestamp"), None);
}

#[test]
fn replicas_share_a_bucket_outlive_their_disks_and_are_evicted_one_at_a_time() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, &[Release::System; 1], "restricted");
    let upstream = Upstream::start();
    let minio = Minio::start_on(ReservedPort::on(Sandbox::ADDRESS.parse::<IpAddr>().unwrap()));
    let bucket = minio.prefix();
    let keys = bucket.variables().into_iter().filter(|(name, _)| name.contains("KEY"));
    let keys: String = keys.map(|(name, value)| format!(" --from-literal {name}={value}")).collect();
    cluster.kubectl(&format!("create secret generic keys {keys}"));

    let mut values = site_values();
    values["registries"] = json!({ "yaml": upstream.registries() });
    values["site"]["push"] = true.into();
    values["site"]["replicas"] = 2.into();
    let endpoint = format!("http://{}", bucket.server);
    values["site"]["bucket"] =
        json!({ "url": bucket.url(), "size": "1GiB", "endpoint": endpoint, "existingSecret": "keys" });
    let site = roll_out(&sandbox, &cluster, &values);
    let pushed = Image::small("mine");
    site.repo("mine").push("1", &pushed);
    site.repo("rancher/greeter").pull("1", &upstream.image);
    drop(upstream.registry);

    cluster.wait_for("poddisruptionbudget/pullgate", "jsonpath={.status.disruptionsAllowed}=1");
    let old = cluster.kubectl("get pods --output name");
    let eviction = |pod: &str| {
        let name = pod.trim_start_matches("pod/");
        let request = json!({ "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": name } });
        sandbox.write("eviction.json", request.to_string());
        let path = format!("/api/v1/namespaces/pullgate/pods/{name}/eviction");
        sandbox.command(&format!("kubectl create --raw {path} --filename eviction.json"))
    };
    let (first, second) = old.split_once('\n').unwrap();
    // So that no replacement can make room in the budget.
    cluster.kubectl("cordon node-1");
    eviction(first).succeeds();
    assert_mentions(&eviction(second).fails(), &["disruption budget"]);
    cluster.kubectl("uncordon node-1");
    cluster.kubectl(&format!("delete --ignore-not-found {first} {second}"));

    rollout_status(&sandbox, "deployment").succeeds();
    cluster.wait_for("pods --all", "condition=Ready");
    let replicas = servers(&cluster);
    assert_eq!(replicas.len(), 2);
    for replica in replicas {
        replica.repo("mine").pull("1", &pushed);
        replica.repo("rancher/greeter").pull("1", &upstream.image);
    }
}
