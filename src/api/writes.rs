//! Replies to pushes and deletes.

use futures_util::StreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE};
use http::{HeaderValue, Method, StatusCode};
use uuid::Uuid;

use super::body::{Body, RequestBody};
use super::error::{ApiError, received};
use super::range::parse_chunk_range;
use super::reads::CONTENT_DIGEST;
use super::route::Resource;
use super::{Api, Context, Response, header_value};
use crate::hosted::{Chunk, Upload, WriteError};
use crate::oci::{Algorithm, Code, Digest, MAX_MANIFEST_BYTES, Reference, Repository};
use crate::registry::writer::PushError;
use crate::util::buffer::Full;

impl Api {
    pub(super) async fn write(
        &self,
        context: &mut Context<'_>,
        resource: &Resource,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        let method = &context.head.method;
        match (resource, method) {
            (Resource::Manifest(reference), &Method::PUT) => {
                self.put_manifest(context, reference, body).await
            }
            (Resource::Manifest(reference), &Method::DELETE) => {
                self.writer.delete_manifest(context.request, reference).await?;
                Ok(empty(StatusCode::ACCEPTED))
            }
            (Resource::Blob(digest), &Method::DELETE) => {
                self.writer.delete_blob(context.request, digest).await?;
                Ok(empty(StatusCode::ACCEPTED))
            }
            (Resource::NewUpload, &Method::POST) => self.start_upload(context, body).await,
            (
                Resource::Upload(id),
                &Method::GET | &Method::HEAD | &Method::PATCH | &Method::PUT | &Method::DELETE,
            ) => self.continue_upload(context, *id, body).await.map_err(|error| match error.status() {
                StatusCode::RANGE_NOT_SATISFIABLE => {
                    error.with(LOCATION, header_value(context.location(resource, "")))
                }
                _ => error,
            }),
            (Resource::Manifest(_), _) => Err(ApiError::wrong_method(method, "GET, HEAD, PUT, DELETE")),
            (Resource::Blob(_), _) => Err(ApiError::wrong_method(method, "GET, HEAD, DELETE")),
            (Resource::Tags | Resource::Referrers(_), _) => Err(ApiError::wrong_method(method, "GET, HEAD")),
            (Resource::NewUpload, _) => Err(ApiError::wrong_method(method, "POST")),
            (Resource::Upload(_), _) => Err(ApiError::wrong_method(method, "GET, HEAD, PATCH, PUT, DELETE")),
        }
    }

    async fn put_manifest(
        &self,
        context: &mut Context<'_>,
        reference: &Reference,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        let repository = self.writer.repository(context.request).await?;
        let buffer = body.collect(MAX_MANIFEST_BYTES).await.map_err(WriteError::Body)?.map_err(|full| {
            let (status, code) = match full {
                Full::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, Code::ManifestInvalid),
                Full::Crowded => (StatusCode::TOO_MANY_REQUESTS, Code::TooManyRequests),
            };
            ApiError::new(status, code, format!("cannot take the manifest: {full}"))
        })?;
        let bytes = buffer.to_bytes();
        let content_type = context.head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let manifest =
            self.writer.put_manifest(context.request, &repository, reference, bytes, content_type).await?;
        let mut response = context
            .created(&Resource::Manifest(Reference::Digest(manifest.digest.clone())), &manifest.digest);
        if let Some(subject) = &manifest.subject {
            response.headers_mut().insert("oci-subject", header_value(subject));
        }
        Ok(response)
    }

    async fn start_upload(
        &self,
        context: &mut Context<'_>,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        let repository = self.writer.repository(context.request).await?;
        if let Some(digest) = context.query.digest("digest")? {
            self.writer.put_blob(&repository, &digest, body.chunks().boxed(), context.body_length()).await?;
            return Ok(context.blob_created(digest));
        }
        // Without `from`, a mount would hand a blob to anyone who knows its digest.
        if let Some(digest) = context.query.digest("mount")?
            && let Some(Ok(from)) = context.query.get("from").map(|from| from.parse())
            && self.writer.mount(context.request, &repository, &digest, from).await?
        {
            return Ok(context.blob_created(digest));
        }
        let hinted = context.query.get("digest-algorithm");
        let algorithm = Algorithm::ALL.into_iter().find(|it| Some(it.as_str()) == hinted.as_deref());
        let id = self.writer.start_upload(&repository, algorithm.unwrap_or(Algorithm::Sha256)).await?;
        Ok(context.upload_status(StatusCode::ACCEPTED, id, 0))
    }

    async fn continue_upload(
        &self,
        context: &mut Context<'_>,
        id: Option<Uuid>,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        let repository = self.writer.repository(context.request).await?;
        let upload = self.writer.upload(&repository, id).await?;
        match context.head.method {
            Method::PATCH => {
                let upload = self.append(context, upload, body).await?;
                Ok(context.upload_status(StatusCode::ACCEPTED, upload.id(), upload.length()))
            }
            Method::PUT => self.finish_upload(context, &repository, upload, body).await,
            Method::DELETE => {
                upload.cancel().await?;
                Ok(empty(StatusCode::NO_CONTENT))
            }
            _ => Ok(context.upload_status(StatusCode::NO_CONTENT, upload.id(), upload.length())),
        }
    }

    async fn append(
        &self,
        context: &Context<'_>,
        upload: Box<dyn Upload>,
        body: &mut RequestBody,
    ) -> Result<Box<dyn Upload>, PushError> {
        let parse = |header: &HeaderValue| header.to_str().ok().and_then(parse_chunk_range);
        let range = context
            .head
            .headers
            .get(CONTENT_RANGE)
            .map(|header| parse(header).ok_or(WriteError::OutOfOrder { length: upload.length() }));
        let range = range.transpose()?;
        let chunk =
            Chunk { bytes: body.chunks().boxed(), range, is_last: context.head.method == Method::PUT };
        self.writer.append(upload, chunk, context.body_length()).await
    }

    async fn finish_upload(
        &self,
        context: &Context<'_>,
        repository: &Repository,
        upload: Box<dyn Upload>,
        body: &mut RequestBody,
    ) -> Result<Response, ApiError> {
        let no_digest = || {
            ApiError::new(StatusCode::BAD_REQUEST, Code::DigestInvalid, "closing an upload needs ?digest=")
        };
        let digest = context.query.digest("digest")?.ok_or_else(no_digest)?;
        self.append(context, upload, body).await?.finish(repository, &digest).await?;
        Ok(context.blob_created(digest))
    }
}

impl Context<'_> {
    fn body_length(&self) -> Option<u64> {
        self.head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
    }

    fn created(&self, resource: &Resource, digest: &Digest) -> Response {
        let mut response = empty(StatusCode::CREATED);
        response.headers_mut().extend([
            (LOCATION, header_value(self.location(resource, ""))),
            (CONTENT_DIGEST, header_value(digest)),
        ]);
        response
    }

    fn blob_created(&self, digest: Digest) -> Response {
        self.created(&Resource::Blob(digest.clone()), &digest)
    }

    fn upload_status(&self, status: StatusCode, id: Uuid, length: u64) -> Response {
        let mut response = empty(status);
        let headers = response.headers_mut();
        headers.insert(LOCATION, header_value(self.location(&Resource::Upload(Some(id)), "")));
        headers.insert(RANGE, received(length));
        headers.insert("docker-upload-uuid", header_value(id));
        response
    }
}

fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Body::Empty);
    *response.status_mut() = status;
    if status != StatusCode::NO_CONTENT {
        response.headers_mut().insert(CONTENT_LENGTH, 0.into());
    }
    response
}
