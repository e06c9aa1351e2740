//! Blob uploads: whole, in chunks, or as one stream.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use futures_util::Stream;
use uuid::Uuid;

use super::{PushError, Pusher};
use crate::oci::{Algorithm, Digest, Repository};
use crate::store::Upload;
use crate::task::{PumpError, blocking, pump};

/// The body of one request.
pub struct Chunk<S> {
    pub bytes: S,
    /// Where the client says it goes. Docker and Podman do not say.
    pub range: Option<Range<u64>>,
}

impl Pusher {
    pub async fn start_upload(
        &self,
        repository: &Repository,
        algorithm: Algorithm,
    ) -> Result<Upload, PushError> {
        let repository = repository.clone();
        Ok(self.store.run(move |store| store.start_upload(&repository, algorithm)).await?)
    }

    pub async fn upload(&self, repository: &Repository, id: Option<Uuid>) -> Result<Upload, PushError> {
        self.store
            .upload(repository, id.ok_or(PushError::UnknownUpload)?)
            .await
            .ok_or(PushError::UnknownUpload)
    }

    /// If the body breaks off, what arrived is kept, and the client can ask where to go on from.
    pub async fn append(
        &self,
        upload: Upload,
        chunk: Chunk<impl Stream<Item = io::Result<Bytes>>>,
    ) -> Result<Upload, PushError> {
        let before = upload.length();
        if chunk.range.as_ref().is_some_and(|range| range.start != before) {
            return Err(PushError::OutOfOrder { length: before });
        }
        match pump(chunk.bytes, upload).await {
            (mut upload, Ok(())) if chunk.range.is_some_and(|range| range.end != upload.length()) => {
                blocking(move || upload.rewind(before)).await?;
                Err(PushError::WrongLength)
            }
            (upload, Ok(())) => Ok(upload),
            (_, Err(PumpError::Source(error))) => Err(PushError::Body(error)),
            // On a full disk, its space is better given back.
            (upload, Err(PumpError::Sink(error))) => {
                self.cancel(upload).await;
                Err(error.into())
            }
        }
    }

    pub async fn finish(
        &self,
        upload: Upload,
        repository: &Repository,
        digest: &Digest,
    ) -> Result<(), PushError> {
        let (repository, digest) = (repository.clone(), digest.clone());
        Ok(blocking(move || upload.finish(&repository, &digest)).await?)
    }

    pub async fn cancel(&self, upload: Upload) {
        blocking(move || upload.cancel()).await;
    }

    /// An upload that nobody can resume, so nothing is left of it if it fails.
    pub async fn put_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        bytes: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<(), PushError> {
        let mut upload = self.start_upload(repository, digest.algorithm()).await?;
        upload.ends_when_dropped = true;
        match pump(bytes, upload).await {
            (upload, Ok(())) => self.finish(upload, repository, digest).await,
            (upload, Err(error)) => {
                self.cancel(upload).await;
                Err(match error {
                    PumpError::Source(error) => PushError::Body(error),
                    PumpError::Sink(error) => error.into(),
                })
            }
        }
    }
}
