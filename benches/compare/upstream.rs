//! A registry behind a simulated link. It serves from memory on one thread and waits on timers, so that it
//! leaves the processors to the servers being measured.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, Stream};
use http::header::{
    ACCEPT_RANGES, AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE, WWW_AUTHENTICATE,
};
use http::{Method, Request, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use testkit::{Blob, Image, MIB};
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep_until};

/// A rate-limited body is sent in pieces of this much time.
const TICK: Duration = Duration::from_millis(4);

/// How much lateness a rate limit makes up for. Without it, timers that fire late would lower the rate.
const CATCH_UP: Duration = Duration::from_millis(10);

/// The way to the upstream. The default is plain loopback.
#[derive(Clone, Copy, Default)]
pub struct Link {
    /// Every request takes one round trip, and opening a connection takes one more.
    pub round_trip: Duration,
    /// Bytes per second for each connection.
    pub connection_rate: Option<usize>,
    /// Bytes per second for all connections together.
    pub shared_rate: Option<usize>,
}

/// Serves its images under every repository name, until it is dropped. Under `private/` it wants any password.
pub struct Upstream {
    pub addr: SocketAddr,
    registry: Arc<Registry>,
    _runtime: Runtime,
}

impl Upstream {
    /// Each image comes with its tag.
    pub fn start<'a>(link: Link, images: impl IntoIterator<Item = (&'a str, &'a Image)>) -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST, link, images)
    }

    pub fn start_on<'a>(
        ip: Ipv4Addr,
        link: Link,
        images: impl IntoIterator<Item = (&'a str, &'a Image)>,
    ) -> Self {
        let mut content = HashMap::new();
        for (tag, image) in images {
            content.insert(tag.to_owned(), image.manifest.clone());
            content.extend(
                image.blobs().chain([&image.manifest]).map(|blob| (blob.digest.clone(), blob.clone())),
            );
        }
        let shared_pace = link.shared_rate.map(Pace::new);
        let registry =
            Arc::new(Registry { link, content, shared_pace, bytes_sent: 0.into(), requests: 0.into() });

        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(async {
            let socket = TcpSocket::new_v4()?;
            socket.bind((ip, 0).into())?;
            socket.listen(1024)
        });
        let listener = listener.unwrap();
        let addr = listener.local_addr().unwrap();
        runtime.spawn(accept(listener, registry.clone()));
        Self { addr, registry, _runtime: runtime }
    }

    /// The bytes of all bodies sent so far.
    pub fn bytes_sent(&self) -> usize {
        self.registry.bytes_sent.load(Ordering::Relaxed)
    }

    pub fn requests(&self) -> usize {
        self.registry.requests.load(Ordering::Relaxed)
    }

    /// How many times over `blob` has been sent.
    pub fn copies_sent(&self, blob: &Blob) -> f64 {
        self.bytes_sent_in_the_end() as f64 / blob.size() as f64
    }

    /// Counted once any download in the background has ended.
    pub fn bytes_sent_in_the_end(&self) -> usize {
        loop {
            let sent = self.bytes_sent();
            std::thread::sleep(25 * TICK);
            if self.bytes_sent() == sent {
                return sent;
            }
        }
    }

    /// Runs `work`, which a cache must serve from what it holds.
    pub fn unused_by<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = self.bytes_sent();
        let result = work();
        assert_eq!(self.bytes_sent(), before, "what should have been a hit came from the upstream");
        result
    }
}

struct Registry {
    link: Link,
    /// By tag and by digest.
    content: HashMap<String, Blob>,
    shared_pace: Option<Pace>,
    bytes_sent: AtomicUsize,
    requests: AtomicUsize,
}

async fn accept(listener: TcpListener, registry: Arc<Registry>) {
    loop {
        let (socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        let connection = Arc::new(Connection {
            established: Instant::now() + registry.link.round_trip,
            pace: registry.link.connection_rate.map(Pace::new),
            registry: registry.clone(),
        });
        let service = service_fn(move |request| connection.clone().answer(request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

struct Connection {
    registry: Arc<Registry>,
    established: Instant,
    pace: Option<Pace>,
}

type Piece = Result<Frame<Bytes>, Infallible>;

impl Connection {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<StreamBody<impl Stream<Item = Piece>>>, Infallible> {
        wait_until(self.established.max(Instant::now()) + self.registry.link.round_trip).await;
        let mut response = self.registry.look_up(&request);
        let length = response.body().len();
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
        if request.method() == Method::HEAD {
            response.body_mut().clear();
        }
        Ok(response.map(|body| StreamBody::new(self.paced(body))))
    }

    fn paced(self: Arc<Self>, body: Bytes) -> impl Stream<Item = Piece> {
        stream::unfold((self, body), |(connection, mut rest)| async move {
            if rest.is_empty() {
                return None;
            }
            let size = connection.paces().map(Pace::bytes_per_tick).min().unwrap_or(MIB).min(rest.len());
            if let Some(due) = connection.paces().map(|pace| pace.reserve(size)).max() {
                wait_until(due).await;
            }
            connection.registry.bytes_sent.fetch_add(size, Ordering::Relaxed);
            Some((Ok(Frame::data(rest.split_to(size))), (connection, rest)))
        })
    }

    fn paces(&self) -> impl Iterator<Item = &Pace> {
        self.pace.iter().chain(&self.registry.shared_pace)
    }
}

impl Registry {
    fn look_up(&self, request: &Request<Incoming>) -> Response<Bytes> {
        let response = Response::builder().header("docker-distribution-api-version", "registry/2.0");
        let path = request.uri().path();
        self.requests.fetch_add(1, Ordering::Relaxed);
        if path.starts_with("/v2/private/") && !request.headers().contains_key(AUTHORIZATION) {
            let response =
                response.status(StatusCode::UNAUTHORIZED).header(WWW_AUTHENTICATE, "Basic realm=bench");
            return response.body(Bytes::new()).unwrap();
        }
        let Some(blob) = path.rsplit('/').next().and_then(|reference| self.content.get(reference)) else {
            let status = if path == "/v2/" { StatusCode::OK } else { StatusCode::NOT_FOUND };
            return response.status(status).body(Bytes::new()).unwrap();
        };
        let media_type =
            if path.contains("/manifests/") { &blob.media_type } else { "application/octet-stream" };
        let response = response
            .header(CONTENT_TYPE, media_type)
            .header(ACCEPT_RANGES, "bytes")
            .header("docker-content-digest", &blob.digest);
        let Some(header) = request.headers().get(RANGE) else {
            return response.body(blob.bytes.clone()).unwrap();
        };
        let ranges = http_range_header::parse_range_header(header.to_str().unwrap());
        match ranges.and_then(|ranges| ranges.validate(blob.size() as u64)).as_deref() {
            Ok([range]) => response
                .status(StatusCode::PARTIAL_CONTENT)
                .header(CONTENT_RANGE, format!("bytes {}-{}/{}", range.start(), range.end(), blob.size()))
                .body(blob.bytes.slice(*range.start() as usize..=*range.end() as usize)),
            _ => response.status(StatusCode::RANGE_NOT_SATISFIABLE).body(Bytes::new()),
        }
        .unwrap()
    }
}

/// A rate limit: senders take turns on a wire that carries so many bytes per second.
struct Pace {
    rate: f64,
    busy_until: Mutex<Instant>,
}

impl Pace {
    fn new(rate: usize) -> Self {
        Self { rate: rate as f64, busy_until: Mutex::new(Instant::now()) }
    }

    fn bytes_per_tick(&self) -> usize {
        (self.rate * TICK.as_secs_f64()) as usize
    }

    /// Books the wire for `size` bytes, and returns when they will have passed.
    fn reserve(&self, size: usize) -> Instant {
        let mut busy_until = self.busy_until.lock();
        let start = busy_until.max(Instant::now() - CATCH_UP);
        *busy_until = start + Duration::from_secs_f64(size as f64 / self.rate);
        *busy_until
    }
}

/// A timer waits for the next millisecond even when its time has come.
async fn wait_until(due: Instant) {
    if due > Instant::now() {
        sleep_until(due).await;
    }
}
