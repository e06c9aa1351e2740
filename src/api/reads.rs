//! Replies to GET and HEAD.

use std::fmt::Write;
use std::ops::Range;

use futures_util::StreamExt;
use http::header::{
    ACCEPT_RANGES, CACHE_STATUS, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, ETAG, IF_NONE_MATCH, IF_RANGE,
    LINK, RANGE, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::body::Body;
use super::error::ApiError;
use super::query::Query;
use super::range::ByteRange;
use super::route::{Resource, Route};
use super::{Api, Context, JSON, Response, document, header_value};
use crate::oci::{Code, Descriptor, Digest, INDEX, MANIFEST_TYPES, Manifest, Reference, Repository, Tag};
use crate::pull::{Blob, BlobSource, Intent, Outcome, PullError};
use crate::resolve::{ChosenBy, Remote, Target};

pub const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

impl Api {
    pub(super) async fn read(
        &self,
        context: &mut Context<'_>,
        resource: &Resource,
    ) -> Result<Response, ApiError> {
        let mut response = match resource {
            Resource::Manifest(reference) => self.manifest(context, reference).await,
            Resource::Blob(digest) => Box::pin(self.blob(context, digest)).await,
            Resource::Tags => Box::pin(self.tags(context)).await,
            Resource::Referrers(subject) => Box::pin(self.referrers(context, subject)).await,
            Resource::NewUpload | Resource::Upload(_) => {
                Err(ApiError::wrong_method(&context.head.method, "POST"))
            }
        }?;
        if let Some(outcome) = context.call.trace.outcome {
            response.headers_mut().insert(CACHE_STATUS, cache_status(outcome));
        }
        Ok(response)
    }

    async fn manifest(&self, context: &mut Context<'_>, reference: &Reference) -> Result<Response, ApiError> {
        let is_head = context.head.method == Method::HEAD;
        let manifest = self.puller.manifest(&mut context.call, reference, is_head).await;
        self.puller.note_manifest(
            &context.call,
            reference,
            is_head,
            manifest.as_ref().ok().map(|it| &it.digest),
        );
        let manifest = manifest.map_err(|error| context.refusal(error, Code::ManifestUnknown))?;
        if context.matches(IF_NONE_MATCH, &manifest.digest) == Some(true) {
            let mut response = content(&manifest.digest);
            *response.status_mut() = StatusCode::NOT_MODIFIED;
            return Ok(response);
        }
        let mut response = Response::new(Body::Full(manifest.bytes.clone()));
        *response.headers_mut() = manifest.reply_headers.get_or_init(|| manifest_headers(&manifest)).clone();
        Ok(response)
    }

    async fn blob(&self, context: &mut Context<'_>, digest: &Digest) -> Result<Response, ApiError> {
        let is_head = context.head.method == Method::HEAD;
        let range =
            context.head.headers.get(RANGE).and_then(|header| ByteRange::parse(header.to_str().ok()?));
        let range = range.filter(|_| !is_head && context.matches(IF_RANGE, digest) != Some(false));
        let intent = Intent {
            is_head,
            is_partial: range.is_some_and(|range| !range.is_everything()),
            // Without a length, HTTP/1.0 cannot tell an aborted reply from a whole one.
            needs_size: is_head || range.is_some() || context.head.version == Version::HTTP_10,
        };
        let blob = self.puller.blob(&mut context.call, digest, intent).await;
        if blob.is_err() && !is_head {
            self.puller.note_missing_blob(&context.call, digest);
        }
        let blob = blob.map_err(|error| context.refusal(error, Code::BlobUnknown))?;

        if blob.size.is_none() && context.head.version == Version::HTTP_10 {
            let message = "a blob of unknown size that does not fit the cache needs HTTP/1.1";
            return Err(ApiError::new(StatusCode::HTTP_VERSION_NOT_SUPPORTED, Code::Unsupported, message));
        }

        let mut response = content(digest);
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        let mut selected = blob.whole();
        if let Some(size) = blob.size {
            // An empty blob has no range, and containerd asks for `0-` of everything.
            if let Some(range) = range.filter(|range| size > 0 || !range.is_everything()) {
                selected = range.within(size).ok_or_else(|| unsatisfiable(size))?;
                *response.status_mut() = StatusCode::PARTIAL_CONTENT;
                let extent = format_args!("bytes {}-{}/{size}", selected.start, selected.end - 1);
                response.headers_mut().insert(CONTENT_RANGE, header_value(extent));
            }
            response.headers_mut().insert(CONTENT_LENGTH, (selected.end - selected.start).into());
        }
        if !is_head {
            *response.body_mut() = context.blob_body(blob, selected);
        }
        Ok(response)
    }

    async fn tags(&self, context: &mut Context<'_>) -> Result<Response, ApiError> {
        let paging = context.query.paging()?;
        let tags = self.puller.tags(&mut context.call, paging.last.is_some()).await;
        let tags = tags.map_err(|error| context.refusal(error, Code::NameUnknown))?;
        let (page, next) = paging.cut(&tags, Tag::as_str, Tag::order);
        let list = serde_json::json!({"name": context.call.asked.name.to_string(), "tags": page});
        Ok(paged(&list, next.map(|query| context.location(&Resource::Tags, &query))))
    }

    pub(super) async fn catalog(&self, query: &Query<'_>) -> Result<Response, ApiError> {
        let paging = query.paging()?;
        self.puller.catch_up().await;
        let repositories = self.puller.catalog().await;
        let repositories =
            repositories.map_err(|error| ApiError::of_pull(error, Code::NameUnknown, false))?;
        let (page, next) = paging.cut(&repositories, Repository::as_str, str::cmp);
        Ok(paged(
            &serde_json::json!({"repositories": page}),
            next.map(|query| format!("/v2/_catalog?{query}")),
        ))
    }

    async fn referrers(&self, context: &mut Context<'_>, subject: &Digest) -> Result<Response, ApiError> {
        // A 404 sends the client to the tag that stands in for this API.
        let index = self.puller.referrers(&mut context.call, subject).await;
        let mut index = index.map_err(|error| context.refusal(error, Code::ManifestUnknown))?;
        let filter = context.query.get("artifactType");
        index
            .manifests
            .retain(|referrer| filter.is_none() || referrer.artifact_type.as_deref() == filter.as_deref());
        let next = keep_one_page(&mut index.manifests, context.query.digest("last")?).map(|last| {
            let filter = filter
                .iter()
                .map(|kind| format!("&artifactType={}", utf8_percent_encode(kind, NON_ALPHANUMERIC)));
            context.location(
                &Resource::Referrers(subject.clone()),
                &format!("last={last}{}", filter.collect::<String>()),
            )
        });
        let mut response = linked(document(INDEX, index.to_bytes()), next);
        if filter.is_some() {
            response.headers_mut().insert("oci-filters-applied", HeaderValue::from_static("artifactType"));
        }
        Ok(response)
    }
}

impl Context<'_> {
    fn refusal(&self, error: PullError, unknown: Code) -> ApiError {
        let by_default = matches!(
            self.call.trace.target,
            Some(Target::Remote(Remote { chosen_by: ChosenBy::Default, .. }))
        );
        // A rule about Docker Hub's names must not stop a push under one of them.
        let is_probe = by_default && self.head.method == Method::HEAD;
        let error = match error {
            PullError::Unroutable(refusal) if is_probe => PullError::Unknown(refusal.to_string()),
            error => error,
        };
        ApiError::of_pull(error, unknown, by_default)
    }

    /// Whether a conditional header names this content, if the request has that header.
    fn matches(&self, condition: HeaderName, digest: &Digest) -> Option<bool> {
        let tags = self.head.headers.get(condition)?.to_str().unwrap_or_default();
        Some(tags.split([',', '"', ' ']).any(|tag| tag.parse().as_ref() == Ok(digest)))
    }

    /// A path, never a URL: behind a port mapping we do not know what the client calls us.
    pub(super) fn location(&self, resource: &Resource, query: &str) -> String {
        let namespace = self
            .call
            .asked
            .namespace
            .as_ref()
            .map(|host| host.as_str().replace('[', "%5B").replace(']', "%5D"));
        let path = Route::path(&self.call.asked.name, resource);
        match (query, namespace) {
            ("", None) => path,
            ("", Some(namespace)) => format!("{path}?ns={namespace}"),
            (_, None) => format!("{path}?{query}"),
            (_, Some(namespace)) => format!("{path}?{query}&ns={namespace}"),
        }
    }

    fn blob_body(&self, blob: Blob, range: Range<u64>) -> Body {
        if let (BlobSource::Stored(stored), Some(mappings)) = (&blob.source, self.mappings)
            && let Some(windows) = mappings.send(stored.file.clone(), range.clone(), stored.clone())
        {
            return Body::Stream(windows.boxed());
        }
        Body::Stream(blob.read(range))
    }
}

/// The start of a reply that carries content with this digest.
fn content(digest: &Digest) -> Response {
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
    // Each reply replaces it. A copy has no spare room, so adding it would move the others.
    headers.insert(CACHE_STATUS, cache_status(Outcome::Hit));
    headers
}

fn paged(list: &serde_json::Value, next: Option<String>) -> Response {
    linked(document(JSON, list.to_string()), next)
}

/// Keeps as many of the referrers after `last` as fit a manifest, and names the last if more follow.
fn keep_one_page(referrers: &mut Vec<Descriptor>, last: Option<Digest>) -> Option<Digest> {
    /// Under the 4 MiB that most clients read, with room for the index around them.
    const PAGE_BYTES: usize = (4 << 20) - 1024;
    referrers.retain(|referrer| last.as_ref().is_none_or(|last| referrer.digest > *last));
    referrers.sort_by(|left, right| left.digest.cmp(&right.digest));
    let mut bytes = 0;
    let overflows = |referrer: &Descriptor| {
        bytes += serde_json::to_vec(referrer).map_or(0, |json| json.len() + 1);
        bytes > PAGE_BYTES
    };
    let count = referrers
        .iter()
        .position(overflows)
        .map(|index| index.max(1))
        .filter(|&count| count < referrers.len())?;
    referrers.truncate(count);
    referrers.last().map(|referrer| referrer.digest.clone())
}

fn linked(mut response: Response, next: Option<String>) -> Response {
    response
        .headers_mut()
        .extend(next.map(|next| (LINK, header_value(format_args!("<{next}>; rel=\"next\"")))));
    response
}

fn unsatisfiable(size: u64) -> ApiError {
    ApiError::new(
        StatusCode::RANGE_NOT_SATISFIABLE,
        Code::SizeInvalid,
        format!("the range selects none of the blob's {size} bytes"),
    )
    .with(CONTENT_RANGE, header_value(format_args!("bytes */{size}")))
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
