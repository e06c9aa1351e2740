//! Blob uploads that any replica can go on with. Each request's body becomes one object, a piece, and
//! a small object lists the pieces. An upload of one piece, as Docker makes, is never copied.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use uuid::Uuid;

use super::client::Client;
use super::client::{Version, seal};
use super::journal::Journal;
use super::layout::{self, ObjectId};
use super::objects::{add_objects, own_provenance};
use super::repositories::Repositories;
use super::repositories::outlasted_grace;
use super::state::{Change, Object, State};
use super::transfer::Extent;
use super::{BucketError, Result, now};
use crate::oci::{Algorithm, Digest, Repository};
use crate::storage::disk::StagedBlob;
use crate::storage::disk::Store;
use crate::util::task::{PumpError, Sink, blocking, pump};

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    id: ObjectId,
    pub size: u64,
    /// As the replica that took it in hashed it.
    pub digest: Digest,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Session {
    repository: Repository,
    /// Whether the client has said that the digest will be SHA-512.
    sha512: bool,
    pieces: Vec<Piece>,
}

/// An upload as it stood when it was read.
pub struct UploadSession {
    pub id: Uuid,
    session: Session,
    version: Option<Version>,
}

impl Session {
    pub(super) fn oldest_piece(&self) -> Option<u64> {
        self.pieces.iter().map(|piece| piece.id.born).min()
    }
}

impl UploadSession {
    pub fn length(&self) -> u64 {
        self.session.pieces.iter().map(|piece| piece.size).sum()
    }

    /// The bucket is not told: no later request needs the piece, and some servers limit writes to a key.
    pub fn add_last(&mut self, piece: Piece) {
        self.session.pieces.push(piece);
    }

    pub fn algorithm(&self) -> Algorithm {
        if self.session.sha512 { Algorithm::Sha512 } else { Algorithm::Sha256 }
    }
}

/// Lets the transfer follow the file.
struct Followed(StagedBlob, watch::Sender<Extent>);

impl Sink for Followed {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        self.0.write(chunks).map(|()| self.1.send_modify(|extent| extent.length = self.0.length))
    }
}

pub struct Uploads {
    pub(super) client: Arc<Client>,
    pub(super) journal: Arc<Journal>,
    pub(super) repositories: Arc<Repositories>,
    pub(super) store: Arc<Store>,
}

impl Uploads {
    pub async fn start(&self, repository: &Repository, algorithm: Algorithm) -> Result<UploadSession> {
        let sha512 = algorithm == Algorithm::Sha512;
        let session = Session { repository: repository.clone(), sha512, pieces: Vec::new() };
        let id = Uuid::new_v4();
        self.client.write(&layout::upload(id), seal(&session)?).await?;
        Ok(UploadSession { id, session, version: None })
    }

    pub async fn get(&self, repository: &Repository, id: Uuid) -> Result<Option<UploadSession>> {
        let found = self.client.read_sealed::<Session>(&layout::upload(id)).await?;
        let upload =
            found.and_then(|(session, it)| Some(UploadSession { id, session: session?, version: Some(it) }));
        Ok(upload.filter(|upload| upload.session.repository == *repository))
    }

    /// Adds a piece. False if another request has changed the upload, which is then left as that made it.
    pub async fn extend(&self, upload: &mut UploadSession, piece: Piece) -> Result<bool> {
        upload.session.pieces.push(piece.clone());
        let key = layout::upload(upload.id);
        upload.version = self.client.replace(&key, upload.version.as_ref(), seal(&upload.session)?).await?;
        if upload.version.is_some() {
            return Ok(true);
        }
        let Some(current) = self.get(&upload.session.repository, upload.id).await? else {
            return Ok(false);
        };
        *upload = current;
        Ok(upload.session.pieces.last() == Some(&piece))
    }

    /// Its pieces are left to collection, since another request may be committing one.
    pub async fn end(&self, upload: &UploadSession) -> Result<()> {
        self.client.delete(vec![layout::upload(upload.id)]).await
    }

    /// Puts `bytes` in the bucket as they arrive, and in this disk's cache. If they break off, the piece
    /// has what came before, and the error comes with it. There is no piece of no bytes.
    pub async fn receive<E>(
        &self,
        bytes: impl Stream<Item = Result<Bytes, E>>,
        algorithm: Algorithm,
    ) -> Result<(Option<Piece>, Result<(), E>)> {
        let mut bytes =
            std::pin::pin!(bytes.filter(|it| std::future::ready(!it.as_ref().is_ok_and(Bytes::is_empty))));
        let first = match bytes.next().await.transpose() {
            Ok(Some(first)) => first,
            end => return Ok((None, end.map(drop))),
        };
        let staged = self.store.run(move |store| StagedBlob::new(&store.blobs, algorithm)).await?;
        let (id, file) = (self.journal.new_object(), staged.file.clone());
        let (extent, followed) = watch::channel(Extent::default());
        let take_in = async {
            let (Followed(staged, extent), ended) =
                pump(stream::iter([Ok(first)]).chain(bytes), Followed(staged, extent)).await;
            let ended = match ended {
                Err(PumpError::Sink(error)) => return Err(error.into()),
                Err(PumpError::Source(error)) => Err(error),
                Ok(()) => Ok(()),
            };
            extent.send_modify(|extent| extent.is_whole = true);
            Ok((staged, ended))
        };
        let key = id.key();
        let ((staged, ended), ()) =
            tokio::try_join!(take_in, self.client.send_growing(&key, file, followed))?;
        let piece = Piece { id, size: staged.length, digest: staged.digest() };
        if ended.is_ok() {
            let _ = blocking(move || staged.cache(&own_provenance(None))).await;
        }
        Ok((Some(piece), ended))
    }

    /// The upload's bytes as one piece, hashed by `algorithm`. `None` if a piece is lost or damaged.
    pub async fn join_pieces(&self, upload: &UploadSession, algorithm: Algorithm) -> Result<Option<Piece>> {
        match &upload.session.pieces[..] {
            [] => self.empty_piece(algorithm).await.map(Some),
            [only] if only.digest.algorithm() == algorithm => Ok(Some(only.clone())),
            pieces => {
                let open = |piece: Piece| async move {
                    let reading = self.client.open(&piece.id.key(), 0).await?;
                    reading.map(|it| it.chunks).ok_or(BucketError::Missing(piece.digest))
                };
                match self
                    .receive(stream::iter(pieces.to_vec()).then(open).try_flatten().boxed(), algorithm)
                    .await?
                {
                    (_, Err(BucketError::Missing(_))) => Ok(None),
                    (piece, ended) => ended.map(|()| piece),
                }
            }
        }
    }

    pub async fn empty_piece(&self, algorithm: Algorithm) -> Result<Piece> {
        let id = self.journal.new_object();
        self.client.write(&id.key(), Bytes::new()).await?;
        Ok(Piece { id, size: 0, digest: Digest::of(algorithm, b"") })
    }

    /// Makes a piece a blob of the repository. It replaces any other copy, which may have rotted unseen.
    pub async fn put_blob(&self, repository: &Repository, piece: Piece) -> Result<()> {
        let Piece { id, size, digest } = piece;
        let uploaded = HashMap::from([(digest.clone(), Object { id, size, damaged: false })]);
        let link = Change::Blob(repository.clone(), digest.clone(), Some(now()));
        let put = move |state: &State| {
            Ok([add_objects(state, uploaded.keys(), &uploaded)?, vec![link.clone()]].concat())
        };
        match self.journal.commit(put).await {
            Err(BucketError::Missing(_)) => self
                .repositories
                .link_blob(repository, &digest)
                .await?
                .then_some(())
                .ok_or_else(outlasted_grace),
            result => result.map(drop),
        }
    }
}
