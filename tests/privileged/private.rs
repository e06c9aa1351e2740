//! Where pullgate asks for and sends clients' passwords, in a namespace with addresses other than loopback.

use std::net::{IpAddr, SocketAddr};

use testkit::real::Sandbox;
use testkit::{Accounts, Client, FakeRegistry, Image, Login, Pullgate, Reply, TestCa, basic, wait_until};

use crate::pullgate;

const ALICE: Login = ("alice", "alices-password");

fn private_registry(server: FakeRegistry, image: &Image) -> FakeRegistry {
    server.add_image("app", "v1", image);
    Accounts::default().allow(ALICE, "app").guard_with_basic(&server);
    server
}

fn from_outside(gate: &Pullgate, port: u16) -> Client {
    wait_until("both listeners", || gate.log().contains("listening on :5001"));
    Client::new(SocketAddr::new(Sandbox::ADDRESS.parse::<IpAddr>().unwrap(), port))
}

#[test]
fn a_password_is_asked_for_and_taken_only_over_tls_or_on_the_node_local_listener() {
    let (_sandbox, image) = (Sandbox::enter(), Image::small("app"));
    let registry = private_registry(FakeRegistry::start(), &image);
    let host = registry.host();
    let launch =
        pullgate().registries(format!("mirrors: {{'{host}': {{endpoint: ['{}']}}}}", registry.url("")));
    let launch = launch.listen([":5000"]).args(["--forward-credentials", "--node-local-listen", ":5001"]);
    let gate = launch.clone().start();
    let (plain, node_local) = (from_outside(&gate, 5000), from_outside(&gate, 5001));
    let token = node_local.token_for(&host, Some(ALICE));

    let offers =
        [plain.clone(), plain.clone().authorized(basic(ALICE.0, ALICE.1)), plain.clone().authorized(&token)];
    let assert_never_asked = || {
        for client in &offers {
            let call = client.repo("app").ns(&host).manifest_call("GET", "v1");
            let reply =
                call.header("x-forwarded-proto", "https").header("x-forwarded-for", "127.0.0.1").send();
            assert_eq!(
                reply.has_status(403).mentions(&["not used", "HTTPS"]).headers.get("www-authenticate"),
                None
            );
            assert_eq!(client.get("/v2/").headers.get("www-authenticate"), None);
            client.get(&format!("/v2/token?registry={host}")).has_status(403);
        }
    };
    assert_never_asked();
    assert!(!registry.was_sent_a_password());
    for client in [node_local, plain.clone().tls("localhost", &plain.get("/ca.crt").body)] {
        client.repo("app").ns(&host).manifest("v1").has_status(401);
        client.logged_in(&host, Some(ALICE)).repo("app").ns(&host).pull("v1", &image);
    }
    assert_never_asked();

    // containerd would answer pullgate's own challenge with the pod's secret too.
    drop(gate);
    let users = launch.write("users", "");
    let gate = launch.arg("--htpasswd").arg(users).start();
    let status = |port| from_outside(&gate, port).repo("app").ns(&host).manifest("v1").status;
    assert_eq!([5000, 5001].map(status), [403, 401]);
}

/// A name that does not resolve is left to the proxy, which stands in for the public network.
#[test]
fn a_password_goes_to_an_unlisted_registry_only_if_allow_names_it() {
    let (_sandbox, ca, image, proxy) =
        (Sandbox::enter(), TestCa::generate(), Image::small("app"), FakeRegistry::start());
    let registry =
        private_registry(FakeRegistry::start().with_tls(&ca.issue(&["r.corp.test"]), None), &image);
    proxy.answer("CONNECT r.corp.test:443", Reply::tunnel(registry.addr()));
    for (allow, is_forwarded) in [("", false), ("--allow *", false), ("--allow *.corp.test", true)] {
        let launch = pullgate().with_default_endpoint().env("SSL_CERT_FILE", ca.cert_file());
        let launch = launch.env("HTTPS_PROXY", proxy.url("")).arg("--forward-credentials");
        let gate = launch.args(allow.split_whitespace()).start();
        let reply =
            gate.client().logged_in("r.corp.test", Some(ALICE)).repo("app").ns("r.corp.test").manifest("v1");
        assert_eq!(
            (reply.status, registry.was_sent_a_password()),
            (if is_forwarded { 200 } else { 403 }, is_forwarded)
        );
        if !is_forwarded {
            gate.repo("app").ns("r.corp.test").manifest("v1").has_status(403);
            gate.wait_for_log(&["to allow r.corp.test", "--allow", "registries.yaml"]);
        }
    }
}
