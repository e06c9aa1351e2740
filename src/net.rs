//! Sockets, TLS and DNS. Every listening port speaks both TLS and plain HTTP, told apart by the first byte.

mod activity;
mod authority;
mod bind;
mod budget;
mod client_certificates;
mod connection;
mod handshake_log;
mod http1;
pub mod outbound;
mod socket;
mod tls;
mod x509;
pub mod zero_copy;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub use self::authority::Authority;
pub use self::bind::{Listener, bind};
use self::budget::Budget;
use self::handshake_log::HandshakeLog;
pub use self::http1::MAX_HEADER_BYTES;
pub use self::tls::Tls;
use crate::config::Watched;
use crate::net::zero_copy::Mappings;
use crate::telemetry::metrics::METRICS;
use crate::util::task::Tasks;

const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The other end of a connection.
pub struct Client {
    pub address: SocketAddr,
    pub is_encrypted: bool,
    /// It came to a `--node-local-listen` address.
    pub is_node_local: bool,
    /// The name in its certificate, if it showed one from `--client-ca`.
    pub certified_as: Option<String>,
    /// Present if the connection can send files without copying them.
    pub mappings: Option<Mappings>,
}

impl Client {
    /// Whether a password from it would stay off the network, or be encrypted there.
    pub fn may_send_passwords(&self) -> bool {
        self.is_encrypted || self.is_node_local || self.address.ip().to_canonical().is_loopback()
    }
}

/// Makes the service that answers one connection's requests. It must always be ready.
pub trait Application: Send + Sync + 'static {
    type Body: http_body::Body<Data = Bytes, Error = io::Error> + Send + Unpin + 'static;

    fn service(
        self: Arc<Self>,
        client: Client,
    ) -> impl tower::Service<
        http::Request<Incoming>,
        Response = http::Response<Self::Body>,
        Error = Infallible,
        Future: Send + Unpin + 'static,
    > + Send
    + Clone
    + Unpin
    + 'static;
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Something other than HTTP on the same ports, which a client chooses in its TLS hello.
pub trait Protocol: Send + Sync {
    /// For ALPN.
    fn name(&self) -> &'static [u8];
    fn tls(&self) -> Arc<rustls::ServerConfig>;
    fn serve<'a>(&'a self, stream: &'a mut dyn Duplex) -> BoxFuture<'a, ()>;
}

pub struct ServerOptions {
    pub other_protocol: Option<Arc<dyn Protocol>>,
    pub tls: Option<Arc<Watched<Tls>>>,
    pub client_timeout: Duration,
    pub max_connections: usize,
    pub sendfile: bool,
}

pub struct Server<A> {
    application: Arc<A>,
    options: ServerOptions,
    /// Beyond these, a connection is refused.
    places: Arc<Semaphore>,
    /// Beyond these, a connection waits in the kernel's queue.
    descriptors: Arc<Semaphore>,
    budget: Budget,
    handshakes: HandshakeLog,
    /// The listeners and connections.
    tasks: Tasks,
}

impl<A: Application> Server<A> {
    pub fn start(
        application: Arc<A>,
        listeners: Vec<Listener>,
        options: ServerOptions,
    ) -> io::Result<Arc<Self>> {
        let descriptors = bind::raise_descriptor_limit().min(1 << 25) as usize;
        let server = Arc::new(Self {
            application,
            places: Arc::new(Semaphore::new(options.max_connections)),
            // The other half is for the files and upstream connections that serving them takes.
            descriptors: Arc::new(Semaphore::new((descriptors / 2).max(listeners.len() + 1))),
            budget: Budget::new(descriptors),
            handshakes: HandshakeLog::default(),
            options,
            tasks: Tasks::default(),
        });
        for listener in listeners {
            let accepting =
                server.clone().accept(TcpListener::from_std(listener.socket)?, listener.is_node_local);
            server.tasks.spawn("listener", accepting);
        }
        Ok(server)
    }

    async fn accept(self: Arc<Self>, listener: TcpListener, is_node_local: bool) {
        let mut is_failing = false;
        while let Ok(descriptor) = self.descriptors.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, client)) => {
                    is_failing = false;
                    let (server, place) = (self.clone(), self.places.clone().try_acquire_owned());
                    self.tasks.spawn_to_completion("connection", async move {
                        METRICS.connections.inc();
                        server.serve(stream, client, place.is_ok(), is_node_local).await;
                        METRICS.connections.dec();
                        drop((place, descriptor));
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(%error, "cannot accept connections for now");
                    }
                    tokio::time::sleep(ACCEPT_RETRY_PAUSE).await;
                }
            }
        }
    }

    /// Stops accepting, and waits for requests in progress.
    pub async fn drain(&self) {
        self.tasks.shutdown().await;
    }
}
