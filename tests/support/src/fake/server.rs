//! The fake registry's sockets: a thread for each connection.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::Socket;

use super::{Reply, Request};
use crate::ca::{provider, roots};
use crate::wire::{Remainder, Stream, read_head};
use crate::{Identity, ReservedPort, TestCa};

const TLS_HANDSHAKE: u8 = 0x16;

pub(super) struct Server {
    port: ReservedPort,
    listener: Mutex<Option<(Arc<Socket>, JoinHandle<()>)>>,
    shared: Arc<Shared>,
}

struct Shared {
    handler: Box<dyn Fn(Request) -> Reply + Send + Sync>,
    tls: OnceLock<Arc<ServerConfig>>,
    open: Mutex<HashMap<usize, Arc<TcpStream>>>,
    connections: AtomicUsize,
    requests: AtomicUsize,
}

impl Server {
    pub fn start(ip: IpAddr, handler: impl Fn(Request) -> Reply + Send + Sync + 'static) -> Self {
        let shared = Shared {
            handler: Box::new(handler),
            tls: OnceLock::new(),
            open: Mutex::default(),
            connections: AtomicUsize::new(0),
            requests: AtomicUsize::new(0),
        };
        let server =
            Self { port: ReservedPort::on(ip), listener: Mutex::new(None), shared: Arc::new(shared) };
        server.listen();
        server
    }

    pub fn addr(&self) -> SocketAddr {
        self.port.addr
    }

    pub fn connections(&self) -> usize {
        self.shared.connections.load(SeqCst)
    }

    pub fn uses_tls(&self) -> bool {
        self.shared.tls.get().is_some()
    }

    pub fn use_tls(&self, identity: &Identity, clients: Option<&TestCa>) {
        let verifier = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |ca| {
            WebPkiClientVerifier::builder_with_provider(roots(ca.pem().as_bytes()).into(), provider())
                .build()
                .unwrap()
        });
        let chain = vec![CertificateDer::from_pem_file(&identity.cert_file).unwrap()];
        let key = PrivateKeyDer::from_pem_file(&identity.key_file).unwrap();
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = builder.unwrap().with_client_cert_verifier(verifier).with_single_cert(chain, key);
        self.shared.tls.set(Arc::new(config.unwrap())).unwrap();
    }

    pub fn listen(&self) {
        let listener = Arc::new(crate::net::bind(self.addr()));
        listener.listen(4096).unwrap();
        let (accepting, shared) = (listener.clone(), self.shared.clone());
        let thread = thread::spawn(move || {
            while let Ok((socket, _)) = accepting.accept() {
                shared.clone().spawn_connection(Arc::new(socket.into()));
            }
        });
        *self.listener.lock().unwrap() = Some((listener, thread));
    }

    pub fn stop(&self) {
        if let Some((listener, thread)) = self.listener.lock().unwrap().take() {
            // This also ends a blocked `accept`.
            let _ = listener.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
        for socket in self.shared.open.lock().unwrap().values() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn spawn_connection(self: Arc<Self>, socket: Arc<TcpStream>) {
        let number = self.connections.fetch_add(1, SeqCst);
        self.open.lock().unwrap().insert(number, socket.clone());
        thread::spawn(move || {
            let _ = self.serve(&socket);
            let _ = socket.shutdown(Shutdown::Both);
            self.open.lock().unwrap().remove(&number);
        });
    }

    fn serve(&self, socket: &TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let plain = socket.try_clone()?;
        let mut stream = BufReader::<Box<dyn Stream>>::new(match self.tls.get() {
            Some(config) => Box::new(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), plain)),
            None => Box::new(plain),
        });
        if stream.fill_buf()?.first() == Some(&TLS_HANDSHAKE) {
            return Reply::status(400).send("GET", &mut stream, socket);
        }
        loop {
            let ([method, target], headers) = read_head(&mut stream)?;
            let mut body = Vec::new();
            Remainder::declared_by(&headers).unwrap_or(Remainder::NOTHING).read(
                &mut stream,
                &mut body,
                usize::MAX,
            )?;
            let serial = self.requests.fetch_add(1, SeqCst);
            let request = Request { serial, method: method.clone(), target, headers, body };
            (self.handler)(request).send(&method, &mut stream, socket)?;
        }
    }
}
