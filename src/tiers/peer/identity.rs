//! How peers know each other: TLS 1.3 in which both sides prove that they hold a key derived from
//! the cluster's secret. The secret never travels, and nothing depends on names or clocks.

use std::num::NonZeroU32;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::pbkdf2;
use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::{default_provider, sign};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use super::wire::PROTOCOL;
use crate::config::{Secret, read_peer_secrets};

/// Slows the guessing of a weak secret from its public key.
const ROUNDS: NonZeroU32 = NonZeroU32::new(50_000).expect("it is not zero");

pub struct PeerIdentity {
    pub(super) asking: Arc<ClientConfig>,
    pub answering: Arc<ServerConfig>,
}

impl PeerIdentity {
    pub fn load(secret_file: &Path) -> Result<Self> {
        let keys = read_peer_secrets(secret_file)?.iter().map(derive_key).collect::<Result<Vec<_>>>()?;
        let provider = Arc::new(default_provider());
        let known = Arc::new(KnownKeys {
            keys: keys.iter().flat_map(|key| key.cert.clone()).collect(),
            algorithms: provider.signature_verification_algorithms,
        });
        let own = keys.first().context("there is no peer secret")?;
        let mut asking = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(known.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(own.clone())));
        let mut answering = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(known)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own.clone())));
        (asking.alpn_protocols, answering.alpn_protocols) = (vec![PROTOCOL.into()], vec![PROTOCOL.into()]);
        // Every connection proves the key afresh.
        (asking.resumption, answering.send_tls13_tickets) = (Resumption::disabled(), 0);
        Ok(Self { asking: asking.into(), answering: answering.into() })
    }
}

fn derive_key(secret: &Secret) -> Result<Arc<CertifiedKey>> {
    let mut seed = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, PROTOCOL, secret.expose().as_bytes(), &mut seed);
    let document = Ed25519KeyPair::from_seed_unchecked(&seed)?.to_pkcs8v1()?;
    let key = sign::any_eddsa_type(&document.as_ref().into())?;
    let public = key.public_key().context("the peer key has no public half")?.to_vec();
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], key)))
}

/// Accepts these raw public keys (RFC 7250), in either direction.
#[derive(Debug)]
struct KnownKeys {
    keys: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl KnownKeys {
    fn check(&self, key: &CertificateDer<'_>) -> Result<(), Error> {
        if self.keys.contains(key) { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// What rustls asks of both kinds of verifier alike.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Signed {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Signed {
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KnownKeys {
    signature_checks!();

    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for KnownKeys {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }
}
