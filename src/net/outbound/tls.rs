//! Whom to trust when dialling out.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::config::TlsSettings;

/// Read on first use, so that a server that dials nothing pays nothing.
static SYSTEM_AUTHORITIES: LazyLock<Vec<CertificateDer<'static>>> = LazyLock::new(|| {
    let mut certificates = rustls_native_certs::load_native_certs().certs;
    // `SSL_CERT_FILE` alone hides the system's store from the library. In Go, it adds to it.
    if std::env::var_os("SSL_CERT_FILE").is_some() && std::env::var_os("SSL_CERT_DIR").is_none() {
        for directory in ["/etc/ssl/certs", "/etc/pki/tls/certs"] {
            certificates
                .extend(rustls_native_certs::load_certs_from_paths(None, Some(Path::new(directory))).certs);
        }
    }
    certificates
});

pub fn client_config(settings: Option<Arc<TlsSettings>>) -> Result<ClientConfig, Error> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let settings = settings.unwrap_or_default();
    let verifier = ServerVerifier {
        settings: settings.clone(),
        roots: Default::default(),
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match &settings.identity {
        Some(identity) => builder.with_client_cert_resolver(identity.resolver()),
        None => builder.with_no_client_auth(),
    };
    // HTTP/2 would put parallel downloads on one connection, and share its window among them.
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

/// The usual checks, and the two departures that registries need: `insecure_skip_verify`, and a
/// self-signed certificate that is its own CA.
#[derive(Debug)]
struct ServerVerifier {
    settings: Arc<TlsSettings>,
    roots: std::sync::OnceLock<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerVerifier {
    fn authorities(&self) -> impl Iterator<Item = &CertificateDer<'static>> {
        self.settings.authorities.iter().chain(SYSTEM_AUTHORITIES.iter())
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.settings.skip_verify {
            return Ok(ServerCertVerified::assertion());
        }
        let roots = self.roots.get_or_init(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.authorities().cloned());
            roots
        });
        let parsed = ParsedCertificate::try_from(leaf)?;
        match verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            self.algorithms.all,
        ) {
            // `openssl req -x509` marks its certificate as a CA. Go accepts one that is itself
            // trusted; webpki gets as far as this error only if its dates are good.
            Err(Error::InvalidCertificate(CertificateError::Other(other)))
                if format!("{other:?}").contains("CaUsedAsEndEntity") =>
            {
                if !self.authorities().any(|trusted| trusted == leaf) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
            }
            result => result?,
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.unless_skipped(verify_tls12_signature(message, certificate, signature, &self.algorithms))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.unless_skipped(verify_tls13_signature(message, certificate, signature, &self.algorithms))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl ServerVerifier {
    /// A signature by an unchecked certificate proves nothing, and those that people skip checks
    /// for are often too old to parse.
    fn unless_skipped(
        &self,
        checked: Result<HandshakeSignatureValid, Error>,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.settings.skip_verify { Ok(HandshakeSignatureValid::assertion()) } else { checked }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn self_signed_authority(last_year: i32) -> CertificateDer<'static> {
        let mut params = rcgen::CertificateParams::new(["registry.test".to_owned()]).unwrap();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().der().clone()
    }

    fn accepts(trusted: &CertificateDer<'static>, presented: &CertificateDer<'static>, name: &str) -> bool {
        let verifier = ServerVerifier {
            settings: Arc::new(TlsSettings { authorities: vec![trusted.clone()], ..Default::default() }),
            roots: Default::default(),
            algorithms: rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms,
        };
        verifier.verify_server_cert(presented, &[], &name.try_into().unwrap(), &[], UnixTime::now()).is_ok()
    }

    #[test]
    fn a_certificate_that_is_its_own_authority_must_be_trusted_current_and_rightly_named() {
        let (good, other, expired) =
            (self_signed_authority(4000), self_signed_authority(4000), self_signed_authority(2000));
        assert!(accepts(&good, &good, "registry.test"));
        assert!(!accepts(&good, &good, "other.test"));
        assert!(!accepts(&good, &other, "registry.test"));
        assert!(!accepts(&expired, &expired, "registry.test"));
    }
}
