//! An HTTP client that sends what it is told to, on a new connection each time, and reports whether a
//! body arrived whole.

mod http2;
mod repo;
mod response;

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use bytes::Bytes;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

pub use self::repo::Repo;
pub use self::response::{Response, assert_mentions};
use crate::wire::{Headers, Remainder, Stream, encode_head, read_head};
use crate::{Identity, PATIENCE, Pullgate};

#[derive(Clone)]
pub struct Client {
    addr: SocketAddr,
    host: String,
    authorization: Option<String>,
    tls: Option<(Arc<ClientConfig>, ServerName<'static>)>,
}

impl Client {
    pub fn new(addr: SocketAddr) -> Self {
        Self { addr, host: addr.to_string(), authorization: None, tls: None }
    }

    /// Sends another `Host` header, to the same address.
    pub fn host(self, host: impl ToString) -> Self {
        Self { host: host.to_string(), ..self }
    }

    /// Sends this `Authorization` header with every request.
    pub fn authorized(self, value: impl ToString) -> Self {
        Self { authorization: Some(value.to_string()), ..self }
    }

    /// Speaks TLS, and requires a certificate for `name` from the CA in `ca_pem`.
    pub fn tls(self, name: &str, ca_pem: &[u8]) -> Self {
        let config = ClientConfig::builder_with_provider(crate::ca::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(crate::ca::roots(ca_pem))
            .with_no_client_auth();
        Self { tls: Some((Arc::new(config), ServerName::try_from(name).unwrap().to_owned())), ..self }
    }

    /// Presents a certificate, if TLS is spoken and the server asks for one.
    pub fn presenting(mut self, identity: &Identity) -> Self {
        let chain = CertificateDer::pem_file_iter(&identity.cert_file).unwrap().map(Result::unwrap).collect();
        let key = PrivateKeyDer::from_pem_file(&identity.key_file).unwrap();
        let certified = CertifiedKey::from_der(chain, key, &crate::ca::provider()).unwrap();
        let (config, _) = self.tls.as_mut().expect("call tls first");
        Arc::make_mut(config).client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certified));
        self
    }

    pub fn repo(&self, name: &str) -> Repo {
        Repo::new(self.clone(), name)
    }

    pub fn call(&self, method: &str, target: &str) -> Call {
        let mut headers = Headers(vec![("host".into(), self.host.clone())]);
        self.authorization.iter().for_each(|value| headers.append("authorization", value));
        Call {
            client: self.clone(),
            method: method.into(),
            target: target.into(),
            headers,
            body: Bytes::new(),
        }
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        self.call("GET", target).send()
    }

    pub fn connect(&self) -> io::Result<Connection> {
        let mut socket = TcpStream::connect(self.addr)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let stream: Box<dyn Stream> = match &self.tls {
            None => Box::new(socket),
            Some((config, name)) => {
                let mut session = ClientConnection::new(config.clone(), name.clone()).unwrap();
                session.complete_io(&mut socket)?;
                Box::new(StreamOwned::new(session, socket))
            }
        };
        Ok(Connection(BufReader::new(stream)))
    }
}

impl Pullgate {
    pub fn client(&self) -> Client {
        Client::new(self.addr())
    }

    pub fn repo(&self, name: &str) -> Repo {
        self.client().repo(name)
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        self.client().get(target)
    }
}

/// A request that is yet to be sent.
#[derive(Clone)]
#[must_use]
pub struct Call {
    client: Client,
    method: String,
    target: String,
    headers: Headers,
    body: Bytes,
}

impl Call {
    /// Adds a header line, even if there is one of that name.
    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.append(name, value);
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self { body: body.clone(), ..self }.header("content-length", body.len())
    }

    #[track_caller]
    pub fn send(&self) -> Response {
        self.open().finish()
    }

    /// Fails if no response head arrives.
    pub fn try_send(&self) -> io::Result<Response> {
        Ok(self.try_begin()?.download(&self.method)?.finish())
    }

    /// Returns once the response head has arrived.
    #[track_caller]
    pub fn open(&self) -> Download {
        match self.begin().download(&self.method) {
            Ok(download) => download,
            Err(error) => panic!("no answer to {} {}: {error}", self.method, self.target),
        }
    }

    /// Returns once the request has been written.
    #[track_caller]
    pub fn begin(&self) -> Connection {
        self.try_begin().unwrap()
    }

    fn try_begin(&self) -> io::Result<Connection> {
        let mut connection = self.client.connect()?;
        connection.send(self);
        Ok(connection)
    }
}

pub struct Connection(BufReader<Box<dyn Stream>>);

impl Connection {
    pub fn send(&mut self, call: &Call) {
        self.write(encode_head(&format!("{} {} HTTP/1.1", call.method, call.target), &call.headers));
        self.write(&call.body);
    }

    /// A server may answer and hang up before it has read everything, so a failure is left for the
    /// next read to find.
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        let stream = self.0.get_mut();
        let _ = stream.write_all(bytes.as_ref()).and_then(|()| stream.flush());
    }

    /// Reads the next response, which must not be to a HEAD.
    #[track_caller]
    pub fn response(&mut self) -> Response {
        let (mut response, mut remainder) = self.read_head("GET").unwrap();
        response.whole = remainder.read(&mut self.0, &mut response.body, usize::MAX).is_ok();
        response
    }

    /// Waits for the server to hang up, and returns what it sent until then.
    #[track_caller]
    pub fn wait_for_close(mut self) -> Vec<u8> {
        let mut received = Vec::new();
        let failure = self.0.read_to_end(&mut received).err().map(|error| error.kind());
        assert_ne!(failure, Some(ErrorKind::WouldBlock), "the server kept the connection open");
        received
    }

    fn download(mut self, method: &str) -> io::Result<Download> {
        let (response, remainder) = self.read_head(method)?;
        Ok(Download { connection: self, remainder, response })
    }

    fn read_head(&mut self, method: &str) -> io::Result<(Response, Remainder)> {
        let ([_, status], headers) = read_head(&mut self.0)?;
        let status = status.parse().map_err(io::Error::other)?;
        let remainder = match (method, status) {
            ("HEAD", _) | (_, 100 | 204 | 304) => Remainder::NOTHING,
            _ => Remainder::declared_by(&headers).unwrap_or(Remainder::UntilClose),
        };
        Ok((Response { status, headers, body: Vec::new(), whole: false }, remainder))
    }
}

/// A response whose body is read only when asked for. Dropping it hangs up.
pub struct Download {
    connection: Connection,
    remainder: Remainder,
    pub response: Response,
}

impl Download {
    /// Reads until `count` bytes of the body have arrived in all.
    #[track_caller]
    pub fn read_to(mut self, count: usize) -> Self {
        let outcome = self.remainder.read(&mut self.connection.0, &mut self.response.body, count);
        assert!(
            self.response.body.len() >= count,
            "wanted {count} bytes of {:?}: {outcome:?}",
            self.response
        );
        self
    }

    /// Reads until the body ends or is cut. A server that does neither fails the test.
    #[track_caller]
    pub fn finish(mut self) -> Response {
        let outcome = self.remainder.read(&mut self.connection.0, &mut self.response.body, usize::MAX);
        let failure = outcome.err().map(|error| error.kind());
        assert_ne!(failure, Some(ErrorKind::WouldBlock), "the body hangs: {:?}", self.response);
        Response { whole: failure.is_none(), ..self.response }
    }
}
