//! Checks the sizes that a pushed manifest gives. Clients that pull it trust them.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use super::{PushError, Pusher};
use crate::oci::{Digest, Manifest, ManifestError, Part, Reference, Repository};
use crate::store::Store;

fn parts(manifest: &Manifest) -> impl Iterator<Item = &Part> {
    manifest.blobs().chain(&manifest.children)
}

impl Pusher {
    /// Compares with what the repository has, and with the `children` that it is about to get.
    pub(super) async fn check_sizes(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
        children: &[Arc<Manifest>],
    ) -> Result<(), PushError> {
        let mut sizes = self.stored_sizes(repository, manifest).await?;
        sizes.extend(children.iter().map(|child| (child.digest.clone(), child.bytes.len() as u64)));
        for Part { digest, size: stated, .. } in parts(manifest) {
            if let Some(&actual) = sizes.get(digest).filter(|actual| *actual != stated) {
                return Err(
                    ManifestError::WrongSize { digest: digest.clone(), stated: *stated, actual }.into()
                );
            }
        }
        Ok(())
    }

    /// Only of the repository's own content, so that naming a digest tells nothing about another's.
    async fn stored_sizes(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<HashMap<Digest, u64>, PushError> {
        let Some(bucket) = self.puller.bucket() else {
            let (repository, manifest) = (repository.clone(), manifest.clone());
            let read = move |store: &Arc<Store>| {
                let size = |(Part { digest, .. }, _)| {
                    store.pushed_size(&repository, &digest).map(|size| Some((digest, size?))).transpose()
                };
                manifest.distinct_parts().filter_map(size).collect::<io::Result<_>>()
            };
            return Ok(self.store.run(read).await?);
        };
        // Another replica may have taken the upload.
        if !bucket.lacking(repository, manifest).is_empty() {
            bucket.refresh().await?;
        }
        let size = |Part { digest, .. }: &Part| {
            let is_own = bucket.has_blob(repository, digest)
                || bucket.pushed_manifest(repository, &Reference::Digest(digest.clone())).is_some();
            Some((digest.clone(), bucket.kept_size(digest).filter(|_| is_own)?))
        };
        Ok(parts(manifest).filter_map(size).collect())
    }
}
