//! Each client pushes under the default `--tls auto`, whatever Docker Hub makes of the name, and gets it back.

use std::fs;

use serde_json::Value;
use testkit::real::{DockerRegistry, Dockerd, Run, Sandbox};
use testkit::{FakeRegistry, MIB, Pullgate, Reply, assert_mentions, seeded_bytes};

use crate::content::{BUSYBOX, CHART_VERSION, MULTI_PLATFORM, Sample, package_chart};
use crate::support::{
    REGISTRY, assert_layout_holds, load_busybox, mirrors_yaml, podman_run, pullgate, pushed_digest,
    start_as_registry,
};

struct Site {
    pullgate: Pullgate,
    hub: FakeRegistry,
    /// How many blob HEADs a push may send it.
    most_probes: usize,
    sandbox: Sandbox,
}

impl Site {
    fn with_silent_hub() -> Self {
        // Those that a client sends at once for two layers. After them it is known to be silent.
        let site = Self { most_probes: 2, ..Self::start() };
        site.hub.fall_silent();
        site
    }

    /// Docker Hub grants a token for any name, and refuses it again where it knows no such repository.
    fn with_denying_hub() -> Self {
        let site = Self::start();
        site.hub.require_token_from(&site.hub);
        let challenge = format!(r#"Bearer realm="{}",error="insufficient_scope""#, site.hub.url("/token"));
        site.hub.answer("/v2/", Reply::challenge(&challenge));
        site
    }

    fn start() -> Self {
        let sandbox = Sandbox::enter();
        let hub = FakeRegistry::start();
        let pullgate =
            start_as_registry(&sandbox, pullgate().registries(mirrors_yaml(&["docker.io"], &hub.url(""))));
        Self { pullgate, hub, most_probes: usize::MAX, sandbox }
    }

    /// Runs a Go program that trusts pullgate's CA and no other.
    #[track_caller]
    fn run_trusting(&self, line: &str) -> String {
        let mut command = self.sandbox.command(line);
        command.env("SSL_CERT_FILE", self.sandbox.path("certs/ca.crt")).env("COSIGN_PASSWORD", "").succeeds()
    }

    /// Puts `sample` in the OCI layout `source`, without involving pullgate.
    fn lay_out(&self, sample: &Sample) {
        let source = DockerRegistry::start();
        sample.add_to(&source);
        self.sandbox.run(&format!(
            "crane pull --format oci {}/{}:1 source",
            source.addr(),
            sample.repository
        ));
    }
}

fn docker(site: &Site) {
    site.sandbox.write(format!("/etc/docker/certs.d/{REGISTRY}/ca.crt"), site.sandbox.read("certs/ca.crt"));
    docker_round_trip(site, REGISTRY);
}

fn docker_round_trip(site: &Site, registry: &str) {
    let docker = Dockerd::start(&site.sandbox);
    let (first, second) = (format!("{registry}/app:1"), format!("{registry}/team/other:1"));
    load_busybox(&docker, &first);
    let report = docker.run(&format!("push {first}"));
    docker.run(&format!("tag {first} {second}"));
    assert_mentions(&docker.run(&format!("push {second}")), &["Mounted from app"]);
    assert!(
        site.hub.count("HEAD /blobs/") <= site.most_probes,
        "Docker's push kept waiting for the upstream"
    );

    for reference in [first, second] {
        docker.run("image prune --all --force");
        assert_mentions(
            &docker.run(&format!("pull {reference}")),
            &["Pull complete", pushed_digest(&report)],
        );
        assert_eq!(docker.run(&format!("run --rm --network none {reference}")), BUSYBOX.output);
    }
}

fn podman(site: &Site) {
    let (sandbox, reference) = (&site.sandbox, format!("{REGISTRY}/app:1"));
    site.lay_out(&BUSYBOX);
    let id = sandbox.run("podman pull --quiet oci:source");
    sandbox.run(&format!("podman push --cert-dir certs --digestfile digest {id} {reference}"));
    sandbox.run("podman rmi --all --force");

    assert_eq!(sandbox.run(&format!("podman pull --quiet --cert-dir certs {reference}")), id);
    let digest = sandbox.run(&format!("podman image inspect --format {{{{.Digest}}}} {reference}"));
    assert_eq!(digest, sandbox.read("digest"));
    assert_eq!(podman_run(sandbox, &reference), BUSYBOX.output);
}

fn skopeo(site: &Site) {
    let reference = format!("docker://{REGISTRY}/team/app:1");
    site.lay_out(&MULTI_PLATFORM);
    site.sandbox.run(&format!("skopeo copy --all --dest-cert-dir certs oci:source {reference}"));
    site.sandbox.run(&format!("skopeo copy --all --src-cert-dir certs {reference} oci:back"));
    assert_layout_holds(&site.sandbox, "back", &MULTI_PLATFORM);
}

fn crane(site: &Site) {
    crane_round_trip(site, REGISTRY, |line| site.run_trusting(line));
}

fn crane_round_trip(site: &Site, registry: &str, run: impl Fn(&str) -> String) {
    site.lay_out(&MULTI_PLATFORM);
    run(&format!("crane push source {registry}/team/app:1"));
    run(&format!("crane copy {registry}/team/app:1 {registry}/copy:2"));
    run(&format!("crane pull --format oci {registry}/copy:2 back"));
    assert_layout_holds(&site.sandbox, "back", &MULTI_PLATFORM);
    assert_eq!(run(&format!("crane catalog {registry}")), "copy\nteam/app");
}

fn oras(site: &Site) {
    let reference = format!("{REGISTRY}/unsigned/component-descriptors/kyma.project.io/module/keda:1.0.0");
    let oras = |arguments: &str| site.sandbox.run(&format!("oras {arguments} --ca-file certs/ca.crt"));
    let descriptor = seeded_bytes("descriptor", 2 * MIB);
    site.sandbox.write("descriptor.tar", &descriptor);
    site.sandbox.write("sbom.json", "{}");

    oras(&format!(
        "push {reference} descriptor.tar:application/vnd.ocm.software.component-descriptor.v2+yaml+tar"
    ));
    oras(&format!("attach --artifact-type application/spdx+json {reference} sbom.json"));
    oras(&format!("pull --output back {reference}"));
    assert!(fs::read(site.sandbox.path("back/descriptor.tar")).unwrap() == descriptor);
    let discovery = oras(&format!("discover --distribution-spec v1.1-referrers-api {reference}"));
    assert_mentions(&discovery, &["application/spdx+json"]);
}

fn helm(site: &Site) {
    let archive = package_chart(&site.sandbox);
    site.sandbox.run(&format!("helm push --ca-file certs/ca.crt {archive} oci://{REGISTRY}/charts"));
    site.sandbox.run(&format!("mv {archive} pushed.tgz"));
    let chart = format!("oci://{REGISTRY}/charts/demo --version {CHART_VERSION}");
    site.sandbox.run(&format!("helm pull --ca-file certs/ca.crt {chart}"));
    site.sandbox.run(&format!("cmp {archive} pushed.tgz"));
}

fn cosign(site: &Site) {
    site.lay_out(&BUSYBOX);
    site.run_trusting("cosign generate-key-pair");
    // Signatures are referrers in the bundle format, and a tag beside the image in the older one.
    for (repository, bundle) in [("team/referrer", true), ("team/tagged", false)] {
        let image = site.run_trusting(&format!("crane push source {REGISTRY}/{repository}:1"));
        let options = format!("--new-bundle-format={bundle} {image}");
        site.run_trusting(&format!(
            "cosign sign --yes --key cosign.key --use-signing-config=false --tlog-upload=false {options}"
        ));
        let verified =
            site.run_trusting(&format!("cosign verify --key cosign.pub --insecure-ignore-tlog {options}"));
        let verified: Value = serde_json::from_str(&verified).unwrap();
        assert_eq!(verified[0]["critical"]["image"]["docker-manifest-digest"], BUSYBOX.digest());

        let referrers = site.pullgate.repo(repository).get(&format!("referrers/{}", BUSYBOX.digest())).json();
        assert_eq!(referrers["manifests"].as_array().unwrap().len(), usize::from(bundle));
    }
}

macro_rules! beside_each_upstream {
    ($($client:ident),*) => {$(
        mod $client {
            use super::Site;

            #[test]
            fn pushes_while_the_upstream_is_silent() {
                super::$client(&Site::with_silent_hub());
            }

            #[test]
            fn pushes_while_the_upstream_denies_unknown_names() {
                super::$client(&Site::with_denying_hub());
            }
        }
    )*};
}

beside_each_upstream!(docker, podman, skopeo, crane, oras, helm, cosign);

#[test]
fn docker_needs_no_ca_on_localhost() {
    docker_round_trip(&Site::with_silent_hub(), "localhost:5001");
}

#[test]
fn crane_needs_no_ca_on_localhost() {
    let site = Site::with_denying_hub();
    crane_round_trip(&site, "localhost:5001", |line| site.sandbox.run(line));
}

#[test]
fn a_client_without_the_ca_refuses_any_other_name() {
    let site = Site::with_silent_hub();
    let refusal = site.sandbox.command(&format!("crane catalog {REGISTRY}")).fails();
    assert_mentions(&refusal, &["unknown authority"]);
}
