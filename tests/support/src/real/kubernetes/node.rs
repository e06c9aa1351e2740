//! A node: containerd, the kubelet and kube-proxy, with an address and files of their own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use super::KUBECONFIG;
use crate::poll::wait_until;
use crate::real::containerd::call_image_service;
use crate::real::{Daemon, Release, Run, Sandbox, find_program};

const GATEWAY: &str = "192.0.2.1";
const POD_NETWORK: &str = "198.51.100.0/24";
const SOCKET: &str = "/run/containerd/containerd.sock";

pub struct Node<'a> {
    pub name: String,
    pub address: String,
    daemon: Option<Daemon>,
    sandbox: &'a Sandbox,
}

pub(super) fn lay_network(sandbox: &Sandbox) {
    sandbox.run("ip link add lan up type bridge");
    sandbox.run(&format!("ip address add {GATEWAY}/24 dev lan"));
    sandbox.run("sysctl -qw net.ipv4.ip_forward=1");
}

impl<'a> Node<'a> {
    /// `number` is from 1 to 7.
    pub(super) fn start(sandbox: &'a Sandbox, number: u8, release: Release, pause: &str) -> Self {
        let (name, address) = (format!("node-{number}"), format!("192.0.2.{}", 10 + number));
        let pods = format!("198.51.100.{}/27", 32 * number);
        for line in [
            format!("netns add {name}"),
            format!("link add {name} up master lan type veth peer eth0 netns {name}"),
            format!("-netns {name} link set lo up"),
            format!("-netns {name} link set eth0 up"),
            format!("-netns {name} address add {address}/24 dev eth0"),
            format!("-netns {name} route add default via {GATEWAY}"),
            format!("route add {pods} via {address}"),
        ] {
            sandbox.run(&format!("ip {line}"));
        }
        let mut node = Self { name, address, daemon: None, sandbox };
        node.configure(&pods, pause);

        let mut command = Daemon::contained(&find_program("nsenter"));
        command.env("PATH", format!("{}:{}", release.directory().display(), std::env::var("PATH").unwrap()));
        command.arg(format!("--net=/run/netns/{}", node.name));
        command.args(["unshare", "--uts", "--cgroup", "bash", "-c", include_str!("node.sh"), "node.sh"]);
        command
            .args([&node.name, &node.address])
            .args([node.path(""), sandbox.path(KUBECONFIG)])
            .arg(POD_NETWORK);
        node.daemon = Some(Daemon::spawn(&node.name, &mut command));
        node
    }

    fn configure(&self, pods: &str, pause: &str) {
        let containerd = format!(
            r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{pause}"
  restrict_oom_score_adj = true
  cni.bin_dir = "/usr/lib/cni"
  registry.config_path = "/etc/containerd/certs.d"
"#
        );
        self.write("/etc/containerd/config.toml", &containerd);
        let ipam = json!({ "type": "host-local", "subnet": pods, "routes": [{ "dst": "0.0.0.0/0" }] });
        let plugins = json!([
            { "type": "bridge", "isGateway": true, "hairpinMode": true, "ipam": ipam },
            { "type": "portmap", "capabilities": { "portMappings": true } },
        ]);
        let network = json!({ "cniVersion": "0.4.0", "name": "pods", "plugins": plugins });
        self.write("/etc/cni/net.d/10-pods.conflist", &network.to_string());
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
            "authorization": { "mode": "AlwaysAllow" },
            "clusterDNS": [Sandbox::ADDRESS],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "failCgroupV1": false,
            "failSwapOn": false,
            "evictionHard": { "memory.available": "0%" },
            "imageGCHighThresholdPercent": 100,
            "syncFrequency": "3s",
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        });
        self.write("/kubelet.json", &kubelet.to_string());
    }

    pub(super) fn fetch_pause(&self, pause: &str) {
        wait_until("the node's containerd", || self.path(SOCKET).exists());
        self.ctr(&format!("images pull --plain-http {pause}")).succeeds();
    }

    /// Where the test finds a path under the node's `/etc/containerd` or `/var/lib`.
    pub fn path(&self, path: &str) -> PathBuf {
        self.sandbox.path(&self.name).join(path.trim_start_matches('/'))
    }

    pub fn write(&self, path: &str, text: &str) {
        self.sandbox.write(self.path(path), text);
    }

    /// `ctr` on the kubelet's images, with the words of `arguments`.
    pub fn ctr(&self, arguments: &str) -> Command {
        self.sandbox
            .command(&format!("ctr --address {} --namespace k8s.io {arguments}", self.path(SOCKET).display()))
    }

    /// Pulls as the kubelet does, but only once.
    pub fn pull(&self, reference: &str) -> Result<(), String> {
        call_image_service(&self.path(SOCKET), "PullImage", reference, None)
    }

    #[track_caller]
    pub fn remove_image(&self, reference: &str) {
        call_image_service(&self.path(SOCKET), "RemoveImage", reference, None).unwrap();
    }

    /// Whether a program on the node gets a 200 from `url`.
    pub fn reaches(&self, url: &str) -> bool {
        let line = format!("nsenter --net=/run/netns/{} curl --fail --max-time 5 {url}", self.name);
        self.sandbox.command(&line).output().unwrap().status.success()
    }
}

impl Drop for Node<'_> {
    /// Its containers' control groups are the one thing that a node would leave behind on the machine.
    fn drop(&mut self) {
        const ONCE_EMPTY: &str = "for _ in $(seq 50); do
            find /sys/fs/cgroup -depth -type d \\( -false \"$@\" \\) -delete 2>/dev/null && break; sleep 0.1
        done";
        drop(self.daemon.take());
        let tasks = fs::read_dir(self.path("/run/containerd/io.containerd.runtime.v2.task/k8s.io"));
        let mut remove = self.sandbox.command("sh -c");
        remove.args([ONCE_EMPTY, "sh"]);
        for task in tasks.into_iter().flatten().flatten() {
            remove.args(["-o", "-name"]).arg(task.file_name());
        }
        let _ = remove.output();
    }
}
