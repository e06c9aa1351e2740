//! Asking for blobs, whole or from an offset.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::Stream;
use http::header::{CONTENT_RANGE, RANGE};
use http::{HeaderMap, HeaderValue, StatusCode};
use prometheus_client::metrics::counter::Counter;
use reqwest::Response;
use tokio::time::Instant;
use url::Url;

use super::endpoint_client::EndpointClient;
use super::failure::{Cause, Failure};
use super::incidents::{Kind, Scope, Subject};
use super::reply;
use super::slots::{Demand, MAX_DOWNLOADS, Slot};
use super::stall::StallTimer;
use super::transport::UpstreamRequest;
use crate::oci::{Digest, MAX_BLOB_BYTES};

/// This much of a body shows that the endpoint delivers.
const PROOF_BYTES: u64 = 64 << 10;
const PREEMPTED: &str = "nobody was waiting for this download, and another needed its connection";

pub struct BlobRequest<'a> {
    pub digest: &'a Digest,
    pub demand: &'a Demand,
    /// Where the endpoint last redirected this blob. A range is asked for there first.
    pub redirect_target: Option<Url>,
}

/// One reply's worth of a blob.
pub struct BlobBody {
    /// The offset of its first byte: the one asked for, or 0.
    pub start: u64,
    /// The whole blob's size, if the server said.
    pub size: Option<u64>,
    /// The server labelled it gzip, which may mean that it compressed it, or nothing.
    pub claims_gzip: bool,
    pub is_web_page: bool,
    /// It comes from a pullgate that is still downloading it, where no range ends before the whole does.
    pub is_being_fetched: bool,
    pub timer: StallTimer,
    chunks: Pin<Box<dyn Stream<Item = std::io::Result<Bytes>> + Send + Sync>>,
    url: Url,
    client: EndpointClient,
    scope: Scope,
    sent: Instant,
    /// How many more bytes it takes to count as a success.
    unproven: u64,
    fetched: Counter,
    slot: Option<Slot>,
}

impl BlobBody {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let next = self.timer.next(&mut self.chunks);
        let next = match &self.slot {
            Some(slot) => slot.unless_preempted(next).await,
            None => Some(next.await),
        };
        let health = &self.client.health;
        match next.ok_or_else(|| self.failure(Cause::Preempted, PREEMPTED))? {
            Ok(Some(Ok(chunk))) => {
                self.fetched.inc_by(chunk.len() as u64);
                health.note_contact();
                if (1..=chunk.len() as u64).contains(&self.unproven) {
                    health.note_delivery(&self.scope, self.sent);
                }
                self.unproven = self.unproven.saturating_sub(chunk.len() as u64);
                Ok(Some(chunk))
            }
            Ok(end) => end.transpose().map_err(|error| self.failure(Cause::Broken, &error.to_string())),
            Err(stall) => {
                health.note_timeout(&self.scope, self.sent);
                Err(self.failure(Cause::Silent, &format!("the download {stall}")))
            }
        }
    }

    pub fn failure(&self, cause: Cause, result: &str) -> Failure {
        Failure::at(&self.url, cause, result)
    }

    /// Where it came from, if that is not the endpoint's own URL for it.
    pub fn redirect_target(&self, digest: &Digest) -> Option<Url> {
        let route = &self.client.route;
        let own_path = format!("/{}/blobs/{digest}", route.repository);
        (!self.client.is_home(&self.url) || !self.url.path().ends_with(&own_path)).then(|| self.url.clone())
    }

    /// Takes the label at its word.
    pub fn gunzipped(self) -> Self {
        Self { chunks: Box::pin(reply::gunzip(self.chunks)), size: None, ..self }
    }

    /// Stops counting it among the endpoint's downloads.
    pub fn give_up_slot(&mut self) {
        self.slot = None;
    }
}

impl EndpointClient {
    /// Confirms that the repository has the blob, and gives its size if the server does.
    pub async fn blob_size(&self, digest: &Digest) -> Result<Option<u64>, Failure> {
        let resource = format!("blobs/{digest}");
        let size = |response: &Response| {
            let headers = response.headers();
            // A proxy may have put 0 on a reply to HEAD.
            reply::content_length(headers)
                .filter(|&size| !reply::claims_gzip(headers) && (size > 0 || digest.matches(b"")))
        };
        let mut head_was_refused = false;
        if !self.health.refuses_blob_head.load(Relaxed) {
            match self.ask(Kind::BlobHead, &resource, HeaderMap::new()).await {
                Ok(response) if size(&response).is_some() && !reply::is_html(response.headers()) => {
                    return Ok(size(&response));
                }
                Ok(_) => {}
                // Public ECR answers 401 to every blob HEAD, and a URL signed for GET refuses HEAD.
                Err(Failure { status: Some(status), .. })
                    if matches!(status.as_u16(), 400 | 401 | 403 | 405 | 501) =>
                {
                    head_was_refused = true;
                }
                Err(failure) => return Err(failure),
            }
        }
        let response = self.ask(Kind::BlobGet, &resource, HeaderMap::new()).await?;
        self.health.refuses_blob_head.fetch_or(head_was_refused, Relaxed);
        // A login page is also a 200. Only the bytes could show that this one is not.
        Ok(size(&response).filter(|_| !reply::is_html(response.headers())))
    }

    /// The blob from `offset` if the server will, and else from its start. `end` is exclusive.
    pub async fn blob(
        &self,
        blob: &BlobRequest<'_>,
        offset: u64,
        end: Option<u64>,
    ) -> Result<BlobBody, Failure> {
        if offset > 0
            && let Some(body) = self.blob_range(blob, offset, end).await?
        {
            return Ok(body);
        }
        let body = self.get_blob(blob, HeaderMap::new()).await?;
        if body.start > 0 {
            Err(body.failure(Cause::Nonsense, "part of the blob, though all was asked for"))
        } else {
            Ok(body)
        }
    }

    /// `None` if the server refuses the range or sends another. One that ignores it sends everything.
    pub async fn blob_range(
        &self,
        blob: &BlobRequest<'_>,
        offset: u64,
        end: Option<u64>,
    ) -> Result<Option<BlobBody>, Failure> {
        // Some servers refuse a range without an end.
        let last = end.filter(|&end| end > offset).map(|end| (end - 1).to_string()).unwrap_or_default();
        let range = HeaderValue::try_from(format!("bytes={offset}-{last}"));
        match self.get_blob(blob, range.into_iter().map(|range| (RANGE, range)).collect()).await {
            Ok(body) => Ok(Some(body).filter(|body| body.start == offset || body.start == 0)),
            Err(Failure { status: Some(status), .. }) if matches!(status.as_u16(), 206 | 400 | 416 | 501) => {
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Whether more connections for one download would still leave plenty for others.
    pub fn has_spare_connections(&self) -> bool {
        self.health.slots.has_spare()
    }

    async fn request_blob(&self, blob: &BlobRequest<'_>, headers: HeaderMap) -> Result<Response, Failure> {
        if let Some(target) = blob.redirect_target.clone() {
            let request = UpstreamRequest { headers: headers.clone(), ..UpstreamRequest::get(target) };
            match self.ask_redirect_target(request).await {
                Ok(response) if response.status() == StatusCode::PARTIAL_CONTENT => return Ok(response),
                // Its signature may have expired. The registry will give another.
                _ => {}
            }
        }
        self.ask(Kind::BlobGet, &format!("blobs/{}", blob.digest), headers).await
    }

    async fn get_blob(&self, blob: &BlobRequest<'_>, headers: HeaderMap) -> Result<BlobBody, Failure> {
        let no_slot = |cause| match cause {
            Cause::Preempted => Failure::new(cause, &self.route.endpoint, PREEMPTED),
            _ => Failure::new(
                cause,
                &self.route.endpoint,
                format!("{MAX_DOWNLOADS} downloads from it are in progress"),
            ),
        };
        // By then no client is waiting, and a queue for one slow endpoint must not use up every download slot.
        let limit = self.upstreams.client_time_limit();
        let slot = self.health.slots.acquire(&self.route, blob.demand, limit).await.map_err(no_slot)?;
        let sent = Instant::now();
        let response = slot.unless_preempted(Box::pin(self.request_blob(blob, headers))).await;
        let response = response.ok_or_else(|| no_slot(Cause::Preempted))??;
        let (url, headers) = (response.url().clone(), response.headers());
        let extent = match response.status() {
            StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION => {
                Some((0, reply::content_length(headers)))
            }
            StatusCode::PARTIAL_CONTENT => {
                reply::header(headers, CONTENT_RANGE).and_then(parse_content_range)
            }
            _ => None,
        };
        let Some((start, size)) = extent else {
            let mut failure =
                Failure::at(&url, Cause::Nonsense, format!("{} without the blob", response.status()));
            failure.status = Some(response.status());
            return Err(failure);
        };
        Ok(BlobBody {
            start,
            size,
            claims_gzip: reply::claims_gzip(headers),
            is_web_page: reply::is_html(headers),
            is_being_fetched: reply::has_cache_status(headers, "fwd=miss"),
            timer: StallTimer::new(self.upstreams.timeout, true),
            unproven: reply::content_length(headers).map_or(PROOF_BYTES, |length| length.min(PROOF_BYTES)),
            chunks: Box::pin(reply::chunks(response)),
            url,
            client: self.clone(),
            scope: Scope::new(&self.route, Subject::blob(blob.digest)),
            sent,
            fetched: self.fetched_bytes(),
            slot: Some(slot),
        })
    }
}

/// The first offset and the whole size, from `bytes 5-9/10`.
pub fn parse_content_range(text: &str) -> Option<(u64, Option<u64>)> {
    let (range, size) = text.strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
    let size = if size == "*" { None } else { Some(size.parse().ok()?) };
    (first <= last && size.is_none_or(|size| last < size && size <= MAX_BLOB_BYTES)).then_some((first, size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_content_range_must_make_sense() {
        assert_eq!(parse_content_range("bytes 5-9/10"), Some((5, Some(10))));
        assert_eq!(parse_content_range("bytes 5-9/*"), Some((5, None)));
        for text in ["bytes */10", "bytes 9-5/10", "bytes 5-10/10", "5-9/10"] {
            assert_eq!(parse_content_range(text), None, "{text}");
        }
    }
}
