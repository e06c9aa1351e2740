//! Imported and pinned content, which is served without asking the upstream.

use std::sync::Arc;

use super::{Blob, BlobSource, Call, Intent, PullError, Puller};
use crate::hosted::Lookup;
use crate::oci::{Digest, Manifest, Reference, RemoteName};

impl Puller {
    /// What is kept needs no endpoint, but it obeys `--allow` and `--deny`.
    pub(super) fn permits(&self, name: &RemoteName) -> bool {
        self.resolver.get().permit(name).is_ok()
    }

    /// Whether an image that may be served under this name has the manifest or blob.
    pub(super) fn is_kept(&self, name: &RemoteName, digest: &Digest) -> bool {
        self.store.kept().holder(name, digest).is_some() && self.permits(name)
    }

    /// The kept manifest that `reference` stands for, if it may be served.
    pub(super) fn kept_digest(&self, name: &RemoteName, reference: &Reference) -> Option<Digest> {
        self.store.kept().resolve(name, reference).filter(|_| self.permits(name))
    }

    /// The upstream is not asked about what is kept. A store that cannot be read makes a miss.
    pub(super) async fn kept_manifest(
        &self,
        name: &RemoteName,
        reference: &Reference,
    ) -> Option<Arc<Manifest>> {
        let digest = self.kept_digest(name, reference)?;
        self.hosted.image_manifest(name, &digest, Lookup::Optional).await.ok()?
    }

    /// A blob of an imported or pinned image that is in the shared storage.
    pub(super) async fn kept_remote_blob(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Option<Blob>, PullError> {
        let is_blob =
            self.store.kept().holder(name, digest).is_some_and(|image| image.blobs.contains(digest));
        match self.hosted.remote_size(digest).filter(|_| is_blob && self.permits(name)) {
            None => Ok(None),
            size if intent.is_head => Ok(Some(Blob { size, source: BlobSource::Elsewhere })),
            _ => self.download_stored(call, name, digest, intent).await.map(Some),
        }
    }
}
