//! Carries the S3 client's requests, with pullgate's own DNS, TLS and proxy settings.

use std::error::Error;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, StreamBody};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse,
    HttpResponseBody, HttpService,
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::throttle::with_backoff;
use crate::config::TlsSettings;
use crate::net::outbound::{Dialer, with_causes};

/// A request's body is handed over in steps, so that its progress shows.
const STEP_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub struct Connector {
    pub dialer: Arc<Dialer>,
    pub tls: Option<Arc<TlsSettings>>,
    /// How long a request may make no progress.
    pub time_limit: Duration,
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Connector")
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        with_backoff(request, self.time_limit, |request| self.send(request)).await
    }
}

impl Connector {
    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let url = head.uri.to_string().parse().map_err(|error| failure(HttpErrorKind::Unknown, &error))?;
        let client = self.dialer.client(&url, self.tls.as_ref(), false);
        let client = client.map_err(|error| failure(HttpErrorKind::Unknown, &*error))?;
        let progress = Arc::new(Mutex::new(Instant::now()));
        let mut request = client.request(head.method, url).headers(head.headers);
        if body.content_length() > 0 {
            let body = Stepped { body, pending: Bytes::new(), progress: progress.clone() };
            request = request.body(reqwest::Body::wrap(body));
        }
        let (mut sending, time_limit) = (pin!(request.send()), self.time_limit);
        let response = loop {
            let last = *progress.lock();
            match timeout_at(last + time_limit, &mut sending).await {
                Ok(response) => break response.map_err(broken)?,
                Err(_) if *progress.lock() == last => return Err(silent(time_limit)),
                Err(_) => {}
            }
        };
        let (head, body) = http::Response::from(response).into_parts();
        let frames = stream::try_unfold(body, move |mut body| async move {
            let frame = timeout(time_limit, body.frame()).await.map_err(|_| silent(time_limit))?;
            Ok(frame.transpose().map_err(broken)?.map(|frame| (frame, body)))
        });
        Ok(HttpResponse::from_parts(head, HttpResponseBody::new(StreamBody::new(frames))))
    }
}

fn failure(kind: HttpErrorKind, error: &(dyn Error + 'static)) -> HttpError {
    HttpError::new_boxed(kind, with_causes(error).into())
}

/// The client tries both kinds again. A conditional write that had arrived then fails its condition.
fn broken(error: reqwest::Error) -> HttpError {
    let kind = if error.is_connect() { HttpErrorKind::Connect } else { HttpErrorKind::Request };
    failure(kind, &error.without_url())
}

fn silent(time_limit: Duration) -> HttpError {
    HttpError::new_boxed(HttpErrorKind::Timeout, format!("no answer in {time_limit:?}").into())
}

struct Stepped {
    body: HttpRequestBody,
    pending: Bytes,
    progress: Arc<Mutex<Instant>>,
}

impl Body for Stepped {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        *self.progress.lock() = Instant::now();
        while self.pending.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) => self.pending = frame.into_data().unwrap_or_default(),
                end => return Poll::Ready(end),
            }
        }
        let step = self.pending.len().min(STEP_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.pending.split_to(step)))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.body.size_hint().lower() + self.pending.len() as u64)
    }
}
