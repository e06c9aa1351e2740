//! Takes into a pushed repository what the client did not upload: what it mounts, and what it
//! skipped because a HEAD found it upstream.

use std::collections::HashSet;
use std::sync::Arc;

use super::{PushError, Writer};
use crate::hosted::{Lookup, WriteError};
use crate::oci::{Digest, Manifest, ManifestError, Name, Part, Reference, Repository};
use crate::policy::Action;
use crate::proxy::{Intent, RequestContext};
use crate::routing::{Permit, Remote, RequestedName, Target};
use crate::storage::disk::Store;

/// Real indexes nest once or twice.
const MAX_INDEX_DEPTH: usize = 8;
/// They are held in memory until all are found.
const MAX_CHILDREN: usize = 256;
/// More than an image has layers. Each may cost a request upstream.
const MAX_MISSING: usize = 256;

impl Writer {
    /// Links a blob that is stored for the repository `from`. False means that it must be uploaded.
    pub async fn mount(
        &self,
        request: &RequestContext,
        repository: &Repository,
        digest: &Digest,
        from: Name,
    ) -> Result<bool, PushError> {
        let requested = RequestedName { name: from, ..request.requested.clone() };
        let mut source = RequestContext { requested, ..request.aside() };
        let local = match self.reader.router.resolve(&mut source) {
            Ok(Target::Local(repository)) => Some(repository),
            Ok(Target::Remote(remote)) => remote.local,
            Err(_) => None,
        };
        let upstream = self.upstream_behind(&source);
        if self.is_denied(request, upstream.as_ref(), repository, digest).await {
            return Ok(false);
        }
        let local = local.filter(|source| may_pull(request, source));
        self.adopt_stored_blob(repository, digest, local, upstream.map(|(_, permit)| permit)).await
    }

    async fn is_denied(
        &self,
        request: &RequestContext,
        upstream: Option<&(Remote, Permit)>,
        repository: &Repository,
        digest: &Digest,
    ) -> bool {
        let source =
            upstream.map_or(Target::Local(repository.clone()), |(remote, _)| Target::Remote(remote.clone()));
        self.reader.require_undenied_blob(request, &source, digest).await.is_err()
    }

    async fn adopt_stored_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        local: Option<Repository>,
        upstream: Option<Permit>,
    ) -> Result<bool, PushError> {
        self.hosted.refresh().await.map_err(WriteError::from)?;
        let (key, is_remote) = (digest.clone(), self.hosted.remote_size(digest).is_some());
        let is_stored = move |store: &Arc<Store>| {
            upstream.is_some_and(|name| {
                store.blobs.contains(&name, &key)
                    || (is_remote && store.pins.image_with(&name, &key).is_some())
            })
        };
        let mut is_readable = self.store.run(is_stored).await;
        if let Some(source) = local.filter(|_| !is_readable) {
            is_readable =
                matches!(self.hosted.blob(&source, digest, false, Lookup::Required).await, Ok(Some(_)));
        }
        Ok(is_readable && self.hosted.link_blob(repository, digest).await?)
    }

    /// Gets the repository the blobs that `manifest` needs, and returns the child manifests that it
    /// lacks, each after its own children. Any manifest makes the repository local, so none is stored here.
    pub(super) async fn adopt_parts(
        &self,
        request: &mut RequestContext,
        upstream: Option<&(Remote, Permit)>,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<Vec<Arc<Manifest>>, PushError> {
        let stand_in = match self.reader.router.resolve(request)? {
            Target::Local(local) if local != *repository => Some(local),
            _ => self.reader.router.fallback_for(&request.requested, repository),
        };
        let stand_in = stand_in.filter(|source| may_pull(request, source));
        request.trace.target = Some(Target::Local(repository.clone()));
        if upstream.is_none() && stand_in.is_none() {
            return Ok(Vec::new());
        }
        let mut adoption = Adoption {
            writer: self,
            request,
            upstream,
            stand_in,
            repository,
            children: Vec::new(),
            missing: HashSet::new(),
            is_upstream_down: false,
        };
        adoption.gather(manifest, 0).await?;
        Ok(adoption.children)
    }
}

fn may_pull(request: &RequestContext, repository: &Repository) -> bool {
    request.rights.as_ref().is_none_or(|rights| rights.require_pushed(Action::Pull, repository).is_ok())
}

/// One manifest's search for its parts.
///
/// A client skips whatever a HEAD finds, so a retry succeeds only if what cannot be had is withdrawn
/// from HEADs. Pulls send HEADs too, so nothing else is.
struct Adoption<'a> {
    writer: &'a Writer,
    request: &'a mut RequestContext,
    upstream: Option<&'a (Remote, Permit)>,
    /// The pushed repository that has answered this name's HEADs, as `app` does for `localhost/app`.
    stand_in: Option<Repository>,
    repository: &'a Repository,
    children: Vec<Arc<Manifest>>,
    missing: HashSet<Digest>,
    /// The client should not wait for the same timeout for each blob.
    is_upstream_down: bool,
}

impl Adoption<'_> {
    /// Goes on after a missing part, so that the others do not cost the client a retry each.
    async fn gather(&mut self, manifest: &Arc<Manifest>, depth: usize) -> Result<(), PushError> {
        if depth > MAX_INDEX_DEPTH || self.children.len() > MAX_CHILDREN {
            let why = format!(
                "indexes are nested more than {MAX_INDEX_DEPTH} deep, or hold over {MAX_CHILDREN} manifests"
            );
            return Err(ManifestError::Malformed(why).into());
        }
        let lacking = self.writer.hosted.missing_parts(self.repository, manifest).await?;
        let mut first_missing = None;
        for part in lacking {
            let adopted = if self.missing.contains(&part.digest) {
                false
            } else if part.is_manifest {
                self.adopt_child(&part.digest, depth).await?
            } else {
                self.adopt_blob(&part, depth > 0).await?
            };
            if !adopted && !part.foreign {
                self.missing.insert(part.digest.clone());
                first_missing.get_or_insert(part.digest);
            }
            if first_missing.is_some() && self.missing.len() >= MAX_MISSING {
                break;
            }
        }
        first_missing.map_or(Ok(()), |digest| Err(WriteError::Missing(digest).into()))
    }

    async fn adopt_child(&mut self, digest: &Digest, depth: usize) -> Result<bool, PushError> {
        let (reader, name) = (&self.writer.reader, self.upstream.map(|(_, permit)| permit));
        if self.children.iter().any(|child| child.digest == *digest) {
            return Ok(true);
        }
        let child = match (&self.stand_in, name) {
            (Some(stand_in), _) => self
                .writer
                .hosted
                .manifest(stand_in, &Reference::Digest(digest.clone()))
                .await
                .unwrap_or_default(),
            // A HEAD that finds it also caches it.
            (None, Some(name)) => reader.stored_manifest(name, digest).await,
            (None, None) => None,
        };
        let Some(child) = child else { return Ok(false) };
        if let (None, Some((remote, permit))) = (&self.stand_in, self.upstream) {
            let (mut request, reference) = (self.request.aside(), Reference::Digest(digest.clone()));
            if Box::pin(reader.admitted_manifest(&mut request, remote, permit, &reference, false))
                .await
                .is_err()
            {
                return Ok(false);
            }
        }
        match Box::pin(self.gather(&child, depth + 1)).await {
            Ok(()) => self.children.push(child),
            Err(PushError::Write(WriteError::Missing(_))) => {
                name.into_iter().for_each(|name| reader.proxy.cache.recent.withdraw(name, digest));
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    /// `is_in_child` says that a HEAD for the manifest around it has vouched for it.
    async fn adopt_blob(&mut self, part: &Part, is_in_child: bool) -> Result<bool, PushError> {
        let (writer, digest) = (self.writer, &part.digest);
        if writer.is_denied(self.request, self.upstream, self.repository, digest).await {
            return Ok(false);
        }
        let name = self.upstream.map(|(_, permit)| permit.clone());
        if writer.adopt_stored_blob(self.repository, digest, self.stand_in.clone(), name).await? {
            return Ok(true);
        }
        // Where no HEAD can have found it, the client has simply left it out.
        let was_found = |(upstream, _): &&(Remote, Permit)| {
            is_in_child || writer.reader.proxy.blob_heads.may_have_reported(upstream, digest)
        };
        let Some((_, name)) = self.upstream.filter(was_found) else { return Ok(false) };
        let is_downloaded = !self.is_upstream_down && self.download(name, part).await?;
        if !is_downloaded && !part.foreign {
            writer.reader.proxy.cache.recent.withdraw(name, digest);
        }
        Ok(is_downloaded)
    }

    async fn download(
        &mut self,
        name: &Permit,
        Part { digest, foreign, .. }: &Part,
    ) -> Result<bool, PushError> {
        let (repository, intent) = (self.repository, Intent { is_partial: true, ..Intent::WHOLE });
        let blob = match self.writer.reader.fetch_blob(self.request, name, digest, intent).await {
            Ok(blob) => blob,
            Err(error) => {
                tracing::warn!(%repository, %digest, %error, "cannot fetch a blob that a push left out");
                self.is_upstream_down = !foreign && !error.is_absence();
                return Ok(false);
            }
        };
        let whole = blob.whole();
        match self.writer.hosted.put_blob(repository, digest, blob.read(whole)).await {
            Err(WriteError::Body(_)) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }
}
