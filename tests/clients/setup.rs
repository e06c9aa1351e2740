//! The files that `pullgate setup` prints, put where it says, make real clients pull through pullgate.

use serde_json::Value;
use testkit::real::{Containerd, DockerRegistry, Dockerd, Release, Run, Sandbox};
use testkit::{Image, Pullgate, TestCa, assert_mentions};

use crate::content::BUSYBOX;
use crate::image::{docker_with_image, wait_until_listening};
use crate::support::{REGISTRY, mirrors_yaml, podman_run, pullgate, start_as_registry};

const FROM_HUB: &str = "docker.io/library/busybox:1";
const FROM_OTHER: &str = "other.test/library/busybox:1";
const PUSHED: &str = "registry.test:5001/pushed:1";

/// An image on a registry that clients can reach, and that pullgate refuses to.
const ONLY_DIRECT: &str = "direct.test/library/busybox:1";

/// The steps that `pullgate setup` prints for `arguments`.
fn steps(sandbox: &Sandbox, arguments: &str) -> Vec<Value> {
    let launch = pullgate();
    let mut command = launch.command();
    command.current_dir(sandbox.path("")).args(["setup", "--json"]).args(arguments.split_whitespace());
    let mut plan: Value = serde_json::from_str(&command.succeeds()).unwrap();
    serde_json::from_value(plan["steps"].take()).unwrap()
}

struct Site {
    _pullgate: Pullgate,
    _registries: [DockerRegistry; 2],
    sandbox: Sandbox,
}

impl Site {
    fn start() -> Self {
        let sandbox = Sandbox::enter();
        let ca = TestCa::generate();
        sandbox.add_host("direct.test", Sandbox::ADDRESS);
        sandbox.write("/etc/ssl/certs/direct.pem", ca.pem());
        let direct = DockerRegistry::options().listen(&format!("{}:443", Sandbox::ADDRESS));
        let registries = [DockerRegistry::start(), direct.tls(&ca.issue(&["direct.test"])).start()];
        registries.iter().for_each(|registry| BUSYBOX.add_to(registry));

        let upstream = registries[0].addr();
        let yaml = mirrors_yaml(&["docker.io", "other.test"], &format!("http://{upstream}"));
        let pullgate = start_as_registry(&sandbox, pullgate().registries(yaml));
        sandbox.run(&format!("crane copy {upstream}/library/busybox:1 localhost:5001/pushed:1"));
        Self { _pullgate: pullgate, _registries: registries, sandbox }
    }

    /// Writes the files for `arguments`, and returns the steps.
    fn apply(&self, arguments: &str) -> Vec<Value> {
        let steps = steps(&self.sandbox, arguments);
        for step in &steps {
            if let (Some(path), Some(content)) = (step["path"].as_str(), step["content"].as_str()) {
                self.sandbox.write(path, content);
            }
        }
        steps
    }
}

/// Options for each scheme, and whether they leave the client its fallback.
fn variants() -> [(String, bool); 4] {
    let https = format!("--address https://{REGISTRY} --ca-file certs/ca.crt");
    [
        (format!("--address {REGISTRY}"), true),
        (format!("--address {REGISTRY} --no-fallback"), false),
        (format!("{https} --no-fallback"), false),
        (https, true),
    ]
}

fn containerd_follows_setup(release: Release, config_version: u8) {
    let site = Site::start();
    for (options, fallback) in variants() {
        let steps = site.apply(&format!("containerd {options}"));
        let version = format!("version = {config_version}");
        let step =
            steps.iter().find(|step| step["description"].as_str().unwrap().contains(&version)).unwrap();
        let config = format!("{version}\n{}", step["content"].as_str().unwrap());

        let containerd = Containerd::start_with_config(release, &config);
        for reference in [FROM_HUB, FROM_OTHER, PUSHED] {
            assert_eq!(containerd.pull_through_cri(reference), Ok(()), "{options}");
        }
        let direct = containerd.pull_through_cri(ONLY_DIRECT);
        assert_eq!(direct.is_ok(), fallback, "{options}: {direct:?}");
    }
}

#[test]
fn containerd_pulls_for_the_kubelet() {
    containerd_follows_setup(Release::System, 2);
}

#[test]
fn containerd2_pulls_for_the_kubelet() {
    containerd_follows_setup(Release::Two, 3);
}

/// The file for a node that has none must suit every release.
#[test]
fn containerd_falls_back_to_the_registry_while_pullgate_is_down() {
    let site = Site::start();
    let steps = site.apply("containerd --address 127.0.0.1:9");
    let step =
        steps.iter().find(|step| step["description"].as_str().unwrap().contains("no such file")).unwrap();
    for release in [Release::System, Release::Two] {
        let containerd = Containerd::start_with_config(release, step["content"].as_str().unwrap());
        assert_eq!(containerd.pull_through_cri(ONLY_DIRECT), Ok(()));
        assert_mentions(&containerd.pull_through_cri(FROM_OTHER).unwrap_err(), &["127.0.0.1:9"]);
    }
}

#[test]
fn podman_pulls_by_the_usual_names() {
    let site = Site::start();
    for (options, fallback) in variants() {
        site.apply(&format!("podman {options} --mirror docker.io,other.test,direct.test"));
        for reference in [FROM_HUB, FROM_OTHER, PUSHED] {
            site.sandbox.run(&format!("podman pull {reference}"));
        }
        assert_eq!(podman_run(&site.sandbox, FROM_HUB), BUSYBOX.output);
        let direct = site.sandbox.command(&format!("podman pull {ONLY_DIRECT}")).output().unwrap();
        assert_eq!(direct.status.success(), fallback, "{options}: {direct:?}");
        site.sandbox.run("podman rmi --all --force");
    }
}

#[test]
fn docker_pulls_from_docker_hub_by_the_usual_name() {
    for (options, _) in variants().into_iter().filter(|&(_, fallback)| fallback) {
        let site = Site::start();
        site.apply(&format!("docker {options}"));
        let docker = Dockerd::start(&site.sandbox);
        for reference in ["busybox:1", PUSHED] {
            assert_mentions(&docker.run(&format!("pull {reference}")), &[BUSYBOX.digest()]);
        }
    }
}

#[test]
fn the_command_for_kind_starts_a_registry_on_its_network() {
    let sandbox = Sandbox::enter();
    let docker = docker_with_image(&sandbox);
    docker.run("network create kind");
    let steps = steps(&sandbox, "kind --address dev.localhost:5111");
    sandbox.run(steps.last().unwrap()["command"].as_str().unwrap());
    wait_until_listening(&sandbox, "dev.localhost", 5111).repo("app").push("1", &Image::small("app"));
}
