//! Replies to GET and HEAD.

use std::fmt::Write;

use http::header::{CACHE_STATUS, CONTENT_LENGTH, CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use super::body::Body;
use super::error::ApiError;
use super::route::{HttpRoute, Resource};
use super::{Api, Context, Response, header_value};
use crate::oci::{Code, Digest, MANIFEST_TYPES, Manifest, Reference};
use crate::proxy::Outcome;

pub const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

impl Api {
    pub(super) async fn read(
        &self,
        context: &mut Context<'_>,
        resource: &Resource,
    ) -> Result<Response, ApiError> {
        let mut response = match resource {
            Resource::Manifest(reference) => match self.manifest(context, reference).await? {
                hit if context.request.trace.outcome == Some(Outcome::Hit) => return Ok(hit),
                response => Ok(response),
            },
            Resource::Blob(digest) => Box::pin(self.blob(context, digest)).await,
            Resource::Tags => Box::pin(self.tags(context)).await,
            Resource::Referrers(subject) => Box::pin(self.referrers(context, subject)).await,
            Resource::NewUpload | Resource::Upload(_) => {
                Err(ApiError::wrong_method(&context.head.method, "POST"))
            }
        }?;
        if let Some(outcome) = context.request.trace.outcome {
            response.headers_mut().insert(CACHE_STATUS, cache_status(outcome));
        }
        Ok(response)
    }

    /// The reply has the `Cache-Status` of a hit. The caller replaces it for any other outcome.
    async fn manifest(&self, context: &mut Context<'_>, reference: &Reference) -> Result<Response, ApiError> {
        let is_head = context.head.method == Method::HEAD;
        let manifest = self.reader.manifest(context.request, reference, is_head).await;
        let manifest = manifest.map_err(|error| context.refusal(error, Code::ManifestUnknown))?;
        if context.matches(IF_NONE_MATCH, &manifest.digest) == Some(true) {
            let mut response = content(&manifest.digest);
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            response.headers_mut().insert(CACHE_STATUS, cache_status(Outcome::Hit));
            return Ok(response);
        }
        let mut response = Response::new(Body::Full(manifest.bytes.clone()));
        *response.headers_mut() = manifest.reply_headers.get_or_init(|| manifest_headers(&manifest)).clone();
        Ok(response)
    }
}

impl Context<'_> {
    /// Whether a conditional header names this content, if the request has that header.
    pub(super) fn matches(&self, condition: HeaderName, digest: &Digest) -> Option<bool> {
        let tags = self.head.headers.get(condition)?.to_str().unwrap_or_default();
        Some(tags.split([',', '"', ' ']).any(|tag| tag.parse().as_ref() == Ok(digest)))
    }

    /// A path, never a URL: behind a port mapping we do not know what the client calls us.
    pub(super) fn location(&self, resource: &Resource, query: &str) -> String {
        let namespace = self
            .request
            .requested
            .namespace
            .as_ref()
            .map(|host| host.as_str().replace('[', "%5B").replace(']', "%5D"));
        let path = HttpRoute::path(&self.request.requested.name, resource);
        match (query, namespace) {
            ("", None) => path,
            ("", Some(namespace)) => format!("{path}?ns={namespace}"),
            (_, None) => format!("{path}?{query}"),
            (_, Some(namespace)) => format!("{path}?{query}&ns={namespace}"),
        }
    }
}

/// The start of a reply that carries content with this digest.
pub(super) fn content(digest: &Digest) -> Response {
    let mut quoted = String::with_capacity(160);
    let _ = write!(quoted, "\"{digest}\"");
    let quoted = bytes::Bytes::from(quoted);
    let value = |bytes| HeaderValue::from_maybe_shared(bytes).unwrap_or(HeaderValue::from_static(""));
    let mut response = Response::new(Body::Empty);
    *response.headers_mut() = HeaderMap::with_capacity(6);
    response.headers_mut().insert(CONTENT_DIGEST, value(quoted.slice(1..quoted.len() - 1)));
    response.headers_mut().insert(ETAG, value(quoted));
    response
}

fn manifest_headers(manifest: &Manifest) -> HeaderMap {
    let mut headers = content(&manifest.digest).into_parts().0.headers;
    let usual_type = MANIFEST_TYPES.into_iter().find(|usual| *usual == manifest.media_type);
    let media_type = usual_type.map_or_else(|| header_value(&manifest.media_type), HeaderValue::from_static);
    headers.insert(CONTENT_TYPE, media_type);
    headers.insert(CONTENT_LENGTH, manifest.bytes.len().into());
    headers.insert(CACHE_STATUS, cache_status(Outcome::Hit));
    // A copy has no spare room, so the id that each reply gets must only replace a value.
    headers.insert(super::request_id::HEADER, HeaderValue::from_static(""));
    headers
}

/// RFC 9211.
fn cache_status(outcome: Outcome) -> HeaderValue {
    match outcome {
        Outcome::Hit | Outcome::Local => const { HeaderValue::from_static("pullgate; hit") },
        Outcome::Miss => HeaderValue::from_static("pullgate; fwd=miss"),
        Outcome::Collapsed => HeaderValue::from_static("pullgate; fwd=miss; collapsed"),
        Outcome::Revalidated => HeaderValue::from_static("pullgate; hit; detail=revalidated"),
        Outcome::Stale => HeaderValue::from_static("pullgate; hit; detail=stale"),
    }
}
