//! A Sigstore instance in the shape of the public one: Fulcio, a certificate log, Rekor and a timestamp authority.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use super::certificates::Authority;
use super::timestamps::Timestamper;
use super::{Form, Key, LogEntry, Signature, base64, pem, rekor};
use crate::Blob;

pub const ISSUER: &str = "https://tokens.ci.test";
pub const WORKFLOW: &str = "https://git.test/acme/app/release.yaml@refs/tags/v1";

/// Clones share their keys.
#[derive(Clone)]
pub struct Sigstore {
    /// The issuing CA, then its root.
    pub(super) fulcio: Arc<[Authority; 2]>,
    pub(super) ct_log: Arc<Key>,
    pub(super) rekor: Arc<Key>,
    pub(super) timestamper: Arc<Timestamper>,
}

/// Who signs and when. By default: [`WORKFLOW`] at [`ISSUER`], just now, with a log entry and no timestamp.
#[derive(Clone, Copy)]
pub struct Signing {
    pub issuer: &'static str,
    pub subject: &'static str,
    /// In seconds before now, like the others. The certificate lasts for 600.
    pub certified_ago: u64,
    pub logged_ago: Option<u64>,
    pub stamped_ago: Option<u64>,
}

impl Default for Signing {
    fn default() -> Self {
        Self { issuer: ISSUER, subject: WORKFLOW, certified_ago: 60, logged_ago: Some(30), stamped_ago: None }
    }
}

pub(super) fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Sigstore {
    pub fn generate() -> Self {
        let root = Authority::root("fulcio.test root");
        Self {
            fulcio: [root.intermediate("fulcio.test"), root].into(),
            ct_log: Key::generate().into(),
            rekor: Key::generate().into(),
            timestamper: Timestamper::generate().into(),
        }
    }

    /// The same but for one part, which bears the same names.
    pub fn with_another_ca(&self) -> Self {
        Self { fulcio: Self::generate().fulcio, ..self.clone() }
    }

    pub fn with_another_ct_log(&self) -> Self {
        Self { ct_log: Key::generate().into(), ..self.clone() }
    }

    pub fn with_another_rekor(&self) -> Self {
        Self { rekor: Key::generate().into(), ..self.clone() }
    }

    pub fn with_another_timestamper(&self) -> Self {
        Self { timestamper: Timestamper::generate().into(), ..self.clone() }
    }

    /// Its `trusted_root.json`.
    pub fn trusted_root(&self) -> Value {
        let always = json!({ "start": "2020-01-01T00:00:00Z" });
        let log = |url: &str, key: &Key| {
            let details = "PKIX_ECDSA_P256_SHA_256";
            json!([{
                "baseUrl": url,
                "hashAlgorithm": "SHA2_256",
                "publicKey": { "rawBytes": base64(key.spki()), "keyDetails": details, "validFor": always },
                "logId": { "keyId": base64(key.id()) },
            }])
        };
        let authority = |url: &str, chain: [&Authority; 2]| {
            json!([{
                "subject": { "organization": "test", "commonName": url },
                "uri": url,
                "certChain": { "certificates": chain.map(|it| json!({ "rawBytes": base64(&it.certificate) })) },
                "validFor": always,
            }])
        };
        let Timestamper { leaf, root } = &*self.timestamper;
        json!({
            "mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
            "certificateAuthorities": authority("https://fulcio.test", self.fulcio.each_ref()),
            "ctlogs": log("https://ct.test", &self.ct_log),
            "tlogs": log("https://rekor.test", &self.rekor),
            "timestampAuthorities": authority("https://timestamps.test", [leaf, root]),
        })
    }

    pub fn sign(&self, form: Form, image: &Blob, signing: Signing) -> Signature {
        let (key, now) = (Key::generate(), now());
        let Signing { issuer, subject, certified_ago, logged_ago, stamped_ago } = signing;
        let certificate =
            self.fulcio[0].issue(&key.spki(), issuer, subject, now - certified_ago, &self.ct_log);
        let (signature, verifier) = (key.sign(form, image), pem("CERTIFICATE", &certificate));
        let body = match form {
            Form::Bundle => rekor::dsse(&signature.envelope().to_string(), &base64(verifier)),
            Form::Tag => rekor::hashed_rekord(&signature.payload, &signature.value, &verifier),
        };
        Signature {
            certificate: Some(certificate),
            entry: logged_ago.map(|ago| LogEntry::new(&self.rekor, body, now - ago)),
            timestamp: stamped_ago.map(|ago| self.timestamper.stamp(&signature.value, now - ago)),
            ..signature
        }
    }
}
