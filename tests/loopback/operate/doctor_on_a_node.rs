//! `pullgate doctor`, on the files of each runtime.

use std::fs;
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use testkit::{FakeRegistry, Pullgate, TestCa};

use super::doctor::{Report, doctor_on};
use crate::command::run;
use crate::site::{login_page, pullgate};
use crate::yaml;

const CONFIG: &str = "etc/containerd/config.toml";
const DEFAULT_HOSTS: &str = "etc/containerd/certs.d/_default/hosts.toml";
const REGISTRY_TABLE: &str = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\n";

pub struct Node {
    pub root: TempDir,
    pub gate: Pullgate,
}

impl Node {
    pub fn new() -> Self {
        Self { root: TempDir::new().unwrap(), gate: pullgate().start() }
    }

    /// With the files that `setup` prints, where a path comes twice the first.
    pub fn set_up_for(target: &str) -> Self {
        let node = Self::new();
        let plan = run(&node.gate.launch(), &["setup", target, "--json", "--address", &node.url()]).json();
        for step in plan["steps"].as_array().unwrap().iter().rev() {
            if let Some(path) = step["path"].as_str() {
                node.write(&path[1..], step["content"].as_str().unwrap());
            }
        }
        node
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.gate.addr())
    }

    /// `PULLGATE` in `text` stands for its URL.
    pub fn write(&self, path: &str, text: &str) -> &Self {
        let path = self.root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("PULLGATE", &self.url())).unwrap();
        self
    }

    #[track_caller]
    pub fn doctor(&self) -> Report {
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
        let report = node.doctor();
        assert!(
            !report.finds(runtime, last, &[&node.url()]).finds("pullgate at", "server:ok", &[]).has_failure()
        );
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

/// Set up for containerd, without the directory for pushed images.
fn with_default_hosts(text: &str) -> Node {
    let node = Node::set_up_for("containerd");
    fs::remove_dir_all(node.root.path().join("etc/containerd/certs.d")).unwrap();
    node.write(DEFAULT_HOSTS, text);
    node
}

#[test]
fn the_path_of_a_mirror_is_read_as_containerd_reads_it() {
    let node = with_default_hosts("[host.'PULLGATE']");
    for (path, override_path, expected) in [
        ("/", false, "ok"),
        ("/v2/", false, "ok"),
        ("/v2", true, "ok"),
        ("/v2/a.test", true, "ok"),
        ("/v2/b.test", true, "warning"),
        ("/v2/a.test", false, "failed"),
        ("/a.test", false, "failed"),
        ("/a.test", true, "failed"),
        ("", true, "failed"),
    ] {
        let text = format!("[host.'PULLGATE{path}']\noverride_path = {override_path}");
        node.write("etc/containerd/certs.d/a.test/hosts.toml", &text);
        node.doctor().finds("containerd", &format!("a.test:{expected}"), &[]);
    }
    for (endpoint, expected) in
        [("PULLGATE/v2", "*:ok"), ("PULLGATE/", "*:failed"), ("PULLGATE/hub", "*:failed")]
    {
        node.write(CONFIG, &format!("{REGISTRY_TABLE}mirrors.'*'.endpoint = ['{endpoint}']"));
        node.doctor().finds("containerd", expected, &[]);
    }
}

#[test]
fn a_hosts_file_that_containerd_discards_or_cannot_use_fails() {
    let node = with_default_hosts("");
    for (text, words) in [
        ("\u{feff}[host.'PULLGATE']", "byte-order mark"),
        ("server = ['PULLGATE']\n[host]", "server must be"),
        ("[host.'PULLGATE']\ncapabilities = 'pull'", "capabilities must be"),
        ("[host.'PULLGATE']\nskip_verify = 'true'", "skip_verify must be"),
        ("[host.'PULLGATE']\ndial_timeout = '2'", "dial_timeout must be"),
        ("[host.'PULLGATE']\nclient = [['a']]", "client must be"),
        ("capabilities = ['pul']\n[host.'PULLGATE']", "no capability"),
        ("[host]\n'PULLGATE' = {}", "finds only hosts"),
        ("[host.'PULLGATE']\n[host.'http://a b']", "no URL"),
        ("[host.'PULLGATE']\n[host.'https://z.test']\nca = 'gone.crt'", "_default/gone.crt is missing"),
    ] {
        node.write(DEFAULT_HOSTS, text).doctor().finds("containerd", "*:failed", &[words]);
    }
    for (text, words) in [
        ("server = 'PULLGATE'", "without a [host] line"),
        ("[host.'PULLGATE']\ncapabilities = ['pull', 'resolve', 'referrers']", "before 2.2"),
        ("[host.'https://z.test']\ncapabilities = ['resolve']\n[host.'PULLGATE']", "tags are looked up past"),
    ] {
        node.write(DEFAULT_HOSTS, text).doctor().finds("containerd", "*:warning mirrors:failed", &[words]);
    }
}

#[test]
fn only_the_directories_that_containerd_would_use_count() {
    let elsewhere = "[host.'https://z.test']";
    for (name, expected) in
        [("registry-1.docker.io", "registry-1.docker.io"), ("default", "default"), ("*", "*/")]
    {
        let node = Node::set_up_for("containerd");
        fs::remove_dir_all(node.root.path().join("etc/containerd/certs.d/_default")).unwrap();
        node.write(&format!("etc/containerd/certs.d/{name}/hosts.toml"), "[host.'PULLGATE']");
        let warning = format!(r#""name":"{expected}","result":"warning""#);
        node.doctor().finds("containerd", "mirrors:failed", &[&warning]);
    }
    let node = with_default_hosts(elsewhere);
    node.write("etc/containerd/certs.d/r.test:5000/hosts.toml", "[host.'PULLGATE']")
        .write("etc/containerd/certs.d/r.test_5000_/hosts.toml", elsewhere)
        .write("later/a.test/hosts.toml", "[host.'PULLGATE']")
        .write(CONFIG, &format!("{REGISTRY_TABLE}config_path = '/etc/containerd/certs.d:/later'"));
    node.doctor().finds("containerd", "*:warning r.test:5000:warning mirrors:failed", &[]);
}

#[test]
fn a_kubelets_containerd_must_have_a_config_path_that_its_release_reads() {
    let node = Node::new();
    node.write("var/lib/kubelet/config.yaml", "").doctor().finds("runtimes", "all:warning", &["kubelet"]);
    node.write("run/containerd/containerd.sock", "").doctor().finds(
        "containerd",
        "config_path:failed",
        &["there is no"],
    );
    fs::remove_dir_all(node.root.path().join("run")).unwrap();
    node.write(DEFAULT_HOSTS, "[host.'PULLGATE']");
    node.doctor().finds("containerd", "config_path:failed *:ok", &[]);

    let table =
        |name: &str| format!("[plugins.'{name}'.registry]\nconfig_path = '/etc/containerd/certs.d'\n");
    let [v1, v2, v3] = ["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images"].map(table);
    node.write("etc/containerd/gpu.toml", "[plugins.'io.containerd.grpc.v1.cri'.containerd]");
    let list = v3.replace("certs.d", "certs.d:/other");
    let local = "[plugins.'io.containerd.cri.v1.images']\nuse_local_image_pull = true\n";
    for (config, works_in_1, works_in_2) in [
        (v1, true, false),
        (format!("version = 2\n{v2}"), true, true),
        (format!("version = 3\n{v3}"), true, true),
        (format!("version = 3\n{local}{list}"), true, true),
        (v2.clone(), false, false),
        (format!("version = 2\n{v3}"), false, true),
        (format!("version = 2\nimports = ['gpu.toml']\n{v2}"), false, true),
        (format!("version = 2\n{v2}configs.'r.test'.tls.ca_file = 'ca'"), false, true),
        (format!("version = 2\nimports = ['gone.toml']\n{v2}"), false, false),
        (format!("version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']\n{v2}"), false, false),
        (format!("version = 3\n{v2}"), false, false),
        (format!("version = 3\n{list}"), false, false),
        ("version = 3".into(), false, false),
        (String::new(), false, false),
    ] {
        node.write(CONFIG, &config);
        for (program, works) in
            [("containerd/containerd/cmd", works_in_1), ("containerd/containerd/v2/cmd", works_in_2)]
        {
            assert_eq!(
                !node.write("usr/bin/containerd", program).doctor().has_failure(),
                works,
                "{program}: {config}"
            );
        }
    }
}

#[test]
fn the_runtime_must_trust_pullgates_certificate() {
    let ca = TestCa::generate();
    let identity = ca.issue_for_loopback();
    let launch =
        pullgate().env("PULLGATE_TLS_CERT", &identity.cert_file).env("PULLGATE_TLS_KEY", &identity.key_file);
    let node = Node { gate: launch.start(), ..with_default_hosts("") };
    node.write("ours.crt", &ca.pem()).write("other.crt", &TestCa::generate().pem());
    // Without a scheme it is HTTPS, on loopback too.
    let table = format!("[host.'{}']\n", node.gate.addr());
    for (setting, expected) in [
        ("", "certificate:failed server:ok"),
        ("ca = '/other.crt'", "certificate:failed server:ok"),
        ("ca = ['/other.crt', '/ours.crt']", "certificate:ok server:ok"),
    ] {
        node.write(DEFAULT_HOSTS, &format!("{table}{setting}")).doctor().finds(
            "pullgate at https",
            expected,
            &[],
        );
    }
    assert!(!node.write(DEFAULT_HOSTS, &format!("{table}skip_verify = true")).doctor().has_failure());
    node.write("etc/ssl/certs/ca-certificates.crt", &ca.pem());
    assert!(!node.write(DEFAULT_HOSTS, &table).doctor().has_failure());
}

#[test]
fn docker_and_podman_must_ask_for_the_right_path() {
    let node = Node::new();
    for (mirror, expected) in
        [("PULLGATE/", "docker.io:ok"), ("PULLGATE/v2", "docker.io:failed"), ("gate.test", "settings:failed")]
    {
        node.write("etc/docker/daemon.json", &format!(r#"{{"registry-mirrors": ["{mirror}"]}}"#));
        node.doctor().finds("Docker", expected, &[]);
    }
    for (prefix, path, setting, expected) in [
        ("docker.io", "", "", "ok"),
        ("docker.io/library", "/library", "", "ok"),
        ("a.test/team", "/a.test/team", "", "ok"),
        ("a.test", "", "", "warning"),
        ("a.test", "/b.test", "", "warning"),
        ("a.test", "/a.test", "pull-from-mirror = 'tag-only'", "warning"),
    ] {
        let mirror = format!("location = '{}{path}'\ninsecure = true\n{setting}", node.gate.addr());
        node.write(
            "etc/containers/registries.conf",
            &format!("[[registry]]\nlocation = '{prefix}'\n[[registry.mirror]]\n{mirror}"),
        );
        node.doctor().finds("Podman", &format!("{prefix}:{expected}"), &[]);
    }
}

#[test]
fn a_port_that_is_not_mapped_to_a_running_pod_is_told_from_a_server_that_is_down() {
    let (node, unmapped) = (Node::new(), testkit::ReservedPort::on_loopback());
    let address = unmapped.addr.to_string();
    node.write(CONFIG, &format!("{REGISTRY_TABLE}config_path = '/etc/containerd/certs.d'\n"));
    let line = format!("--node-root {} --address {address}", node.root.path().display());
    pullgate().run(&format!("setup containerd --apply {line}"));
    let report =
        || String::from_utf8(pullgate().cli(&format!("doctor {line}")).output().unwrap().stdout).unwrap();
    node.write("var/lib/pullgate-node/.chart-owner", "pullgate/pullgate");
    testkit::assert_mentions(&report(), &["FAIL  server", "start pullgate"]);
    let _pod = pullgate().data_dir(node.root.path().join("var/lib/pullgate-node")).start();
    testkit::assert_mentions(&report(), &["FAIL  server", "hostPort is not mapped", "portmap", "Cilium"]);
}
