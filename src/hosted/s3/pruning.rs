//! Listing and pruning in a bucket.

use std::collections::HashSet;

use async_trait::async_trait;

use super::S3Store;
use crate::hosted::Pruning;
use crate::oci::{Digest, Repository};
use crate::storage::StorageError;
use crate::storage::pushed::{Decide, Deletion, Freed, RepositoryContents, Use};

#[async_trait]
impl Pruning for S3Store {
    async fn contents(&self, repository: &Repository) -> Result<RepositoryContents, StorageError> {
        Ok(self.known().await?.pruning.contents(repository))
    }

    fn size(&self, digest: &Digest) -> Option<u64> {
        self.bucket.objects.size(digest)
    }

    async fn note_uses(&self, repository: &Repository, uses: Vec<(Digest, Use)>) -> Result<(), StorageError> {
        Ok(self.bucket.pruning.note_uses(repository, uses).await?)
    }

    async fn prune(
        &self,
        repository: &Repository,
        _: RepositoryContents,
        decide: Decide,
    ) -> Result<Deletion, StorageError> {
        Ok(self.bucket.pruning.prune(repository, decide).await?)
    }

    async fn free(&self, digests: HashSet<Digest>, active: u64) -> Result<Freed, StorageError> {
        // Until then another replica may still answer with them.
        self.bucket.follower.settle().await;
        let copies: Vec<_> = digests.iter().cloned().collect();
        let freed = self.bucket.pruning.free(digests, active).await?;
        Ok(self.bucket.images.release(&copies).await.map(|()| freed)?)
    }
}
