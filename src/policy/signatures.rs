//! Checks cosign's signatures, with no network. `registry::admission` fetches them.

mod attachments;
mod formats;
mod trusted_root;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use sigstore_verify::crypto::{SigningScheme, VerificationKey};
use sigstore_verify::types::{DerPublicKey, SignatureBytes};

pub use self::attachments::{is_attachment, is_text, is_unambiguous, layers_to_inspect};
pub use self::formats::{Signature, claims_to_be_attestation, may_be_signature, signature_layers};
pub use self::trusted_root::TrustedRoot;
use crate::config::Glob;
use crate::oci::{Algorithm, Digest, excerpt};

/// How many are looked at for one digest, in each form.
pub const MAX_SIGNATURES: usize = 64;

/// Besides a key's usual one. cosign prehashes for Ed25519 in bundles, and versions and key services differ in hashes.
const OTHER_SCHEMES: [SigningScheme; 4] = [
    SigningScheme::Ed25519Ph,
    SigningScheme::EcdsaP384Sha256,
    SigningScheme::RsaPkcs1Sha384,
    SigningScheme::RsaPkcs1Sha512,
];

/// An entry of `signedBy`.
pub struct Signer {
    /// For people.
    pub label: String,
    /// Changes with anything that could change a verdict.
    pub id: String,
    kind: Kind,
}

enum Kind {
    /// One key, under each scheme that it can sign with.
    Key(Vec<VerificationKey>),
    Identity {
        issuer: Glob,
        subject: Glob,
        root: Arc<TrustedRoot>,
    },
}

fn id_of(parts: &[&[u8]]) -> String {
    Digest::of(Algorithm::Sha256, &parts.join(&0)).hex()
}

impl Signer {
    pub fn key(label: &str, pem: &str) -> Result<Self> {
        ensure!(!pem.contains("PRIVATE KEY"), "it is a private key; give the public one, such as cosign.pub");
        ensure!(
            pem.matches("-----BEGIN").count() <= 1,
            "it holds several keys; give each an entry of its own"
        );
        // The PEM parser takes a blank line for the end of headers.
        let lines: Vec<_> = pem.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let der = DerPublicKey::from_pem(&lines.join("\n")).ok().context("it is not a PUBLIC KEY in PEM")?;
        let key = VerificationKey::from_spki(&der).map_err(|error| anyhow!("{error}"))?;
        let others =
            OTHER_SCHEMES.into_iter().flat_map(|it| VerificationKey::from_spki_with_scheme(&der, it));
        let kind = Kind::Key([key].into_iter().chain(others).collect());
        Ok(Self { label: label.into(), id: id_of(&[der.as_bytes()]), kind })
    }

    pub fn identity(issuer: Glob, subject: Glob, root: &Arc<TrustedRoot>) -> Self {
        Self {
            label: format!("{} at {}", subject.0, issuer.0),
            id: id_of(&[root.digest.as_bytes(), issuer.0.as_bytes(), subject.0.as_bytes()]),
            kind: Kind::Identity { issuer, subject, root: root.clone() },
        }
    }

    pub fn accepts_anyone(&self) -> bool {
        matches!(&self.kind, Kind::Identity { subject, .. } if subject.0 == "*")
    }

    /// Whether this is a key, and has made `signature` for `message`.
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        let value = SignatureBytes::new(signature.into());
        matches!(&self.kind, Kind::Key(schemes) if schemes.iter().any(|key| key.verify(message, &value).is_ok()))
    }

    /// A key needs no log entry and no timestamp.
    fn check(&self, signature: &Signature, image: &Digest) -> Result<()> {
        match &self.kind {
            Kind::Key(_) => {
                let is_valid = |value: &Vec<u8>| self.has_signed(&signature.message, value);
                ensure!(signature.values.iter().any(is_valid), "a signature is by another key");
            }
            Kind::Identity { issuer, subject, root } => {
                let (by, of) = root.certified_identity(signature, image)?;
                ensure!(issuer.matches(&by) && subject.matches(&of), "a signature is by {of} at {by}");
            }
        }
        Ok(())
    }
}

/// The first of `signers` that made this signature for `image`, or else why it does not count.
pub fn verify<'a>(
    signers: &'a [Signer],
    signature: &Signature,
    image: &Digest,
) -> Result<&'a Signer, String> {
    signature.check_subject(image).map_err(|why| excerpt(&why.to_string()))?;
    let mut reason = String::new();
    for signer in signers {
        match signer.check(signature, image) {
            Ok(()) => return Ok(signer),
            // The reason from a signer of the signature's own kind says more.
            Err(why)
                if reason.is_empty()
                    || signature.keyless.is_some() != matches!(signer.kind, Kind::Key(_)) =>
            {
                reason = excerpt(&format!("{why:#}"));
            }
            Err(_) => {}
        }
    }
    Err(reason)
}
