//! Steps that several topics share.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use testkit::real::images::{ARCHITECTURE, greeter};
use testkit::real::{Cluster, DockerRegistry, Dockerd, Node, Release, Run, Sandbox, find_program};
use testkit::{Client, Image, TestCa};

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart");

/// As a pod names it. Only the rewrite in [`Upstream::registries`] leads from this name to an image.
pub const RANCHER_IMAGE: &str = "rancher/greeter:1";
pub const GREETING: &str = "hello";
pub const CACHE_DIR: &str = "/var/lib/pullgate-node";
pub const PEER_SECRET: &str = "a-secret-for-this-test";

/// Every cluster gets its image and its chart from the starter kit, as a site without a network would.
static KIT: LazyLock<PathBuf> = LazyLock::new(|| {
    let binary = std::env::var_os("STATIC_PULLGATE").expect("scripts/test sets STATIC_PULLGATE");
    let kit = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("starter-kit");
    // In a sandbox of its own, because Docker stops the forwarding of other packets than its own.
    let build = || {
        let sandbox = Sandbox::enter();
        let _docker = Dockerd::start(&sandbox);
        sandbox.script("starter-kit").arg("--binary").arg(&binary).arg(&kit).succeeds();
    };
    std::thread::scope(|scope| scope.spawn(build).join().unwrap());
    kit
});

#[track_caller]
pub fn start_cluster_with_image<'a>(sandbox: &'a Sandbox, nodes: &[Release]) -> Cluster<'a> {
    let archive = KIT.join("pullgate-image.tar");
    let cluster = Cluster::start(sandbox, nodes);
    cluster.load(&archive);
    cluster
}

/// The same, and its current namespace is `pullgate`, at a Pod Security `level`.
#[track_caller]
pub fn start_cluster<'a>(sandbox: &'a Sandbox, nodes: &[Release], level: &str) -> Cluster<'a> {
    let cluster = start_cluster_with_image(sandbox, nodes);
    cluster.kubectl("create namespace pullgate");
    cluster.kubectl(&format!("label namespace pullgate pod-security.kubernetes.io/enforce={level}"));
    cluster.kubectl("config set-context --current --namespace pullgate");
    cluster
}

/// Installs or upgrades the release `pullgate`, and returns its notes. It does not wait for the pods.
#[track_caller]
pub fn install(sandbox: &Sandbox, values: &Value) -> String {
    upgrade(sandbox, values).succeeds()
}

pub fn upgrade(sandbox: &Sandbox, values: &Value) -> Command {
    sandbox.write("values.json", values.to_string());
    let mut helm = sandbox.command("helm upgrade --install --values values.json pullgate");
    helm.arg(KIT.join("pullgate-chart.tgz"));
    helm
}

pub fn rollout_status(sandbox: &Sandbox, workload: &str) -> Command {
    sandbox.command(&format!("kubectl rollout status {workload}/pullgate --timeout 170s"))
}

/// `helm template` for the release `pullgate` in the namespace `pullgate`, with the words of `arguments`.
pub fn template(arguments: &str) -> Command {
    let mut helm = Command::new(find_program("helm"));
    helm.env_clear().args(["template", "pullgate", CHART, "--namespace", "pullgate"]);
    helm.args(arguments.split_whitespace());
    helm
}

/// A registry that wants a login, and has [`RANCHER_IMAGE`] under another name.
pub struct Upstream {
    pub registry: DockerRegistry,
    pub image: Image,
}

impl Upstream {
    pub fn start() -> Self {
        let address = format!("{}:7000", Sandbox::ADDRESS);
        let registry = DockerRegistry::options().listen(&address).htpasswd("node", "s3cret").start();
        let image = greeter(ARCHITECTURE, GREETING);
        registry.add_image("docker-internal/rancher/greeter", "1", &image);
        Self { registry, image }
    }

    pub fn registries(&self) -> String {
        let address = self.registry.addr();
        format!(
            r#"mirrors:
  docker.io:
    endpoint: ["http://{address}"]
    rewrite:
      "^rancher/(.*)": "docker-internal/rancher/$1"
configs:
  "{address}":
    auth: {{username: node, password: s3cret}}
"#
        )
    }
}

/// Runs [`RANCHER_IMAGE`] to its end on `node`, and returns its output.
#[track_caller]
pub fn run_pod(cluster: &Cluster, node: &Node) -> String {
    let containers = json!([{ "name": "greeter", "image": RANCHER_IMAGE }]);
    cluster.apply(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": "greeter", "namespace": "default" },
        "spec": { "nodeName": node.name, "restartPolicy": "Never", "containers": containers },
    }));
    cluster.wait_for("--namespace default pod/greeter", "jsonpath={.status.phase}=Succeeded");
    let output = cluster.kubectl("logs --namespace default greeter");
    cluster.kubectl("delete --namespace default pod/greeter");
    output
}

/// A client of each pod, at its own address.
pub fn servers(cluster: &Cluster) -> Vec<Client> {
    let addresses = cluster.kubectl("get pods --output jsonpath={.items[*].status.podIP}");
    addresses.split(' ').map(|address| Client::new(format!("{address}:5000").parse().unwrap())).collect()
}

/// A field of the status of the one process in a pod's container `pullgate`.
#[track_caller]
fn server_status(field: &str, pod: &Value) -> String {
    let id =
        pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap().rsplit('/').next().unwrap();
    let is_server = |process: &PathBuf| {
        let read = |name| std::fs::read_to_string(process.join(name)).unwrap_or_default();
        read("cgroup").contains(id) && read("cmdline") == "/bin/pullgate\0serve\0"
    };
    let process =
        std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).find(is_server).unwrap();
    let status = std::fs::read_to_string(process.join("status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)).unwrap().into()
}

/// Checks the running servers, rather than their manifests.
#[track_caller]
pub fn assert_servers_are_confined(cluster: &Cluster, user: u32) {
    let pods = cluster.get("pods");
    let is_staying = |pod: &&Value| pod["metadata"].get("deletionTimestamp").is_none();
    let pods: Vec<_> = pods["items"].as_array().unwrap().iter().filter(is_staying).collect();
    assert!(!pods.is_empty());
    for pod in pods {
        assert_eq!(server_status("Uid", pod), user.to_string());
        assert_eq!(server_status("CapBnd", pod), "0000000000000000");
        assert_eq!(server_status("NoNewPrivs", pod), "1");
        assert_ne!(pod["status"]["podIP"], pod["status"]["hostIP"]);
        assert!(!pod["spec"]["volumes"].to_string().contains("serviceAccountToken"));
        assert_eq!(pod["status"]["containerStatuses"][0]["restartCount"], 0);
    }
}

/// A registry that nodes can reach by themselves. pullgate refuses to, unless it is given [`Self::registries`].
pub struct DirectRegistry {
    pub registry: DockerRegistry,
    ca: TestCa,
    pub image: String,
}

impl DirectRegistry {
    /// The nodes must not have spoken TLS yet: containerd reads the machine's CAs once.
    pub fn start(sandbox: &Sandbox) -> Self {
        let ca = TestCa::generate();
        sandbox.write("/etc/ssl/certs/direct.pem", ca.pem());
        sandbox.add_host("direct.test", Sandbox::ADDRESS);
        let options = DockerRegistry::options().listen(&format!("{}:443", Sandbox::ADDRESS));
        let registry = options.tls(&ca.issue(&["direct.test", Sandbox::ADDRESS])).start();
        registry.add_image("greeter", "1", &greeter(ARCHITECTURE, "direct"));
        Self { registry, ca, image: "direct.test/greeter:1".into() }
    }

    /// The chart's value of that name. It gives the address, since pods cannot resolve the name.
    pub fn registries(&self) -> Value {
        let yaml = json!({
            "mirrors": { "direct.test": { "endpoint": [format!("https://{}", Sandbox::ADDRESS)] } },
            "configs": { Sandbox::ADDRESS: { "tls": { "ca_file": "ca.pem" } } },
        });
        json!({ "yaml": yaml.to_string(), "files": { "ca.pem": self.ca.pem() } })
    }
}
