//! Real clients against a pullgate that requires a login, for everything or only for pushes.

use std::process::Command;

use testkit::real::{Containerd, DockerRegistry, Dockerd, Release, Run, Sandbox};
use testkit::{Pullgate, assert_mentions};

use crate::content::BUSYBOX;
use crate::support::{REGISTRY, mirrors_yaml, pullgate, start_as_registry};

const LOGIN: &str = "--username ci --password letmein";

struct Site {
    _pullgate: Pullgate,
    _upstream: DockerRegistry,
    anonymous_pull: bool,
    sandbox: Sandbox,
}

impl Site {
    fn start(anonymous_pull: bool) -> Self {
        let sandbox = Sandbox::enter();
        let upstream = DockerRegistry::start();
        BUSYBOX.add_to(&upstream);
        sandbox.run("htpasswd -Bbc users ci letmein");
        let launch =
            pullgate().registries(mirrors_yaml(&["docker.io"], &format!("http://{}", upstream.addr())));
        let launch = launch.arg("--htpasswd").arg(sandbox.path("users"));
        let pullgate = start_as_registry(&sandbox, launch.args(anonymous_pull.then_some("--anonymous-pull")));
        for directory in
            [&format!("docker/certs.d/{REGISTRY}"), &format!("containers/certs.d/{REGISTRY}"), "ssl/certs"]
        {
            sandbox.write(format!("/etc/{directory}/pullgate.crt"), sandbox.read("certs/ca.crt"));
        }
        Self { _pullgate: pullgate, _upstream: upstream, anonymous_pull, sandbox }
    }

    fn image(&self) -> String {
        format!("{REGISTRY}/{}:1", BUSYBOX.repository)
    }

    #[track_caller]
    fn assert_refused(&self, command: &mut Command) {
        let said = command.fails().to_lowercase();
        let refusals = [
            "unauthorized",
            "authentication required",
            "no basic auth",
            "invalid username",
            "authorization failed",
        ];
        assert!(refusals.iter().any(|refusal| said.contains(refusal)), "{said}");
    }

    /// A pull without a login works only where it is meant to.
    #[track_caller]
    fn pull_anonymously(&self, command: &mut Command) {
        if self.anonymous_pull { drop(command.succeeds()) } else { self.assert_refused(command) }
    }
}

/// Docker and Podman take the same words.
fn engine(site: &Site, program: &str) {
    let command = |line: &str| site.sandbox.command(&format!("{program} {line}"));
    let (image, mine) = (site.image(), format!("{REGISTRY}/dev/mine:1"));
    site.pull_anonymously(&mut command(&format!("pull {image}")));
    site.assert_refused(&mut command(&format!("login --username ci --password wrong {REGISTRY}")));
    assert_mentions(&command(&format!("login {LOGIN} {REGISTRY}")).succeeds(), &["Login Succeeded"]);
    command(&format!("pull {image}")).succeeds();
    command(&format!("tag {image} {mine}")).succeeds();
    command(&format!("push {mine}")).succeeds();
    command(&format!("logout {REGISTRY}")).succeeds();
    site.assert_refused(&mut command(&format!("push {mine}")));
}

fn docker(site: &Site) {
    let _daemon = Dockerd::start(&site.sandbox);
    engine(site, "docker");
}

fn crane(site: &Site) {
    let (sandbox, image) = (&site.sandbox, site.image());
    let copy = format!("crane copy {image} {REGISTRY}/dev/mine:1");
    site.pull_anonymously(&mut sandbox.command(&format!("crane pull {image} image.tar")));
    site.assert_refused(&mut sandbox.command(&copy));
    sandbox.run(&format!("crane auth login {LOGIN} {REGISTRY}"));
    sandbox.run(&copy);
    assert_eq!(sandbox.run(&format!("crane digest {REGISTRY}/dev/mine:1")), BUSYBOX.digest());
}

fn containerd(site: &Site) {
    let containerd = Containerd::start(Release::Two);
    let (image, mine) = (site.image(), format!("{REGISTRY}/dev/mine:1"));
    site.pull_anonymously(&mut containerd.ctr(&format!("images pull --local {image}")));
    containerd.ctr(&format!("images pull --local --user ci:letmein {image}")).succeeds();
    site.assert_refused(&mut containerd.ctr(&format!("images push --local {mine} {image}")));
    containerd.ctr(&format!("images push --local --user ci:letmein {mine} {image}")).succeeds();
}

macro_rules! with_each_kind_of_access {
    ($($client:ident: $act:expr,)*) => {$(
        mod $client {
            use super::*;

            #[test]
            fn needs_a_login_to_pull_or_push() {
                $act(&Site::start(false));
            }

            #[test]
            fn with_anonymous_pull_needs_a_login_only_to_push() {
                $act(&Site::start(true));
            }
        }
    )*};
}

with_each_kind_of_access! {
    docker: docker,
    podman: |site| engine(site, "podman"),
    crane: crane,
    containerd: containerd,
}
