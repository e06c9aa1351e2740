//! Real clients get a private image through pullgate with their own login. None can reach the registry by itself,
//! as it does not speak TLS.

use testkit::real::{Containerd, DockerRegistry, Release, Run, Sandbox};
use testkit::{Accounts, FakeRegistry, Launch, Login, Pullgate, TestCa, assert_mentions};

use crate::content::BUSYBOX;
use crate::support::{REGISTRY, mirrors_yaml, pullgate, start_as_registry};

const ALICE: Login = ("alice", "alices-password");
/// Without a port, which Podman cannot mirror.
const PRIVATE: &str = "private.test";

struct Site {
    gate: Pullgate,
    _servers: (DockerRegistry, FakeRegistry, TestCa),
    sandbox: Sandbox,
}

impl Site {
    fn start(change: impl FnOnce(&Sandbox, Launch) -> Launch) -> Self {
        let (sandbox, accounts) = (Sandbox::enter(), Accounts::default());
        let (tokens, ca) = (FakeRegistry::start(), TestCa::generate());
        sandbox.add_host("private.test", Sandbox::ADDRESS);
        accounts.allow(ALICE, BUSYBOX.repository);
        let options = DockerRegistry::options().listen(&format!("{}:80", Sandbox::ADDRESS));
        let upstream = options.section("auth", accounts.issue_signed_tokens(&tokens, &ca)).start();
        BUSYBOX.add_to(&upstream);
        let launch = pullgate().registries(mirrors_yaml(&[PRIVATE], &format!("http://{PRIVATE}")));
        let gate = start_as_registry(&sandbox, change(&sandbox, launch.arg("--forward-credentials")));
        sandbox.write("/etc/ssl/certs/pullgate.crt", sandbox.read("certs/ca.crt"));
        Self { gate, _servers: (upstream, tokens, ca), sandbox }
    }

    #[track_caller]
    fn setup(&self, arguments: &str) -> String {
        pullgate().run(&format!("setup {arguments} --address https://{REGISTRY} --mirror {PRIVATE}"))
    }
}

fn image() -> String {
    format!("{PRIVATE}/{}:1", BUSYBOX.repository)
}

#[test]
fn podman_and_crane_use_a_login_for_the_mirrors_name() {
    let site = Site::start(|_, launch| launch);
    let (sandbox, (user, password)) = (&site.sandbox, ALICE);
    let plan: serde_json::Value = serde_json::from_str(&site.setup("podman --json")).unwrap();
    let file = plan["steps"].as_array().unwrap().iter().find(|step| step["path"].is_string()).unwrap();
    sandbox.write(file["path"].as_str().unwrap(), file["content"].as_str().unwrap());
    let (pull, digest) = (format!("podman pull {}", image()), format!("crane digest {REGISTRY}/{}", image()));
    assert_mentions(&sandbox.command(&pull).fails(), &["no login for its registry"]);
    sandbox.command(&digest).fails();

    sandbox.run(&format!("podman login --username {user} --password {password} {REGISTRY}/{PRIVATE}"));
    sandbox.run(&pull);
    sandbox.run(&format!("podman push {} {REGISTRY}/dev/mine:1", image()));
    sandbox.run(&format!("crane auth login --username {user} --password {password} {REGISTRY}"));
    assert_eq!(sandbox.run(&digest), BUSYBOX.digest());
}

#[test]
fn containerd_presents_the_pods_secret_and_the_nodes_own_login_or_certificate() {
    let nodes = TestCa::generate();
    let site = Site::start(|sandbox, launch| {
        sandbox.run("htpasswd -Bbc users node letmein");
        launch.arg("--htpasswd").arg(sandbox.path("users")).arg("--client-ca").arg(nodes.cert_file())
    });
    let (login, identity) = (site.sandbox.write("login", "node:letmein\n"), nodes.issue(&["node.test"]));
    let (cert, key) = (identity.cert_file.display(), identity.key_file.display());
    let config = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\nconfig_path = '/etc/containerd/certs.d'\n";
    site.sandbox.write("/etc/containerd/config.toml", config);
    for release in [Release::System, Release::Two] {
        for options in
            [format!("--node-login {}", login.display()), format!("--client-cert {cert} --client-key {key}")]
        {
            let containerd = Containerd::start_with_config(release, config);
            site.setup("containerd --apply");
            containerd.pull_with_secret(&image(), ALICE).unwrap_err();

            site.setup(&format!("containerd --apply --no-fallback {options}"));
            containerd.pull_through_cri(&image()).unwrap_err();
            containerd.pull_with_secret(&image(), ("alice", "wrong")).unwrap_err();
            containerd.pull_with_secret(&image(), ALICE).unwrap();
        }
    }
    site.gate.wait_for_log(&["/blobs/", "status=200", "user=node"]);
    assert_eq!(site.gate.log().matches("the registry refused a client's login").count(), 1);
}
