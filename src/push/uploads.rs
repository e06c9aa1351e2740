//! Blob uploads: whole, in chunks, or as one stream.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use uuid::Uuid;

use super::{PushError, Pusher, shared};
use crate::bucket::{self, Bucket};
use crate::oci::{Algorithm, Digest, Repository};
use crate::store;
use crate::task::{PumpError, blocking, pump};

/// The body of one request.
pub struct Chunk<S> {
    pub bytes: S,
    /// Where the client says it goes. Docker and Podman do not say.
    pub range: Option<Range<u64>>,
    /// The same request closes the upload.
    pub is_last: bool,
}

pub enum Upload {
    OnDisk(store::Upload),
    InBucket(Arc<Bucket>, bucket::Upload),
}

impl Upload {
    pub fn id(&self) -> Uuid {
        match self {
            Self::OnDisk(upload) => upload.id,
            Self::InBucket(_, upload) => upload.id,
        }
    }

    pub fn length(&self) -> u64 {
        match self {
            Self::OnDisk(upload) => upload.length(),
            Self::InBucket(_, upload) => upload.length(),
        }
    }

    /// If the body breaks off, what arrived is kept, and the client can ask where to go on from.
    pub async fn append(
        self,
        chunk: Chunk<impl Stream<Item = io::Result<Bytes>>>,
    ) -> Result<Self, PushError> {
        let before = self.length();
        if chunk.range.as_ref().is_some_and(|range| range.start != before) {
            return Err(PushError::OutOfOrder { length: before });
        }
        let upload = match self {
            Self::OnDisk(upload) => upload,
            Self::InBucket(bucket, upload) => {
                let upload = shared::append(&bucket, upload, chunk).await?;
                return Ok(Self::InBucket(bucket, upload));
            }
        };
        match pump(chunk.bytes, upload).await {
            (mut upload, Ok(())) if chunk.range.is_some_and(|range| range.end != upload.length()) => {
                blocking(move || upload.rewind(before)).await?;
                Err(PushError::WrongLength)
            }
            (upload, Ok(())) => Ok(Self::OnDisk(upload)),
            (_, Err(PumpError::Source(error))) => Err(PushError::Body(error)),
            // On a full disk, its space is better given back.
            (upload, Err(PumpError::Sink(error))) => {
                blocking(move || upload.cancel()).await;
                Err(error.into())
            }
        }
    }

    pub async fn finish(self, repository: &Repository, digest: &Digest) -> Result<(), PushError> {
        match self {
            Self::InBucket(bucket, upload) => shared::finish(&bucket, upload, repository, digest).await,
            Self::OnDisk(upload) => {
                let (repository, digest) = (repository.clone(), digest.clone());
                Ok(blocking(move || upload.finish(&repository, &digest)).await?)
            }
        }
    }

    pub async fn cancel(self) -> Result<(), PushError> {
        match self {
            Self::InBucket(bucket, upload) => bucket.end_upload(&upload).await?,
            Self::OnDisk(upload) => blocking(move || upload.cancel()).await,
        }
        Ok(())
    }
}

impl Pusher {
    pub async fn start_upload(
        &self,
        repository: &Repository,
        algorithm: Algorithm,
    ) -> Result<Upload, PushError> {
        Ok(match self.puller.bucket() {
            Some(bucket) => {
                Upload::InBucket(bucket.clone(), bucket.start_upload(repository, algorithm).await?)
            }
            None => Upload::OnDisk(self.start_on_disk(repository, algorithm).await?),
        })
    }

    async fn start_on_disk(
        &self,
        repository: &Repository,
        algorithm: Algorithm,
    ) -> Result<store::Upload, PushError> {
        let repository = repository.clone();
        Ok(self.store.run(move |store| store.start_upload(&repository, algorithm)).await?)
    }

    pub async fn upload(&self, repository: &Repository, id: Option<Uuid>) -> Result<Upload, PushError> {
        let id = id.ok_or(PushError::UnknownUpload)?;
        let upload = match self.puller.bucket() {
            Some(bucket) => {
                bucket.upload(repository, id).await?.map(|it| Upload::InBucket(bucket.clone(), it))
            }
            None => self.store.upload(repository, id).await.map(Upload::OnDisk),
        };
        upload.ok_or(PushError::UnknownUpload)
    }

    /// Refuses a body whose stated `length` cannot fit, before any of the cache is evicted for it.
    pub async fn expect(&self, length: Option<u64>) -> Result<(), PushError> {
        match length {
            Some(length @ 1..) => {
                Ok(self.store.run(move |store| store.check_room_outside_cap(length)).await?)
            }
            _ => Ok(()),
        }
    }

    /// An upload that nobody can resume, so nothing is left of it if it fails.
    pub async fn put_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        bytes: impl Stream<Item = io::Result<Bytes>>,
    ) -> Result<(), PushError> {
        if let Some(bucket) = self.puller.bucket() {
            return shared::put_blob(bucket, repository, digest, bytes).await;
        }
        let mut upload = self.start_on_disk(repository, digest.algorithm()).await?;
        upload.ends_when_dropped = true;
        match pump(bytes, upload).await {
            (upload, Ok(())) => Upload::OnDisk(upload).finish(repository, digest).await,
            (upload, Err(error)) => {
                blocking(move || upload.cancel()).await;
                Err(match error {
                    PumpError::Source(error) => PushError::Body(error),
                    PumpError::Sink(error) => error.into(),
                })
            }
        }
    }
}
