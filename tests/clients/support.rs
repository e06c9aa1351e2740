//! Steps that several topics share.

use std::fs;

use testkit::Launch;
use testkit::real::{DockerRegistry, Dockerd, Run, Sandbox};

use crate::content::{BUSYBOX, Sample};

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

/// A name for pullgate that is not on loopback, so that clients verify its certificate.
pub const REGISTRY: &str = "registry.test:5001";

pub fn pullgate() -> Launch {
    Launch::new(env!("CARGO_BIN_EXE_pullgate"))
}

/// Starts `launch` as [`REGISTRY`], and saves its CA as `certs/ca.crt`.
#[track_caller]
pub fn start_as_registry(sandbox: &Sandbox, launch: Launch) -> testkit::Pullgate {
    sandbox.add_host("registry.test", Sandbox::ADDRESS);
    let server = launch.listen([":5001"]).args(["--alias", "registry.test"]).start();
    sandbox.write("certs/ca.crt", server.get("/ca.crt").has_status(200).body);
    server
}

/// A `registries.yaml` that sends each of `registries` to `endpoint`.
pub fn mirrors_yaml(registries: &[&str], endpoint: &str) -> String {
    let entry = |registry| format!("  {registry}: {{endpoint: ['{endpoint}']}}\n");
    format!("mirrors:\n{}", registries.iter().map(entry).collect::<String>())
}

#[track_caller]
pub fn shell(sandbox: &Sandbox, script: &str) -> String {
    sandbox.command("sh -ec").arg(script).succeeds()
}

/// Runs an image that Podman holds, and returns its output.
#[track_caller]
pub fn podman_run(sandbox: &Sandbox, reference: &str) -> String {
    // By default Podman raises these limits, which not every machine allows.
    let limits = "--ulimit nofile=1024:1024 --ulimit nproc=1024:1024";
    sandbox.run(&format!("podman run --rm --pull=never --network=none {limits} {reference}"))
}

/// Checks that the OCI layout in `directory` holds all of `sample`, byte for byte.
#[track_caller]
pub fn assert_layout_holds(sandbox: &Sandbox, directory: &str, sample: &Sample) {
    assert!(sandbox.read(format!("{directory}/index.json")).contains(sample.digest()));
    for part in sample.parts() {
        let file = sandbox.path(directory).join("blobs").join(part.digest.replace(':', "/"));
        assert!(fs::read(file).unwrap() == part.bytes, "{part:?} differs");
    }
}

/// Gives Docker the busybox sample as `name`, without involving pullgate.
#[track_caller]
pub fn load_busybox(docker: &Dockerd, name: &str) {
    let source = DockerRegistry::start();
    BUSYBOX.add_to(&source);
    let original = format!("{}/{}:1", source.addr(), BUSYBOX.repository);
    docker.run(&format!("pull {original}"));
    docker.run(&format!("tag {original} {name}"));
    docker.run(&format!("rmi {original}"));
}

/// The digest in what `docker push` printed.
#[track_caller]
pub fn pushed_digest(report: &str) -> &str {
    report.rsplit_once("digest: ").unwrap().1.split(' ').next().unwrap()
}
