//! Each client pulls through a cold pullgate, from the reference registry.

use std::fs;

use testkit::real::{Containerd, DockerRegistry, Dockerd, Release, Run, Sandbox};
use testkit::{Pullgate, TestCa, assert_mentions};

use crate::content::{CHART_VERSION, Sample, chart_artifact, package_chart, samples};
use crate::support::{assert_layout_holds, podman_run, pullgate, shell};

#[derive(Clone, Copy)]
enum Upstream {
    Open,
    WithTlsAndPassword,
}

/// A pullgate on `localhost:5000`, whose upstream stands in for both `docker.io` and `upstream.test`.
struct Site {
    _pullgate: Pullgate,
    upstream: DockerRegistry,
    _ca: TestCa,
    sandbox: Sandbox,
}

impl Site {
    fn start(kind: Upstream) -> Self {
        let sandbox = Sandbox::enter();
        let ca = TestCa::generate();
        let options = DockerRegistry::options().listen("127.0.0.1:7000");
        let (options, scheme, configs) = match kind {
            Upstream::Open => (options, "http", String::new()),
            Upstream::WithTlsAndPassword => (
                options.tls(&ca.issue_for_loopback()).htpasswd("mirror", "s3cret"),
                "https",
                format!(
                    "configs:
  127.0.0.1:7000:
    auth: {{username: mirror, password: s3cret}}
    tls: {{ca_file: {:?}}}",
                    ca.cert_file()
                ),
            ),
        };
        let upstream = options.start();
        let registries = format!(
            "mirrors:
  docker.io: {{endpoint: ['{scheme}://127.0.0.1:7000']}}
  upstream.test: {{endpoint: ['{scheme}://127.0.0.1:7000']}}
{configs}"
        );
        let pullgate = pullgate().listen(["127.0.0.1:5000"]).registries(registries).start();
        Self { _pullgate: pullgate, upstream, _ca: ca, sandbox }
    }

    /// Fills the upstream with the sample images.
    fn stock(&self) -> [&'static Sample; 3] {
        samples().map(|sample| {
            sample.add_to(&self.upstream);
            sample
        })
    }
}

fn docker(site: &Site) {
    let docker = Dockerd::start(&site.sandbox);
    for sample in site.stock() {
        let name = format!("localhost:5000/{}", sample.repository);
        docker.run(&format!("pull {name}:1"));
        let digests = docker.run(&format!("image inspect --format {{{{.RepoDigests}}}} {name}:1"));
        assert_eq!(digests, format!("[{name}@{}]", sample.digest()));
        assert_eq!(docker.run(&format!("run --rm --network none {name}:1")), sample.output);
    }
}

fn containerd(site: &Site, release: Release) {
    let containerd = Containerd::start(release);
    let mirror = "[host.\"http://localhost:5000\"]\ncapabilities = [\"pull\", \"resolve\"]\n";
    for (sample, registry) in site.stock().into_iter().zip(["docker.io", "upstream.test", "upstream.test"]) {
        site.sandbox.write(format!("hosts/{registry}/hosts.toml"), mirror);
        let reference = format!("{registry}/{}:1", sample.repository);
        containerd.pull(&site.sandbox.path("hosts"), &reference).succeeds();
        assert_mentions(
            &containerd.ctr(&format!("images list name=={reference}")).succeeds(),
            &[sample.digest()],
        );
        let run = format!("run --rm {reference} pullgate-test-{}", uuid::Uuid::new_v4());
        assert_eq!(containerd.ctr(&run).succeeds(), sample.output);
    }
}

fn podman(site: &Site) {
    for sample in site.stock() {
        let name = format!("localhost:5000/upstream.test/{}", sample.repository);
        site.sandbox.run(&format!("podman pull --tls-verify=false {name}:1"));
        let digests =
            site.sandbox.run(&format!("podman image inspect --format {{{{.RepoDigests}}}} {name}:1"));
        assert_mentions(&digests, &[&format!("{name}@{}", sample.digest())]);
        assert_eq!(podman_run(&site.sandbox, &format!("{name}:1")), sample.output);
    }
}

fn skopeo(site: &Site) {
    for sample in site.stock() {
        let source = format!("docker://localhost:5000/{}:1", sample.repository);
        site.sandbox.run(&format!("skopeo copy --all --src-tls-verify=false {source} oci:layout:1"));
        assert_layout_holds(&site.sandbox, "layout", sample);
    }
}

fn crane(site: &Site) {
    for sample in site.stock() {
        let name = format!("localhost:5000/upstream.test/{}", sample.repository);
        site.sandbox.run(&format!("crane pull --format oci {name}:1 layout"));
        assert_layout_holds(&site.sandbox, "layout", sample);
        assert_eq!(site.sandbox.run(&format!("crane digest {name}:1")), sample.digest());
        assert_eq!(site.sandbox.run(&format!("crane ls {name}")), "1");
    }
}

fn helm(site: &Site) {
    let archive = site.sandbox.path(package_chart(&site.sandbox));
    let chart = chart_artifact(fs::read(&archive).unwrap());
    site.upstream.add_image("charts/demo", &CHART_VERSION.replace('+', "_"), &chart);
    fs::remove_file(&archive).unwrap();

    // Without a version, Helm finds one in the tag list.
    let report =
        shell(&site.sandbox, "helm pull --plain-http oci://localhost:5000/upstream.test/charts/demo 2>&1");
    assert_mentions(&report, &[&chart.manifest.digest]);
    assert!(fs::read(&archive).unwrap() == chart.layers[0].bytes);
}

macro_rules! from_each_upstream {
    ($($client:ident: $pull:expr,)*) => {$(
        mod $client {
            use super::*;

            #[test]
            fn pulls_from_an_open_registry() {
                $pull(&Site::start(Upstream::Open));
            }

            #[test]
            fn pulls_from_a_registry_with_tls_and_a_password() {
                $pull(&Site::start(Upstream::WithTlsAndPassword));
            }
        }
    )*};
}

from_each_upstream! {
    docker: docker,
    containerd: |site| containerd(site, Release::System),
    containerd2: |site| containerd(site, Release::Two),
    podman: podman,
    skopeo: skopeo,
    crane: crane,
    helm: helm,
}
