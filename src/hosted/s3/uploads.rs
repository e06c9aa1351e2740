//! Blob uploads to a bucket. Any replica can go on with one.

use std::sync::Arc;

use async_trait::async_trait;
use uuid::Uuid;

use crate::hosted::{ByteStream, Chunk, Upload, WriteError};
use crate::oci::{Digest, Repository};
use crate::storage::disk::UploadError;
use crate::storage::s3::{Bucket, Piece, UploadSession};

pub struct S3Upload {
    pub bucket: Arc<Bucket>,
    pub upload: UploadSession,
}

#[async_trait]
impl Upload for S3Upload {
    fn id(&self) -> Uuid {
        self.upload.id
    }

    fn length(&self) -> u64 {
        self.upload.length()
    }

    async fn append(mut self: Box<Self>, chunk: Chunk<'_>) -> Result<Box<dyn Upload>, WriteError> {
        let (piece, ended) = self.bucket.uploads.receive(chunk.bytes, self.upload.algorithm()).await?;
        let end = self.length() + piece.as_ref().map_or(0, |piece| piece.size);
        if ended.is_ok() && chunk.range.is_some_and(|range| range.end != end) {
            return Err(WriteError::WrongLength);
        }
        if let Some(piece) = piece {
            if chunk.is_last && ended.is_ok() {
                self.upload.add_last(piece);
            } else if !self.bucket.uploads.extend(&mut self.upload, piece).await? {
                return Err(WriteError::OutOfOrder { length: self.length() });
            }
        }
        ended.map_err(WriteError::Body)?;
        Ok(self)
    }

    /// An upload that fails because of the bucket stays, so that the client can close it again.
    async fn finish(self: Box<Self>, repository: &Repository, digest: &Digest) -> Result<(), WriteError> {
        let result = match self.bucket.uploads.join_pieces(&self.upload, digest.algorithm()).await? {
            Some(whole) => match verified(whole, digest) {
                Ok(whole) => Ok(self.bucket.uploads.put_blob(repository, whole).await?),
                Err(error) => Err(error.into()),
            },
            None => Err(WriteError::UnknownUpload),
        };
        let _ = self.bucket.uploads.end(&self.upload).await;
        result
    }

    async fn cancel(self: Box<Self>) -> Result<(), WriteError> {
        Ok(self.bucket.uploads.end(&self.upload).await?)
    }
}

pub async fn whole(
    bucket: &Arc<Bucket>,
    repository: &Repository,
    digest: &Digest,
    bytes: ByteStream<'_>,
) -> Result<(), WriteError> {
    let (piece, ended) = bucket.uploads.receive(bytes, digest.algorithm()).await?;
    ended.map_err(WriteError::Body)?;
    let whole = match piece {
        Some(piece) => piece,
        None => bucket.uploads.empty_piece(digest.algorithm()).await?,
    };
    Ok(bucket.uploads.put_blob(repository, verified(whole, digest)?).await?)
}

fn verified(whole: Piece, claimed: &Digest) -> Result<Piece, UploadError> {
    match whole.digest == *claimed {
        true => Ok(whole),
        false => Err(UploadError::WrongDigest { found: whole.digest, claimed: claimed.clone() }),
    }
}
