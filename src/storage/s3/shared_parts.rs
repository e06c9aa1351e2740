//! Gives the cache its own copy of what a cached image shares with an imported or pinned one. Those
//! parts are served from `kept/`, where collection deletes them once the other image is gone.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;

use super::cache::Link;
use super::{Bucket, BucketError, Result};
use crate::oci::{Digest, Manifest, RemoteName};
use crate::storage::disk::StagedBlob;
use crate::util::task::{PumpError, pump};

impl Bucket {
    pub(super) async fn cache_shared_parts(&self, name: &RemoteName, manifest: &Manifest) -> Result<()> {
        let kept = &self.store.pins;
        if kept.image_with(name, &manifest.digest).is_some() {
            return Ok(());
        }
        let parts = |manifest: &Manifest| manifest.distinct_parts().map(|it| it.0.digest).collect::<Vec<_>>();
        let (mut waiting, mut seen) = (parts(manifest), HashSet::new());
        while let Some(digest) = waiting.pop() {
            let Some((image, size)) = kept.image_with(name, &digest).zip(self.kept_size(&digest)) else {
                continue;
            };
            if !seen.insert(digest.clone()) {
                continue;
            }
            let media_type = image.manifests.get(&digest).cloned();
            if let Some(media_type) = &media_type {
                waiting.extend(parts(&self.kept_manifest(&digest, media_type).await?));
            }
            let link = Link { name: name.clone(), digest: digest.clone(), size, media_type, supplier: None };
            match self.write_content(link, self.kept_file(&digest)).await {
                Err(BucketError::Lost(_)) => {}
                result => result?,
            }
        }
        Ok(())
    }

    /// Verified content that the journal names, from the disk or else from the bucket.
    async fn kept_file(&self, digest: &Digest) -> Result<Arc<File>> {
        let key = digest.clone();
        if let Some((file, _)) = self.store.run(move |store| store.blobs.peek_file(&key)).await {
            return Ok(file);
        }
        let lost = || BucketError::Lost(digest.clone());
        let object = self.object(digest).ok_or_else(lost)?;
        let reading = self.client.open(&object.id.key(), 0).await?.ok_or_else(lost)?;
        let algorithm = digest.algorithm();
        let intake = self.store.run(move |store| StagedBlob::new(&store.blobs, algorithm)).await?;
        match pump(reading.chunks, intake).await {
            (intake, Ok(())) => (intake.digest() == *digest).then_some(intake.file).ok_or_else(lost),
            (_, Err(PumpError::Source(error))) => Err(error),
            (_, Err(PumpError::Sink(error))) => Err(error.into()),
        }
    }
}
