//! pullgate's own certificate authority, made once and kept in the data directory.

use std::fs;
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::{Duration, OffsetDateTime};

use super::x509::Certificate;
use crate::config::Identity;
use crate::oci::{Algorithm, Digest};
use crate::util::files::write_private;

const AUTHORITY_LIFETIME: Duration = Duration::days(20 * 365);
/// The most that Apple's and browsers' clients accept.
const CERTIFICATE_LIFETIME: Duration = Duration::days(395);
/// Covers clients whose clocks are behind.
const BACKDATING: Duration = Duration::days(2);
/// The start of 2025. A clock that shows less was never set.
const EARLIEST_TRUE_TIME: i64 = 1_735_689_600;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub pem: String,
    /// In seconds since 1970.
    validity: Option<RangeInclusive<i64>>,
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
        let mut parameters = authority_parameters(&key);
        let mut pem = match fs::read_to_string(&certificate_path) {
            Ok(pem) if !is_new && pem.contains("END CERTIFICATE") => pem,
            _ => {
                let pem = parameters.self_signed(&key)?.pem();
                let saved = save(directory, &pem, &key.serialize_pem());
                saved.with_context(|| format!("cannot keep a CA in {}", directory.display()))?;
                pem
            }
        };
        if is_clock_unset() {
            let now = date(now());
            tracing::warn!(
                "the clock is not set: it says {now}, so certificates and tokens will be misjudged"
            );
        }
        if let Some(old) = validity_of(&pem).filter(|validity| !is_current(validity)) {
            // The dates only ever widen, since it may be the clock that is wrong now.
            let old_end = OffsetDateTime::from_unix_timestamp(*old.end())?;
            parameters.not_after = parameters.not_after.max(old_end);
            pem = parameters.self_signed(&key)?.pem();
            let (from, to) = (date(*old.start()), date(*old.end()));
            tracing::warn!(
                "the CA's certificate was valid only from {from} to {to}, and is renewed with the same key; \
                 give /ca.crt again to clients that refuse it"
            );
            if let Err(error) = save_certificate(directory, &pem) {
                tracing::warn!(%error, "cannot keep the renewed CA in {}", directory.display());
            }
        }
        Ok(Self { issuer: Issuer::new(parameters, key), validity: validity_of(&pem), pem })
    }

    /// Whether the clock has left its dates, so that opening it again would renew it.
    pub fn needs_renewal(&self) -> bool {
        self.validity.as_ref().is_some_and(|validity| !is_current(validity))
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
        let own = Self::export(directory)?;
        // It is the same CA, renewed here or there.
        if own.starts_with(key) {
            return Ok(());
        }
        write_private(&directory.join("former-ca.pem"), own.as_bytes())?;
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
        let now = OffsetDateTime::now_utc();
        (parameters.not_before, parameters.not_after) = match is_clock_unset() {
            // Clients may know the time, or be as wrong as we are.
            true => widest_dates(),
            false => (now - BACKDATING, now + CERTIFICATE_LIFETIME),
        };
        let certificate = parameters.signed_by(&key, &self.issuer)?;
        Identity::new(
            vec![certificate.der().clone()],
            rustls::pki_types::PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        )
    }
}

/// The key goes last: a certificate found without one is replaced.
fn save(directory: &Path, certificate: &str, key: &str) -> std::io::Result<()> {
    save_certificate(directory, certificate)?;
    write_private(&directory.join("ca.key"), key.as_bytes())
}

fn save_certificate(directory: &Path, certificate: &str) -> std::io::Result<()> {
    let path = directory.join("ca.crt");
    write_private(&path, certificate.as_bytes())?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644))
}

/// The name follows from the key, so a stored CA need not be parsed. It is part of the storage format.
fn authority_parameters(key: &KeyPair) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    let fingerprint = Digest::of(Algorithm::Sha256, key.der_bytes()).hex();
    parameters.distinguished_name.push(DnType::CommonName, format!("pullgate CA {fingerprint:.12}"));
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    (parameters.not_before, parameters.not_after) = widest_dates();
    parameters
}

/// Dates that cover the true time, whether the clock is behind or ahead.
fn widest_dates() -> (OffsetDateTime, OffsetDateTime) {
    let epoch = OffsetDateTime::UNIX_EPOCH;
    (epoch, epoch + Duration::seconds(now().max(EARLIEST_TRUE_TIME)) + AUTHORITY_LIFETIME)
}

fn validity_of(pem: &str) -> Option<RangeInclusive<i64>> {
    Some(Certificate::parse(&CertificateDer::from_pem_slice(pem.as_bytes()).ok()?)?.validity)
}

/// It must outlast a certificate issued now. A clock that is not set cannot show that it has not begun.
fn is_current(validity: &RangeInclusive<i64>) -> bool {
    let needed_until = now().max(EARLIEST_TRUE_TIME) + CERTIFICATE_LIFETIME.whole_seconds();
    (is_clock_unset() || *validity.start() <= now()) && needed_until <= *validity.end()
}

fn is_clock_unset() -> bool {
    now() < EARLIEST_TRUE_TIME
}

fn now() -> i64 {
    crate::util::clock::seconds_now() as i64
}

fn date(seconds: i64) -> time::Date {
    OffsetDateTime::from_unix_timestamp(seconds).map_or(time::Date::MAX, OffsetDateTime::date)
}

/// Warns of an operator's certificate that clients with this clock would refuse.
pub fn check_dates(certificate: &CertificateDer<'_>) {
    if let Some(Certificate { validity, .. }) = Certificate::parse(certificate)
        && !validity.contains(&now())
    {
        let [from, to, now] = [*validity.start(), *validity.end(), now()].map(date);
        tracing::warn!("--tls-cert is valid only from {from} to {to}, and the clock says {now}");
    }
}
