//! The Rancher rewrite, against a reference registry that takes only tokens for the rewritten name.

use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use testkit::real::{Containerd, DockerRegistry, Release, Run, Sandbox};
use testkit::{FakeRegistry, Identity, Reply, TestCa, assert_mentions, basic};

use crate::content::BUSYBOX;
use crate::support::pullgate;

const UPSTREAM: &str = "artifactory.test";
const STORED_AS: &str = "docker-internal/rancher/pause";

/// A JSON web token that lets its bearer pull `repository`.
fn signed_token(signer: &Identity, repository: &str) -> String {
    let encode = |document: Value| BASE64_URL_SAFE_NO_PAD.encode(document.to_string());
    let certificate = CertificateDer::from_pem_file(&signer.cert_file).unwrap();
    let header = encode(json!({ "alg": "ES384", "x5c": [BASE64_STANDARD.encode(certificate)] }));
    let expiry = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 600;
    let access = json!({ "type": "repository", "name": repository, "actions": ["pull"] });
    let claims = encode(json!({ "iss": "tokens", "aud": UPSTREAM, "exp": expiry, "access": [access] }));

    let key = PrivatePkcs8KeyDer::from_pem_file(&signer.key_file).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, key.secret_pkcs8_der()).unwrap();
    let signature = key.sign(&SystemRandom::new(), format!("{header}.{claims}").as_bytes()).unwrap();
    format!("{header}.{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

/// Has containerd pull `rancher/pause` from `registry`, for which pullgate has the rewrite.
fn pull_rancher_pause(registry: &str) {
    let sandbox = Sandbox::enter();
    sandbox.add_host(UPSTREAM, "127.0.0.1");
    let ca = TestCa::generate();
    let identity = ca.issue(&[UPSTREAM, "127.0.0.1"]);

    let tokens = FakeRegistry::start().with_tls(&identity, None);
    let signer = identity.clone();
    tokens.on("/token", move |request, _| match request.parameter("scope") {
        Some(scope) if request.header("authorization") == Some(&basic("node", "s3cret")) => {
            Reply::json(200, &json!({ "token": signed_token(&signer, scope.split(':').nth(1).unwrap()) }))
        }
        _ => Reply::error(401, "UNAUTHORIZED"),
    });
    let auth = json!({
        "realm": tokens.url("/token").replace("127.0.0.1", UPSTREAM),
        "service": UPSTREAM,
        "issuer": "tokens",
        "rootcertbundle": ca.cert_file(),
    });
    let options = DockerRegistry::options().listen("127.0.0.1:443").tls(&identity);
    let upstream = options.section("auth", json!({ "token": auth })).start();
    BUSYBOX.add_as(STORED_AS, &upstream);

    let registries = format!(
        r#"mirrors:
  {registry}:
    endpoint:
      - https://{UPSTREAM}
    rewrite:
      "^rancher/(.*)": "docker-internal/rancher/$1"
configs:
  {UPSTREAM}:
    auth: {{username: node, password: s3cret}}
    tls: {{ca_file: {:?}}}
"#,
        ca.cert_file()
    );
    let server = pullgate().registries(registries).start();
    sandbox.write(format!("hosts/{registry}/hosts.toml"), format!("[host.\"http://{}\"]\n", server.addr()));
    let containerd = Containerd::start(Release::System);
    containerd.pull(&sandbox.path("hosts"), &format!("{registry}/rancher/pause:1")).succeeds();

    assert_mentions(&containerd.ctr("images list").succeeds(), &[BUSYBOX.digest()]);
    let scopes: Vec<_> =
        tokens.requests("/token").iter().flat_map(|request| request.parameters("scope")).collect();
    assert_eq!(scopes, [format!("repository:{STORED_AS}:pull")]);
    assert!(!upstream.daemon().log().contains("/v2/rancher/"));
    server.wait_for_log(&[&format!("{registry}/rancher/pause"), STORED_AS]);
}

#[test]
fn the_rewrite_applies_through_a_docker_hub_mirror() {
    pull_rancher_pause("docker.io");
}

#[test]
fn the_rewrite_applies_on_a_registrys_own_endpoint() {
    pull_rancher_pause(UPSTREAM);
}
