//! Checks clients' certificates against `--client-ca`.
//!
//! Before OpenSSL 3.2, `openssl x509 -req` makes version 1 certificates. Go's servers accept them and
//! webpki does not, so one that a listed CA signed directly is checked here.

use std::sync::Arc;

use anyhow::Context;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};

use super::x509::{Certificate, PublicKey};

#[derive(Debug, thiserror::Error)]
#[error(
    "it is an X.509 version 1 certificate, and no CA in --client-ca without name constraints signed it directly"
)]
struct UntrustedVersion1;

/// A certificate is optional here: probes have none, and a password may do instead.
pub fn verifier(authorities: Vec<CertificateDer<'static>>) -> anyhow::Result<Arc<dyn ClientCertVerifier>> {
    if authorities.is_empty() {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities);
    let (roots, provider) = (Arc::new(roots), rustls::crypto::aws_lc_rs::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let builder = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.into());
    let webpki = builder.allow_unauthenticated().build().context("--client-ca holds no usable CA")?;
    Ok(Arc::new(Verifier { webpki, roots, algorithms }))
}

#[derive(Debug)]
struct Verifier {
    webpki: Arc<dyn ClientCertVerifier>,
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

fn version_1(der: &[u8]) -> Option<Certificate<'_>> {
    Certificate::parse(der).filter(|certificate| certificate.is_version_1)
}

fn has_signed(
    key: &PublicKey<'_>,
    algorithm: &dyn SignatureVerificationAlgorithm,
    message: &[u8],
    signature: &[u8],
) -> bool {
    algorithm.public_key_alg_id().as_ref() == key.algorithm
        && algorithm.verify_signature(key.bytes, message, signature).is_ok()
}

impl Verifier {
    fn is_trusted(&self, certificate: &Certificate<'_>) -> bool {
        let Certificate { issuer, signed, signature_algorithm, signature, .. } = *certificate;
        let issuers = self.roots.roots.iter();
        let issuers =
            issuers.filter(|root| root.subject.as_ref() == issuer && root.name_constraints.is_none());
        issuers.filter_map(|root| PublicKey::parse(&root.subject_public_key_info)).any(|key| {
            self.algorithms.all.iter().any(|&algorithm| {
                algorithm.signature_alg_id().as_ref() == signature_algorithm
                    && has_signed(&key, algorithm, signed, signature)
            })
        })
    }

    /// Whether the client has the key. `most` of the scheme's algorithms are tried.
    fn verify_handshake(
        &self,
        key: &PublicKey<'_>,
        message: &[u8],
        signed: &DigitallySignedStruct,
        most: usize,
    ) -> Result<HandshakeSignatureValid, Error> {
        let of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| algorithms.iter().take(most));
        match algorithms.any(|&algorithm| has_signed(key, algorithm, message, signed.signature())) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Some(certificate) = version_1(leaf) else {
            return self.webpki.verify_client_cert(leaf, intermediates, now);
        };
        let error = match now.as_secs() as i64 {
            _ if !self.is_trusted(&certificate) => {
                CertificateError::Other(OtherError(Arc::new(UntrustedVersion1)))
            }
            now if now < *certificate.validity.start() => CertificateError::NotValidYet,
            now if now > *certificate.validity.end() => CertificateError::Expired,
            _ => return Ok(ClientCertVerified::assertion()),
        };
        Err(error.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match version_1(leaf) {
            Some(certificate) => self.verify_handshake(&certificate.key, message, signed, usize::MAX),
            None => self.webpki.verify_tls12_signature(message, leaf, signed),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        use SignatureScheme::{RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512};
        // TLS 1.3 forbids these schemes, as webpki then says, and ties each other one to one curve.
        let is_allowed = !matches!(signed.scheme, RSA_PKCS1_SHA256 | RSA_PKCS1_SHA384 | RSA_PKCS1_SHA512);
        match version_1(leaf).filter(|_| is_allowed) {
            Some(certificate) => self.verify_handshake(&certificate.key, message, signed, 1),
            None => self.webpki.verify_tls13_signature(message, leaf, signed),
        }
    }
}
