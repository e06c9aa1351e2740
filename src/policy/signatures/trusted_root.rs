//! Keyless signatures: whose certificate it is, according to a Sigstore trusted root.

use anyhow::{Context, Result, anyhow, ensure};
use sigstore_verify::trust_root::{self, SIGSTORE_PRODUCTION_TRUSTED_ROOT};
use sigstore_verify::types::{Artifact, Bundle, Sha256Hash, SignatureContent};
use sigstore_verify::{VerificationPolicy, Verifier};

use super::Signature;
use crate::oci::{Algorithm, Digest};

pub struct TrustedRoot {
    pub digest: Digest,
    verifier: Verifier,
    requirements: VerificationPolicy,
}

impl TrustedRoot {
    /// That of Sigstore's public instance, as it was when this was built.
    pub fn public() -> Result<Self> {
        Self::parse(SIGSTORE_PRODUCTION_TRUSTED_ROOT)
    }

    /// A signature must be in each kind of log that the root lists. It always needs a signed time.
    pub fn parse(json: &str) -> Result<Self> {
        let root =
            trust_root::TrustedRoot::from_json(json).context("it is not a Sigstore trusted_root.json")?;
        ensure!(!root.certificate_authorities.is_empty(), "it lists no certificate authority");
        ensure!(
            !(root.tlogs.is_empty() && root.timestamp_authorities.is_empty()),
            "it lists neither a transparency log nor a timestamp authority, so no signature could be dated"
        );
        let mut requirements = VerificationPolicy::any_identity();
        if root.tlogs.is_empty() {
            requirements = requirements.skip_tlog_unsafe();
        }
        if root.ctlogs.is_empty() {
            requirements = requirements.skip_sct();
        }
        Ok(Self {
            digest: Digest::of(Algorithm::Sha256, json.as_bytes()),
            verifier: Verifier::new(&root)?,
            requirements,
        })
    }

    /// The issuer and the subject.
    pub(super) fn certified_identity(
        &self,
        signature: &Signature,
        image: &Digest,
    ) -> Result<(String, String)> {
        let json = signature.keyless.as_ref().context("a signature is by a key, and has no certificate")?;
        let not_valid = |why: &dyn std::fmt::Display| anyhow!("a keyless signature is not valid: {why}");
        let bundle = Bundle::from_json(json).map_err(|why| not_valid(&why))?;
        let artifact = match &bundle.content {
            // The subject was checked in `message`, so that is what the certificate's key must have signed.
            SignatureContent::DsseEnvelope(envelope) if envelope.pae() == signature.message => {
                Artifact::from(Sha256Hash::try_from(image.as_bytes()).map_err(|why| not_valid(&why))?)
            }
            SignatureContent::MessageSignature(_) => Artifact::from(&signature.message),
            _ => return Err(not_valid(&"its content is ambiguous")),
        };
        let found =
            self.verifier.verify(artifact, &bundle, &self.requirements).map_err(|why| not_valid(&why))?;
        let identity =
            found.issuer().zip(found.identity()).context("a signature's certificate names nobody")?;
        Ok((identity.0.into(), identity.1.as_str().into()))
    }
}
