//! Pushes to another registry, with the same logins as pulls from it would have.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use reqwest::Response;
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::endpoint_client::EndpointClient;
use super::endpoint_client::auth::Access;
use super::failure::{Cause, Failure};
use super::manifests::accept;
use super::transport::{Body, UpstreamRequest};
use super::{Upstreams, reply};
use crate::config::Endpoint;
use crate::oci::{Digest, Manifest, Reference, Repository};
use crate::routing::Route;

/// A registry may hash a large blob, or move it in its storage, before it answers.
const STALL_TIME: Duration = Duration::from_secs(300);
const UPLOAD_TIME: Duration = Duration::from_secs(7 * 24 * 3600);

/// For one repository.
pub struct PushClient(EndpointClient);

/// Where the registry takes a blob's bytes.
pub struct Upload(Url);

impl Upstreams {
    /// For a registry that the operator has named, so it may be private.
    pub fn push_client(self: &Arc<Self>, endpoint: &Endpoint, repository: &Repository) -> PushClient {
        let route = Route {
            endpoint: endpoint.clone(),
            repository: repository.clone(),
            namespace: None,
            guarded: false,
        };
        let client = self.client(&route, &self.own_requester());
        PushClient(EndpointClient { access: Access::Push(None), time_limit: 2 * self.timeout, ..client })
    }
}

fn unless_absent<T>(result: Result<T, Failure>) -> Result<Option<T>, Failure> {
    result.map(Some).or_else(|failure| if failure.cause == Cause::NotFound { Ok(None) } else { Err(failure) })
}

impl PushClient {
    fn request(&self, method: Method, resource: &str) -> Result<UpstreamRequest, Failure> {
        let text = format!("{}/{}/{resource}", self.0.route.endpoint, self.0.route.repository);
        let url = text.parse().map_err(|error| Failure::new(Cause::Rejected, text, error))?;
        Ok(UpstreamRequest { method, url, headers: HeaderMap::new(), body: None })
    }

    async fn send(client: &EndpointClient, request: UpstreamRequest) -> Result<Response, Failure> {
        let mut response = client.ask_url(request).await?;
        reply::drain(&mut response).await;
        Ok(response)
    }

    pub async fn has_blob(&self, digest: &Digest) -> Result<bool, Failure> {
        let found = Self::send(&self.0, self.request(Method::HEAD, &format!("blobs/{digest}"))?).await;
        Ok(unless_absent(found)?.is_some())
    }

    /// `None` if the registry has mounted the blob from `source` instead.
    pub async fn start_upload(
        &self,
        digest: &Digest,
        source: Option<&Repository>,
    ) -> Result<Option<Upload>, Failure> {
        let mut request = self.request(Method::POST, "blobs/uploads/")?;
        request.headers.insert(CONTENT_LENGTH, 0.into());
        if let Some(source) = source {
            request
                .url
                .query_pairs_mut()
                .append_pair("mount", &digest.to_string())
                .append_pair("from", source.as_str());
        }
        let client = EndpointClient { access: Access::Push(source.cloned()), ..self.0.clone() };
        let response = Self::send(&client, request).await?;
        if source.is_some() && response.status() == StatusCode::CREATED {
            return Ok(None);
        }
        let url = reply::header(response.headers(), LOCATION).and_then(|it| response.url().join(it).ok());
        let lacking = || Failure::at(response.url(), Cause::Nonsense, "an upload without a usable Location");
        url.map(|url| Some(Upload(url))).ok_or_else(lacking)
    }

    /// In one request, which is the only way that every registry takes.
    pub async fn finish_upload(
        &self,
        Upload(mut url): Upload,
        digest: &Digest,
        size: u64,
        chunks: BoxStream<'static, io::Result<Bytes>>,
    ) -> Result<(), Failure> {
        url.query_pairs_mut().append_pair("digest", &digest.to_string());
        let due = Arc::new(Mutex::new(Instant::now() + STALL_TIME));
        let moved = due.clone();
        let chunks = chunks.inspect(move |_| *moved.lock() = Instant::now() + STALL_TIME).boxed();
        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("application/octet-stream")),
            (CONTENT_LENGTH, size.into()),
        ];
        let body = Some(Body::Stream(Arc::new(Mutex::new(Some(chunks)))));
        let request = UpstreamRequest {
            method: Method::PUT,
            url: url.clone(),
            headers: headers.into_iter().collect(),
            body,
        };
        let stalled = async {
            let due = || *due.lock();
            while due() > Instant::now() {
                sleep_until(due()).await;
            }
        };
        let client = EndpointClient { time_limit: UPLOAD_TIME, ..self.0.clone() };
        tokio::select! {
            sent = Self::send(&client, request) => sent.map(drop),
            () = stalled => Err(Failure::at(&url, Cause::Silent, "the upload stalled")),
        }
    }

    /// `None` also if the registry does not say.
    pub async fn manifest_digest(&self, reference: &Reference) -> Result<Option<Digest>, Failure> {
        let request = UpstreamRequest {
            headers: accept(),
            ..self.request(Method::HEAD, &format!("manifests/{reference}"))?
        };
        let response = unless_absent(Self::send(&self.0, request).await)?;
        Ok(response.and_then(|it| reply::header(it.headers(), "docker-content-digest")?.parse().ok()))
    }

    pub async fn manifest(&self, reference: &Reference) -> Result<Option<Manifest>, Failure> {
        unless_absent(self.0.manifest(reference).await)
    }

    /// Whether the registry has listed it as a referrer. Otherwise that is the client's job.
    pub async fn put_manifest(&self, reference: &Reference, manifest: &Manifest) -> Result<bool, Failure> {
        let mut request = self.request(Method::PUT, &format!("manifests/{reference}"))?;
        request.headers.extend(HeaderValue::from_str(&manifest.media_type).map(|it| (CONTENT_TYPE, it)));
        request.body = Some(Body::Whole(manifest.bytes.clone()));
        let response = Self::send(&self.0, request).await?;
        match reply::header(response.headers(), "docker-content-digest")
            .and_then(|it| it.parse::<Digest>().ok())
        {
            Some(stored) if !stored.matches(&manifest.bytes) => Err(Failure::at(
                response.url(),
                Cause::Nonsense,
                format!("the registry has changed it to {stored}"),
            )),
            _ => Ok(response.headers().contains_key("oci-subject")),
        }
    }
}
