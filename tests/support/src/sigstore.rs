//! Signatures in both of cosign's forms, by a key or from a Sigstore instance of the test's own.

mod certificates;
mod der;
mod instance;
mod rekor;
mod services;
mod timestamps;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

pub use self::instance::{ISSUER, Signing, Sigstore, WORKFLOW};
pub use self::rekor::LogEntry;
pub use self::services::Services;
use crate::{Blob, FakeRegistry, Image, media_type};

const BUNDLE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";
const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const IN_TOTO: &str = "application/vnd.in-toto+json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A referrer, as cosign 3 writes by default.
    Bundle,
    /// A layer under the tag `sha256-….sig`.
    Tag,
}

pub const FORMS: [Form; 2] = [Form::Bundle, Form::Tag];

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

fn hash(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    digest(&SHA256, bytes.as_ref()).as_ref().into()
}

fn pem(label: &str, der: &[u8]) -> String {
    let text = base64(der);
    let lines: Vec<_> = text.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}

/// P-256, like those of `cosign generate-key-pair`.
pub struct Key(EcdsaKeyPair);

impl Key {
    pub fn generate() -> Self {
        Self(EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap())
    }

    pub fn public_pem(&self) -> String {
        pem("PUBLIC KEY", &self.spki())
    }

    pub fn sign(&self, form: Form, image: &Blob) -> Signature {
        let (algorithm, hex) = image.digest.split_once(':').unwrap();
        let claims = match form {
            Form::Bundle => json!({
                "_type": "https://in-toto.io/Statement/v1",
                "subject": [{ "digest": { algorithm: hex } }],
                "predicateType": "https://sigstore.dev/cosign/sign/v1",
                "predicate": {},
            }),
            Form::Tag => json!({
                "critical": {
                    "identity": { "docker-reference": "registry.test/signed" },
                    "image": { "docker-manifest-digest": image.digest },
                    "type": "cosign container image signature",
                },
                "optional": null,
            }),
        };
        let payload = claims.to_string();
        let value = self.sign_bytes(match form {
            Form::Bundle => format!("DSSEv1 {} {IN_TOTO} {} {payload}", IN_TOTO.len(), payload.len()),
            Form::Tag => payload.clone(),
        });
        Signature { form, payload, value, certificate: None, entry: None, timestamp: None }
    }

    fn spki(&self) -> Vec<u8> {
        self.0.public_key().as_der().unwrap().as_ref().into()
    }

    /// How logs and certificates name a key.
    fn id(&self) -> Vec<u8> {
        hash(self.spki())
    }

    fn sign_bytes(&self, message: impl AsRef<[u8]>) -> Vec<u8> {
        self.0.sign(&SystemRandom::new(), message.as_ref()).unwrap().as_ref().into()
    }
}

/// Its parts are open, for tests to spoil.
#[derive(Clone)]
pub struct Signature {
    pub form: Form,
    pub payload: String,
    pub value: Vec<u8>,
    pub certificate: Option<Vec<u8>>,
    pub entry: Option<LogEntry>,
    /// An RFC 3161 response.
    pub timestamp: Option<Vec<u8>>,
}

/// A layer's content and annotations.
pub type Layer = (Blob, Value);

impl Signature {
    pub fn layer(&self) -> Layer {
        match self.form {
            Form::Bundle => (Blob::json(BUNDLE, &self.bundle()), json!({})),
            Form::Tag => (Blob::new(SIMPLE_SIGNING, self.payload.clone()), self.annotations()),
        }
    }

    fn envelope(&self) -> Value {
        json!({ "payload": base64(&self.payload), "payloadType": IN_TOTO, "signatures": [{ "sig": base64(&self.value) }] })
    }

    fn bundle(&self) -> Value {
        let mut material = match &self.certificate {
            Some(certificate) => json!({ "certificate": { "rawBytes": base64(certificate) } }),
            None => json!({ "publicKey": { "hint": "" } }),
        };
        if let Some(entry) = &self.entry {
            material["tlogEntries"] = json!([entry.in_bundle()]);
        }
        if let Some(timestamp) = &self.timestamp {
            material["timestampVerificationData"] =
                json!({ "rfc3161Timestamps": [{ "signedTimestamp": base64(timestamp) }] });
        }
        json!({ "mediaType": BUNDLE, "verificationMaterial": material, "dsseEnvelope": self.envelope() })
    }

    fn annotations(&self) -> Value {
        let timestamp = self.timestamp.as_ref().map(|it| json!({ "SignedRFC3161Timestamp": base64(it) }));
        let all = [
            ("dev.cosignproject.cosign/signature", Some(base64(&self.value))),
            ("dev.sigstore.cosign/certificate", self.certificate.as_ref().map(|it| pem("CERTIFICATE", it))),
            ("dev.sigstore.cosign/bundle", self.entry.as_ref().map(|it| it.in_annotation().to_string())),
            ("dev.sigstore.cosign/rfc3161timestamp", timestamp.map(|it| it.to_string())),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Where the old form keeps an image's signatures.
pub fn signature_tag(image: &Blob) -> String {
    format!("{}.sig", image.digest.replace(':', "-"))
}

impl FakeRegistry {
    /// Returns the signature's own manifest and blobs. In the old form it replaces the former signatures.
    pub fn attach(&self, repository: &str, image: &Blob, signature: &Signature) -> Image {
        self.attach_layers(repository, image, signature.form, &[signature.layer()])
    }

    pub fn attach_layers(&self, repository: &str, image: &Blob, form: Form, layers: &[Layer]) -> Image {
        let config_type = match form {
            Form::Bundle => "application/vnd.oci.empty.v1+json",
            Form::Tag => media_type::OCI_CONFIG,
        };
        let blobs = layers.iter().map(|(blob, _)| blob.clone()).collect();
        let artifact = Image::new(Blob::new(config_type, "{}"), blobs).edited(|manifest| {
            for (at, (_, annotations)) in layers.iter().enumerate() {
                manifest["layers"][at]["annotations"] = annotations.clone();
            }
            if form == Form::Bundle {
                (manifest["artifactType"], manifest["subject"]) = (BUNDLE.into(), image.descriptor());
            }
        });
        let reference = match form {
            Form::Bundle => artifact.manifest.digest.clone(),
            Form::Tag => signature_tag(image),
        };
        self.add_image(repository, &reference, &artifact);
        artifact
    }
}
