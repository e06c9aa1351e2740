//! The image as k3d 5.9 runs a registry, seen from the host and from a node. k3d needs images of its own,
//! so these tests repeat its Docker calls, with the settings in `deploy/k3d.yaml`.

use std::path::Path;

use serde_json::Value;
use testkit::real::images::{ARCHITECTURE, greeter};
use testkit::real::{Containerd, DockerRegistry, Dockerd, Release, Run, Sandbox};
use testkit::{TestCa, assert_mentions, sha256, wait_until};

use crate::builds::build;
use crate::content::BUSYBOX;
use crate::image::{docker_with_image, wait_until_listening};
use crate::support::{load_busybox, pushed_digest, shell};

const NAME: &str = "registry.localhost";
const NETWORK: &str = "k3d-test";

/// Images behind pullgate: the name asked of it, the name upstream, and the reference that a pod would give.
const PROXIED: [(&str, &str, &str); 3] = [
    ("alpine", "library/alpine", "docker.io/library/alpine"),
    ("quay.test/coreos/etcd", "quay/coreos/etcd", "quay.test/coreos/etcd"),
    ("rancher/pause", "docker-internal/rancher/pause", "docker.io/rancher/pause"),
];

fn registries_yaml() -> String {
    format!(
        r#"mirrors:
  docker.io:
    endpoint: ["http://{0}:7000"]
    rewrite:
      "^rancher/(.*)": "docker-internal/rancher/$1"
  quay.test:
    endpoint: ["http://{0}:7000/v2/quay"]
"#,
        Sandbox::ADDRESS
    )
}

struct Cluster<'a> {
    sandbox: &'a Sandbox,
    docker: Dockerd<'a>,
    /// `registries` in `deploy/k3d.yaml`.
    settings: Value,
    /// Stands in for the public CAs.
    ca: TestCa,
}

impl<'a> Cluster<'a> {
    fn create(sandbox: &'a Sandbox) -> Self {
        sandbox.write("pullgate/env", "PULLGATE_NO_DEFAULT_ENDPOINT=true\n");
        Self::with_registries(sandbox, &registries_yaml())
    }

    fn with_registries(sandbox: &'a Sandbox, yaml: &str) -> Self {
        sandbox.add_host(NAME, "127.0.0.1");
        sandbox.write("pullgate/registries.yaml", yaml);
        let mut config: Value = serde_saphyr::from_str(include_str!("../../deploy/k3d.yaml")).unwrap();
        let (docker, ca) = (docker_with_image(sandbox), TestCa::generate());
        let cluster = Self { sandbox, docker, settings: config["registries"].take(), ca };
        cluster.docker.run(&format!("network create {NETWORK}"));
        cluster.start_registry();
        cluster
    }

    fn start_registry(&self) {
        let create = &self.settings["create"];
        let [name, host, port, image] =
            ["name", "host", "hostPort", "image"].map(|key| create[key].as_str().unwrap());
        let volumes = create["volumes"].as_array().unwrap().iter();
        let volumes: String = volumes.map(|it| format!(" --volume {}", it.as_str().unwrap())).collect();
        let mounted = self.sandbox.path("pullgate");
        self.docker.run(&format!(
            "create --name {name} --hostname {name} --privileged --init --restart unless-stopped
             --tmpfs /run --tmpfs /var/run --env K3S_KUBECONFIG_OUTPUT=/output/kubeconfig.yaml
             --publish {host}:{port}:5000 {volumes} --volume {}:/etc/pullgate:ro
             --volume {}:/etc/ssl/certs/ca-certificates.crt:ro {image}",
            mounted.display(),
            self.ca.cert_file().display(),
        ));
        self.docker.run(&format!("network connect {NETWORK} {name}"));
        self.docker.run(&format!("start {name}"));
        wait_until_listening(self.sandbox, name, 5001);
    }

    /// Pushes from the host, and returns the digest.
    fn push(&self, repository: &str) -> String {
        let reference = format!("{NAME}:5001/{repository}:1");
        load_busybox(&self.docker, &reference);
        pushed_digest(&self.docker.run(&format!("push {reference}"))).into()
    }

    /// Starts the container `node`: containerd on the cluster's network, with the machine's programs.
    fn start_node(&self, release: Release) {
        self.write_hosts_files();
        load_busybox(&self.docker, "node");
        let programs = release.directory();
        let libraries = ["/usr", "/lib", "/lib64"].into_iter().filter(|path| Path::new(path).exists());
        let mounts: String = libraries.map(|path| format!(" --volume {path}:{path}:ro")).collect();
        self.docker.run(&format!(
            "run --detach --name node --network {NETWORK} --tmpfs /run --tmpfs /var/lib {mounts}
             --cap-add SYS_ADMIN --security-opt apparmor=unconfined
             --volume {}:/programs:ro --volume {}:/hosts:ro --env PATH=/programs:/usr/bin:/bin node containerd",
            programs.display(),
            self.sandbox.path("hosts").display(),
        ));
        wait_until("the node's containerd", || {
            shell(self.sandbox, "docker logs node 2>&1").contains("booted")
        });
    }

    /// What k3s makes of the two entries that k3d generates, and of the wildcard in `deploy/k3d.yaml`.
    fn write_hosts_files(&self) {
        let registries: Value = serde_saphyr::from_str(self.settings["config"].as_str().unwrap()).unwrap();
        let internal = format!("http://{NAME}:5000");
        for (registry, endpoint) in [
            (format!("{NAME}:5000"), internal.as_str()),
            (format!("{NAME}:5001"), internal.as_str()),
            ("_default".into(), registries["mirrors"]["*"]["endpoint"][0].as_str().unwrap()),
        ] {
            let hosts = format!("[host.\"{endpoint}/v2\"]\ncapabilities = [\"pull\", \"resolve\"]\n");
            self.sandbox.write(format!("hosts/{registry}/hosts.toml"), hosts);
        }
    }

    #[track_caller]
    fn assert_node_pulls(&self, reference: &str, digest: &str) {
        self.docker.run(&format!("exec node ctr images pull --hosts-dir /hosts {reference}"));
        assert_mentions(&self.docker.run(&format!("exec node ctr images list name=={reference}")), &[digest]);
    }

    /// Reads the image as a controller in a pod does: by the host's reference, with no mirror settings.
    #[track_caller]
    fn assert_pod_reads(&self, repository: &str, digest: &str) {
        // curl takes every name under .localhost for loopback, so it is told what the network's DNS says.
        let answer = self.docker.run(&format!("exec node getent ahostsv4 {NAME}"));
        let address = answer.split(' ').next().unwrap();
        let curl = |arguments: String| {
            let resolve = format!("--resolve {NAME}:5000:{address} --resolve {NAME}:5001:{address}");
            self.docker.run(&format!("exec node curl --silent --show-error --fail {resolve} {arguments}"))
        };
        curl(format!("--output /run/ca.crt http://{NAME}:5001/ca.crt"));

        for origin in ["https", "http"]
            .map(|scheme| [5001, 5000].map(|port| format!("{scheme}://{NAME}:{port}")))
            .concat()
        {
            let fetch = |path: &str| curl(format!("--cacert /run/ca.crt {origin}/v2/{repository}/{path}"));
            let manifest = fetch("manifests/1");
            assert_eq!(sha256(manifest.as_bytes()), digest, "{origin}");
            let manifest: Value = serde_json::from_str(&manifest).unwrap();
            let config = manifest["config"]["digest"].as_str().unwrap();
            assert_eq!(sha256(fetch(&format!("blobs/{config}")).as_bytes()), config, "{origin}");
        }
    }
}

/// An upstream that holds [`PROXIED`], and their digests.
fn stocked_upstream() -> (DockerRegistry, [String; 3]) {
    let upstream = DockerRegistry::options().listen(&format!("{}:7000", Sandbox::ADDRESS)).start();
    let digests = PROXIED.map(|(name, stored_as, _)| {
        let image = greeter(ARCHITECTURE, name);
        upstream.add_image(stored_as, "1", &image);
        image.manifest.digest
    });
    (upstream, digests)
}

fn one_name_serves_host_pods_and_nodes(release: Release) {
    let sandbox = Sandbox::enter();
    let (_upstream, digests) = stocked_upstream();
    let cluster = Cluster::create(&sandbox);
    cluster.start_node(release);

    let pushed = "unsigned/component-descriptors/kyma.project.io/module/keda";
    let digest = cluster.push(pushed);
    cluster.assert_pod_reads(pushed, &digest);
    for port in [5001, 5000] {
        cluster.assert_node_pulls(&format!("{NAME}:{port}/{pushed}:1"), &digest);
    }

    for ((name, _, usual_reference), digest) in PROXIED.iter().zip(&digests) {
        cluster.assert_node_pulls(&format!("{usual_reference}:1"), digest);
        let reference = format!("{NAME}:5001/{name}:1");
        cluster.assert_node_pulls(&reference, digest);
        cluster.assert_pod_reads(name, digest);
        assert_mentions(&cluster.docker.run(&format!("pull {reference}")), &[digest]);
        assert_eq!(cluster.docker.run(&format!("run --rm --network none {reference}")), *name);
    }
}

#[test]
fn one_name_serves_the_host_pods_and_containerd() {
    one_name_serves_host_pods_and_nodes(Release::System);
}

#[test]
fn one_name_serves_the_host_pods_and_containerd2() {
    one_name_serves_host_pods_and_nodes(Release::Two);
}

/// Both upstreams are containers, which pullgate finds by Docker's DNS under k3d's hostname.
#[test]
fn what_one_node_pulled_from_a_mirror_and_an_unlisted_registry_another_pulls_in_an_outage() {
    const MIRROR: &str = "mirror.localhost";
    const UNLISTED: &str = "unlisted.test";
    let sandbox = Sandbox::enter();
    let rewrite = r#"{"^rancher/(.*)": "docker-internal/rancher/$1"}"#;
    let yaml = format!("mirrors: {{docker.io: {{endpoint: ['http://{MIRROR}:5000'], rewrite: {rewrite}}}}}");
    let cluster = Cluster::with_registries(&sandbox, &yaml);
    let docker = &cluster.docker;
    cluster.start_node(Release::System);

    // The guard takes these addresses for public. They lead nowhere else, and nodes cannot reach them.
    docker.run("network create --internal --subnet 11.213.0.0/24 outside");
    docker.run(&format!("network connect outside {NAME}"));
    let mirror = DockerRegistry::options().listen(":5000");
    let mirror = mirror.start_in_container(&format!("--name {MIRROR} --network {NETWORK} node"));
    let unlisted = DockerRegistry::options().listen(":443").tls(&cluster.ca.issue(&[UNLISTED]));
    let unlisted = unlisted.start_in_container(&format!("--name {UNLISTED} --network outside node"));

    let images = [
        ("docker.io/rancher/pause", &mirror, "docker-internal/rancher/pause"),
        ("unlisted.test/team/tool", &unlisted, "team/tool"),
        ("docker.io/team/app", &mirror, "team/app"),
    ]
    .map(|(name, registry, stored_as)| {
        let image = greeter(ARCHITECTURE, name);
        registry.add_image(stored_as, "1", &image);
        cluster.assert_node_pulls(&format!("{name}:1"), &image.manifest.digest);
        (name, registry, stored_as, image)
    });
    let base = &images[0].3.layers[0].digest;
    for (_, registry, stored_as, image) in &images {
        assert_eq!(&image.layers[0].digest, base);
        let request = format!("/v2/{stored_as}/blobs/{base}");
        wait_until("the base layer to be confirmed", || registry.daemon().log().contains(&request));
    }
    let log = shell(&sandbox, &format!("docker logs {NAME} 2>&1"));
    let asked = |name: &str| log.contains(&format!("path=/v2/{name}/blobs/{base}"));
    assert_eq!(["rancher/pause", "team/tool", "team/app"].map(asked), [true, false, false], "{log}");

    docker.run(&format!("rm --force node {MIRROR} {UNLISTED}"));
    cluster.start_node(Release::Two);
    assert_eq!(docker.run("exec node ctr content list --quiet"), "");
    for (name, .., image) in &images {
        cluster.assert_node_pulls(&format!("{name}:1"), &image.manifest.digest);
    }
    let ready = docker.run("exec node ctr images check --quiet");
    assert_eq!(ready.lines().count(), images.len(), "{ready}");
}

#[test]
fn pushed_and_cached_images_outlive_the_cluster() {
    let sandbox = Sandbox::enter();
    let (upstream, _) = stocked_upstream();
    let cluster = Cluster::create(&sandbox);
    let run = |name: &str| cluster.docker.run(&format!("run --rm --network none {NAME}:5001/{name}:1"));
    cluster.push("app");
    run("rancher/pause");

    drop(upstream);
    cluster.docker.run(&format!("stop {NAME}"));
    cluster.docker.run(&format!("rm --volumes {NAME}"));
    cluster.docker.run(&format!("rmi {NAME}:5001/app:1 {NAME}:5001/rancher/pause:1"));
    cluster.start_registry();
    assert_eq!(run("app"), BUSYBOX.output);
    assert_eq!(run("rancher/pause"), "rancher/pause");
}

/// With the mount, the variable and the permission that the guide gives.
#[test]
fn a_node_runs_an_image_that_was_only_built_and_then_its_rebuild() {
    const APP: &str = "docker.io/library/app:dev";
    let sandbox = Sandbox::enter();
    let mut cluster = Cluster::create(&sandbox);
    sandbox.write(
        "pullgate/env",
        "PULLGATE_NO_DEFAULT_ENDPOINT=true\nPULLGATE_DOCKER_SOCKET=/var/run/docker.sock\n",
    );
    cluster.settings["create"]["volumes"]
        .as_array_mut()
        .unwrap()
        .push("/var/run/docker.sock:/var/run/docker.sock".into());
    cluster.docker.run(&format!("rm --force {NAME}"));
    cluster.start_registry();
    let advice = "setfacl -m u:65532:rw /var/run/docker.sock";
    wait_until("the advice", || shell(&sandbox, &format!("docker logs {NAME} 2>&1")).contains(advice));
    sandbox.run(advice);

    // The node's container cannot start containers, so another containerd runs with the same files.
    cluster.write_hosts_files();
    let address = cluster.docker.run(&format!("inspect --format {{{{.NetworkSettings.IPAddress}}}} {NAME}"));
    sandbox.write("/etc/hosts", format!("127.0.0.1 localhost\n{address} {NAME}\n"));
    let config = format!(
        "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".registry]\nconfig_path = {:?}\n",
        sandbox.path("hosts")
    );
    let node = Containerd::start_with_config(Release::System, &config);
    for greeting in ["first", "second"] {
        build(&sandbox, "docker", "app:dev", greeting);
        node.pull_through_cri("app:dev").unwrap();
        assert_eq!(node.ctr(&format!("--namespace k8s.io run --rm {APP} only-built")).succeeds(), greeting);
    }
}
