//! Manifests: pushed, imported or pinned, and else the proxy's.

use std::sync::Arc;

use super::Reader;
use super::admission::{Inquiry, require_none};
use super::private::Read;
use crate::hosted::Lookup;
use crate::oci::{Digest, Manifest, Reference, Repository};
use crate::policy::PolicyFile;
use crate::proxy::{Outcome, PullError, RequestContext};
use crate::routing::{Caller, ChosenBy, Permit, Remote, Target};
use crate::upstream::{Cause, Readable};

struct ManifestRead<'a>(&'a Reference, bool);

impl Read for ManifestRead<'_> {
    type Output = Arc<Manifest>;

    fn readable(&self) -> Readable {
        self.0.into()
    }

    fn run(
        &self,
        reader: &Reader,
        request: &mut RequestContext,
        target: Target,
    ) -> impl Future<Output = Result<Self::Output, PullError>> + Send {
        reader.read_manifest(request, target, self.0, self.1)
    }
}

impl Reader {
    /// `is_head` matters where a client may be probing before a push.
    pub fn manifest(
        &self,
        request: &mut RequestContext,
        reference: &Reference,
        is_head: bool,
    ) -> impl Future<Output = Result<Arc<Manifest>, PullError>> {
        self.read(request, ManifestRead(reference, is_head))
    }

    async fn read_manifest(
        &self,
        request: &mut RequestContext,
        target: Target,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        // All but hits is boxed, so that a hit does not pay to set up the state of a miss.
        if let Some(builds) = &self.builds
            && let Some(built) =
                Box::pin(self.built_manifest(builds, request, &target, reference, is_head)).await?
        {
            return Ok(built);
        }
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                return Box::pin(self.pushed_manifest(request, &repository, reference, is_head)).await;
            }
        };
        let permit = self.router.permit(request.caller, &remote.name)?;
        let found = self.admitted_manifest(request, &remote, &permit, reference, is_head).await;
        if request.caller == Caller::Client && !matches!(found, Err(PullError::Policy(_))) {
            self.note_manifest(request, &remote, &permit, reference, is_head, found.as_ref().ok());
        }
        found
    }

    /// The manifest that the policy file lets this name stand for.
    pub(super) async fn admitted_manifest(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let generation = self.admission.policy.get().generation;
        // A peer applies its own policy, and must learn what it is holding back.
        let is_exempt = generation == PolicyFile::ABSENT || request.caller == Caller::Peer;
        let passed = if is_exempt { None } else { self.admission.passed(generation, permit, reference) };
        let mut found = None;
        if is_exempt || passed.is_some() {
            let manifest = self.upstream_manifest(request, remote, permit, reference, is_head).await?;
            if passed.is_none_or(|digest| digest == manifest.digest) {
                return Ok(manifest);
            }
            found = Some(manifest);
        }
        Box::pin(async {
            let policy = self.admission.policy.snapshot();
            Inquiry::new(self, &policy, request, remote, permit)
                .manifest(request, reference, found, is_head)
                .await
        })
        .await
    }

    /// A manifest under an upstream's name: pinned, then cached, then from a tier or the upstream.
    /// The policy file has not been applied to it.
    pub(super) async fn upstream_manifest(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        if let Some(manifest) = self.pinned_manifest(permit, reference).await {
            request.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest);
        }
        if let Reference::Digest(digest) = reference {
            self.router.require_listed(permit)?;
            if is_head && remote.local.is_some() && self.proxy.cache.recent.is_withdrawn(permit, digest) {
                return Err(PullError::Unknown(format!(
                    "{digest} could not be had whole from {}",
                    remote.name
                )));
            }
            if let Some(manifest) = self.proxy.manifests.in_memory(permit, digest) {
                request.trace.outcome = Some(Outcome::Hit);
                return Ok(manifest);
            }
        }
        Box::pin(self.proxied_manifest(request, remote, permit, reference, is_head)).await
    }

    pub(super) async fn pushed_manifest(
        &self,
        request: &mut RequestContext,
        repository: &Repository,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let mut manifest = self.pull_pushed(request, repository, reference, is_head).await?;
        if let (None, Some(other)) = (&manifest, self.router.fallback_for(&request.requested, repository)) {
            manifest = self.pull_pushed(request, &other, reference, is_head).await?;
        }
        request.trace.outcome = Some(Outcome::Local);
        let manifest = manifest.ok_or_else(|| {
            PullError::Unknown(format!("{reference} is not in the local repository {repository}"))
        })?;
        let denial = self.admission.policy.get().denial_of_manifest(&manifest);
        require_none(format_args!("{repository}@{}", manifest.digest), denial).map(|()| manifest)
    }

    async fn pull_pushed(
        &self,
        request: &RequestContext,
        repository: &Repository,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Option<Arc<Manifest>>, PullError> {
        let _not_pruning = self.transfers.gate(repository).read().await;
        let manifest = self.hosted.manifest(repository, reference).await?;
        if let (Some(manifest), Caller::Client) = (&manifest, request.caller) {
            self.store.history.note_pushed_pull((repository.clone(), reference.clone()), &manifest.digest);
            self.transfers.note_manifest(repository, reference, manifest, is_head);
        }
        Ok(manifest)
    }

    /// An imported or pinned name stands only where it does for clients.
    fn pinned_digest(&self, permit: &Permit, reference: &Reference) -> Option<Digest> {
        self.store.pins.resolve(permit, reference).filter(|_| !permit.is_refused_to_clients)
    }

    /// Of an imported or pinned image, about which the upstream is not asked. Storage that fails makes a miss.
    pub(super) async fn pinned_manifest(
        &self,
        permit: &Permit,
        reference: &Reference,
    ) -> Option<Arc<Manifest>> {
        let digest = self.pinned_digest(permit, reference)?;
        self.hosted.image_manifest(permit, &digest, Lookup::Optional).await.ok()?
    }

    /// Imported, pinned or cached, without dialling an upstream.
    pub async fn stored_manifest(&self, permit: &Permit, digest: &Digest) -> Option<Arc<Manifest>> {
        match self.pinned_manifest(permit, &Reference::Digest(digest.clone())).await {
            None => self.proxy.manifests.cached(permit, digest).await,
            pinned => pinned,
        }
    }

    /// For an imported or pinned manifest that could not be read: the same digest from the upstream, or else from
    /// slow storage. `None` if there is no such manifest, or if its tag is left to the upstream because it is lost.
    async fn replace_pinned_manifest(
        &self,
        request: &mut RequestContext,
        permit: &Permit,
        reference: &Reference,
        is_probe: bool,
    ) -> Option<Result<Arc<Manifest>, PullError>> {
        let digest = self.pinned_digest(permit, reference)?;
        let fetched =
            self.proxy.manifest(request, permit, &Reference::Digest(digest.clone()), is_probe).await;
        if fetched.is_ok() {
            return Some(fetched);
        }
        match self.hosted.image_manifest(permit, &digest, Lookup::Required).await.transpose() {
            Some(stored) => Some(stored.map_err(Into::into)),
            None => matches!(reference, Reference::Digest(_)).then_some(fetched),
        }
    }

    async fn proxied_manifest(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        request.start_header_clock();
        let is_probe = is_head && remote.chosen_by == ChosenBy::Default;
        let result = match self.replace_pinned_manifest(request, permit, reference, is_probe).await {
            Some(result) => result,
            None => {
                self.router.require_listed(permit)?;
                let image = (permit.name(), reference);
                match self.refusals.recall(request, image, is_head) {
                    Some(failures) => Err(failures.into()),
                    None => {
                        let result = self.proxy.manifest(request, permit, reference, is_probe).await;
                        result.inspect_err(|error| self.refusals.note(request, image, is_head, error))
                    }
                }
            }
        };
        match result {
            Err(PullError::Offline(name)) if request.caller == Caller::Client => {
                for repository in self.router.pushed_equivalents(&name) {
                    if let Some(manifest) = self.pull_pushed(request, &repository, reference, is_head).await?
                    {
                        request.trace.outcome = Some(Outcome::Local);
                        return Ok(manifest);
                    }
                }
                Err(self.offline_miss(name).await)
            }
            // A push must work without a network. The client's GET, if it sends one, gets the real cause.
            Err(PullError::Upstream(failures)) if is_probe && !failures.any(Cause::Loop) => {
                request.trace.needs_login = failures.refusal().is_some();
                Err(PullError::Unknown(PullError::Upstream(failures).to_string()))
            }
            result => result,
        }
    }
}
