//! Replies to GET and HEAD of a blob.

use http::header::{
    ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, IF_RANGE, LOCATION, RANGE, USER_AGENT,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, Method, StatusCode, Version};

use super::body::Body;
use super::error::ApiError;
use super::multipart::Multipart;
use super::range::ByteRange;
use super::reads::content;
use super::route::Resource;
use super::{Api, Context, Response, header_value};
use crate::oci::{Code, Digest};
use crate::proxy::{BlobSource, Intent};

impl Api {
    pub(super) async fn blob(
        &self,
        context: &mut Context<'_>,
        digest: &Digest,
    ) -> Result<Response, ApiError> {
        let is_head = context.head.method == Method::HEAD;
        let range =
            context.head.headers.get(RANGE).and_then(|header| ByteRange::parse(header.to_str().ok()?));
        let range = range.filter(|_| !is_head && context.matches(IF_RANGE, digest) != Some(false));
        let intent = Intent {
            is_head,
            is_partial: range.as_ref().is_some_and(|range| !range.is_everything()),
            // Without a length, HTTP/1.0 cannot tell an aborted reply from a whole one.
            needs_size: is_head || range.is_some() || context.head.version == Version::HTTP_10,
        };
        let blob = self.reader.blob(context.request, digest, intent).await;
        let mut blob = blob.map_err(|error| context.refusal(error, Code::BlobUnknown))?;

        if blob.size.is_none() && context.head.version == Version::HTTP_10 {
            let message = "a blob of unknown size that does not fit the cache needs HTTP/1.1";
            return Err(ApiError::new(StatusCode::HTTP_VERSION_NOT_SUPPORTED, Code::Unsupported, message));
        }

        let mut response = content(digest);
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        // Ollama expects to be sent to storage, and fails on a reply that names no place to fetch ranges from.
        let agent = context.head.headers.get(USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        if agent.starts_with(b"ollama") {
            headers.insert(LOCATION, header_value(context.location(&Resource::Blob(digest.clone()), "")));
        }
        let mut selected = blob.whole();
        if let Some(size) = blob.size {
            // An empty blob has no range, and containerd asks for `0-` of everything.
            if let Some(range) = range.filter(|range| size > 0 || !range.is_everything()) {
                selected = range.within(size).ok_or_else(|| unsatisfiable(size))?;
                *response.status_mut() = StatusCode::PARTIAL_CONTENT;
                // containerd's ranges without an end are parts of a whole download, which is on its way.
                if let BlobSource::Downloading(reader) = &mut blob.source
                    && !(range.is_open_ended() && agent.starts_with(b"containerd/"))
                {
                    reader.forward(selected.clone()).await;
                }
                let parts = range.parts(size, matches!(blob.source, BlobSource::Stored(_)));
                if parts.len() > 1 {
                    let multipart = Multipart::new(digest, size, parts);
                    response.headers_mut().insert(CONTENT_TYPE, header_value(multipart.content_type()));
                    response.headers_mut().insert(CONTENT_LENGTH, multipart.length().into());
                    *response.body_mut() = Body::Stream(multipart.body(blob));
                    return Ok(response);
                }
                let extent = format_args!("bytes {}-{}/{size}", selected.start, selected.end - 1);
                response.headers_mut().insert(CONTENT_RANGE, header_value(extent));
            }
            response.headers_mut().insert(CONTENT_LENGTH, (selected.end - selected.start).into());
        }
        if !is_head {
            *response.body_mut() = Body::Stream(match &context.client.mappings {
                Some(mappings) => blob.send(selected, mappings),
                None => blob.read(selected),
            });
        }
        Ok(response)
    }
}

fn unsatisfiable(size: u64) -> ApiError {
    ApiError::new(
        StatusCode::RANGE_NOT_SATISFIABLE,
        Code::SizeInvalid,
        format!("the range selects none of the blob's {size} bytes"),
    )
    .with(CONTENT_RANGE, header_value(format_args!("bytes */{size}")))
}
