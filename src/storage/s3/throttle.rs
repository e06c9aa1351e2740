//! Backs off when the server asks for fewer requests. Some allow one write a second to a key.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

/// However short the timeout is.
const MIN_RETRIES: usize = 2;
const MAX_ERROR_BYTES: usize = 64 << 10;

/// Marks a request whose sender does the backing off, and tells the sender if it must.
#[derive(Clone, Default)]
pub struct Throttled(Arc<AtomicBool>);

impl Throttled {
    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }
}

pub fn random_pause(milliseconds: std::ops::Range<u64>) -> Duration {
    let random = Uuid::new_v4().as_u64_pair().1;
    Duration::from_millis(milliseconds.start + random % (milliseconds.end - milliseconds.start))
}

/// Always over a second. The first is the longest, so that the writer who was last to succeed, and is
/// refused straight afterwards, comes back later than those who have been waiting.
pub fn pause(retries: usize) -> Duration {
    random_pause(if retries == 0 { 1250..1450 } else { 1020..1200 })
}

/// Sends `request` until it is not throttled, or `limit` has passed.
pub async fn with_backoff<F: Future<Output = Result<HttpResponse, HttpError>>>(
    request: HttpRequest,
    limit: Duration,
    send: impl Fn(HttpRequest) -> F,
) -> Result<HttpResponse, HttpError> {
    let (began, mut retries) = (Instant::now(), 0);
    loop {
        let response = send(request.clone()).await?;
        let status = response.status();
        if let Some(response) = unless_throttled(response).await {
            return Ok(response);
        }
        let mark = request.extensions().get::<Throttled>().inspect(|mark| mark.0.store(true, SeqCst));
        if mark.is_some() || (retries >= MIN_RETRIES && began.elapsed() >= limit) {
            // The S3 client would retry any other kind, and the reply itself, after a few milliseconds.
            let why = format!("its server asks for fewer requests ({status})");
            return Err(HttpError::new_boxed(HttpErrorKind::Unknown, why.into()));
        }
        sleep(pause(retries)).await;
        retries += 1;
    }
}

async fn unless_throttled(response: HttpResponse) -> Option<HttpResponse> {
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => None,
        StatusCode::SERVICE_UNAVAILABLE => {
            let (head, body) = response.into_parts();
            let body = Limited::new(body, MAX_ERROR_BYTES).collect().await;
            let body = body.map(|body| body.to_bytes()).unwrap_or_default();
            let is_throttled = String::from_utf8_lossy(&body).contains("<Code>SlowDown</Code>");
            (!is_throttled).then(|| HttpResponse::from_parts(head, body.into()))
        }
        _ => Some(response),
    }
}
