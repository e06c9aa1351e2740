//! A registry client that checks every status and every byte. It speaks just enough HTTP/1.1 for that, because
//! it shares the processors with the server and has to cost less than the fastest of them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use testkit::{Blob, Image, KIB, TestCa, media_type};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// The name of the upstream, which requests carry in `?ns=` as containerd's do.
pub const REGISTRY: &str = "registry.test";
pub const REPOSITORY: &str = "bench/app";
pub const TAG: &str = "latest";

/// A server that hangs must not hang the benchmark.
const GIVE_UP_AFTER: Duration = Duration::from_secs(300);

/// Runs client work on this thread alone.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(GIVE_UP_AFTER, work).await.expect("the server hangs") })
}

/// Where and how to connect.
#[derive(Clone)]
pub struct Client {
    addr: SocketAddr,
    tls: Option<TlsConnector>,
}

impl Client {
    pub fn plain(addr: SocketAddr) -> Self {
        Self { addr, tls: None }
    }

    /// Offers one cipher, so that all servers do the same work: the one that Go's clients prefer.
    pub fn tls(addr: SocketAddr, ca: &TestCa) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(ca.pem().as_bytes()).unwrap()).unwrap();
        let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
        let provider = CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() };
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { addr, tls: Some(Arc::new(config).into()) }
    }

    pub async fn connect(&self) -> Connection {
        let socket = TcpStream::connect(self.addr).await.expect("cannot connect");
        socket.set_nodelay(true).unwrap();
        let stream: Box<dyn Transport> = match &self.tls {
            Some(tls) => Box::new(tls.connect(self.addr.ip().into(), socket).await.expect("no TLS")),
            None => Box::new(socket),
        };
        Connection { stream: BufReader::with_capacity(2 * KIB, stream) }
    }

    pub fn get_manifest(&self, manifest: &Blob) -> Get {
        self.get(REPOSITORY, &format!("manifests/{}", manifest.digest), manifest)
    }

    pub fn get_blob(&self, blob: &Blob) -> Get {
        self.get(REPOSITORY, &format!("blobs/{}", blob.digest), blob)
    }

    /// `resource` is the path after the repository.
    pub fn get(&self, repository: &str, resource: &str, expected: &Blob) -> Get {
        self.get_path(&format!("/v2/{repository}/{resource}?ns={REGISTRY}"), expected)
    }

    pub fn get_path(&self, target: &str, expected: &Blob) -> Get {
        Get { request: self.request("GET", target, ""), status: 200, expected: expected.clone() }
    }

    pub fn get_authorized(&self, target: &str, authorization: &str, expected: &Blob) -> Get {
        let request = self.request("GET", target, &format!("Authorization: {authorization}\r\n"));
        Get { request, status: 200, expected: expected.clone() }
    }

    pub fn get_tail(&self, blob: &Blob, length: usize) -> Get {
        let (target, start) =
            (format!("/v2/{REPOSITORY}/blobs/{}?ns={REGISTRY}", blob.digest), blob.size() - length);
        let request = self.request("GET", &target, &format!("Range: bytes={start}-{}\r\n", blob.size() - 1));
        Get { request, status: 206, expected: Blob { bytes: blob.bytes.slice(start..), ..blob.clone() } }
    }

    /// Fetches one thing over a connection of its own.
    pub async fn fetch(&self, get: &Get) -> Head {
        self.connect().await.fetch(get).await
    }

    pub async fn ping(&self, connection: &mut Connection) {
        connection.exchange(&self.request("GET", "/v2/", ""), &[], 200).await;
    }

    /// Asks for a tag as a runtime does, by HEAD.
    pub async fn resolve(&self, connection: &mut Connection, manifest: &Blob) {
        let request = self.request("HEAD", &format!("/v2/{REPOSITORY}/manifests/{TAG}?ns={REGISTRY}"), "");
        let head = connection.exchange(&request, &[], 200).await;
        assert_eq!(head.header("docker-content-digest"), Some(&*manifest.digest));
    }

    /// Asks for the tag, and then for all blobs at once.
    pub async fn pull(self, image: &Image) {
        let mut connection = self.connect().await;
        self.resolve(&mut connection, &image.manifest).await;
        connection.fetch(&self.get_manifest(&image.manifest)).await;
        join_all(image.blobs().map(async |blob| self.fetch(&self.get_blob(blob)).await)).await;
    }

    /// Pushes as Docker does: each blob by POST, one PATCH and PUT, and then the manifest.
    pub async fn push(&self, image: &Image) {
        const OCTETS: &str = "application/octet-stream";
        let mut connection = self.connect().await;
        let mut send = async |method, target: &str, media_type: &str, body: &[u8], status| {
            let headers = format!("Content-Type: {media_type}\r\nContent-Length: {}\r\n", body.len());
            let head = connection.exchange(&self.request(method, target, &headers), body, status).await;
            let location = head.header("location").expect("no Location");
            location[location.find("/v2/").unwrap()..].to_owned()
        };
        for blob in image.blobs() {
            let upload = send("POST", &format!("/v2/{REPOSITORY}/blobs/uploads/"), OCTETS, &[], 202).await;
            let upload = send("PATCH", &upload, OCTETS, &blob.bytes, 202).await;
            let separator = if upload.contains('?') { '&' } else { '?' };
            send("PUT", &format!("{upload}{separator}digest={}", blob.digest), OCTETS, &[], 201).await;
        }
        let Blob { media_type, bytes, .. } = &image.manifest;
        send("PUT", &format!("/v2/{REPOSITORY}/manifests/{TAG}"), media_type, bytes, 201).await;
    }

    /// Reads back a blob that [`Self::push`] sent.
    pub fn get_pushed(&self, blob: &Blob) -> Get {
        self.get_path(&format!("/v2/{REPOSITORY}/blobs/{}", blob.digest), blob)
    }

    fn request(&self, method: &str, target: &str, headers: &str) -> String {
        let (host, accept) = (self.addr, media_type::OCI_MANIFEST);
        format!(
            "{method} {target} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: compare\r\nAccept: {accept}, */*\r\n\
             {headers}\r\n"
        )
    }
}

/// A request, formatted once, and the body that it must get.
pub struct Get {
    request: String,
    status: u16,
    expected: Blob,
}

/// The status line and headers of a reply.
pub struct Head(String);

impl Head {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.0.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    fn status(&self) -> Option<u16> {
        self.0.split(' ').nth(1)?.parse().ok()
    }

    fn content_length(&self) -> Option<usize> {
        self.header("content-length")?.parse().ok()
    }
}

trait Transport: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Transport for T {}

pub struct Connection {
    /// The buffer is small, for there may be 10,000 of them. Large reads pass it by.
    stream: BufReader<Box<dyn Transport>>,
}

impl Connection {
    pub async fn fetch(&mut self, Get { request, status, expected }: &Get) -> Head {
        let head = self.exchange(request, &[], *status).await;
        assert_eq!(head.content_length(), Some(expected.size()), "wrong length for {expected:?}");
        let mut buffer = vec![0; expected.size().min(256 * KIB)];
        let mut rest = &expected.bytes[..];
        while !rest.is_empty() {
            let count = self.stream.read(&mut buffer).await.expect("cannot read the body");
            assert!(count > 0, "{expected:?} ended {} bytes early", rest.len());
            rest =
                rest.strip_prefix(&buffer[..count]).unwrap_or_else(|| panic!("wrong bytes in {expected:?}"));
        }
        head
    }

    /// Sends a request, and reads the reply as far as its body.
    async fn exchange(&mut self, request: &str, body: &[u8], status: u16) -> Head {
        self.stream.write_all(request.as_bytes()).await.expect("cannot send the request");
        self.stream.write_all(body).await.expect("cannot send the body");
        self.stream.flush().await.expect("cannot send the request");
        let mut head = Head(String::with_capacity(KIB));
        while !head.0.ends_with("\r\n\r\n") {
            let count = self.stream.read_line(&mut head.0).await.expect("cannot read the reply");
            assert!(count > 0, "the server hung up on\n{request}");
        }
        if head.status() != Some(status) {
            panic!("expected {status} for\n{request}{}{}", head.0, self.stream.buffer().escape_ascii());
        }
        head
    }
}
