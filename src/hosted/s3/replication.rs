//! Keeps one replica in step with the others.

use async_trait::async_trait;
use bytes::Bytes;

use super::S3Store;
use crate::hosted::{Forget, Replication};
use crate::oci::{Digest, ImageName};
use crate::storage::StorageError;
use crate::storage::disk::Verification;
use crate::storage::s3::{BucketError, Removal};

impl S3Store {
    /// Does on this disk what `rm` did on another replica's.
    async fn apply(&self, Removal { at, name, tags, content }: Removal, cache: &dyn Forget) {
        let tagged = tags.into_iter().map(|tag| ImageName::tagged(&name, tag));
        let images: Vec<_> = tagged.chain(content.iter().map(|it| ImageName::by_digest(&name, it))).collect();
        for image in images {
            cache.forget(&image).await;
            self.store.history.forget_pull(&image);
        }
        let released = self.bucket.images.release(&content).await;
        let unlinked =
            self.store.run(move |store| content.iter().try_for_each(|it| store.blobs.unlink(&name, it)));
        if let Err(error) = unlinked.await.and(released) {
            tracing::warn!(%error, "cannot remove an image from this replica's disk");
        }
        self.bucket.removals.note_applied(at).await;
    }
}

#[async_trait]
impl Replication for S3Store {
    fn has_replicas(&self) -> bool {
        true
    }

    fn is_behind(&self) -> bool {
        !self.bucket.follower.is_current() || self.bucket.removals.are_pending()
    }

    async fn catch_up(&self, cache: &dyn Forget) {
        self.bucket.follower.catch_up().await;
        if self.bucket.removals.are_pending() {
            let _alone = self.removing.lock().await;
            for removal in self.bucket.removals.after(self.bucket.removals.applied()) {
                self.apply(removal, cache).await;
            }
        }
    }

    async fn refresh(&self) -> Result<(), StorageError> {
        Ok(self.bucket.follower.refresh().await?)
    }

    async fn settle(&self) {
        tokio::join!(self.bucket.follower.settle(), self.bucket.saved.save_state());
    }

    fn outage(&self) -> Option<String> {
        self.bucket.health.outage()
    }

    fn check_outage(&self) -> Result<(), StorageError> {
        self.outage().map_or(Ok(()), |cause| Err(BucketError::Unavailable(cause).into()))
    }

    fn remote_size(&self, digest: &Digest) -> Option<u64> {
        self.bucket.objects.size(digest)
    }

    fn remote_digests(&self) -> Vec<Digest> {
        self.bucket.objects.digests()
    }

    async fn remote_document(&self, digest: &Digest) -> Option<Bytes> {
        self.bucket.objects.document(digest).await.ok()
    }

    fn download_error(&self, digest: &Digest) -> StorageError {
        self.bucket.objects.download_error(digest).into()
    }

    async fn verify_remote(&self, report: &mut Verification) -> Result<(), StorageError> {
        Ok(self.bucket.objects.verify(report).await?)
    }
}
