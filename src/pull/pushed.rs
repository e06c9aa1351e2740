//! Reads of pushed repositories, which are in the store, or in the bucket if there is one.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::{Blob, BlobSource, Call, Intent, Outcome, PullError, Puller};
use crate::bucket::{Bucket, own_name};
use crate::oci::{
    Descriptor, Digest, Manifest, NamesQuery, Reference, ReferrersQuery, RemoteName, Repository, Tag,
};
use crate::resolve::Target;

/// A page of referrers can take 20 MiB while it is read.
static REFERRER_READS: Semaphore = Semaphore::const_new(4);

impl Puller {
    /// Never waits.
    pub fn is_pushed(&self, repository: &Repository) -> bool {
        self.bucket().map_or_else(|| self.store.is_pushed(repository), |bucket| bucket.is_pushed(repository))
    }

    /// The repositories that have a manifest, sorted.
    pub async fn catalog(&self, query: NamesQuery) -> Result<Vec<Repository>, PullError> {
        match self.known_bucket().await? {
            Some(bucket) => Ok(bucket.catalog_page(&query)),
            None => Ok(self.store.run(move |store| store.catalog_page(&query)).await?),
        }
    }

    /// Part of what [`Self::tags`] gives, if the name is that of a pushed repository.
    pub async fn pushed_tags_page(
        &self,
        call: &mut Call,
        query: NamesQuery,
    ) -> Result<Option<Vec<Tag>>, PullError> {
        let repository = match self.resolve(call)? {
            Target::Local(repository) if self.is_pushed(&repository) => repository,
            _ => return Ok(None),
        };
        call.trace.outcome = Some(Outcome::Local);
        Ok(Some(match self.known_bucket().await? {
            Some(bucket) => bucket.pushed_tags_page(&repository, &query),
            None => self.store.run(move |store| store.pushed_tags_page(&repository, &query)).await?,
        }))
    }

    /// Sorted.
    pub(super) async fn pushed_tags(&self, repository: &Repository) -> Result<Vec<Tag>, PullError> {
        let key = repository.clone();
        match self.known_bucket().await? {
            Some(bucket) => Ok(bucket.pushed_tags(repository)),
            None => Ok(self.store.run(move |store| store.pushed_tags(&key)).await?),
        }
    }

    /// At least those on the page, and the one after them.
    pub(super) async fn pushed_referrers(
        &self,
        repository: &Repository,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Vec<Descriptor>, PullError> {
        let key = (repository.clone(), subject.clone(), query.clone());
        match self.known_bucket().await? {
            Some(bucket) => Ok(bucket.pushed_referrers(repository, subject, query)?),
            None => {
                let _turn = REFERRER_READS.acquire().await;
                Ok(self.store.run(move |store| store.pushed_referrers(&key.0, &key.1, &key.2)).await?)
            }
        }
    }

    pub async fn pushed_manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<Option<Arc<Manifest>>, PullError> {
        let Some(bucket) = self.bucket() else {
            let key = (repository.clone(), reference.clone());
            return Ok(self
                .store
                .run(move |store| store.pushed_manifest(&key.0, &key.1))
                .await?
                .map(Arc::new));
        };
        if bucket.pushed_manifest(repository, reference).is_none() {
            self.confirm_absence().await?;
        }
        let Some((digest, media_type)) = bucket.pushed_manifest(repository, reference) else {
            return Ok(None);
        };
        Ok(Some(self.manifest_in_journal(bucket, &digest, &media_type).await?))
    }

    /// As the state has it now. Uploads are not settled, so the caller refreshes it before a miss counts.
    pub(super) async fn pushed_blob_in(
        self: &Arc<Self>,
        bucket: &Bucket,
        call: &mut Call,
        repository: &Repository,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Option<Blob>, PullError> {
        if intent.is_head {
            bucket.renew_blob(repository, digest).await;
        }
        if !bucket.has_blob(repository, digest) {
            return Ok(None);
        }
        let key = digest.clone();
        let blob = if intent.is_head {
            bucket.kept_size(digest).map(|size| Blob { size: Some(size), source: BlobSource::Elsewhere })
        } else if let Ok(Some(stored)) = self.store.run(move |store| store.find(&key)).await {
            Some(stored.into())
        } else {
            return self.blob_in_bucket(bucket, call, &own_name(), digest, intent).await.map(Some);
        };
        call.trace.outcome = Some(Outcome::Local);
        Ok(blob)
    }

    pub(super) async fn pushed_blob(
        self: &Arc<Self>,
        call: &mut Call,
        repository: &Repository,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Option<Blob>, PullError> {
        let Some(bucket) = self.bucket() else {
            let key = (repository.clone(), digest.clone());
            let found = self.store.run(move |store| store.pushed_blob(&key.0, &key.1)).await?;
            call.trace.outcome = found.as_ref().map(|_| Outcome::Local).or(call.trace.outcome);
            return Ok(found.map(Blob::from));
        };
        if !bucket.has_blob(repository, digest) || (intent.is_head && bucket.kept_size(digest).is_none()) {
            bucket.refresh().await?;
        }
        self.pushed_blob_in(bucket, call, repository, digest, intent).await
    }

    /// Where an offline miss looks next.
    pub(super) fn pushed_stand_ins(&self, name: &RemoteName) -> Vec<Repository> {
        self.resolver.get().stand_ins(name).filter(|name| self.is_pushed(name)).collect()
    }

    /// The error for what an offline miss did not find among them either.
    pub(super) async fn offline_miss(&self, name: RemoteName) -> PullError {
        // For their sake its cache was not waited for.
        let passed_over = self.bucket().and_then(|bucket| bucket.trouble());
        match passed_over.filter(|_| !self.pushed_stand_ins(&name).is_empty()) {
            Some(cause) => crate::bucket::BucketError::Unavailable(cause).into(),
            None => self.confirm_absence().await.err().unwrap_or(PullError::Offline(name)),
        }
    }
}
