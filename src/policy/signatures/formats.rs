//! cosign's two forms: a layer under the tag `sha256-….sig`, and a Sigstore bundle that refers to the image.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use sigstore_verify::types::DerCertificate;

use crate::oci::{Algorithm, Descriptor, Digest, Manifest};

pub(super) const SIMPLE_SIGNING: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
/// A version follows.
pub(super) const BUNDLE: &str = "application/vnd.dev.sigstore.bundle";
pub(super) const IN_TOTO: &str = "application/vnd.in-toto+json";
const SIGNATURE_PREDICATE: &str = "https://sigstore.dev/cosign/sign/v1";
/// A signature has a few kilobytes. Attestations in the same wrapping can be far larger.
const MAX_SIGNATURE_BYTES: u64 = 256 << 10;

pub(super) fn layers_of(manifest: &Manifest) -> Vec<Descriptor> {
    #[derive(Default, Deserialize)]
    struct Layers {
        layers: Vec<Descriptor>,
    }
    serde_json::from_slice::<Layers>(&manifest.bytes).unwrap_or_default().layers
}

/// For an entry in a list of referrers. Some lists give the type of a bundle's empty config instead of its own.
pub fn may_be_signature(referrer: &Descriptor) -> bool {
    let kind = referrer.artifact_type.as_deref().unwrap_or_default();
    kind.starts_with(BUNDLE) || matches!(kind, "" | "application/vnd.oci.empty.v1+json")
}

/// By its annotation, which nobody signed. An image can gather far more attestations than are looked at.
pub fn claims_to_be_attestation(referrer: &Descriptor) -> bool {
    referrer.annotation("dev.sigstore.bundle.predicateType").is_some_and(|it| it != SIGNATURE_PREDICATE)
}

/// The layers that may each hold a signature, the latest first.
pub fn signature_layers(manifest: &Manifest) -> Vec<Descriptor> {
    let is_signature = |it: &Descriptor| it.media_type == SIMPLE_SIGNING || it.media_type.starts_with(BUNDLE);
    layers_of(manifest)
        .into_iter()
        .rev()
        .filter(|it| is_signature(it) && it.size <= MAX_SIGNATURE_BYTES)
        .collect()
}

/// Not yet verified.
pub struct Signature {
    /// The bytes that were signed.
    pub(super) message: Vec<u8>,
    pub(super) values: Vec<Vec<u8>>,
    /// As a Sigstore bundle, if it has a certificate.
    pub(super) keyless: Option<String>,
    /// What `message` says.
    subjects: Vec<Digest>,
    is_attestation: bool,
}

fn decode(text: Option<&str>) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text?).ok()
}

impl Signature {
    /// `content` is the layer's.
    pub fn parse(layer: &Descriptor, content: &[u8]) -> Result<Self> {
        let parsed = match layer.media_type == SIMPLE_SIGNING {
            true => Self::simple_signing(layer, content),
            false => Self::bundle(content),
        };
        parsed.context("a signature is malformed")
    }

    pub(super) fn check_subject(&self, image: &Digest) -> Result<()> {
        ensure!(!self.is_attestation, "an attestation is not a signature");
        ensure!(self.subjects.contains(image), "a signature is for another image");
        Ok(())
    }

    fn simple_signing(layer: &Descriptor, payload: &[u8]) -> Option<Self> {
        let claims: Value = serde_json::from_slice(payload).ok()?;
        let value = layer.annotation("dev.cosignproject.cosign/signature");
        Some(Self {
            message: payload.into(),
            values: vec![decode(value)?],
            keyless: as_bundle(layer, payload, value?).map(|bundle| bundle.to_string()),
            subjects: vec![claims["critical"]["image"]["docker-manifest-digest"].as_str()?.parse().ok()?],
            is_attestation: false,
        })
    }

    fn bundle(content: &[u8]) -> Option<Self> {
        let bundle: Value = serde_json::from_slice(content).ok()?;
        let (envelope, material) = (&bundle["dsseEnvelope"], &bundle["verificationMaterial"]);
        let payload = decode(envelope["payload"].as_str()).filter(|_| envelope["payloadType"] == IN_TOTO)?;
        let statement: Value = serde_json::from_slice(&payload).ok()?;
        let digest_of = |subject: &Value| {
            Algorithm::ALL
                .into_iter()
                .find_map(|it| Digest::from_hex(it, subject["digest"][it.as_str()].as_str()?))
        };
        // DSSE's pre-authentication encoding.
        let header = format!("DSSEv1 {} {IN_TOTO} {} ", IN_TOTO.len(), payload.len());
        let has_certificate =
            ["certificate", "x509CertificateChain"].iter().any(|key| material.get(key).is_some());
        Some(Self {
            message: [header.as_bytes(), &payload].concat(),
            values: envelope["signatures"]
                .as_array()?
                .iter()
                .take(8)
                .flat_map(|it| decode(it["sig"].as_str()))
                .collect(),
            keyless: has_certificate.then(|| bundle.to_string()),
            subjects: statement["subject"].as_array()?.iter().filter_map(digest_of).collect(),
            is_attestation: statement["predicateType"] != SIGNATURE_PREDICATE,
        })
    }
}

/// The old form has its certificate, log entry and timestamp in annotations. This moves them into a bundle.
fn as_bundle(layer: &Descriptor, payload: &[u8], signature: &str) -> Option<Value> {
    let annotation = |name| layer.annotation(&format!("dev.sigstore.cosign/{name}"));
    let document = |name| serde_json::from_str::<Value>(annotation(name)?).ok();
    let leaf = annotation("certificate").filter(|pem| !pem.is_empty())?;
    let chain = annotation("chain").unwrap_or_default().split_inclusive("-----END CERTIFICATE-----");
    let certificates = [leaf].into_iter().chain(chain).flat_map(DerCertificate::from_pem);
    let certificates: Vec<_> =
        certificates.map(|it| json!({"rawBytes": BASE64_STANDARD.encode(it.as_bytes())})).collect();
    let entry = document("bundle").and_then(|promise| {
        let entry = &promise["Payload"];
        Some(json!({
            "logIndex": entry["logIndex"].to_string(),
            "logId": {"keyId": BASE64_STANDARD.encode(hex::decode(entry["logID"].as_str()?).ok()?)},
            "kindVersion": {"kind": "hashedrekord", "version": "0.0.1"},
            "integratedTime": entry["integratedTime"].to_string(),
            "inclusionPromise": {"signedEntryTimestamp": promise["SignedEntryTimestamp"]},
            "canonicalizedBody": entry["body"],
        }))
    });
    let timestamp =
        document("rfc3161timestamp").map(|it| json!({"signedTimestamp": it["SignedRFC3161Timestamp"]}));
    let digest = BASE64_STANDARD.encode(Digest::of(Algorithm::Sha256, payload).as_bytes());
    Some(json!({
        // Only 0.1 takes the log's promise without a proof, and only later versions can do without the log.
        "mediaType": format!("{BUNDLE}+json;version={}", if entry.is_some() { "0.1" } else { "0.2" }),
        "verificationMaterial": {
            "x509CertificateChain": {"certificates": certificates},
            "tlogEntries": Vec::from_iter(entry),
            "timestampVerificationData": {"rfc3161Timestamps": Vec::from_iter(timestamp)},
        },
        "messageSignature": {"messageDigest": {"algorithm": "SHA2_256", "digest": digest}, "signature": signature},
    }))
}
