//! How a client is asked for its login, and where that login goes.

use testkit::{Client, FakeRegistry, Image, Reply, TestCa, assert_mentions, basic};

use super::support::*;
use crate::operate::files::with_users;
use crate::site::pullgate;
use crate::yaml;

#[test]
fn a_public_image_needs_no_login_and_a_private_one_is_fetched_once_with_the_clients() {
    for registry in SCHEMES.map(Registry::start) {
        let gate = registry.gate(LONG_TTL);
        registry.repo(gate.client(), PUBLIC).pull("v1", &registry.other);
        registry.repo_as(&gate, BOB, PUBLIC).pull("v1", &registry.other);
        assert_eq!(registry.times_shown(BOB), 0);

        let challenge = registry.repo(gate.client(), SECRET).manifest("v1").has_error(401, "UNAUTHORIZED");
        let realm =
            format!("http://{}/v2/token?registry={}", gate.addr(), registry.host().replace(':', "%3A"));
        let expected =
            format!(r#"Bearer realm="{realm}",service="pullgate",scope="repository:{SECRET}:pull""#);
        challenge.has_header("www-authenticate", expected);
        registry.pull_as_alice(&gate);

        registry.server.forget_requests();
        is_challenge(registry.repo(gate.client(), SECRET).manifest(&registry.image.manifest.digest));
        registry.repo_as(&gate, ALICE, SECRET).pull(&registry.image.manifest.digest, &registry.image);
        assert_eq!(registry.server.count(""), 0);
        assert_eq!(gate.metric("client_fallbacks_total"), 0.0);
    }
}

#[test]
fn a_second_login_for_the_repository_gets_the_cached_copy_lists_and_referrers() {
    let (registry, carol) = (Registry::start(Scheme::Token), ("carol", "p:ss wörd&"));
    let gate = registry.gate(LONG_TTL);
    registry.accounts.allow(carol, SECRET);
    let signature = Image::referring_to(&registry.image.manifest, "signature");
    registry.server.add_image(SECRET, &signature.manifest.digest, &signature);
    let listing = testkit::Index::listing(vec![signature.manifest.descriptor()]);
    registry.server.add_manifest(SECRET, &registry.image.manifest.digest.replace(':', "-"), &listing);
    registry.pull_as_alice(&gate);

    let repo = registry.repo_as(&gate, carol, SECRET);
    repo.pull("v1", &registry.image);
    assert_eq!(registry.server.count(&registry.image.layers[0]), 1);
    repo.get("tags/list").has_status(200).mentions(&["v1"]);
    repo.referrers(&registry.image.manifest).has_status(200).mentions(&[&signature.manifest.digest]);
    repo.manifest("absent").has_status(404);
    repo.pull("v1", &registry.image);
}

#[test]
fn podmans_token_and_cranes_basic_login_work_with_the_registry_in_the_path() {
    let registry = Registry::start(Scheme::Token);
    let (gate, name) = (registry.gate(&[]), format!("{}/{SECRET}", registry.host()));
    let with_password = gate.client().authorized(basic(ALICE.0, ALICE.1));
    with_password.repo(&name).pull("v1", &registry.image);

    let realm = format!(r#"Bearer realm="http://{}/v2/token",service="pullgate""#, gate.addr());
    gate.get("/v2/").has_status(200).has_header("www-authenticate", realm);
    let token = with_password.get(&format!("/v2/token?scope=repository:{name}:pull")).json()["token"].take();
    let client = gate.client().authorized(format!("Bearer {}", token.as_str().unwrap()));
    client.repo(&name).pull("v1", &registry.image);
    client.repo("dev/mine").push("v1", &Image::small("mine"));
}

#[test]
fn an_identity_token_is_exchanged_at_the_registrys_token_server() {
    let registry = Registry::start(Scheme::Token);
    registry.server.on("POST /token", |request, reply| match request.parameter("refresh_token").as_deref() {
        Some("refresh-me") => {
            Reply::json(200, &serde_json::json!({ "access_token": format!("for~{SECRET}") }))
        }
        _ => reply,
    });
    let gate = registry.gate(&[]);
    let request = gate.client().call("POST", &format!("/v2/token?registry={}", registry.host()));
    let token =
        request.body("grant_type=refresh_token&refresh_token=refresh-me").send().json()["access_token"]
            .take();
    let client = gate.client().authorized(format!("Bearer {}", token.as_str().unwrap()));
    registry.repo(client, SECRET).pull("v1", &registry.image);
}

#[test]
fn a_password_goes_to_no_mirror_no_storage_service_and_no_other_registry() {
    let (registry, second) = (Registry::start(Scheme::Basic), Registry::start(Scheme::Basic));
    let (mirror, storage) = (FakeRegistry::start(), FakeRegistry::start());
    mirror.require_login("mirror", "only");
    storage.add_image(SECRET, "v1", &registry.image);
    registry.server.redirect(&registry.image.layers[0], &storage);
    let yaml = yaml::mirror(&registry.host(), &[mirror.url(""), registry.server.url("")])
        + &yaml::another_mirror(&second.host(), &[second.server.url("")]);
    let gate = pullgate().registries(yaml).arg("--forward-credentials").start();
    registry.pull_as_alice(&gate);
    assert!(mirror.count("") > 0 && storage.count("") > 0);

    let for_the_first = gate.client().logged_in(&registry.host(), Some(ALICE));
    let reply = second.repo(for_the_first, SECRET).manifest("v1").has_status(401);
    assert!(reply.header("www-authenticate").contains("invalid_token"));
    assert!(![&mirror, &storage, &second.server].iter().any(|it| it.was_sent_a_password()));
}

#[test]
fn no_login_is_asked_for_where_it_could_only_go_to_a_mirror_and_the_log_says_what_to_add() {
    let registry = Registry::start(Scheme::Basic);
    let gate = pullgate().registries(yaml::hub_at(&[&registry.server])).arg("--forward-credentials").start();
    for client in [gate.client(), gate.client().authorized(basic(ALICE.0, ALICE.1))] {
        let reply = client.repo(SECRET).ns("docker.io").manifest("v1").has_error(403, "DENIED");
        assert!(!String::from_utf8_lossy(&reply.mentions(&["not used"]).body).contains("registries.yaml"));
    }
    gate.wait_for_log(&["https://docker.io", "registries.yaml", "fallback=needs_login"]);
    assert!(!registry.server.was_sent_a_password());
}

#[test]
fn a_node_logs_in_by_header_or_certificate_beside_the_pods_secret() {
    let (registry, nodes) = (Registry::start(Scheme::Token), TestCa::generate());
    let launch = with_users(registry.listed_by(pullgate())).arg("--client-ca").arg(nodes.cert_file());
    let gate = launch.arg("--forward-credentials").start();
    let token = gate.client().token_for(&registry.host(), Some(ALICE));
    let pod = registry.repo(gate.client().authorized(&token), SECRET);
    let as_node = |password| {
        pod.manifest_call("GET", "v1").header("pullgate-authorization", basic("ci", password)).send()
    };
    as_node("letmein").delivers(&registry.image.manifest);
    gate.wait_for_log(&["status=200", "user=ci", SECRET]);
    as_node("wrong").has_error(403, "DENIED").mentions(&["Pullgate-Authorization"]);
    pod.manifest("v1").has_status(401);

    let over_tls = gate.client().tls("localhost", &gate.get("/ca.crt").body);
    let node = over_tls.presenting(&nodes.issue(&["node-1.test"]));
    is_challenge(registry.repo(node.clone(), SECRET).manifest("v1"));
    registry.repo(node.authorized(&token), SECRET).pull("v1", &registry.image);
    gate.wait_for_log(&["status=200", "/blobs/", "user=\"testkit "]);
}

#[test]
fn a_login_that_htpasswd_accepts_is_never_forwarded() {
    let (registry, node) = (Registry::start(Scheme::Basic), ("ci", "letmein"));
    registry.accounts.allow(node, SECRET);
    for flags in [&[][..], &["--anonymous-pull"]] {
        let gate =
            with_users(registry.listed_by(pullgate())).arg("--forward-credentials").args(flags).start();
        let by_token = gate.client().logged_in(&registry.host(), Some(node));
        for client in [by_token, gate.client().authorized(basic(node.0, node.1))] {
            registry.repo(client.clone(), PUBLIC).pull("v1", &registry.other);
            is_final_refusal(registry.repo(client, SECRET).manifest("v1"));
        }
        assert!(!registry.server.was_sent_a_password());
    }
}

#[test]
fn a_token_from_before_a_restart_is_replaced() {
    let registry = Registry::start(Scheme::Basic);
    let mut gate = registry.gate(&[]);
    let token = gate.client().token_for(&registry.host(), Some(ALICE));
    gate.restart();
    let reply =
        registry.repo(Client::new(gate.addr()).authorized(token), SECRET).manifest("v1").has_status(401);
    assert_mentions(reply.header("www-authenticate"), &["invalid_token", "registry="]);
}

#[test]
fn the_node_local_listener_needs_a_port_of_its_own() {
    let launch = pullgate().listen([":5999"]).args(["--node-local-listen", "127.0.0.1:5999"]);
    assert_mentions(&launch.refusal(), &["5999", "--node-local-listen"]);
}
