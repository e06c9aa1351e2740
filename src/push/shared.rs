//! Blob uploads to a bucket.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;

use super::{Chunk, PushError};
use crate::bucket::{Bucket, Upload};
use crate::oci::{Digest, Repository};
use crate::store::UploadError;

pub async fn append(
    bucket: &Bucket,
    mut upload: Upload,
    chunk: Chunk<impl Stream<Item = io::Result<Bytes>>>,
) -> Result<Upload, PushError> {
    let (piece, ended) = bucket.receive(chunk.bytes, upload.algorithm()).await?;
    let end = upload.length() + piece.as_ref().map_or(0, |piece| piece.size);
    if ended.is_ok() && chunk.range.is_some_and(|range| range.end != end) {
        return Err(PushError::WrongLength);
    }
    if let Some(piece) = piece {
        if chunk.is_last && ended.is_ok() {
            upload.add_last(piece);
        } else if !bucket.extend_upload(&mut upload, piece).await? {
            return Err(PushError::OutOfOrder { length: upload.length() });
        }
    }
    ended.map(|()| upload).map_err(PushError::Body)
}

/// An upload that fails for the bucket's sake stays, so that the client can close it again.
pub async fn finish(
    bucket: &Arc<Bucket>,
    upload: Upload,
    repository: &Repository,
    claimed: &Digest,
) -> Result<(), PushError> {
    let result = match bucket.join_pieces(&upload, claimed.algorithm()).await? {
        Some(whole) if whole.digest == *claimed => Ok(bucket.put_blob(repository, whole).await?),
        Some(whole) => Err(UploadError::WrongDigest { found: whole.digest, claimed: claimed.clone() }.into()),
        None => Err(PushError::UnknownUpload),
    };
    let _ = bucket.end_upload(&upload).await;
    result
}

pub async fn put_blob(
    bucket: &Arc<Bucket>,
    repository: &Repository,
    claimed: &Digest,
    bytes: impl Stream<Item = io::Result<Bytes>>,
) -> Result<(), PushError> {
    let (piece, ended) = bucket.receive(bytes, claimed.algorithm()).await?;
    ended.map_err(PushError::Body)?;
    let whole = match piece {
        Some(piece) => piece,
        None => bucket.empty_piece(claimed.algorithm()).await?,
    };
    if whole.digest != *claimed {
        return Err(UploadError::WrongDigest { found: whole.digest, claimed: claimed.clone() }.into());
    }
    Ok(bucket.put_blob(repository, whole).await?)
}
