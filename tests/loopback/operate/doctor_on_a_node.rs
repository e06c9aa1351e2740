//! `pullgate doctor`, on the files of each runtime.

use std::fs;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use testkit::{FakeRegistry, Pullgate};

use super::doctor::{Report, doctor_on};
use crate::command::run;
use crate::site::{login_page, pullgate};
use crate::yaml;

const CONFIG: &str = "etc/containerd/config.toml";
const DEFAULT_HOSTS: &str = "etc/containerd/certs.d/_default/hosts.toml";
const REGISTRY_TABLE: &str = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\n";

struct Node {
    root: TempDir,
    gate: Pullgate,
}

impl Node {
    fn new() -> Self {
        Self { root: TempDir::new().unwrap(), gate: pullgate().start() }
    }

    /// With the files that `setup` prints, where a path comes twice the first.
    fn set_up_for(target: &str) -> Self {
        let node = Self::new();
        let plan = run(&node.gate.launch(), &["setup", target, "--json", "--address", &node.url()]).json();
        for step in plan["steps"].as_array().unwrap().iter().rev() {
            if let Some(path) = step["path"].as_str() {
                node.write(&path[1..], step["content"].as_str().unwrap());
            }
        }
        node
    }

    fn url(&self) -> String {
        format!("http://{}", self.gate.addr())
    }

    /// `PULLGATE` in `text` stands for its URL.
    fn write(&self, path: &str, text: &str) -> &Self {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("PULLGATE", &self.url())).unwrap();
        self
    }

    #[track_caller]
    fn doctor(&self) -> Report {
        doctor_on(&self.root, &self.gate.launch(), &["--listen", &self.gate.addr().to_string()])
    }
}

#[test]
fn what_setup_prints_passes_while_pullgate_runs() {
    for (target, runtime, last) in [
        ("containerd", "containerd", "*:ok"),
        ("docker", "Docker", "docker.io:ok"),
        ("podman", "Podman", "registry.k8s.io:ok"),
    ] {
        let node = Node::set_up_for(target);
        node.doctor().finds(runtime, last, &[&node.url()]).finds("pullgate at", "server:ok", &[]);
    }
}

#[test]
fn the_address_that_the_runtime_uses_must_be_a_running_pullgate() {
    let (node, other) = (Node::new(), FakeRegistry::start());
    node.write("etc/docker/daemon.json", &format!(r#"{{"registry-mirrors": ["{}"]}}"#, other.url("")));
    node.doctor().finds("Docker", "docker.io:warning", &["goes past pullgate", "pullgate setup docker"]);
    assert_eq!(other.connections(), 0);

    let doctor = || doctor_on(&node.root, &node.gate.launch(), &["--address", &other.host()]);
    other.answer("", login_page());
    doctor().finds("pullgate at", "server:failed", &["something else"]);
    other.stop();
    doctor().finds("pullgate at", "server:failed", &["refused", "start pullgate"]);
}

#[test]
fn containerd_must_be_told_to_read_hosts_files() {
    let node = Node::set_up_for("containerd");
    node.write(CONFIG, REGISTRY_TABLE).doctor().finds(
        "containerd",
        "*:ok",
        &[r#""config_path","result":"failed""#],
    );
    let with_path = format!("{REGISTRY_TABLE}config_path = '/etc/containerd/certs.d'\n");
    node.write(CONFIG, &with_path.replace("certs.d", "certs.d:/etc/docker/certs.d")).doctor().finds(
        "containerd",
        "*:ok",
        &[r#""config_path","result":"warning""#, "a list", "single directory"],
    );
    let inline = "mirrors.'docker.io'.endpoint = ['PULLGATE']\n";
    node.write(CONFIG, &(with_path.clone() + inline)).doctor().finds(
        "containerd",
        "settings:failed",
        &["both"],
    );
    node.write(CONFIG, &format!("{REGISTRY_TABLE}{inline}")).doctor().finds(
        "containerd",
        "docker.io:ok",
        &[],
    );

    node.write("etc/containerd/conf.d/mirror.toml", &with_path)
        .write(CONFIG, "version = 2\nimports = ['conf.d/*.toml']");
    node.write("run/containerd/containerd.sock", "").doctor().finds("containerd", "*:ok", &[]);
    let socket = fs::File::open(node.root.path().join("run/containerd/containerd.sock")).unwrap();
    socket.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
    node.doctor().finds("containerd", "*:ok restart:warning", &["systemctl restart containerd"]);
    node.write(CONFIG, "disabled_plugins = ['cri']").doctor().finds("runtimes", "all:skipped", &[]);
}

#[test]
fn the_containerd_that_came_with_docker_counts_only_beside_a_kubelet() {
    let node = Node::new();
    node.write(CONFIG, REGISTRY_TABLE).write("var/lib/docker/engine-id", "");
    assert!(!node.doctor().finds("Docker", "docker.io:warning", &[]).has_failure());
    node.write("var/lib/kubelet/config.yaml", "").doctor().finds("containerd", "config_path:failed", &[]);
}

#[test]
fn a_hosts_file_that_does_not_do_what_it_seems_to_is_found() {
    let node = Node::set_up_for("containerd");
    for (text, expected, words) in [
        ("[host.'PULLGATE']\ncapabilities = ['pull', 'reslove']", "*:failed", "reslove"),
        ("[host.'PULLGATE']\n\ncapabilities = pull", "*:failed", "hosts.toml:3"),
        ("[host.'PULLGATE']\ncapabilities = ['pull']", "*:warning mirrors:failed", "tags are looked up past"),
        (
            "[host.'https://z.test']\n[host.'PULLGATE']",
            "*:warning mirrors:failed",
            "only when https://z.test",
        ),
    ] {
        fs::remove_dir_all(node.root.path().join("etc/containerd/certs.d")).unwrap();
        node.write(DEFAULT_HOSTS, text).doctor().finds("containerd", expected, &[words]);
    }
    node.write(DEFAULT_HOSTS, "server = 'PULLGATE'\n[host]")
        .write("etc/containerd/certs.d/r.test_5000_/ca.crt", "");
    node.doctor().finds("containerd", "*:ok r.test:5000:warning", &["the registry itself"]);
}

#[test]
fn k3s_and_rke2_count_only_once_they_have_written_their_hosts_files() {
    for (target, name) in [("k3s", "k3s"), ("rke2", "RKE2")] {
        let node = Node::set_up_for(target);
        node.doctor().finds(name, "*:failed", &[&format!("restart {target}")]);
        let hosts = format!("var/lib/rancher/{target}/agent/etc/containerd/certs.d/_default/hosts.toml");
        node.write(&hosts, "[host]\n[host.\"PULLGATE/v2\"]\n  capabilities = [\"pull\", \"resolve\"]\n");
        node.doctor().finds(name, "*:ok", &[]);
        let with_rewrite = yaml::mirror("*", &[node.url()]) + &yaml::rancher_rewrite();
        node.write(&format!("etc/rancher/{target}/registries.yaml"), &with_rewrite);
        node.doctor().finds(name, "*:ok *:warning", &["rewrites"]);
    }
}

#[test]
fn cri_o_must_send_tags_through_pullgate() {
    let node = Node::new();
    node.write("etc/crio/crio.conf", "").doctor().finds(
        "CRI-O",
        "mirrors:failed",
        &["pullgate setup podman"],
    );
    let mirror = format!(
        "[[registry]]\nlocation = 'a.test'\n[[registry.mirror]]\nlocation = '{}/a.test'\ninsecure = true\n",
        node.gate.addr()
    );
    node.write("etc/containers/registries.conf", &mirror).doctor().finds("CRI-O", "a.test:ok", &[]);
    node.write("etc/containers/registries.conf.d/99.conf", &(mirror + "pull-from-mirror = 'digest-only'"));
    node.doctor().finds("CRI-O", "a.test:warning mirrors:failed", &["by tag", "99.conf"]);
}
