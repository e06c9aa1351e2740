//! Reading replies, within bounds of size and time.

use std::borrow::BorrowMut;
use std::io;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use async_compression::tokio::bufread::GzipDecoder;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::{
    AsHeaderName, CACHE_STATUS, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, SERVER,
    WWW_AUTHENTICATE,
};
use http::{HeaderMap, HeaderName, StatusCode};
use reqwest::Response;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tokio_util::io::{ReaderStream, StreamReader};

use super::challenge::Challenge;
use super::failure::{Cause, Failure};
use super::rate_limits::BACKOFF;
use super::stall::StallTimer;
use crate::net::outbound::with_causes;
use crate::oci::{MAX_BLOB_BYTES, excerpt};
use crate::util::buffer::{Buffer, Full};

const MAX_ERROR_BODY_BYTES: usize = 16 << 10;
/// The status is what matters; the body only adds colour.
const ERROR_BODY_TIME: Duration = Duration::from_millis(500);
/// So that one absurd header does not silence an endpoint until the next restart.
const MAX_WAIT: Duration = Duration::from_secs(3600);
/// A small document that drips for this many time-outs is not coming.
const MAX_TIMEOUTS_PER_DOCUMENT: u32 = 30;

pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

/// Each line of a header that may have several.
pub fn lines(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok())
}

/// The login that a 401 asks for.
pub fn challenge(response: &Response) -> Option<Challenge> {
    Challenge::choose(lines(response.headers(), WWW_AUTHENTICATE))
        .filter(|_| response.status() == StatusCode::UNAUTHORIZED)
}

/// From the header, since a reply to HEAD has no body to measure.
pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    header(headers, CONTENT_LENGTH)?.parse().ok().filter(|&length| length <= MAX_BLOB_BYTES)
}

pub fn is_html(headers: &HeaderMap) -> bool {
    header(headers, CONTENT_TYPE).is_some_and(|text| text.to_ascii_lowercase().starts_with("text/html"))
}

pub fn claims_gzip(headers: &HeaderMap) -> bool {
    header(headers, CONTENT_ENCODING).is_some_and(|text| text.to_ascii_lowercase().ends_with("gzip"))
}

/// Whether the reply comes from another pullgate, and its `Cache-Status` has this parameter.
pub fn has_cache_status(headers: &HeaderMap, parameter: &str) -> bool {
    lines(headers, CACHE_STATUS).flat_map(|line| line.split(',')).any(|entry| {
        let mut words = entry.split(';').map(str::trim);
        words.next() == Some("pullgate") && words.any(|word| word == parameter)
    })
}

/// Reads a JSON document onto the end of `buffer`. One that was compressed although we asked for
/// `identity` is decoded.
pub async fn read_document(
    response: &mut Response,
    buffer: &mut Buffer,
    time_limit: Duration,
    needs_speed: bool,
) -> Result<(), Failure> {
    let url = response.url().clone();
    let mut chunks = pin!(chunks(response).peekable());
    let stalled = || Failure::at(&url, Cause::Silent, "the reply stalled");
    let read = async {
        let first = timeout(time_limit, chunks.as_mut().peek()).await.map_err(|_| stalled())?;
        let mut chunks =
            match first.is_some_and(|chunk| chunk.as_ref().is_ok_and(|chunk| chunk.starts_with(&[0x1f]))) {
                true => gunzip(chunks).left_stream(),
                false => chunks.right_stream(),
            };
        let mut timer = StallTimer::new(time_limit, needs_speed);
        let too_slow = |stall| Failure::at(&url, Cause::Silent, format!("the reply {stall}"));
        while let Some(chunk) = timer.next(&mut chunks).await.map_err(too_slow)? {
            let chunk = chunk.map_err(|error| Failure::at(&url, Cause::Broken, error))?;
            buffer.extend(&chunk).map_err(|full| match full {
                Full::TooLarge(_) => Failure::at(&url, Cause::Nonsense, full),
                Full::Crowded => Failure::at(&url, Cause::Crowded, full),
            })?;
        }
        Ok(())
    };
    timeout(time_limit * MAX_TIMEOUTS_PER_DOCUMENT, read).await.unwrap_or_else(|_| Err(stalled()))
}

pub fn chunks(response: impl BorrowMut<Response>) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold(response, |mut response| async {
        let chunk = response
            .borrow_mut()
            .chunk()
            .await
            .map_err(|error| io::Error::other(with_causes(&error.without_url())))?;
        Ok(chunk.map(|chunk| (chunk, response)))
    })
}

/// In small pieces, however well the input compresses.
pub fn gunzip(chunks: impl Stream<Item = io::Result<Bytes>>) -> impl Stream<Item = io::Result<Bytes>> {
    ReaderStream::with_capacity(GzipDecoder::new(StreamReader::new(chunks)), 64 << 10)
}

/// Reads the start of a body that is not wanted. If that is all of it, the connection is reused.
pub async fn drain(response: &mut Response) -> Vec<u8> {
    let mut body = Vec::new();
    let _ = timeout(ERROR_BODY_TIME, async {
        while body.len() < MAX_ERROR_BODY_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk[..chunk.len().min(MAX_ERROR_BODY_BYTES)]);
        }
    })
    .await;
    body
}

/// Describes a reply that is not a success, leaving out `secrets` should the server echo them.
pub async fn failure(mut response: Response, secrets: &[String]) -> Failure {
    let status = response.status();
    let wait = retry_after(response.headers());
    let cause = match status.as_u16() {
        401 | 403 => Cause::Denied,
        404 | 410 => Cause::NotFound,
        429 => Cause::Throttled { until: Instant::now() + wait.unwrap_or(*BACKOFF.start()) },
        407 | 408 | 500.. => Cause::Broken,
        // From another pullgate this is about the content. Asking again without `ns` would name another registry.
        400 if header(response.headers(), SERVER) == Some("pullgate") => Cause::Unsupported,
        400..500 => Cause::Rejected,
        _ => Cause::Nonsense,
    };
    let mut said = summarise(&String::from_utf8_lossy(&drain(&mut response).await));
    let query =
        response.url().query_pairs().filter(|(name, _)| !matches!(&**name, "ns" | "scope" | "service"));
    let signed: Vec<String> =
        query.map(|(_, value)| value.into_owned()).filter(|value| value.len() >= 8).collect();
    for secret in secrets.iter().chain(&signed).filter(|secret| !secret.is_empty()) {
        said = said.replace(secret, "<secret>");
    }
    let said = if said.is_empty() { status.to_string() } else { format!("{status} ({})", excerpt(&said)) };
    let mut failure = Failure::at(response.url(), cause, &said);
    (failure.status, failure.retry_after, failure.reply) = (Some(status), wait, Some(said.into()));
    failure
}

pub fn is_redirect(status: StatusCode) -> bool {
    matches!(status.as_u16(), 301..=303 | 307 | 308)
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = header(headers, RETRY_AFTER)?;
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).unwrap_or_default(),
    };
    Some(wait.clamp(Duration::from_millis(500), MAX_WAIT))
}

/// The gist of an error body, whether it is OCI's JSON, other JSON, S3's XML, a page or plain text.
pub fn summarise(body: &str) -> String {
    let body = body.trim();
    if let Ok(json) = serde_json::from_str::<Value>(body) {
        let error = json.pointer("/errors/0").unwrap_or(&json);
        let fields = ["code", "error", "message", "error_description", "detail", "details"];
        let texts = fields.iter().filter_map(|field| error[field].as_str()).chain(error.as_str());
        return texts.collect::<Vec<_>>().join(": ");
    }
    if body.starts_with('<') {
        let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
        return code.map_or("a web page", |(code, _)| code).to_owned();
    }
    body.lines().next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_bodies_are_cut_to_their_gist() {
        for (body, gist) in [
            (r#"{"errors":[{"code":"DENIED","message":"no","detail":{}}]}"#, "DENIED: no"),
            (r#"{"detail":"slow down"}"#, "slow down"),
            (r#""gone""#, "gone"),
            ("<Error><Code>ExpiredToken</Code><Token>t</Token></Error>", "ExpiredToken"),
            ("<html>blocked</html>", "a web page"),
            ("expired\nmore", "expired"),
        ] {
            assert_eq!(summarise(body), gist);
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_is_bounded() {
        let wait = |text: &str| retry_after(&HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]));
        assert_eq!(wait("60"), Some(Duration::from_secs(60)));
        assert_eq!(wait("99999999999"), Some(MAX_WAIT));
        assert_eq!(wait("Tue, 31 Dec 2999 23:59:59 GMT"), Some(MAX_WAIT));
        assert_eq!(wait("soon"), None);
    }
}
