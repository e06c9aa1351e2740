//! `--docker-socket` with real engines: both image stores, and both builders.

use testkit::real::images::{ARCHITECTURE, greeter};
use testkit::real::{Containerd, DockerRegistry, Dockerd, Engine, Release, Run, Sandbox, find_program};
use testkit::{Pullgate, assert_mentions, wait_until};

use crate::support::{mirrors_yaml, pullgate, pushed_digest};

const SOCKET: &str = "/run/docker.sock";

/// Builds an image that prints `greeting`. Its first layer is the same every time.
pub fn build(sandbox: &Sandbox, builder: &str, name: &str, greeting: &str) {
    sandbox.write("context/greeting", greeting);
    sandbox.write(
        "context/Dockerfile",
        "FROM scratch\nCOPY busybox /\nCOPY greeting /\nCMD [\"/busybox\", \"cat\", \"/greeting\"]\n",
    );
    if !sandbox.path("context/busybox").exists() {
        std::fs::copy(find_program("busybox"), sandbox.path("context/busybox")).unwrap();
    }
    sandbox.run(&format!("{builder} build --quiet --tag {name} context"));
}

struct Desk<'a> {
    sandbox: &'a Sandbox,
    docker: Dockerd<'a>,
    upstream: DockerRegistry,
    gate: Pullgate,
    containerd: Containerd,
}

impl<'a> Desk<'a> {
    fn start(sandbox: &'a Sandbox, engine: Engine, flags: &[&str]) -> Self {
        let (docker, upstream) = (Dockerd::start_as(sandbox, engine), DockerRegistry::start());
        let (host, url) = (upstream.addr().to_string(), format!("http://{}", upstream.addr()));
        let launch = pullgate().registries(mirrors_yaml(&["docker.io", &host], &url));
        let gate = launch.args(["--docker-socket", SOCKET]).args(flags).start();
        for registry in ["docker.io", "registry.localhost:5001", &host] {
            let url = format!("http://{}", gate.addr());
            sandbox
                .write(format!("hosts/{registry}/hosts.toml"), format!("server = {url:?}\n[host.{url:?}]\n"));
        }
        Self { sandbox, docker, upstream, gate, containerd: Containerd::start(Release::System) }
    }

    #[track_caller]
    fn pull_and_run(&self, reference: &str) -> String {
        self.containerd.pull(&self.sandbox.path("hosts"), reference).succeeds();
        self.containerd.ctr(&format!("run --rm {reference} built-{}", fastrand::u32(..))).succeeds()
    }

    fn large_blobs(&self) -> usize {
        self.gate.files("cache/blobs").iter().filter(|it| it.metadata().unwrap().len() > 500_000).count()
    }
}

fn builds_and_loads_are_served_and_pulls_are_not(engine: Engine) {
    const APP: &str = "docker.io/library/app:dev";
    let sandbox = Sandbox::enter();
    let desk = Desk::start(&sandbox, engine, &[]);
    let Desk { docker, upstream, gate, .. } = &desk;
    upstream.add_image("library/app", "dev", &greeter(ARCHITECTURE, "from the registry"));

    let builders = if engine == Engine::System { &["docker"][..] } else { &["docker", "docker-buildx"] };
    for builder in builders {
        for greeting in ["first", "second"].map(|word| format!("{word} by {builder}")) {
            build(&sandbox, builder, "app:dev", &greeting);
            assert_eq!(desk.pull_and_run(APP), greeting);
            assert_eq!(desk.large_blobs(), 1);
        }
    }
    build(&sandbox, "docker", "registry.localhost:5001/own:1", "under our name");
    assert_eq!(desk.pull_and_run("registry.localhost:5001/own:1"), "under our name");

    // What is pushed is stored, though the engine could answer the client's probes.
    let pushed = format!("{}/app:dev", gate.addr());
    docker.run(&format!("tag app:dev {pushed}"));
    let digest = pushed_digest(&docker.run(&format!("push {pushed}"))).to_owned();
    assert_mentions(&gate.launch().run("ls --pushed"), &["app:dev", &digest]);
    assert_mentions(&desk.pull_and_run(APP), &["second by"]);

    docker.run("save --output app.tar app:dev");
    docker.run(&format!("rmi app:dev {pushed}"));
    assert_eq!(desk.pull_and_run(APP), "from the registry");
    docker.run("load --input app.tar");
    gate.launch().run("prune --cache");
    assert_mentions(&desk.pull_and_run(APP), &["second by"]);

    let tool = format!("{}/team/tool:1", upstream.addr());
    upstream.add_image("team/tool", "1", &greeter(ARCHITECTURE, "old"));
    docker.run(&format!("pull {tool}"));
    docker.run(&format!("tag {tool} renamed:1"));
    upstream.add_image("team/tool", "1", &greeter(ARCHITECTURE, "new"));
    assert_eq!(desk.pull_and_run(&tool), "new");
    assert_eq!(desk.pull_and_run("docker.io/library/renamed:1"), "old");
    wait_until("the page", || String::from_utf8_lossy(&gate.get("/").body).contains("kind=built"));
}

#[test]
fn the_distributions_engine() {
    builds_and_loads_are_served_and_pulls_are_not(Engine::System);
}

#[test]
fn a_new_engine_with_the_classic_store() {
    builds_and_loads_are_served_and_pulls_are_not(Engine::NewClassic);
}

#[test]
fn a_new_engine_with_containerds_store() {
    builds_and_loads_are_served_and_pulls_are_not(Engine::NewContainerd);
}

#[test]
fn the_policy_and_the_cap_apply_and_pulls_go_on_without_the_engine() {
    let sandbox = Sandbox::enter();
    let key = concat!(env!("CARGO_MANIFEST_DIR"), "/src/invariants/policy/cosign.pub");
    let policy =
        format!("deny: ['denied:1']\nimages: [{{match: library/signed, signedBy: [{{key: {key}}}]}}]\n");
    let policy = sandbox.write("policy.yaml", policy);
    let flags = ["--policy", policy.to_str().unwrap(), "--deny", "docker.io/library/barred"];
    let Desk { docker, upstream, mut gate, .. } = Desk::start(&sandbox, Engine::System, &flags);
    let manifest = |gate: &Pullgate, name: &str| gate.repo(name).ns("docker.io").manifest("1");
    for (name, status) in [("app", 200), ("denied", 403), ("barred", 403), ("signed", 404)] {
        build(&sandbox, "docker", &format!("{name}:1"), name);
        manifest(&gate, name).has_status(status);
    }
    let app = manifest(&gate, "app").json();
    assert!(gate.launch().remarks("prune --cache").contains("spared"));
    let layer = format!("blobs/{}", app["layers"][0]["digest"].as_str().unwrap());
    gate.repo("app").ns("docker.io").get(&layer).has_status(200);
    gate.restart_with(|launch| launch.args(["--cache-size", "1MiB"]));
    manifest(&gate, "app").is_error(503).mentions(&["from Docker", "--cache-size"]);

    drop(docker);
    let image = greeter(ARCHITECTURE, "public");
    upstream.add_image("library/public", "1", &image);
    manifest(&gate, "public").delivers(&image.manifest);
    gate.wait_for_log(&["Docker's images are not served", SOCKET]);
}
