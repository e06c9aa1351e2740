//! Blob uploads to the data directory.

use std::sync::Arc;

use async_trait::async_trait;
use uuid::Uuid;

use crate::hosted::{ByteStream, Chunk, Upload, WriteError};
use crate::oci::{Algorithm, Digest, Repository};
use crate::storage::disk::{self, Store};
use crate::util::task::{PumpError, blocking, pump};

pub struct DiskUpload(pub disk::Upload);

impl DiskUpload {
    pub async fn start(
        store: &Arc<Store>,
        repository: &Repository,
        algorithm: Algorithm,
    ) -> Result<Self, WriteError> {
        let repository = repository.clone();
        Ok(Self(store.run(move |store| store.uploads.start(&repository, algorithm)).await?))
    }

    /// Takes all of the blob at once, or nothing.
    pub async fn whole(
        mut self,
        repository: &Repository,
        digest: &Digest,
        bytes: ByteStream<'_>,
    ) -> Result<(), WriteError> {
        self.0.ends_when_dropped = true;
        match pump(bytes, self.0).await {
            (upload, Ok(())) => Box::new(Self(upload)).finish(repository, digest).await,
            (upload, Err(error)) => {
                blocking(move || upload.cancel()).await;
                Err(match error {
                    PumpError::Source(error) => WriteError::Body(error),
                    PumpError::Sink(error) => error.into(),
                })
            }
        }
    }
}

#[async_trait]
impl Upload for DiskUpload {
    fn id(&self) -> Uuid {
        self.0.id
    }

    fn length(&self) -> u64 {
        self.0.length()
    }

    async fn append(self: Box<Self>, chunk: Chunk<'_>) -> Result<Box<dyn Upload>, WriteError> {
        let before = self.length();
        match pump(chunk.bytes, self.0).await {
            (mut upload, Ok(())) if chunk.range.is_some_and(|range| range.end != upload.length()) => {
                blocking(move || upload.rewind(before)).await?;
                Err(WriteError::WrongLength)
            }
            (upload, Ok(())) => Ok(Box::new(Self(upload))),
            (_, Err(PumpError::Source(error))) => Err(WriteError::Body(error)),
            // On a full disk, its space is better given back.
            (upload, Err(PumpError::Sink(error))) => {
                blocking(move || upload.cancel()).await;
                Err(error.into())
            }
        }
    }

    async fn finish(self: Box<Self>, repository: &Repository, digest: &Digest) -> Result<(), WriteError> {
        let (repository, digest) = (repository.clone(), digest.clone());
        Ok(blocking(move || self.0.finish(&repository, &digest)).await?)
    }

    async fn cancel(self: Box<Self>) -> Result<(), WriteError> {
        blocking(move || self.0.cancel()).await;
        Ok(())
    }
}
