//! pullgate's own certificate authority, made once and kept in the data directory.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use time::{Duration, OffsetDateTime};

use crate::config::Identity;
use crate::files::write_private;
use crate::oci::{Algorithm, Digest};

const AUTHORITY_LIFETIME: Duration = Duration::days(20 * 365);
/// The most that Apple's and browsers' clients accept.
const CERTIFICATE_LIFETIME: Duration = Duration::days(395);
/// Covers clients whose clocks are behind.
const BACKDATING: Duration = Duration::days(2);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub pem: String,
}

impl Authority {
    pub fn open(directory: &Path) -> Result<Self> {
        let (key_path, certificate_path) = (directory.join("ca.key"), directory.join("ca.crt"));
        let advice = || {
            format!("cannot use the CA in {}; remove that directory to get a new one", directory.display())
        };
        let (key, is_new) = match fs::read_to_string(&key_path) {
            Ok(pem) => (KeyPair::from_pem(&pem).ok().with_context(advice)?, false),
            Err(error) if error.kind() == ErrorKind::NotFound => (KeyPair::generate()?, true),
            Err(error) => return Err(error).with_context(advice),
        };
        let parameters = authority_parameters(&key);
        let pem = match fs::read_to_string(&certificate_path) {
            Ok(pem) if !is_new && pem.contains("END CERTIFICATE") => pem,
            _ => {
                let pem = parameters.self_signed(&key)?.pem();
                let saved = save(directory, &pem, &key.serialize_pem());
                saved.with_context(|| format!("cannot keep a CA in {}", directory.display()))?;
                pem
            }
        };
        Ok(Self { issuer: Issuer::new(parameters, key), pem })
    }

    /// The key and then the certificate of a CA that has been opened, in PEM.
    pub fn export(directory: &Path) -> Result<String> {
        Ok(fs::read_to_string(directory.join("ca.key"))? + &fs::read_to_string(directory.join("ca.crt"))?)
    }

    /// Puts an exported CA in place of the directory's, which is kept as `former-ca.pem`.
    pub fn replace(directory: &Path, exported: &str) -> Result<()> {
        let start = exported.find("-----BEGIN CERTIFICATE").context("the shared CA has no certificate")?;
        let (key, certificate) = exported.split_at(start);
        KeyPair::from_pem(key).ok().context("the shared CA has no usable key")?;
        write_private(&directory.join("former-ca.pem"), Self::export(directory)?.as_bytes())?;
        fs::remove_file(directory.join("ca.key"))?;
        Ok(save(directory, certificate, key)?)
    }

    pub fn issue(&self, names: Vec<String>) -> Result<Identity> {
        let key = KeyPair::generate()?;
        let mut parameters = CertificateParams::new(names)?;
        parameters.distinguished_name.push(DnType::CommonName, "pullgate");
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        set_lifetime(&mut parameters, CERTIFICATE_LIFETIME);
        let certificate = parameters.signed_by(&key, &self.issuer)?;
        Identity::new(
            vec![certificate.der().clone()],
            rustls::pki_types::PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        )
    }
}

/// The key goes last: a certificate found without one is replaced.
fn save(directory: &Path, certificate: &str, key: &str) -> std::io::Result<()> {
    let certificate_path = directory.join("ca.crt");
    write_private(&certificate_path, certificate.as_bytes())?;
    fs::set_permissions(&certificate_path, fs::Permissions::from_mode(0o644))?;
    write_private(&directory.join("ca.key"), key.as_bytes())
}

/// The name follows from the key, so a stored CA need not be parsed. It is part of the storage format.
fn authority_parameters(key: &KeyPair) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    let fingerprint = Digest::of(Algorithm::Sha256, key.der_bytes()).hex();
    parameters.distinguished_name.push(DnType::CommonName, format!("pullgate CA {fingerprint:.12}"));
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    set_lifetime(&mut parameters, AUTHORITY_LIFETIME);
    parameters
}

fn set_lifetime(parameters: &mut CertificateParams, lifetime: Duration) {
    let now = OffsetDateTime::now_utc();
    (parameters.not_before, parameters.not_after) = (now - BACKDATING, now + lifetime);
}
