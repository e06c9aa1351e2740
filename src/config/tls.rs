//! Certificates and keys read from PEM files.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::text::read_text;

/// How to speak TLS to one host.
#[derive(Clone, Debug, Default)]
pub struct TlsSettings {
    /// Trusted in addition to the system's.
    pub authorities: Vec<CertificateDer<'static>>,
    pub identity: Option<Identity>,
    pub skip_verify: bool,
}

/// A certificate chain with its private key.
#[derive(Clone)]
pub struct Identity(Arc<CertifiedKey>);

impl Identity {
    pub fn new(chain: Vec<CertificateDer<'static>>, key: PrivateKeyDer<'static>) -> Result<Self> {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let certified = CertifiedKey::new(chain, provider.key_provider.load_private_key(key)?);
        // `openssl x509 -req` makes version 1 certificates, which cannot be inspected here but do work.
        let mismatch = rustls::Error::InconsistentKeys(rustls::InconsistentKeys::KeyMismatch);
        ensure!(certified.keys_match() != Err(mismatch), "the key does not belong to the certificate");
        Ok(Self(Arc::new(certified)))
    }

    pub fn read(certificate: &Path, key: &Path) -> Result<Self> {
        let chain = read_certificates(certificate)?;
        // The parser's own error can quote a line of the key.
        let secret = PrivateKeyDer::from_pem_slice(read_text(key)?.as_bytes())
            .map_err(|_| anyhow!("{} holds no unencrypted PEM private key", key.display()))?;
        Self::new(chain, secret)
            .with_context(|| format!("cannot use {} with {}", certificate.display(), key.display()))
    }

    pub fn leaf(&self) -> Option<&CertificateDer<'static>> {
        self.0.cert.first()
    }

    pub fn resolver(&self) -> Arc<SingleCertAndKey> {
        Arc::new(self.0.clone().into())
    }
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<certificate and key>")
    }
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    let certificates = certificates.map_err(|_| anyhow!("{} is not valid PEM", path.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
    Ok(certificates)
}
