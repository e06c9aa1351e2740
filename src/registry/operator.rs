//! Reads made for the operator's commands. They take the clients' routes, and leave no record of a pull.

use std::sync::Arc;

use super::Reader;
use crate::hosted::Lookup;
use crate::oci::MutableRef;
use crate::oci::{Descriptor, Digest, ImageName, Index, Manifest, RemoteName};
use crate::proxy::{Blob, Intent, PullError, RequestContext};
use crate::routing::{Caller, Permit};

impl Reader {
    fn for_operator(&self, name: &RemoteName) -> Result<(RequestContext, Permit), PullError> {
        Ok((self.own_request(Caller::Operator, name), self.router.permit(Caller::Operator, name)?))
    }

    /// With the reason, if it is a cached copy that the upstream did not confirm.
    pub async fn image_manifest(
        &self,
        ImageName { name, reference }: &ImageName,
    ) -> Result<(Arc<Manifest>, Option<String>), PullError> {
        // An imported or pinned tag stands only where it does for clients.
        if let Some(digest) = self.store.pins.resolve(name, reference)
            && self.router.permit(Caller::Client, name).is_ok()
        {
            for lookup in [Lookup::Optional, Lookup::Required] {
                if let Some(manifest) = self.hosted.image_manifest(name, &digest, lookup).await? {
                    return Ok((manifest, None));
                }
            }
        }
        let (mut request, permit) = self.for_operator(name)?;
        let manifest = self.proxy.manifest(&mut request, &permit, reference, false).await?;
        Ok((manifest, request.trace.stale_reason))
    }

    /// Those that are not imported or pinned. Unless it `may_dial`, as they were last seen.
    pub async fn image_referrers(
        &self,
        name: &RemoteName,
        subject: &Digest,
        may_dial: bool,
    ) -> Result<Vec<Descriptor>, PullError> {
        let ((mut request, permit), mutable_ref) =
            (self.for_operator(name)?, MutableRef::Referrers(subject.clone()));
        let list = match may_dial {
            true => Some(self.proxy.by_mutable_ref(&mut request, &permit, mutable_ref, false).await?),
            false => self.proxy.cached_tag(&permit, &mutable_ref, None).await.map(|cached| cached.manifest),
        };
        let index = list.and_then(|list| serde_json::from_slice::<Index>(&list.bytes).ok());
        Ok(index.unwrap_or_default().manifests)
    }

    pub async fn image_blob(&self, name: &RemoteName, digest: &Digest) -> Result<Blob, PullError> {
        let (mut request, permit) = self.for_operator(name)?;
        if let Some(blob) = self.proxy.blob_on_disk(&permit, digest).await {
            return Ok(blob.into());
        }
        // The command decides what to fetch, so nothing is prefetched.
        let intent = Intent { is_partial: true, ..Intent::WHOLE };
        match self.is_kept(&permit, digest) && self.proxy.shared_cache().is_some() {
            true => self.download_stored(&mut request, &permit, digest, intent).await,
            false => self.fetch_blob(&mut request, &permit, digest, intent).await,
        }
    }
}
