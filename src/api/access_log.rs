//! One log line for each request, written when its reply has ended.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Method, Request, StatusCode};
use http_body::Frame;
use pin_project_lite::pin_project;
use tower::{Layer, Service};
use tracing::Level;

use super::Response;
use super::body::Body;
use crate::pull::{Outcome, Trace};
use crate::resolve::Target;

/// Longer than any valid path.
const MAX_PATH_BYTES: usize = 512;

/// What the handler adds to the line.
#[derive(Default)]
pub struct Notes {
    pub trace: Trace,
    pub error: Option<String>,
}

pub struct AccessLogLayer(Arc<str>);

impl AccessLogLayer {
    pub fn new(client: SocketAddr) -> Self {
        Self(client.ip().to_canonical().to_string().into())
    }
}

impl<S> Layer<S> for AccessLogLayer {
    type Service = AccessLog<S>;

    fn layer(&self, inner: S) -> AccessLog<S> {
        AccessLog { inner, client: self.0.clone() }
    }
}

#[derive(Clone)]
pub struct AccessLog<S> {
    inner: S,
    client: Arc<str>,
}

impl<S, B> Service<Request<B>> for AccessLog<S>
where
    S: Service<Request<B>, Response = (Response, Notes), Error = Infallible>,
{
    type Response = http::Response<Logged>;
    type Error = Infallible;
    type Future = Answering<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let path = request.uri().path();
        let line = Box::new(Line {
            client: self.client.clone(),
            method: request.method().clone(),
            // Without the query, which is the client's to put anything in.
            path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].to_owned(),
            began: Instant::now(),
            status: None,
            promised: 0,
            sent: 0,
            notes: Notes::default(),
        });
        Answering { inner: self.inner.call(request), line: Some(line) }
    }
}

pin_project! {
    pub struct Answering<F> {
        #[pin]
        inner: F,
        line: Option<Box<Line>>,
    }
}

impl<F: Future<Output = Result<(Response, Notes), Infallible>>> Future for Answering<F> {
    type Output = Result<http::Response<Logged>, Infallible>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Ok((response, notes)) = ready!(this.inner.poll(context));
        let mut line = this.line.take();
        if let Some(line) = &mut line {
            let length =
                response.headers().get(CONTENT_LENGTH).filter(|_| matches!(response.body(), Body::Stream(_)));
            line.promised = length.and_then(|length| length.to_str().ok()?.parse().ok()).unwrap_or(0);
            (line.status, line.notes) = (Some(response.status()), notes);
        }
        Poll::Ready(Ok(response.map(|body| Logged { body, line })))
    }
}

/// A body that counts what it yields.
pub struct Logged {
    body: Body,
    line: Option<Box<Line>>,
}

impl http_body::Body for Logged {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        match (&frame, &mut self.line) {
            (Some(Ok(frame)), Some(line)) => line.sent += frame.data_ref().map_or(0, Bytes::len) as u64,
            (Some(Err(error)), Some(line)) => line.notes.trace.trouble = Some(format!("aborted: {error}")),
            _ => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

struct Line {
    client: Arc<str>,
    method: Method,
    path: String,
    began: Instant,
    status: Option<StatusCode>,
    promised: u64,
    sent: u64,
    notes: Notes,
}

impl Drop for Line {
    fn drop(&mut self) {
        let trace = &self.notes.trace;
        let name = trace.target.as_ref().map(|target| match target {
            Target::Local(repository) => repository.as_str().to_owned(),
            Target::Remote(remote) => {
                [remote.name.registry.as_str(), remote.name.repository.as_str()].join("/")
            }
        });
        let left = (self.status.is_none() || self.sent < self.promised).then_some("the client left");
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    method = self.method.as_str(),
                    path = self.path,
                    // 499 is nginx's status for a client that left before there was one.
                    status = self.status.map_or(499, |status| status.as_u16()),
                    bytes = self.sent,
                    ms = self.began.elapsed().as_millis() as u64,
                    client = &*self.client,
                    name,
                    endpoint = trace.route.as_ref().map(|route| route.endpoint.as_str()),
                    upstream_name = trace.route.as_ref().map(|route| route.repository.as_str()),
                    cache = trace.outcome.map(cache_result),
                    error = self.notes.error.as_deref().or(trace.trouble.as_deref()).or(left),
                    "request"
                )
            };
        }
        let is_our_trouble =
            |status: StatusCode| status.is_server_error() && status != StatusCode::LOOP_DETECTED;
        if trace.trouble.is_some() || self.status.is_some_and(is_our_trouble) {
            log!(Level::WARN);
        } else if matches!(&*self.path, "/healthz" | "/readyz") {
            log!(Level::DEBUG);
        } else {
            log!(Level::INFO);
        }
    }
}

fn cache_result(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Hit => "hit",
        Outcome::Miss => "miss",
        Outcome::Collapsed => "collapsed",
        Outcome::Revalidated => "revalidated",
        Outcome::Stale => "stale",
        Outcome::Local => "local",
    }
}
