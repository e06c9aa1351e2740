//! Reads made for another node. It gets what a client naming the same registry would, at most:
//! never a pushed repository. They start no prefetch of layers, and leave no record of a pull.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::Reader;
use super::admission::require_none;
use crate::oci::MutableRef;
use crate::oci::{Digest, ImageName, Manifest, Reference, RemoteName, Repository, Tag};
use crate::policy::{ImageRule, TagHistory};
use crate::proxy::download::Origin;
use crate::proxy::{Blob, BlobSource, Outcome, PullError, RequestContext};
use crate::routing::{Caller, Permit, Target};
use crate::storage::disk::TagRecord;
use crate::tiers::{Source, Tagged};
use crate::upstream::{Cause, Failure, Failures, UpstreamChain};

pub struct ForPeer<'a> {
    reader: &'a Reader,
    name: Permit,
    request: RequestContext,
    may_fetch: bool,
    supplier: Option<String>,
}

impl Reader {
    pub fn for_peer(&self, name: RemoteName, may_fetch: bool) -> Result<ForPeer<'_>, PullError> {
        let mut request = self.own_request(Caller::Peer, &name);
        if !matches!(self.router.resolve(&mut request)?, Target::Remote(remote) if remote.name == name) {
            return Err(PullError::Unknown(format!("{} is a name of this server", name.registry)));
        }
        let name = self.router.permit(request.caller, &name)?;
        self.router.require_listed(&name)?;
        Ok(ForPeer { reader: self, name, request, may_fetch, supplier: None })
    }
}

impl ForPeer<'_> {
    /// Where what was last read first came from.
    pub fn supplier(&self) -> Option<String> {
        self.supplier.clone().or_else(|| self.request.trace.source.as_ref().and_then(Source::supplier))
    }

    fn not_cached(&self) -> PullError {
        PullError::Unknown(format!("it does not hold this from {}", *self.name))
    }

    /// A node that cannot reach the upstream says so at once, since the asker may be able to.
    fn chain(&self) -> Result<UpstreamChain, PullError> {
        if !self.may_fetch {
            return Err(self.not_cached());
        }
        let chain = self.reader.router.chain(&self.name, &self.request.requester)?;
        match self.reader.upstreams.are_all_down(&chain) {
            true => {
                Err(Failures::from(Failure::new(Cause::Broken, self.name.name(), "its endpoints are down"))
                    .into())
            }
            false => Ok(chain),
        }
    }

    /// The other rules are the asker's to apply, since it must learn what it is holding back.
    fn require_unlisted(&self, digest: &Digest) -> Result<(), PullError> {
        require_none(digest, self.reader.admission.policy.get().denial_of_digest(digest))
    }

    /// Takes in what the asker has recorded of a tag, and gives what this node has.
    pub async fn exchange_history(&self, tag: Tag, other: &TagHistory) -> TagHistory {
        let (admission, image) = (&self.reader.admission, ImageName::tagged(&self.name, tag.clone()));
        let policy = admission.policy.snapshot();
        let has_rule = policy.rule_for(&self.name).is_some_and(ImageRule::has_conditions);
        if policy.is_present() && admission.record.take_in(&image, other, has_rule).await {
            admission.look_again_at(&image);
        }
        admission.record.known(&self.name, &tag).await
    }

    pub fn parents_of(&self, part: &Digest) -> Vec<Digest> {
        self.reader.store.policy_record.digest(&self.name, part).parents
    }

    /// The file is opened for this request alone.
    pub async fn stored_blob(&mut self, digest: &Digest) -> Result<Blob, PullError> {
        self.require_unlisted(digest)?;
        let (store, key) = (&self.reader.store, digest.clone());
        let found = store.run(move |store| store.blobs.find(&key)).await?;
        let blob = found
            .filter(|blob| store.blobs.serves(&self.name, digest, blob))
            .ok_or_else(|| self.not_cached())?;
        self.supplier = blob.first_supplier();
        Ok(blob.into())
    }

    /// The blob at rest or on its way. With `may_begin`, one that is neither is sent for.
    pub async fn find_blob(
        &mut self,
        digest: &Digest,
        described_size: Option<u64>,
        may_begin: bool,
    ) -> Result<Blob, PullError> {
        self.require_unlisted(digest)?;
        // In this order, a download that ends meanwhile is not missed.
        if let Some(blob) = self.reader.proxy.blobs.running_download(&self.name, digest) {
            return Ok(blob);
        }
        match self.stored_blob(digest).await {
            Err(_) if may_begin => {}
            found => return found,
        }
        self.reader.proxy.blobs.start_download(&self.name, digest, self.chain()?, described_size)
    }

    /// Tells whether what was found is still waiting for endpoints that have all turned out to be down.
    pub fn is_cut_off(&self, found: &Blob) -> impl Fn() -> bool + use<> {
        let (upstreams, chain) = (
            self.reader.upstreams.clone(),
            self.reader.router.chain(&self.name, &self.request.requester).ok(),
        );
        let has_begun =
            if let BlobSource::Downloading(reader) = &found.source { Some(reader.has_begun()) } else { None };
        move || {
            has_begun
                .as_ref()
                .zip(chain.as_ref())
                .is_some_and(|(has_begun, chain)| !has_begun() && upstreams.are_all_down(chain))
        }
    }

    /// Waits until what was found can be read.
    pub async fn open_blob(&mut self, found: Blob, digest: &Digest) -> Result<Blob, PullError> {
        let BlobSource::Downloading(mut reader) = found.source else { return Ok(found) };
        reader.open(false).await?;
        if reader.has_overflowed() {
            return Err(io::Error::new(io::ErrorKind::StorageFull, "there is no room for the blob").into());
        }
        if matches!(reader.origin, Origin::Cached | Origin::Confirmed)
            && let Ok(blob) = self.stored_blob(digest).await
        {
            return Ok(blob);
        }
        self.request.trace.source = reader.source().cloned();
        Ok((*reader).into())
    }

    pub async fn manifest(&mut self, digest: &Digest) -> Result<Arc<Manifest>, PullError> {
        self.require_unlisted(digest)?;
        match self.chain() {
            Ok(_) => self.reader.manifest(&mut self.request, &Reference::Digest(digest.clone()), false).await,
            Err(cannot_fetch) => self.reader.stored_manifest(&self.name, digest).await.ok_or(cannot_fetch),
        }
    }

    /// As the upstream has it if this may fetch, and else as this node's clients would get it in an outage.
    pub async fn tag(
        &mut self,
        mutable_ref: MutableRef,
        rewritten: &Repository,
    ) -> Result<Tagged, PullError> {
        let reader = self.reader;
        if reader.router.rewritten(&self.name)? != *rewritten {
            return Err(PullError::Unknown(format!("it has other rewrite rules for {}", *self.name)));
        }
        if self.may_fetch {
            self.chain()?;
            reader.proxy.tags.current(&mut self.request, &self.name, mutable_ref.clone(), false).await?;
        } else if let Some(pinned) = self.pinned_tag(&mutable_ref, rewritten).await {
            return self.require_unlisted(&pinned.manifest.digest).map(|()| pinned);
        }
        let cached = reader.proxy.tags.cached(&self.name, &mutable_ref, Some(rewritten)).await;
        let cached = cached.ok_or_else(|| self.not_cached())?;
        self.require_unlisted(&cached.manifest.digest)?;
        let confirmed_ago = match self.request.trace.outcome {
            Some(Outcome::Miss | Outcome::Collapsed | Outcome::Revalidated) => Some(Duration::ZERO),
            Some(Outcome::Hit) => cached.confirmed_ago,
            _ => None,
        };
        Ok(Tagged { confirmed_ago, ..cached })
    }

    async fn pinned_tag(&self, mutable_ref: &MutableRef, rewritten: &Repository) -> Option<Tagged> {
        let MutableRef::Tag(tag) = mutable_ref else { return None };
        let manifest = self.reader.pinned_manifest(&self.name, &Reference::Tag(tag.clone())).await?;
        // Time 0, so that any tag confirmed by the upstream wins.
        let (digest, source) = (manifest.digest.clone(), "a peer's imported or pinned image".into());
        let record = TagRecord { digest, rewritten: rewritten.clone(), source, since: 0 };
        Some(Tagged { manifest, record, confirmed_ago: None })
    }
}
