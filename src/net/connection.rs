//! One connection, from its first byte to its close.

use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::LazyConfigAcceptor;

use super::activity::{Activity, Monitored};
use super::budget::{Budget, is_blob_transfer};
use super::http1::{self, MAX_HEADER_BYTES};
use super::socket::Socket;
use super::{Application, Client, Protocol, Server};
use crate::net::zero_copy::Mappings;

const TLS_HANDSHAKE_RECORD: u8 = 0x16;
const MAX_STREAMS: u32 = 128;
/// Beyond this many connections, memory matters more than the few microseconds that a rest costs.
const CROWD: usize = 256;
/// How long a refused client gets to read why.
const LINGER_TIME: Duration = Duration::from_secs(2);
/// A client that connected just before a shutdown is about to send its request.
const FIRST_REQUEST_GRACE: Duration = Duration::from_millis(500);

impl<A: Application> Server<A> {
    pub(super) async fn serve(
        &self,
        mut stream: TcpStream,
        client: SocketAddr,
        has_place: bool,
        is_node_local: bool,
    ) {
        let _ = stream.set_nodelay(true);
        let time_limit = if has_place { self.options.client_timeout } else { LINGER_TIME };
        let mut first = [0];
        let Some(Ok(Ok(1))) = self.unless_stopped(timeout(time_limit, stream.peek(&mut first))).await else {
            return;
        };
        let activity = Arc::new(Activity::default());
        let mut socket = Socket { stream: &mut stream, activity: Some(activity.clone()), mappings: None };
        let speaks_tls = self.options.tls.is_some() || self.options.other_protocol.is_some();
        let ended_cleanly = match (first[0] == TLS_HANDSHAKE_RECORD, speaks_tls) {
            (true, true) => Box::pin(self.serve_tls(socket, client, activity, has_place)).await,
            (true, false) => self.refuse_tls(socket, client).await,
            (false, _) if !has_place => refuse_as_full(socket).await,
            (false, _) => {
                socket.mappings = Mappings::new().filter(|_| self.options.sendfile);
                let client = Client {
                    address: client,
                    is_encrypted: false,
                    is_node_local,
                    certified_as: None,
                    mappings: socket.mappings.clone(),
                };
                self.serve_http1(socket, client, activity).await
            }
        };
        if !ended_cleanly {
            // Closing with bytes unread would reset the connection, and lose our last reply.
            let _ = stream.shutdown().await;
            let _ =
                timeout(LINGER_TIME, Box::pin(tokio::io::copy(&mut stream, &mut tokio::io::sink()))).await;
        }
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            value = work => Some(value),
            () = async { self.tasks.stopping().cancelled().await; tokio::time::sleep(FIRST_REQUEST_GRACE).await } => None,
        }
    }

    /// One step of a handshake. Its failure says whether the connection ended cleanly.
    async fn shake_hands<T>(
        &self,
        client: SocketAddr,
        deadline: Instant,
        step: impl Future<Output = std::io::Result<T>>,
    ) -> Result<T, bool> {
        match self.unless_stopped(timeout_at(deadline, step)).await {
            Some(Ok(Ok(done))) => Ok(done),
            Some(Ok(Err(error))) => {
                self.handshakes.failed(client, &error);
                Err(false)
            }
            _ => Err(true),
        }
    }

    /// Like the two below, false if the client may have sent more than was read.
    async fn serve_tls(
        &self,
        socket: Socket<'_>,
        client: SocketAddr,
        activity: Arc<Activity>,
        has_place: bool,
    ) -> bool {
        let Ok(local) = socket.stream.local_addr() else { return true };
        let time_limit = if has_place { self.options.client_timeout } else { LINGER_TIME };
        let deadline = Instant::now() + time_limit;
        let hello = LazyConfigAcceptor::new(Acceptor::default(), socket);
        let handshake = match self.shake_hands(client, deadline, hello).await {
            Ok(handshake) => handshake,
            Err(ended_cleanly) => return ended_cleanly,
        };
        let is_chosen = |other: &&Arc<dyn Protocol>| {
            handshake.client_hello().alpn().is_some_and(|mut names| names.any(|name| name == other.name()))
        };
        let accepted = match (self.options.other_protocol.as_ref().filter(is_chosen), &self.options.tls) {
            (Some(_), _) if !has_place => return true,
            (Some(other), _) => {
                match self.shake_hands(client, deadline, handshake.into_stream(other.tls())).await {
                    Ok(mut stream) => {
                        // Its clients have other servers to turn to, so it is not waited for.
                        self.tasks.stopping().run_until_cancelled(other.serve(&mut stream)).await;
                        return true;
                    }
                    Err(ended_cleanly) => Err(ended_cleanly),
                }
            }
            (None, Some(tls)) => {
                self.shake_hands(client, deadline, tls.snapshot().accept(handshake, local.ip(), has_place))
                    .await
            }
            (None, None) => return self.refuse_tls(handshake.io, client).await,
        };
        let mut stream = match accepted {
            Ok(stream) => stream,
            Err(ended_cleanly) => return ended_cleanly,
        };
        if !has_place {
            return refuse_as_full(stream).await;
        }
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certified_as = certificate.map(|der| super::x509::name_in(der));
        let client = Client {
            address: client,
            is_encrypted: true,
            is_node_local: false,
            certified_as,
            mappings: None,
        };
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            return self.serve_http1(stream, client, activity).await;
        }
        stream.get_mut().0.activity = None;
        let activity = Arc::new(Activity::multiplexed());
        let connection = http2::Builder::new(TokioExecutor::new())
            .max_header_list_size(MAX_HEADER_BYTES as u32)
            .max_concurrent_streams(MAX_STREAMS)
            .max_frame_size(256 << 10)
            .serve_connection(
                TokioIo::new(stream),
                self.service(client, activity.clone(), self.budget.multiplexed()),
            );
        self.drive(pin!(connection), &activity, |connection| connection.graceful_shutdown()).await
    }

    async fn serve_http1(
        &self,
        io: impl AsyncRead + AsyncWrite + Unpin,
        client: Client,
        activity: Arc<Activity>,
    ) -> bool {
        let is_stopping = AtomicBool::new(false);
        let service = self.service(client, activity.clone(), self.budget.clone());
        let connection = pin!(http1::serve(io, service, &activity, &is_stopping));
        self.drive(connection, &activity, |_| is_stopping.store(true, Relaxed)).await
    }

    fn service(
        &self,
        client: Client,
        activity: Arc<Activity>,
        budget: Budget,
    ) -> impl hyper::service::Service<
        http::Request<Incoming>,
        Response = http::Response<Monitored<A::Body>>,
        Error = Infallible,
        Future: Send + Unpin + 'static,
    > + Unpin
    + use<A> {
        let service = self.application.clone().service(client);
        let (places, spare_in_crowd) =
            (self.places.clone(), self.options.max_connections.saturating_sub(CROWD));
        hyper::service::service_fn(move |request: http::Request<Incoming>| {
            let (turn, is_http1) = (activity.our_turn(), request.version() < http::Version::HTTP_2);
            activity
                .plan_rest(places.available_permits() < spare_in_crowd && http1::leaves_no_state(&request));
            let is_transfer = is_blob_transfer(&request);
            let answer = tower::Service::call(&mut service.clone(), request);
            let mut answer = if is_transfer {
                let budget = budget.clone();
                Box::pin(async move {
                    let file = unconstrained(budget.file()).await;
                    let response = answer.await?;
                    Ok(response.map(|body| Monitored::new(body, &turn).metered(file, budget.chunks())))
                })
                .left_future()
            } else {
                answer.map_ok(move |response| response.map(|body| Monitored::new(body, &turn))).right_future()
            };
            // hyper reads again before it polls this, into a new buffer if the request still holds the old.
            // And transfers queue for their files here, in the order in which the client will expect them.
            match (is_http1 || is_transfer).then(|| (&mut answer).now_or_never()).flatten() {
                Some(response) => ready(response).left_future(),
                None => answer.right_future(),
            }
        })
    }

    async fn drive<C: Future<Output = hyper::Result<()>>>(
        &self,
        mut connection: Pin<&mut C>,
        activity: &Activity,
        stop: impl Fn(Pin<&mut C>),
    ) -> bool {
        // A token of its own, because waiting on one takes its lock at every wake-up.
        let mut stopping = pin!(self.tasks.stopping().child_token().cancelled_owned());
        let mut lapsed = pin!(activity.lapsed(self.options.client_timeout));
        let mut is_stopping = false;
        loop {
            tokio::select! {
                biased;
                result = &mut connection => return !result.is_err_and(|error| error.is_parse()),
                () = &mut lapsed => return true,
                () = &mut stopping, if !is_stopping => {
                    is_stopping = true;
                    stop(connection.as_mut());
                }
            }
        }
    }

    /// Clients fall back to plain HTTP only if the reply to their hello starts with `HTTP/`.
    async fn refuse_tls(&self, io: impl AsyncWrite + Unpin, client: SocketAddr) -> bool {
        self.handshakes.tls_is_off(client);
        refuse(io, "400 Bad Request", "UNSUPPORTED", "this port speaks plain HTTP only (--tls off)").await
    }
}

async fn refuse_as_full(io: impl AsyncWrite + Unpin) -> bool {
    refuse(
        io,
        "503 Service Unavailable",
        "UNAVAILABLE",
        "too many connections (--max-connections); try again shortly",
    )
    .await
}

async fn refuse(mut io: impl AsyncWrite + Unpin, status: &str, code: &str, message: &str) -> bool {
    let body = serde_json::json!({"errors": [{"code": code, "message": message}]}).to_string();
    let headers =
        format!("content-type: application/json\r\ncontent-length: {}\r\nconnection: close", body.len());
    let _ = io.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes()).await;
    let _ = io.flush().await;
    false
}
