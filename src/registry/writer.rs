//! What to do for a write. A push is acknowledged only when everything it names is on stable storage.

mod adopt;
mod sizes;
mod uploads;

use std::sync::Arc;

use bytes::Bytes;

use super::admission::refuse;
use super::rights;
use crate::hosted::{HostedStore, WriteError};
use crate::oci::{
    Algorithm, Digest, Host, Invalid, Manifest, ManifestError, Reference, RemoteName, Repository,
};
use crate::policy::{Action, NotPermitted, Violation};
use crate::proxy::RequestContext;
use crate::registry::Reader;
use crate::routing::{Permit, Remote, Target};
use crate::storage::disk::{Store, UploadError};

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
    #[error("{0} is not in a repository that was pushed here")]
    UnknownManifest(Reference),
    #[error("{0} is not in a repository that was pushed here")]
    UnknownBlob(Digest),
    #[error(transparent)]
    NotPermitted(#[from] NotPermitted),
    #[error(transparent)]
    Policy(#[from] Box<Violation>),
    #[error(transparent)]
    Write(#[from] WriteError),
}

pub struct Writer {
    store: Arc<Store>,
    hosted: Arc<dyn HostedStore>,
    reader: Arc<Reader>,
    writes: Writes,
}

impl Writer {
    pub fn new(store: Arc<Store>, reader: Arc<Reader>, writes: Writes) -> Self {
        Self { store, hosted: reader.hosted.clone(), reader, writes }
    }

    /// The repository that a push goes to, if it is allowed.
    pub async fn repository(&self, request: &mut RequestContext) -> Result<Repository, PushError> {
        self.repository_for(Action::Push, request).await
    }

    async fn repository_for(
        &self,
        action: Action,
        request: &mut RequestContext,
    ) -> Result<Repository, PushError> {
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
        if let Target::Remote(Remote { name, local: None, .. }) = self.reader.router.resolve(request)? {
            self.reader.router.look_for_loop(&name, &request.requester).await;
        }
        let repository = match self.reader.router.resolve(request)? {
            Target::Local(local) => request.requested.own_repository(&local).cloned().unwrap_or(local),
            Target::Remote(Remote { local: Some(repository), .. }) => repository,
            Target::Remote(remote) => return Err(PushError::OtherRegistry(remote.name.registry)),
        };
        request.trace.target = Some(Target::Local(repository.clone()));
        rights::require(request.rights.as_ref(), action, &repository)?;
        request.trace.keep(self.reader.transfers.open_push(&repository));
        Ok(repository)
    }

    pub async fn put_manifest(
        &self,
        request: &mut RequestContext,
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
            return Err(WriteError::from(UploadError::WrongDigest { found, claimed: claimed.clone() }).into());
        }
        let manifest = Arc::new(Manifest::parse(bytes, found, content_type)?);
        let denial = self.reader.admission.policy.get().denial_of_manifest(&manifest);
        if let Some(denial) = denial {
            return Err(refuse(format_args!("{repository}@{}", manifest.digest), denial).into());
        }
        let upstream = self.upstream_behind(request);
        let is_first = !self.hosted.has_repository(repository);

        let children = self.adopt_parts(request, upstream.as_ref(), repository, &manifest).await?;
        // The first manifest hides the upstream's repository, so whatever can refuse the push comes before it.
        self.check_sizes(repository, &manifest, &children).await?;
        self.hosted.put_manifest(repository, &children, &manifest, tag.as_ref()).await?;
        request.trace.digest = Some(manifest.digest.clone());
        self.reader.transfers.note_pushed(repository, &manifest);

        if is_first {
            self.warn_of_hidden_tags(request, repository).await;
        }
        Ok(manifest)
    }

    async fn warn_of_hidden_tags(&self, request: &RequestContext, repository: &Repository) {
        let Some(name) = self.reader.router.name_behind(&request.requested) else { return };
        let (imported, hidden) = (self.store.pins.tags(&name).len(), name.clone());
        if imported > 0 {
            let message = "a pushed repository now hides imported or pinned tags from clients that send no ns; \
                           to have both, import their archive again with --pushed";
            tracing::warn!(%repository, upstream = %name, tags = imported, "{message}");
        } else if self.store.run(move |store| store.tags.has_any(&hidden)).await {
            let message = "a pushed repository now hides the upstream's tags from clients that send no ns; \
                           push under another name, and reserve it with --local";
            tracing::warn!(%repository, upstream = %name, "{message}");
        }
    }

    pub async fn delete_manifest(
        &self,
        request: &mut RequestContext,
        reference: &Reference,
    ) -> Result<(), PushError> {
        let repository = self.deleting_from(request).await?;
        // A damaged manifest can still be deleted.
        let named = self.hosted.manifest(&repository, reference).await.ok().flatten();
        let existed = self.hosted.delete_manifest(&repository, reference).await?;
        request.trace.digest = named.map(|manifest| manifest.digest.clone());
        existed.then_some(()).ok_or_else(|| PushError::UnknownManifest(reference.clone()))
    }

    pub async fn delete_blob(&self, request: &mut RequestContext, digest: &Digest) -> Result<(), PushError> {
        let existed = self.hosted.delete_blob(&self.deleting_from(request).await?, digest).await?;
        existed.then_some(()).ok_or_else(|| PushError::UnknownBlob(digest.clone()))
    }

    async fn deleting_from(&self, request: &mut RequestContext) -> Result<Repository, PushError> {
        if self.writes == Writes::NoDeletes {
            return Err(PushError::NotAllowed("deletes are switched off (REGISTRY_STORAGE_DELETE_ENABLED)"));
        }
        self.repository_for(Action::Delete, request).await
    }

    /// The upstream repository that the name means too, if the user may pull it.
    fn upstream_behind(&self, request: &RequestContext) -> Option<(Remote, Permit)> {
        let may_pull = |name: &RemoteName| {
            request.rights.as_ref().is_none_or(|rights| rights.require_upstream(name).is_ok())
        };
        self.reader.router.remote_behind(&request.requested).filter(|(remote, _)| may_pull(&remote.name))
    }
}
