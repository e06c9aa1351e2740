//! A certificate authority that lives for one test.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

/// A private CA. Its files, and those of what it issues, are removed when it is dropped.
pub struct TestCa {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

/// A certificate and its key, as PEM files.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

impl TestCa {
    pub fn generate() -> Self {
        let mut params = params_for(&[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let ca = Self { issuer, directory: TempDir::new().unwrap() };
        std::fs::write(ca.cert_file(), ca.pem()).unwrap();
        ca
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn cert_file(&self) -> PathBuf {
        self.cert_dir().join("ca.crt")
    }

    /// The directory that holds `ca.crt` and no other certificate, as `--cert-dir` options want it.
    pub fn cert_dir(&self) -> &Path {
        self.directory.path()
    }

    /// Issues a certificate, good for servers and clients, for DNS names and IP addresses.
    pub fn issue(&self, names: &[&str]) -> Identity {
        self.sign(params_for(names))
    }

    /// A client's certificate, with this common name.
    pub fn issue_to(&self, user: &str) -> Identity {
        let mut params = params_for(&[]);
        params.distinguished_name.push(DnType::CommonName, user);
        self.sign(params)
    }

    fn sign(&self, mut params: CertificateParams) -> Identity {
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();

        let directory = TempDir::new_in(self.cert_dir()).unwrap().keep();
        let identity = Identity { cert_file: directory.join("tls.crt"), key_file: directory.join("tls.key") };
        std::fs::write(&identity.cert_file, certificate.pem()).unwrap();
        std::fs::write(&identity.key_file, key.serialize_pem()).unwrap();
        identity
    }

    pub fn issue_for_loopback(&self) -> Identity {
        self.issue(&["localhost", "127.0.0.1", "::1"])
    }
}

/// Subjects are unique, because verifiers find an issuer by its name.
fn params_for(names: &[&str]) -> CertificateParams {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    let mut params =
        CertificateParams::new(names.iter().map(|&name| name.into()).collect::<Vec<_>>()).unwrap();
    let subject = format!("testkit {}", SERIAL.fetch_add(1, Ordering::Relaxed));
    params.distinguished_name.push(DnType::CommonName, subject);
    params
}

/// The status line for `/v2/`. Unlike other clients, this one does not mind if the key is not the certificate's.
pub fn ping_presenting(addr: SocketAddr, ca_pem: &[u8], identity: &Identity) -> io::Result<String> {
    let key =
        provider().key_provider.load_private_key(PrivateKeyDer::from_pem_file(&identity.key_file).unwrap());
    let certified =
        CertifiedKey::new(vec![CertificateDer::from_pem_file(&identity.cert_file).unwrap()], key.unwrap());
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots(ca_pem))
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
    let session = ClientConnection::new(Arc::new(config), addr.ip().into()).unwrap();
    let (mut stream, mut line) = (StreamOwned::new(session, TcpStream::connect(addr)?), String::new());
    stream.write_all(b"GET /v2/ HTTP/1.1\r\nhost: localhost\r\n\r\n")?;
    BufReader::new(stream).read_line(&mut line).map(|_| line)
}

pub(crate) fn roots(ca_pem: &[u8]) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca_pem).unwrap()).unwrap();
    roots
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}
