//! Finds an image's signatures, wherever its manifests can be read from, and remembers the verdict.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};

use super::inquiry::{Inquiry, MAX_DEPTH};
use crate::oci::{Descriptor, Digest, ImageName, Manifest, Reference, ReferrersQuery};
use crate::policy::signatures::{
    MAX_SIGNATURES, Signature, Signer, claims_to_be_attestation, is_attachment, is_text, layers_to_inspect,
    may_be_signature, signature_layers, verify,
};
use crate::policy::{ImageRule, Objection, Verdict};
use crate::proxy::{Blob, Intent, PullError};
use crate::routing::Target;
use crate::util::task::blocking;

/// Short, since an image is pushed before it is signed.
const REFUSAL_MEMORY: Duration = Duration::from_secs(2);
const NO_SIGNATURE: &str = "none was found";

/// A layer that may hold a signature, with its content.
pub type Attached = (Descriptor, Bytes);

/// What has been found so far.
struct Search<'a> {
    signers: &'a Arc<[Signer]>,
    image: &'a Digest,
    verdict: Verdict,
    left: usize,
}

impl Search<'_> {
    fn is_over(&self) -> bool {
        matches!(self.verdict, Verdict::Signed(_)) || self.left == 0
    }

    async fn check(&mut self, (layer, content): Attached) {
        let (signers, image) = (self.signers.clone(), self.image.clone());
        let check = move || {
            let signature = Signature::parse(&layer, &content).map_err(|why| why.to_string())?;
            verify(&signers, &signature, &image).map(|signer| signer.id.clone())
        };
        match blocking(check).await {
            Ok(signer) => self.verdict = Verdict::Signed(signer),
            Err(why) if matches!(self.verdict, Verdict::Unsigned(_)) => self.verdict = Verdict::Unsigned(why),
            Err(_) => {}
        }
    }

    /// What could not be fetched may have been the signature.
    fn note<T>(&mut self, fetched: Result<T, PullError>) -> Option<T> {
        if fetched.as_ref().is_err_and(|error| !error.is_absence()) {
            self.verdict = Verdict::Unchecked("its signatures could not be fetched".into());
        }
        fetched.inspect_err(|error| tracing::debug!(image = %self.image, %error, "found no signature")).ok()
    }
}

impl Inquiry<'_> {
    /// `None` if the rule needs no signature, or this digest or an index that names it has one.
    pub(super) async fn lack_of_signature(&self, digest: &Digest) -> Option<Objection> {
        let signers = &self.rule.filter(|rule| !rule.signers.is_empty())?.signers;
        Box::pin(self.verdict_on(signers, digest, 0)).await.objection()
    }

    /// Remembers the verdict if one of these signatures, which are not stored yet, is good. Otherwise says why not.
    pub(super) async fn verify_attached(
        &self,
        digest: &Digest,
        attached: Vec<Attached>,
    ) -> Option<Objection> {
        let signers = &self.rule.filter(|rule| !rule.signers.is_empty() && !attached.is_empty())?.signers;
        let mut search =
            Search { signers, image: digest, verdict: Verdict::Unsigned(NO_SIGNATURE.into()), left: 1 };
        for signature in attached.into_iter().take(MAX_SIGNATURES) {
            if !search.is_over() {
                search.check(signature).await;
            }
        }
        if search.is_over() {
            self.change_record(digest, |it| it.signature = Some(search.verdict.clone()));
        }
        search.verdict.objection()
    }

    async fn verdict_on(&self, signers: &Arc<[Signer]>, digest: &Digest, depth: usize) -> Verdict {
        if let Some(signer) = self.record_of(digest).signer(signers) {
            return Verdict::Signed(signer.id.clone());
        }
        let (key, generation) = (ImageName::by_digest(self.permit, digest), self.policy.generation);
        match self.admission.recent_verdicts.get(&key) {
            Some((under, at, verdict)) if under == generation && at.elapsed() < REFUSAL_MEMORY => {
                return verdict;
            }
            _ => {}
        }
        let verdict = Verdict::Unsigned(NO_SIGNATURE.into());
        let mut search = Search { signers, image: digest, verdict, left: MAX_SIGNATURES };
        // Cheapest first. Most children have no signature of their own.
        self.search_parents(&mut search, false, depth).await;
        self.search_bundles(&mut search).await;
        search.left = MAX_SIGNATURES;
        self.search_signature_tag(&mut search).await;
        self.search_parents(&mut search, true, depth).await;

        let verdict = search.verdict;
        self.admission.recent_verdicts.insert(key, (generation, Instant::now(), verdict.clone()));
        if self.change_record(digest, |it| it.signature = Some(verdict.clone())) {
            self.admission.record.save().await;
        }
        verdict
    }

    async fn search_parents(&self, search: &mut Search<'_>, from_others: bool, depth: usize) {
        if matches!(search.verdict, Verdict::Signed(_)) || depth >= MAX_DEPTH {
            return;
        }
        for parent in self.parents_of(search.image, from_others).await {
            match Box::pin(self.verdict_on(search.signers, &parent, depth + 1)).await {
                Verdict::Unsigned(_) => {}
                unchecked @ Verdict::Unchecked(_) => search.verdict = unchecked,
                signed => return search.verdict = signed,
            }
        }
    }

    async fn search_bundles(&self, search: &mut Search<'_>) {
        if search.is_over() {
            return;
        }
        let (mut request, query) = (self.request.aside(), ReferrersQuery::default());
        let listed = self.reader.read_referrers(
            &mut request,
            Target::Remote(self.remote.clone()),
            search.image,
            &query,
        );
        let mut referrers = search.note(Box::pin(listed).await).unwrap_or_default().manifests;
        referrers.sort_by_key(|it| !claims_to_be_attestation(it));
        for referrer in referrers.iter().rev().filter(|it| may_be_signature(it)).take(MAX_SIGNATURES) {
            if !search.is_over()
                && let Some(manifest) = search.note(self.load(&referrer.digest).await)
            {
                self.search_layers(search, &manifest).await;
            }
        }
    }

    async fn search_signature_tag(&self, search: &mut Search<'_>) {
        // A SHA-512 digest is too long for a tag.
        let tag = format!("{}.sig", search.image.dashed()).parse().ok().filter(|_| !search.is_over());
        if let Some(tag) = tag
            && let Some(manifest) = search.note(self.read(&Reference::Tag(tag)).await)
        {
            self.search_layers(search, &manifest).await;
        }
    }

    async fn search_layers(&self, search: &mut Search<'_>, manifest: &Manifest) {
        for layer in signature_layers(manifest) {
            if !search.is_over()
                && let Some(content) = search.note(self.content_of(&layer).await)
            {
                search.check((layer, content)).await;
            }
            search.left = search.left.saturating_sub(1);
        }
    }

    /// Empty, and so malformed, if it is not of the stated size.
    async fn content_of(&self, layer: &Descriptor) -> Result<Bytes, PullError> {
        let blob = self.blob(&layer.digest).await?;
        // The stated size has been checked against a limit, and the real one has not.
        if blob.size.is_some_and(|size| size != layer.size) {
            return Ok(Bytes::new());
        }
        Ok(blob.read(0..layer.size).fuse().try_collect::<Vec<_>>().await?.concat().into())
    }

    /// Whether it is a signature or the like, and no runtime could run it.
    pub(super) async fn is_inert(&self, manifest: &Manifest) -> bool {
        if !is_attachment(manifest) {
            return false;
        }
        // Otherwise there is nothing to be exempt from.
        if self.rule.is_some_and(ImageRule::has_conditions) {
            let Some(layers) = layers_to_inspect(manifest) else { return false };
            for layer in layers {
                if !self.holds_text(&layer.digest, layer.size).await.unwrap_or(false) {
                    return false;
                }
            }
        }
        true
    }

    /// Reads to the real end, where the digest is checked, unless that is beyond `size`.
    async fn holds_text(&self, digest: &Digest, size: u64) -> Result<bool, PullError> {
        let blob = self.blob(digest).await?;
        let (whole, mut read) = (blob.whole(), 0);
        let is_within = |chunk: Bytes| {
            read += chunk.len() as u64;
            std::future::ready(read <= size && is_text(&chunk))
        };
        Ok(blob.read(whole).try_all(is_within).await?)
    }

    async fn blob(&self, digest: &Digest) -> Result<Blob, PullError> {
        let (mut request, intent) = (self.request.aside(), Intent { is_partial: true, ..Intent::WHOLE });
        Box::pin(self.reader.upstream_blob(&mut request, self.remote, Ok(self.permit), digest, intent)).await
    }
}
