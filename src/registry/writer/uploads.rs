//! Blob uploads: whole, in chunks, or as one stream.

use uuid::Uuid;

use super::{PushError, Writer};
use crate::hosted::{ByteStream, Chunk, Upload, WriteError};
use crate::oci::{Algorithm, Digest, Repository};

impl Writer {
    pub async fn start_upload(
        &self,
        repository: &Repository,
        algorithm: Algorithm,
    ) -> Result<Uuid, PushError> {
        Ok(self.hosted.start_upload(repository, algorithm).await?)
    }

    pub async fn upload(
        &self,
        repository: &Repository,
        id: Option<Uuid>,
    ) -> Result<Box<dyn Upload>, PushError> {
        let id = id.ok_or(WriteError::UnknownUpload)?;
        Ok(self.hosted.upload(repository, id).await?.ok_or(WriteError::UnknownUpload)?)
    }

    /// `length` is what the request states.
    pub async fn append(
        &self,
        upload: Box<dyn Upload>,
        chunk: Chunk<'_>,
        length: Option<u64>,
    ) -> Result<Box<dyn Upload>, PushError> {
        if let Err(error) = self.check_room(length).await {
            // On a full disk, its space is better given back.
            upload.cancel().await?;
            return Err(error.into());
        }
        if chunk.range.as_ref().is_some_and(|range| range.start != upload.length()) {
            return Err(WriteError::OutOfOrder { length: upload.length() }.into());
        }
        Ok(upload.append(chunk).await?)
    }

    pub async fn put_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        bytes: ByteStream<'_>,
        length: Option<u64>,
    ) -> Result<(), PushError> {
        self.check_room(length).await?;
        Ok(self.hosted.put_blob(repository, digest, bytes).await?)
    }

    /// Refuses a body whose stated `length` cannot fit, before any of the cache is evicted for it.
    async fn check_room(&self, length: Option<u64>) -> Result<(), WriteError> {
        match length {
            Some(length @ 1..) => {
                Ok(self.store.run(move |store| store.space.check_room_outside_cap(length)).await?)
            }
            _ => Ok(()),
        }
    }
}
