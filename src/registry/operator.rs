//! Reads made for the operator's commands. They take the clients' routes, and leave no record of a pull.

use std::sync::Arc;

use super::Reader;
use super::admission::{Attached, Inquiry};
use crate::oci::MutableRef;
use crate::oci::{
    Descriptor, Digest, ImageName, Index, Manifest, NamesQuery, Reference, RemoteName, Repository, Tag,
};
use crate::proxy::{Blob, Intent, Outcome, PullError, RequestContext, Trace};
use crate::routing::{Caller, ChosenBy, Permit, Remote};
use crate::storage::StorageError;
use crate::upstream::Failures;

/// The command decides what to fetch.
const NO_PREFETCH: Intent = Intent { is_partial: true, ..Intent::WHOLE };

/// What was read, and how.
pub struct Answer<T> {
    pub value: T,
    /// That it is a stale copy, or what the policy made of it. Each follows the image's name.
    pub warnings: Vec<String>,
    /// Why it is a stale copy, if that may pass.
    pub outage: Option<Box<Failures>>,
    /// It was fetched or confirmed for this read.
    pub is_fresh: bool,
}

impl<T> Answer<T> {
    fn of(value: T, trace: Trace) -> Self {
        let stale = trace.stale_reason.map(|why| format!("is taken as it was last seen: {why}"));
        let noted = trace.policy_note.map(|note| format!("is subject to the policy: {note}"));
        let is_fresh =
            matches!(trace.outcome, Some(Outcome::Miss | Outcome::Collapsed | Outcome::Revalidated));
        Self { value, warnings: stale.into_iter().chain(noted).collect(), outage: trace.outage, is_fresh }
    }
}

impl Reader {
    pub async fn image_manifest(
        &self,
        ImageName { name, reference }: &ImageName,
    ) -> Result<Answer<Arc<Manifest>>, PullError> {
        let mut request = self.own_request(Caller::Operator, name);
        let manifest = self.manifest(&mut request, reference, false).await?;
        Ok(Answer::of(manifest, request.trace))
    }

    /// For a tag that stood for `digest` when it was cached or pulled. The upstream is not asked where it stands now.
    pub async fn manifest_once_tagged(
        &self,
        image: &ImageName,
        digest: &Digest,
    ) -> Result<Answer<Arc<Manifest>>, PullError> {
        let policy = self.admission.policy.snapshot();
        if !policy.is_present() || image.reference.digest().is_some() {
            return self.image_manifest(&ImageName::by_digest(&image.name, digest)).await;
        }
        let (mut request, remote, permit) = self.command_request(&image.name)?;
        let found = self
            .upstream_manifest(&mut request, &remote, &permit, &Reference::Digest(digest.clone()), false)
            .await?;
        request.trace.outcome = Some(Outcome::Hit);
        let inquiry = Inquiry::new(self, &policy, &request, &remote, &permit);
        let manifest = inquiry.manifest(&mut request, &image.reference, Some(found), false).await?;
        Ok(Answer::of(manifest, request.trace))
    }

    /// Fails if the policy would not serve this image. `attached` are the signatures that came with it.
    pub async fn admit_import(
        &self,
        image: &ImageName,
        manifest: &Arc<Manifest>,
        attached: Vec<Attached>,
    ) -> Result<Vec<String>, PullError> {
        let policy = self.admission.policy.snapshot();
        let (mut request, remote, permit) = self.command_request(&image.name)?;
        let inquiry = Inquiry::new(self, &policy, &request, &remote, &permit);
        inquiry.admit_import(&mut request, image, manifest, attached).await?;
        Ok(Answer::of((), request.trace).warnings)
    }

    fn command_request(&self, name: &RemoteName) -> Result<(RequestContext, Remote, Permit), PullError> {
        let remote = Remote { name: name.clone(), chosen_by: ChosenBy::Namespace, local: None };
        Ok((self.own_request(Caller::Operator, name), remote, self.router.permit(Caller::Operator, name)?))
    }

    /// Those that are not imported or pinned. Unless it `may_dial`, as they were last seen.
    pub async fn image_referrers(
        &self,
        name: &RemoteName,
        subject: &Digest,
        may_dial: bool,
    ) -> Result<Answer<Vec<Descriptor>>, PullError> {
        let (mut request, mutable_ref) =
            (self.own_request(Caller::Operator, name), MutableRef::Referrers(subject.clone()));
        let permit = self.router.permit(request.caller, name)?;
        let list = match may_dial {
            true => Some(self.proxy.tags.current(&mut request, &permit, mutable_ref, false).await?),
            false => self.proxy.tags.cached(&permit, &mutable_ref, None).await.map(|cached| cached.manifest),
        };
        let index = list.and_then(|list| serde_json::from_slice::<Index>(&list.bytes).ok());
        Ok(Answer::of(index.unwrap_or_default().manifests, request.trace))
    }

    pub async fn image_tags(&self, name: &RemoteName) -> Result<Answer<Arc<[Tag]>>, PullError> {
        let mut request = self.own_request(Caller::Operator, name);
        let tags = self.tags(&mut request, NamesQuery::ALL).await?;
        Ok(Answer::of(tags, request.trace))
    }

    /// `image` is the name under which a command treats what was pushed to `repository`.
    pub async fn pushed_image_manifest(
        &self,
        repository: &Repository,
        image: &ImageName,
    ) -> Result<Arc<Manifest>, PullError> {
        self.pushed_manifest(
            &mut self.own_request(Caller::Operator, &image.name),
            repository,
            &image.reference,
            false,
        )
        .await
    }

    pub async fn pushed_image_blob(
        &self,
        repository: &Repository,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Blob, PullError> {
        self.local_blob(
            &mut self.own_request(Caller::Operator, name),
            repository.clone(),
            digest,
            NO_PREFETCH,
        )
        .await
    }

    /// With `is_head`, only whether it can be had.
    pub async fn image_blob(
        &self,
        name: &RemoteName,
        digest: &Digest,
        is_head: bool,
    ) -> Result<Answer<Blob>, PullError> {
        let mut request = self.own_request(Caller::Operator, name);
        let found = self.blob(&mut request, digest, Intent { is_head, ..NO_PREFETCH }).await;
        found.map(|blob| Answer::of(blob, request.trace)).map_err(|error| {
            match self.hosted.download_error(digest) {
                lost @ StorageError::Lost(_) if self.store.pins.image_with(name, digest).is_some() => {
                    lost.into()
                }
                _ => error,
            }
        })
    }

    /// Hosted content in the shared storage, whichever repository has it. `name` is only for the request's trace.
    pub async fn remote_blob(&self, name: &RemoteName, digest: &Digest) -> Result<Blob, PullError> {
        let mut request = self.own_request(Caller::Operator, name);
        self.proxy.blobs.download_hosted(&mut request, digest, NO_PREFETCH).await
    }
}
