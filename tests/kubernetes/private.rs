//! Pods with an `imagePullSecret`, on a node with containerd 1.6 and a node with containerd 2.

use serde_json::json;
use testkit::real::images::{ARCHITECTURE, Layer, runnable};
use testkit::real::{Cluster, DockerRegistry, Node, Release, Run, Sandbox};
use testkit::{Accounts, FakeRegistry, Image, Login, MIB, TestCa, assert_mentions, seeded_bytes, wait_until};

use crate::support::{GREETING, PEER_SECRET, install, rollout_status, servers, start_cluster};

const ALICE: Login = ("alice", "alices-password");
const BOB: Login = ("bob", "bobs-password");
const REPOSITORY: &str = "acme/classified";

/// Nodes cannot fall back to it, since it does not speak TLS.
struct Private {
    registry: Option<DockerRegistry>,
    host: String,
    image: Image,
}

impl Private {
    fn start(port: u16, options: testkit::real::RegistryOptions) -> Self {
        let host = format!("{}:{port}", Sandbox::ADDRESS);
        let files = [("greeting", GREETING.into()), ("ballast", seeded_bytes(&host, 2 * MIB))];
        let image =
            runnable(ARCHITECTURE, &[Layer::busybox(), Layer::of_files(files)], &["cat", "/greeting"]);
        let registry = options.listen(&host).start();
        registry.add_image(REPOSITORY, "1", &image);
        Self { registry: Some(registry), host, image }
    }

    fn reference(&self) -> String {
        format!("{}/{REPOSITORY}:1", self.host)
    }

    /// The nodes have the first layer from the pause image, and do not ask for it.
    fn copies_sent(&self) -> f64 {
        let log = self.registry.as_ref().unwrap().daemon().log();
        let bodies = log
            .lines()
            .filter(|line| line.contains("\"GET /v2/"))
            .filter_map(|line| line.split_once("\" 200 "));
        let sent: f64 = bodies.map(|(_, rest)| rest.split(' ').next().unwrap().parse::<f64>().unwrap()).sum();
        sent / [&self.image.manifest, &self.image.config, &self.image.layers[1]]
            .map(|it| it.size() as f64)
            .iter()
            .sum::<f64>()
    }

    /// Starts a pod on every node at once, with the secret of `user` if there is one.
    fn start_pods(&self, cluster: &Cluster, user: Option<&str>) {
        for node in &cluster.nodes {
            let container = json!({ "name": "app", "image": self.reference(), "imagePullPolicy": "Always" });
            let secrets = Vec::from_iter(user.map(|user| json!({ "name": user })));
            cluster.apply(&json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": { "name": node.name, "namespace": "default" },
                "spec": { "nodeName": node.name, "restartPolicy": "Never", "containers": [container], "imagePullSecrets": secrets },
            }));
        }
    }

    #[track_caller]
    fn assert_runs(&self, cluster: &Cluster) {
        self.start_pods(cluster, Some(ALICE.0));
        cluster.wait_for("--namespace default pods --all", "jsonpath={.status.phase}=Succeeded");
        for Node { name, .. } in &cluster.nodes {
            assert_eq!(cluster.kubectl(&format!("logs --namespace default {name}")), GREETING);
        }
        cluster.kubectl("delete --namespace default pods --all");
        for node in &cluster.nodes {
            node.remove_image(&self.reference());
            wait_until("the layer to leave the node", || !self.has_anything(node));
        }
    }

    fn has_anything(&self, node: &Node) -> bool {
        let content = node.ctr("content list").succeeds();
        [&self.image.manifest, &self.image.layers[1]].iter().any(|blob| content.contains(&blob.digest))
    }

    #[track_caller]
    fn assert_refused(&self, cluster: &Cluster, user: Option<&str>) {
        self.start_pods(cluster, user);
        for node in &cluster.nodes {
            wait_until("the pull to fail", || {
                let pod = cluster.get(&format!("--namespace default pod/{}", node.name));
                assert_eq!(pod["status"]["phase"], "Pending");
                let reason = &pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"];
                reason == "ErrImagePull" || reason == "ImagePullBackOff"
            });
            assert!(!self.has_anything(node));
        }
        cluster.kubectl("delete --namespace default pods --all");
    }
}

#[test]
fn a_pods_own_secret_gets_its_image_once_for_the_cluster_and_in_an_outage_and_no_other_secret_does() {
    let sandbox = Sandbox::enter();
    let cluster = start_cluster(&sandbox, &[Release::System, Release::Two], "privileged");
    let versions =
        cluster.kubectl("get nodes --output jsonpath={.items[*].status.nodeInfo.containerRuntimeVersion}");
    assert_mentions(&versions, &["containerd://1.", "containerd://2."]);

    let (ca, accounts) = (TestCa::generate(), Accounts::default());
    let tokens = FakeRegistry::start_on(Sandbox::ADDRESS.parse::<std::net::IpAddr>().unwrap());
    accounts.allow(ALICE, REPOSITORY).allow(BOB, "other/app");
    let mut registries = [
        Private::start(
            7001,
            DockerRegistry::options().section("auth", accounts.issue_signed_tokens(&tokens, &ca)),
        ),
        Private::start(7002, DockerRegistry::options().htpasswd(ALICE.0, ALICE.1)),
    ];
    for (user, password) in [ALICE, BOB] {
        let logins =
            registries.iter().map(|it| (it.host.clone(), json!({ "username": user, "password": password })));
        cluster.apply(&json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": "kubernetes.io/dockerconfigjson",
            "metadata": { "name": user, "namespace": "default" },
            "stringData": { ".dockerconfigjson": json!({ "auths": serde_json::Map::from_iter(logins) }).to_string() },
        }));
    }
    let mirrors =
        registries.iter().map(|it| (it.host.clone(), json!({ "endpoint": [format!("http://{}", it.host)] })));
    install(
        &sandbox,
        &json!({
            "registries": { "yaml": json!({ "mirrors": serde_json::Map::from_iter(mirrors) }).to_string() },
            "flags": { "no-default-endpoint": true },
            "peers": { "secret": PEER_SECRET },
            "privateImages": { "forwardCredentials": true, "accessTtl": "1s" },
        }),
    );
    rollout_status(&sandbox, "daemonset").succeeds();
    for server in servers(&cluster) {
        wait_until("the pods to find each other", || {
            String::from_utf8_lossy(&server.get("/metrics").body).contains("pullgate_peers{state=\"up\"} 1")
        });
    }

    for private in &mut registries {
        private.assert_runs(&cluster);
        let copies = private.copies_sent();
        assert!((1.0..=1.05).contains(&copies), "{copies} copies");
        private.assert_refused(&cluster, None);
        private.assert_refused(&cluster, Some(BOB.0));
        // This is where the Service, and so the standby address, leads.
        for server in servers(&cluster) {
            let reply = server
                .repo(REPOSITORY)
                .ns(&private.host)
                .manifest("1")
                .has_status(403)
                .mentions(&["not used"]);
            assert_eq!(reply.headers.get("www-authenticate"), None);
            server.get(&format!("/v2/token?registry={}", private.host)).has_status(403);
        }

        private.registry = None;
        private.assert_runs(&cluster);
        private.assert_refused(&cluster, None);
        private.assert_refused(&cluster, Some(BOB.0));
    }
    for server in servers(&cluster) {
        assert!(
            !String::from_utf8_lossy(&server.get("/").mentions(&["needs_login"]).body).contains("classified")
        );
    }
}
