//! An instance's services on loopback, for the real cosign to sign with. They certify anyone as [`WORKFLOW`].

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::instance::now;
use super::{ISSUER, LogEntry, Sigstore, WORKFLOW, pem, rekor};
use crate::{FakeRegistry, Reply, Request};

pub struct Services(FakeRegistry);

fn document(request: &Request) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

impl Sigstore {
    pub fn serve(&self) -> Services {
        let server = FakeRegistry::start();
        let route = |path: &str, answer: fn(&Self, &Request) -> Reply| {
            let instance = self.clone();
            server.on(path, move |request, _| answer(&instance, request));
        };
        route("/api/v1/signingCert", |instance, request| {
            let chain = instance.certify(&document(request)["publicKey"]);
            Reply::with_content(201, "application/pem-certificate-chain", chain.concat())
        });
        route("/api/v2/signingCert", |instance, request| {
            let chain = instance.certify(&document(request)["publicKeyRequest"]["publicKey"]);
            Reply::json(
                200,
                &json!({ "signedCertificateEmbeddedSct": { "chain": { "certificates": chain } } }),
            )
        });
        route("/api/v1/log/entries", |instance, request| {
            let mut body = document(request);
            if let Some(proposed) = body["spec"].get("proposedContent") {
                let [envelope, verifier] = [&proposed["envelope"], &proposed["verifiers"][0]];
                body = rekor::dsse(envelope.as_str().unwrap(), verifier.as_str().unwrap());
            }
            let entry = LogEntry::new(&instance.rekor, body, now());
            Reply::json(201, &json!({ entry.uuid(): entry.in_reply() })).header("etag", entry.uuid())
        });
        route("/api/v1/timestamp", |instance, request| {
            let response = instance.timestamper.answer(&request.body, now());
            Reply::with_content(200, "application/timestamp-reply", response)
        });
        Services(server)
    }

    /// The key comes as PEM, or in base64 as either PEM or DER.
    fn certify(&self, public_key: &Value) -> [String; 3] {
        let mut key = Vec::from(public_key["content"].as_str().unwrap());
        while let Ok(text) = str::from_utf8(&key) {
            let text: String = text.lines().filter(|line| !line.starts_with("-----")).collect();
            key = BASE64_STANDARD.decode(text).unwrap();
        }
        let [ca, root] = &*self.fulcio;
        let leaf = ca.issue(&key, ISSUER, WORKFLOW, now() - 1, &self.ct_log);
        [&leaf, &ca.certificate, &root.certificate].map(|it| pem("CERTIFICATE", it))
    }
}

impl Services {
    /// Of Fulcio and of Rekor.
    pub fn url(&self) -> String {
        self.0.url("")
    }

    pub fn timestamp_url(&self) -> String {
        self.0.url("/api/v1/timestamp")
    }

    /// cosign reads its claims, and nobody checks its signature.
    pub fn identity_token(&self) -> String {
        let claims = json!({ "iss": ISSUER, "sub": WORKFLOW, "aud": "sigstore", "exp": now() + 3600 });
        let parts = [json!({ "alg": "ES256" }), claims, json!("unsigned")];
        parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".")
    }

    /// For `cosign sign --signing-config`.
    pub fn signing_config(&self, with_log: bool, with_timestamp: bool) -> Value {
        let service = |url: String| {
            let always = json!({ "start": "2020-01-01T00:00:00Z" });
            json!({ "url": url, "majorApiVersion": 1, "validFor": always, "operator": "test" })
        };
        json!({
            "mediaType": "application/vnd.dev.sigstore.signingconfig.v0.2+json",
            "caUrls": [service(self.url())],
            "rekorTlogUrls": Vec::from_iter(with_log.then(|| service(self.url()))),
            "rekorTlogConfig": { "selector": "ANY" },
            "tsaUrls": Vec::from_iter(with_timestamp.then(|| service(self.timestamp_url()))),
            "tsaConfig": { "selector": "ANY" },
        })
    }
}
