//! The tenants of a private registry: who may pull what. Repositories under `public/` need no login.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use crate::{Client, FakeRegistry, Reply, Request, TestCa, basic};

/// A user and a password.
pub type Login = (&'static str, &'static str);

/// Pairs of an `Authorization` header and a repository.
#[derive(Clone, Default)]
pub struct Accounts(Arc<Mutex<BTreeSet<(String, String)>>>);

impl Accounts {
    pub fn allow(&self, (user, password): Login, repository: &str) -> &Self {
        self.0.lock().unwrap().insert((basic(user, password), repository.into()));
        self
    }

    /// Tokens that were issued go on working.
    pub fn revoke(&self, (user, password): Login) {
        self.0.lock().unwrap().retain(|(login, _)| *login != basic(user, password));
    }

    fn may_pull(&self, login: Option<&str>, repository: &str) -> bool {
        repository.starts_with("public/")
            || login.is_some_and(|login| self.0.lock().unwrap().contains(&(login.into(), repository.into())))
    }

    /// The repository that a token is to cover, if any. `Err` for a wrong password.
    fn judge(&self, request: &Request) -> Result<Option<String>, Box<Reply>> {
        let form = request.parameter("username").zip(request.parameter("password"));
        let login = form.map(|(user, password)| basic(&user, &password));
        let login = login.as_deref().or(request.header("authorization"));
        if login.is_some_and(|login| self.0.lock().unwrap().iter().all(|(known, _)| known != login)) {
            return Err(Reply::error(401, "UNAUTHORIZED").into());
        }
        let scope = request.parameter("scope").unwrap_or_default();
        Ok(scope.split(':').nth(1).filter(|name| self.may_pull(login, name)).map(String::from))
    }

    /// Like a web server in front of a registry, it answers 401 to a wrong password and to a wrong tenant alike.
    pub fn guard_with_basic(&self, registry: &FakeRegistry) {
        let accounts = self.clone();
        registry.on("/v2/", move |request, reply| match request.repository() {
            Some(name) if accounts.may_pull(request.header("authorization"), name) => reply,
            _ => Reply::challenge(r#"Basic realm="fake""#),
        });
    }

    /// The registry is its own token server.
    pub fn guard_with_tokens(&self, registry: &FakeRegistry) {
        let (accounts, realm) = (self.clone(), registry.url("/token"));
        registry.on("/token", move |request, _| match accounts.judge(request) {
            Ok(name) => Reply::json(
                200,
                &json!({ "token": format!("for~{}", name.unwrap_or_default()), "expires_in": 3600 }),
            ),
            Err(refusal) => *refusal,
        });
        registry.on("/v2/", move |request, reply| {
            let name = request.repository().unwrap_or("none");
            match request.header("authorization") == Some(&format!("Bearer for~{name}")) {
                true => reply,
                false => {
                    Reply::challenge(&format!(r#"Bearer realm="{realm}",scope="repository:{name}:pull""#))
                }
            }
        });
    }

    /// Makes `server` a token server for the reference registry, and returns that registry's `auth` section.
    pub fn issue_signed_tokens(&self, server: &FakeRegistry, ca: &TestCa) -> Value {
        let (accounts, identity) = (self.clone(), ca.issue(&["tokens.test"]));
        let certificate = BASE64_STANDARD.encode(CertificateDer::from_pem_file(&identity.cert_file).unwrap());
        let key = PrivateKeyDer::from_pem_file(&identity.key_file).unwrap();
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, key.secret_der()).unwrap();
        server.on("/token", move |request, _| {
            let access = match accounts.judge(request) {
                Ok(name) => name.map(|name| json!({ "type": "repository", "name": name, "actions": ["pull"] })),
                Err(refusal) => return *refusal,
            };
            let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
            let claims = json!({
                "iss": "test", "aud": "test", "nbf": now - 60, "exp": now + 600, "access": Vec::from_iter(access),
            });
            let header = json!({ "typ": "JWT", "alg": "ES384", "x5c": [certificate] });
            let signed = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
            let signature = key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
            let token = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
            Reply::json(200, &json!({ "token": token, "access_token": token, "expires_in": 600 }))
        });
        let realm = server.url("/token");
        json!({ "token": { "realm": realm, "service": "test", "issuer": "test", "rootcertbundle": ca.cert_file() } })
    }
}

impl Client {
    /// The token that containerd gets from pullgate after a challenge about `registry`, with a pod's secret or none.
    #[track_caller]
    pub fn token_for(&self, registry: &str, login: Option<Login>) -> String {
        let target = format!("/v2/token?registry={registry}&service=pullgate");
        let reply = match login {
            None => self.get(&target),
            Some((user, password)) => {
                let mut form = form_urlencoded::Serializer::new(String::new());
                form.extend_pairs([("grant_type", "password"), ("username", user), ("password", password)]);
                self.call("POST", &target).body(form.finish()).send()
            }
        };
        format!("Bearer {}", reply.has_status(200).json()["access_token"].as_str().unwrap())
    }

    #[track_caller]
    pub fn logged_in(self, registry: &str, login: Option<Login>) -> Self {
        let token = self.token_for(registry, login);
        self.authorized(token)
    }
}
