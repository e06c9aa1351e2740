//! What to do for a write. A push is acknowledged only when everything it names is on stable storage.

mod adopt;
mod shared;
mod sizes;
mod uploads;

use std::io;
use std::sync::Arc;

use bytes::Bytes;

pub use self::uploads::{Chunk, Upload};
use crate::bucket::BucketError;
use crate::oci::{Algorithm, Digest, Host, Invalid, Manifest, ManifestError, Reference, Repository};
use crate::pull::{Call, Puller};
use crate::resolve::{Remote, Target};
use crate::store::{PutError, Store, UploadError, cache_cost};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    Allowed,
    NoDeletes,
    ReadOnly,
    /// `--offline` without `--allow-push`.
    Offline,
}

#[derive(Debug, thiserror::Error)]
pub enum PushError {
    #[error("{0}")]
    NotAllowed(&'static str),
    #[error(
        "{0} is another registry, which pullgate only mirrors; push to it directly, or start pullgate with --alias {0}"
    )]
    OtherRegistry(Host),
    #[error(transparent)]
    Name(#[from] Invalid),
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error("the manifest names {0}, which the repository does not have; push that first")]
    Missing(Digest),
    #[error("{0} is not in a repository that was pushed here")]
    UnknownManifest(Reference),
    #[error("{0} is not in a repository that was pushed here")]
    UnknownBlob(Digest),
    #[error("no such upload in this repository; it may have ended or expired")]
    UnknownUpload,
    #[error("the chunk is out of order: the upload has {length} bytes")]
    OutOfOrder { length: u64 },
    #[error("the body's length is not that of its Content-Range")]
    WrongLength,
    #[error("the body did not arrive whole: {0}")]
    Body(io::Error),
    #[error(transparent)]
    Upload(#[from] UploadError),
    #[error(transparent)]
    Bucket(BucketError),
}

impl From<BucketError> for PushError {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::Missing(digest) => Self::Missing(digest),
            BucketError::Disk(error) => error.into(),
            error => Self::Bucket(error),
        }
    }
}

impl From<io::Error> for PushError {
    fn from(error: io::Error) -> Self {
        Self::Upload(error.into())
    }
}

pub struct Pusher {
    store: Arc<Store>,
    puller: Arc<Puller>,
    writes: Writes,
}

impl Pusher {
    pub fn new(store: Arc<Store>, puller: Arc<Puller>, writes: Writes) -> Self {
        Self { store, puller, writes }
    }

    /// The repository that a write goes to, if it is allowed.
    pub async fn repository(&self, call: &mut Call) -> Result<Repository, PushError> {
        match self.writes {
            Writes::ReadOnly => {
                return Err(PushError::NotAllowed(
                    "this pullgate is read-only (--read-only); push to the registry behind it",
                ));
            }
            Writes::Offline => {
                return Err(PushError::NotAllowed(
                    "this pullgate is offline, and takes pushes only with a login (--htpasswd) or --allow-push",
                ));
            }
            Writes::Allowed | Writes::NoDeletes => {}
        }
        // The other registry may be one of our names that has not been found out yet.
        if let Target::Remote(Remote { name, local: None, .. }) = self.puller.resolve(call)? {
            self.puller.look_for_loop(&name, &call.via).await;
        }
        let repository = match self.puller.resolve(call)? {
            Target::Local(local) => call.asked.own_repository(&local).cloned().unwrap_or(local),
            Target::Remote(Remote { local: Some(repository), .. }) => repository,
            Target::Remote(remote) => return Err(PushError::OtherRegistry(remote.name.registry)),
        };
        call.trace.target = Some(Target::Local(repository.clone()));
        Ok(repository)
    }

    pub async fn put_manifest(
        &self,
        call: &mut Call,
        repository: &Repository,
        reference: &Reference,
        bytes: Bytes,
        content_type: Option<&str>,
    ) -> Result<Arc<Manifest>, PushError> {
        let (algorithm, tag) = match reference {
            Reference::Digest(claimed) => (claimed.algorithm(), None),
            Reference::Tag(tag) => (Algorithm::Sha256, Some(tag.clone())),
        };
        let found = Digest::of(algorithm, &bytes);
        if let Reference::Digest(claimed) = reference
            && *claimed != found
        {
            return Err(UploadError::WrongDigest { found, claimed: claimed.clone() }.into());
        }
        let manifest = Arc::new(Manifest::parse(bytes, found, content_type)?);
        let upstream = self.puller.remote_behind(&call.asked);
        let is_first = !self.puller.is_pushed(repository);

        let children = self.adopt_parts(call, upstream.as_ref(), repository, &manifest).await?;
        // The first manifest hides the upstream's repository, so whatever can refuse the push comes before it.
        self.check_sizes(repository, &manifest, &children).await?;
        if !children.is_empty() && self.puller.bucket().is_none() {
            let costs = children.iter().chain([&manifest]).map(|it| cache_cost(it.bytes.len() as u64));
            self.expect(Some(costs.sum())).await?;
        }
        for child in &children {
            self.store_manifest(repository, child, None).await?;
        }
        self.store_manifest(repository, &manifest, tag).await?;
        if let Some(bucket) = self.puller.bucket() {
            bucket.settle().await;
        }

        if let Some(Remote { name, .. }) = upstream.filter(|_| is_first) {
            let hidden = name.clone();
            if self.store.run(move |store| store.has_held_tags(&hidden)).await {
                let message = "a pushed repository now hides the upstream's tags from clients that send no ns; \
                               push under another name, and reserve it with --local";
                tracing::warn!(%repository, upstream = %name, "{message}");
            }
        }
        Ok(manifest)
    }

    async fn store_manifest(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
        tag: Option<crate::oci::Tag>,
    ) -> Result<(), PushError> {
        if let Some(bucket) = self.puller.bucket() {
            return Ok(bucket.put_manifest(repository, manifest, tag.as_ref()).await?);
        }
        let (repository, manifest) = (repository.clone(), manifest.clone());
        self.store.run(move |store| store.put_manifest(&repository, &manifest, tag.as_ref())).await.map_err(
            |error| match error {
                PutError::Missing(digest) => PushError::Missing(digest),
                PutError::Disk(error) => error.into(),
            },
        )
    }

    pub async fn delete_manifest(&self, call: &mut Call, reference: &Reference) -> Result<(), PushError> {
        let (repository, key) = (self.deleting_from(call).await?, reference.clone());
        let existed = match self.puller.bucket() {
            Some(bucket) => bucket.delete_manifest(&repository, reference).await?,
            None => self.store.run(move |store| store.delete_manifest(&repository, &key)).await?,
        };
        existed.then_some(()).ok_or_else(|| PushError::UnknownManifest(reference.clone()))
    }

    pub async fn delete_blob(&self, call: &mut Call, digest: &Digest) -> Result<(), PushError> {
        let (repository, key) = (self.deleting_from(call).await?, digest.clone());
        let existed = match self.puller.bucket() {
            Some(bucket) => bucket.delete_blob(&repository, digest).await?,
            None => self.store.run(move |store| store.delete_blob(&repository, &key)).await?,
        };
        existed.then_some(()).ok_or_else(|| PushError::UnknownBlob(digest.clone()))
    }

    async fn deleting_from(&self, call: &mut Call) -> Result<Repository, PushError> {
        if self.writes == Writes::NoDeletes {
            return Err(PushError::NotAllowed("deletes are switched off (REGISTRY_STORAGE_DELETE_ENABLED)"));
        }
        self.repository(call).await
    }
}
