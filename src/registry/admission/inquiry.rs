//! One request's questions about one repository, and the answer for a manifest that is asked for by digest.

use std::sync::Arc;

use super::{Admission, Consequence, refuse, require_none};
use crate::oci::{Digest, ImageName, Manifest, Reference, Tag};
use crate::policy::signatures::is_unambiguous;
use crate::policy::{DigestRecord, ImageRule, MAX_PARENTS, Objection, PolicyFile};
use crate::proxy::{PullError, RequestContext};
use crate::registry::Reader;
use crate::routing::{Permit, Remote};
use crate::tiers::Sharing;

/// Real indexes nest once or twice.
pub const MAX_DEPTH: usize = 4;
/// Of one index. Real ones have a few dozen.
pub const MAX_CHILDREN: usize = 256;

pub struct Inquiry<'a> {
    pub(super) reader: &'a Reader,
    pub(super) admission: &'a Admission,
    pub(super) policy: &'a PolicyFile,
    pub(super) rule: Option<&'a ImageRule>,
    pub(super) remote: &'a Remote,
    pub(super) permit: &'a Permit,
    /// What further reads are made with.
    pub(super) request: RequestContext,
}

impl<'a> Inquiry<'a> {
    pub fn new(
        reader: &'a Reader,
        policy: &'a PolicyFile,
        request: &RequestContext,
        remote: &'a Remote,
        permit: &'a Permit,
    ) -> Self {
        let (admission, rule) = (&*reader.admission, policy.rule_for(permit));
        Self { reader, admission, policy, rule, remote, permit, request: request.aside() }
    }

    /// Reads a manifest, unless it has been `found`, and returns the one to serve.
    pub async fn manifest(
        &self,
        request: &mut RequestContext,
        reference: &Reference,
        found: Option<Arc<Manifest>>,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let image = ImageName { name: self.permit.name().clone(), reference: reference.clone() };
        require_none(image.public(), self.policy.denial_of_name(self.permit, reference))?;
        let read = async |request| match found {
            Some(found) => Ok(found),
            None => {
                self.reader.upstream_manifest(request, self.remote, self.permit, reference, is_head).await
            }
        };
        let (served, has_passed) = match reference {
            Reference::Tag(tag) => {
                // First, since the read replaces the cached tag.
                let known = self.look_up(tag).await;
                let found = read(&mut *request).await?;
                self.resolve(request, known, found).await?
            }
            Reference::Digest(_) => {
                let found = read(&mut *request).await?;
                self.require_acceptable(request, &image, &found).await?;
                (found, true)
            }
        };
        if self.note_served(&served).await && has_passed && request.trace.policy_note.is_none() {
            self.admission.note_passed(self.policy.generation, image, served.digest.clone());
        }
        Ok(served)
    }

    /// Whatever its age.
    pub(super) async fn require_acceptable(
        &self,
        request: &mut RequestContext,
        image: &ImageName,
        manifest: &Manifest,
    ) -> Result<(), PullError> {
        require_none(image.public(), self.denial_of(manifest).await)?;
        if self.rule.is_none_or(|rule| rule.signers.is_empty()) || self.is_attachment(manifest).await {
            return Ok(());
        }
        match self.lack_of_signature(&manifest.digest).await {
            Some(objection) if self.only_warns() => self.warn(request, &manifest.digest, &objection),
            Some(objection) => return Err(refuse(image.public(), objection).into()),
            None => {}
        }
        Ok(())
    }

    pub(super) fn only_warns(&self) -> bool {
        self.rule.is_some_and(|rule| rule.only_warns)
    }

    pub(super) fn warn(&self, request: &mut RequestContext, digest: &Digest, objection: &Objection) {
        Consequence::Warned.count(objection.label());
        request.trace.policy_note =
            Some(format!("served under mode: warn, though {digest} {objection}").into());
    }

    /// A signature or the like, or a list of nothing else, as under the tag that stands in for the referrers API.
    pub(super) async fn is_attachment(&self, manifest: &Manifest) -> bool {
        let lists_artifacts = || {
            let index = serde_json::from_slice::<crate::oci::Index>(&manifest.bytes).unwrap_or_default();
            manifest.blobs().next().is_none() && index.manifests.iter().all(|it| it.artifact_type.is_some())
        };
        if !(1..=MAX_CHILDREN).contains(&manifest.children.len()) || !lists_artifacts() {
            return Box::pin(self.is_inert(manifest)).await;
        }
        for child in &manifest.children {
            let Ok(child) = self.load(&child.digest).await else { return false };
            if !Box::pin(self.is_inert(&child)).await {
                return false;
            }
        }
        is_unambiguous(manifest)
    }

    /// Without the policy.
    pub(super) async fn load(&self, digest: &Digest) -> Result<Arc<Manifest>, PullError> {
        self.read(&Reference::Digest(digest.clone())).await
    }

    pub(super) async fn read(&self, reference: &Reference) -> Result<Arc<Manifest>, PullError> {
        Box::pin(self.reader.upstream_manifest(
            &mut self.request.aside(),
            self.remote,
            self.permit,
            reference,
            false,
        ))
        .await
    }

    pub(super) fn tagged(&self, tag: &Tag) -> ImageName {
        ImageName::tagged(&self.permit.public(), tag.clone())
    }

    pub(super) fn record_of(&self, digest: &Digest) -> DigestRecord {
        self.reader.store.policy_record.digest(self.permit, digest)
    }

    pub(super) fn change_record(&self, digest: &Digest, change: impl FnOnce(&mut DigestRecord)) -> bool {
        self.reader.store.policy_record.change_digest(
            self.permit,
            digest,
            self.admission.record.max_tags,
            change,
        )
    }

    /// Records `manifest` as the parent of those of its parts that will need it to vouch for them. False if other
    /// replicas could not be told.
    async fn note_served(&self, manifest: &Manifest) -> bool {
        let needs_signatures = self.rule.is_some_and(|rule| !rule.signers.is_empty());
        let children = manifest.children.iter().take(if needs_signatures { MAX_CHILDREN } else { 0 });
        let mut parts: Vec<Digest> = children.map(|child| child.digest.clone()).collect();
        parts.extend(self.vouch_for_denied_parts(manifest).await);
        if parts.is_empty() {
            return true;
        }
        if parts.iter().filter(|part| self.change_record(part, |it| it.add_parent(&manifest.digest))).count()
            > 0
        {
            parts.iter().for_each(|part| {
                drop(self.admission.recent_verdicts.remove(&ImageName::by_digest(self.permit, part)))
            });
            self.admission.record.save().await;
        }
        let index = ImageName::by_digest(self.permit, &manifest.digest);
        let is_told = self.admission.shared_parents.get(&index) == Some(self.policy.generation);
        let Some(shared) = self.admission.record.shared().filter(|_| !is_told) else { return true };
        let is_told =
            shared.share_parent(&self.permit.public(), &manifest.digest, &parts).await == Sharing::Done;
        if is_told {
            self.admission.shared_parents.insert(index, self.policy.generation);
        }
        is_told
    }

    /// Served manifests that name `part`, the latest first. The client may have had them from another node or replica.
    /// Their word is checked against the manifest.
    pub(super) async fn parents_of(&self, part: &Digest, from_others: bool) -> Vec<Digest> {
        let mut parents = self.record_of(part).parents;
        if from_others {
            let known = std::mem::take(&mut parents);
            let Some(shared) = self.admission.record.shared() else { return parents };
            let claimed = shared.parents(&self.permit.public(), part).await;
            for parent in claimed.into_iter().filter(|it| !known.contains(it)).take(MAX_PARENTS) {
                let names_it =
                    |it: Arc<Manifest>| it.blobs().chain(&it.children).any(|it| it.digest == *part);
                if self.load(&parent).await.is_ok_and(names_it) {
                    self.change_record(part, |it| it.add_parent(&parent));
                    parents.push(parent);
                }
            }
        }
        parents.reverse();
        parents
    }
}
