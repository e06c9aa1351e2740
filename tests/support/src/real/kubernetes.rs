//! A real Kubernetes inside a sandbox. The control plane and DNS run on the sandbox itself, which also routes
//! between the nodes, and each node has namespaces of its own.

mod node;

use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use serde_json::{Value, json};

pub use self::node::Node;
use super::images::{ARCHITECTURE, Layer, runnable};
use super::{Daemon, DockerRegistry, Release, Run, Sandbox, find_program};
use crate::ca::TestCa;
use crate::poll::wait_until;

const KUBECONFIG: &str = ".kube/config";
const SERVICE_NETWORK: &str = "203.0.113.0/24";
const TOKEN: &str = "known-only-inside-the-sandbox";

pub struct Cluster<'a> {
    pub nodes: Vec<Node<'a>>,
    _control_plane: Vec<Daemon>,
    sandbox: &'a Sandbox,
}

impl<'a> Cluster<'a> {
    /// With a node for each of `runtimes`. Returns once all are ready. `kubectl` and `helm` in the sandbox then reach it as an administrator.
    #[track_caller]
    pub fn start(sandbox: &'a Sandbox, runtimes: &[Release]) -> Self {
        // Starting takes all of a small machine, and the programs give up if they are kept waiting.
        static STARTING: Mutex<()> = Mutex::new(());
        let _alone = STARTING.lock().unwrap_or_else(PoisonError::into_inner);

        let control_plane = start_control_plane(sandbox);
        let registry = DockerRegistry::start();
        registry.add_image("pause", "1", &runnable(ARCHITECTURE, &[Layer::busybox()], &["sleep", "999999"]));
        let pause = format!("{}/pause:1", registry.addr());
        node::lay_network(sandbox);
        let nodes = (1..)
            .zip(runtimes)
            .map(|(number, release)| Node::start(sandbox, number, *release, &pause))
            .collect();
        let cluster = Self { nodes, _control_plane: control_plane, sandbox };
        for node in &cluster.nodes {
            node.fetch_pause(&pause);
            let name = format!("node/{}", node.name);
            cluster.wait_for(&name, "create");
            cluster.wait_for(&name, "condition=Ready");
        }
        cluster.wait_for("serviceaccount/default", "create");
        cluster
    }

    /// Runs `kubectl` with the words of `arguments`, and returns its output.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.sandbox.run(&format!("kubectl {arguments}"))
    }

    #[track_caller]
    pub fn get(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get --output json {arguments}"))).unwrap()
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.sandbox.write("object.json", object.to_string());
        self.kubectl("apply --filename object.json");
    }

    /// `condition` is as for `kubectl wait --for`.
    #[track_caller]
    pub fn wait_for(&self, objects: &str, condition: &str) {
        self.kubectl(&format!("wait {objects} --for {condition} --timeout 150s"));
    }

    /// Puts the images of an archive on every node.
    #[track_caller]
    pub fn load(&self, archive: &Path) {
        for node in &self.nodes {
            node.ctr("images import").arg(archive).succeeds();
        }
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        const REPORT: &str = "kubectl get events -A; kubectl get pods -A -o wide
            kubectl get pods -A --no-headers | while read -r namespace pod _; do
                kubectl logs -n $namespace $pod --all-containers --prefix --ignore-errors --tail 30
            done";
        if std::thread::panicking()
            && let Ok(report) = self.sandbox.command("sh -c").arg(REPORT).output()
        {
            eprintln!("--- the cluster ---\n{}", String::from_utf8_lossy(&report.stdout));
        }
    }
}

fn start_control_plane(sandbox: &Sandbox) -> Vec<Daemon> {
    let address = Sandbox::ADDRESS;
    let ca = TestCa::generate();
    let identity = ca.issue(&[address]);
    for (name, file) in
        [("ca.crt", &ca.cert_file()), ("tls.crt", &identity.cert_file), ("tls.key", &identity.key_file)]
    {
        sandbox.write(format!("kube/{name}"), std::fs::read(file).unwrap());
    }
    sandbox.write("kube/tokens.csv", format!("{TOKEN},admin,admin,system:masters\n"));
    let server = json!({ "server": format!("https://{address}:6443"), "certificate-authority": sandbox.path("kube/ca.crt") });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "test", "cluster": server }],
        "users": [{ "name": "admin", "user": { "token": TOKEN } }],
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
        "current-context": "test",
    });
    let config = sandbox.write(KUBECONFIG, config.to_string());
    let zones = format!(
        "cluster.local {{\n bind {address}\n kubernetes {{\n kubeconfig {} test\n }}\n}}\n",
        config.display()
    );
    sandbox.write("kube/Corefile", zones);

    let start = |program: &str, arguments: &str| {
        let mut command = Command::new(find_program(program));
        command.env_clear().current_dir(sandbox.path("kube")).args(arguments.split_whitespace());
        Daemon::spawn(program, &mut command)
    };
    let api_server = format!(
        "--etcd-servers http://127.0.0.1:2379 --advertise-address {address} --tls-cert-file tls.crt \
         --tls-private-key-file tls.key --token-auth-file tokens.csv --authorization-mode RBAC \
         --service-cluster-ip-range {SERVICE_NETWORK} --service-account-issuer test --service-account-key-file tls.crt \
         --service-account-signing-key-file tls.key --kubelet-preferred-address-types InternalIP"
    );
    let mut daemons = vec![start("etcd", "--data-dir etcd"), start("kube-apiserver", &api_server)];
    wait_until("the API server to be ready", || {
        sandbox.command("kubectl get --raw /readyz").output().unwrap().status.success()
    });
    let alone = format!("--kubeconfig {} --leader-elect=false --secure-port 0", config.display());
    daemons.extend([
        start("kube-controller-manager", &format!("{alone} --root-ca-file ca.crt")),
        start("kube-scheduler", &alone),
        start("coredns", ""),
    ]);
    daemons
}
