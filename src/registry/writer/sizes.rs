//! Checks the sizes that a pushed manifest gives. Clients that pull it trust them.

use std::sync::Arc;

use super::{PushError, Writer};
use crate::oci::{Manifest, ManifestError, Part, Repository};

fn parts(manifest: &Manifest) -> impl Iterator<Item = &Part> {
    manifest.blobs().chain(&manifest.children)
}

impl Writer {
    /// Compares with what the repository has, and with the `children` that it is about to get.
    pub(super) async fn check_sizes(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
        children: &[Arc<Manifest>],
    ) -> Result<(), PushError> {
        let mut sizes = self.hosted.part_sizes(repository, manifest).await?;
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
}
