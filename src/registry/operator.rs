//! Reads made for the operator's commands. They take the clients' routes, and leave no record of a pull.

use std::sync::Arc;

use super::Reader;
use crate::oci::MutableRef;
use crate::oci::{Descriptor, Digest, ImageName, Index, Manifest, RemoteName};
use crate::proxy::{Blob, Intent, PullError};
use crate::routing::Caller;
use crate::storage::StorageError;

impl Reader {
    /// With the reason, if it is a cached copy that the upstream did not confirm.
    pub async fn image_manifest(
        &self,
        ImageName { name, reference }: &ImageName,
    ) -> Result<(Arc<Manifest>, Option<String>), PullError> {
        let mut request = self.own_request(Caller::Operator, name);
        let manifest = self.manifest(&mut request, reference, false).await?;
        Ok((manifest, request.trace.stale_reason))
    }

    /// Those that are not imported or pinned. Unless it `may_dial`, as they were last seen.
    pub async fn image_referrers(
        &self,
        name: &RemoteName,
        subject: &Digest,
        may_dial: bool,
    ) -> Result<Vec<Descriptor>, PullError> {
        let (mut request, mutable_ref) =
            (self.own_request(Caller::Operator, name), MutableRef::Referrers(subject.clone()));
        let permit = self.router.permit(request.caller, name)?;
        let list = match may_dial {
            true => Some(self.proxy.tags.current(&mut request, &permit, mutable_ref, false).await?),
            false => self.proxy.tags.cached(&permit, &mutable_ref, None).await.map(|cached| cached.manifest),
        };
        let index = list.and_then(|list| serde_json::from_slice::<Index>(&list.bytes).ok());
        Ok(index.unwrap_or_default().manifests)
    }

    pub async fn image_blob(&self, name: &RemoteName, digest: &Digest) -> Result<Blob, PullError> {
        // The command decides what to fetch, so nothing is prefetched.
        let intent = Intent { is_partial: true, ..Intent::WHOLE };
        let found = self.blob(&mut self.own_request(Caller::Operator, name), digest, intent).await;
        found.map_err(|error| match self.hosted.download_error(digest) {
            lost @ StorageError::Lost(_) if self.store.pins.image_with(name, digest).is_some() => lost.into(),
            _ => error,
        })
    }
}
