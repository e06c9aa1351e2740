//! Blobs: from this disk, from hosted content, or behind a download.

use super::Reader;
use super::admission::{Inquiry, require_none};
use super::private::Read;
use crate::hosted::{HostedBlob, Lookup};
use crate::oci::{Digest, MAX_MANIFEST_BYTES, Repository};
use crate::proxy::{Blob, BlobSource, Intent, Outcome, PullError, RequestContext};
use crate::routing::{Caller, Permit, Remote, Target, Unroutable};
use crate::storage::disk::StoredBlob;
use crate::upstream::{Readable, UpstreamChain};

struct BlobRead<'a>(&'a Digest, Intent);

impl Read for BlobRead<'_> {
    type Output = Blob;

    fn readable(&self) -> Readable {
        Readable::Blob(self.0.clone())
    }

    fn run(
        &self,
        reader: &Reader,
        request: &mut RequestContext,
        target: Target,
    ) -> impl Future<Output = Result<Self::Output, PullError>> + Send {
        reader.read_blob(request, target, self.0, self.1)
    }
}

impl Reader {
    pub async fn blob(
        &self,
        request: &mut RequestContext,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        self.read(request, BlobRead(digest, intent)).await
    }

    async fn read_blob(
        &self,
        request: &mut RequestContext,
        target: Target,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        request.start_header_clock();
        if self.admission.policy.get().has_denials() {
            Box::pin(self.require_undenied_blob(request, &target, digest)).await?;
        }
        if let Some(builds) = &self.builds
            && let Some(built) = Box::pin(self.built_blob(builds, request, &target, digest, intent)).await?
        {
            return Ok(built);
        }
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                return Box::pin(self.local_blob(request, repository, digest, intent)).await;
            }
        };
        let permit = self.router.permit(request.caller, &remote.name);
        let is_pull = request.caller == Caller::Client && !intent.is_head;
        request.trace.was_prefetched = is_pull && self.proxy.prefetcher.claim(&remote.name, digest);
        let found = self.upstream_blob(request, &remote, permit.as_ref(), digest, intent).await;
        if let (Ok(permit), Err(_), true) = (&permit, &found, is_pull) {
            self.note_missing_blob(permit, digest);
        }
        found
    }

    /// Fails for a blob that `deny` lists, or that only a denied image of its repository has.
    pub(super) async fn require_undenied_blob(
        &self,
        request: &RequestContext,
        target: &Target,
        digest: &Digest,
    ) -> Result<(), PullError> {
        let policy = self.admission.policy.snapshot();
        let mut denial = policy.denial_of_digest(digest);
        if let (None, Target::Remote(remote)) = (&denial, target)
            && policy.denied_in(&remote.name).next().is_some()
            && let Ok(permit) = self.router.permit(request.caller, &remote.name)
        {
            denial = Inquiry::new(self, &policy, request, remote, &permit).denial_of_part(digest).await;
        }
        require_none(digest, denial)
    }

    /// A blob under an upstream's name: on this disk, then hosted, then from a tier or the upstream.
    pub(super) async fn upstream_blob(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: Result<&Permit, &Unroutable>,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        if let Ok(permit) = permit
            && (self.router.require_listed(permit).is_ok() || self.is_pinned(permit, digest))
            && let Some(stored) = self.proxy.blobs.on_disk(permit, digest).await
        {
            match self.is_only_a_manifest(permit, digest, &stored) {
                true => Box::pin(self.confirm_as_blob(request, remote, permit, digest)).await?,
                false => self.proxy.prefetcher.layers_after(permit, digest, &request.requester, intent),
            }
            request.trace.outcome = Some(Outcome::Hit);
            return Ok(stored.into());
        }
        // Until its first manifest arrives, a name means the upstream's repository and its uploads too.
        if let Some(repository) = &remote.local
            && let Some(blob) =
                Box::pin(self.pushed_blob(request, repository, digest, intent, Lookup::Optional)).await?
        {
            request.trace.target = Some(Target::Local(repository.clone()));
            return Ok(blob);
        }
        if let Ok(permit) = permit
            && let Some(blob) = Box::pin(self.pinned_remote_blob(request, permit, digest, intent)).await?
        {
            return Ok(blob);
        }
        match permit
            .map_err(Clone::clone)
            .and_then(|permit| self.router.require_listed(permit).map(|()| permit))
        {
            Ok(permit) => Box::pin(self.missing_blob(request, remote, permit, digest, intent)).await,
            Err(refusal) if intent.is_head && self.proxy.blob_heads.may_be_pushing_to(remote) => {
                Err(PullError::Unknown(refusal.to_string()))
            }
            Err(refusal) => Err(refusal.into()),
        }
    }

    pub(super) async fn local_blob(
        &self,
        request: &mut RequestContext,
        repository: Repository,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let being_pushed = request.requested.own_repository(&repository).cloned();
        let fallback = self.router.fallback_for(&request.requested, &repository);
        for candidate in [being_pushed.as_ref(), Some(&repository), fallback.as_ref()].into_iter().flatten() {
            if let Some(blob) = self.pushed_blob(request, candidate, digest, intent, Lookup::Required).await?
            {
                return Ok(blob);
            }
        }
        Err(PullError::Unknown(format!("{digest} is not in the local repository {repository}")))
    }

    async fn pushed_blob(
        &self,
        request: &mut RequestContext,
        repository: &Repository,
        digest: &Digest,
        intent: Intent,
        lookup: Lookup,
    ) -> Result<Option<Blob>, PullError> {
        if request.caller == Caller::Client && !intent.is_head {
            let open = self.transfers.open_blob(repository, digest, !intent.is_partial);
            request.trace.keep(open);
        }
        let blob = match self.hosted.blob(repository, digest, intent.is_head, lookup).await? {
            None => return Ok(None),
            Some(HostedBlob::OnDisk(stored)) => stored.into(),
            Some(HostedBlob::Remote(size)) if intent.is_head => Blob { size, source: BlobSource::Elsewhere },
            Some(HostedBlob::Remote(_)) => {
                return match self.proxy.blobs.download_hosted(request, digest, intent).await {
                    Err(PullError::Upstream(_)) => Err(self.hosted.download_error(digest).into()),
                    result => result.map(Some),
                };
            }
        };
        request.trace.outcome = Some(Outcome::Local);
        Ok(Some(blob))
    }

    /// Whether an imported or pinned image of this repository has the manifest or blob.
    pub(super) fn is_pinned(&self, permit: &Permit, digest: &Digest) -> bool {
        self.store.pins.image_with(permit, digest).is_some()
    }

    /// A blob of an imported or pinned image that is in the shared storage.
    async fn pinned_remote_blob(
        &self,
        request: &mut RequestContext,
        permit: &Permit,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Option<Blob>, PullError> {
        let is_blob =
            self.store.pins.image_with(permit, digest).is_some_and(|image| image.blobs.contains(digest));
        match self.hosted.remote_size(digest).filter(|_| is_blob) {
            None => Ok(None),
            size if intent.is_head => Ok(Some(Blob { size, source: BlobSource::Elsewhere })),
            _ => self.download_stored(request, permit, digest, intent).await.map(Some),
        }
    }

    /// Downloads a blob that is in the shared storage. The upstream stands in if that fails.
    async fn download_stored(
        &self,
        request: &mut RequestContext,
        permit: &Permit,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let no_upstream = UpstreamChain { routes: Vec::new(), requester: request.requester.clone() };
        let mut chains = [Some(no_upstream), self.router.chain(permit, &request.requester).ok()];
        if self.hosted.outage().is_some() {
            chains.reverse();
        }
        for chain in chains.into_iter().flatten() {
            match self.proxy.blobs.download(request, permit, digest, chain, intent).await {
                Err(PullError::Upstream(_)) => {}
                result => return result,
            }
        }
        Err(self.hosted.download_error(digest).into())
    }

    /// Manifests and blobs are stored together, but a registry serves each only under its own path.
    fn is_only_a_manifest(&self, permit: &Permit, digest: &Digest, stored: &StoredBlob) -> bool {
        permit.caller != Caller::Operator
            && stored.size <= MAX_MANIFEST_BYTES as u64
            && self
                .store
                .pins
                .image_with(permit, digest)
                .map_or(stored.is_manifest(), |it| !it.blobs.contains(digest))
            && self.proxy.cache.described_size(permit, digest).is_none()
    }

    /// A few registries do serve a manifest as a blob too.
    async fn confirm_as_blob(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        digest: &Digest,
    ) -> Result<(), PullError> {
        let may_ask = !self.router.is_offline && !self.is_pinned(permit, digest);
        match may_ask && self.proxy.blob_heads.size(request, remote, permit, digest).await?.is_some() {
            true => Ok(()),
            false => Err(PullError::Unknown(format!("{digest} is a manifest; ask for it under manifests/"))),
        }
    }

    async fn missing_blob(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        if intent.is_head && remote.local.is_some() && self.proxy.cache.recent.is_withdrawn(permit, digest) {
            return Err(PullError::Unknown(format!("{digest} could not be had from {}", remote.name)));
        }
        request.trace.outcome = Some(Outcome::Miss);
        if intent.is_head {
            let mut size = self.proxy.shared.blob_size(permit, digest).await?;
            if size.is_none() && !self.router.is_offline {
                size = self.proxy.blob_heads.size(request, remote, permit, digest).await?;
            }
            if size.is_some() {
                return Ok(Blob { size, source: BlobSource::Elsewhere });
            }
        }
        self.fetch_blob(request, permit, digest, intent).await
    }

    /// Reads a blob of an upstream repository, behind its download.
    pub(super) async fn fetch_blob(
        &self,
        request: &mut RequestContext,
        permit: &Permit,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        if self.router.may_dial(permit, &request.requester) {
            let chain = self.router.chain(permit, &request.requester)?;
            return self.proxy.blobs.download(request, permit, digest, chain, intent).await;
        }
        if self.proxy.shared.blob_size(permit, digest).await?.is_some() {
            return self.download_stored(request, permit, digest, intent).await;
        }
        for repository in self.router.pushed_equivalents(permit) {
            if let Some(blob) =
                self.pushed_blob(request, &repository, digest, intent, Lookup::Required).await?
            {
                return Ok(blob);
            }
        }
        Err(self.offline_miss(permit.name().clone()).await)
    }
}
