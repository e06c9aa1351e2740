//! Hosted content in a bucket that replicas share. The local disk only caches it.

mod pruning;
mod replication;
mod uploads;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::runtime::Handle;
use uuid::Uuid;

use self::uploads::S3Upload;
use super::memory::ManifestMemory;
use super::{ByteStream, HostedBlob, Images, Lookup, Replication, Repositories, Upload, WriteError};
use crate::oci::{
    Algorithm, Descriptor, Digest, ImageName, Manifest, NamesQuery, Part, Reference, ReferrersQuery,
    RemoteName, Repository, Tag,
};
use crate::storage::StorageError;
use crate::storage::disk::{PinnedImage, StagedContent, Store};
use crate::storage::s3::{Bucket, BucketError};

pub struct S3Store {
    bucket: Arc<Bucket>,
    store: Arc<Store>,
    manifests: ManifestMemory,
    /// Held while removals are applied to this disk.
    removing: tokio::sync::Mutex<()>,
    /// For the methods that block.
    runtime: Handle,
}

impl From<BucketError> for WriteError {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::Missing(digest) => Self::Missing(digest),
            BucketError::Disk(error) => error.into(),
            error => Self::Unavailable(error.to_string()),
        }
    }
}

impl S3Store {
    pub fn new(bucket: Arc<Bucket>, store: Arc<Store>) -> Self {
        let (manifests, removing) = Default::default();
        Self { bucket, store, manifests, removing, runtime: Handle::current() }
    }

    /// Fails if the journal has never been read here, and cannot be now.
    async fn known(&self) -> Result<&Bucket, StorageError> {
        if !self.bucket.follower.is_known() {
            self.bucket.follower.refresh().await?;
        }
        Ok(&self.bucket)
    }

    async fn read_manifest(&self, digest: &Digest, media_type: &str) -> Result<Arc<Manifest>, StorageError> {
        if let Some(manifest) = self.manifests.get(digest).filter(|it| it.media_type == media_type) {
            self.store.blobs.touch(digest);
            return Ok(manifest);
        }
        Ok(self.manifests.insert(self.bucket.objects.manifest(digest, media_type).await?))
    }
}

#[async_trait]
impl Repositories for S3Store {
    fn has_repository(&self, repository: &Repository) -> bool {
        self.bucket.repositories.contains(repository)
    }

    async fn catalog(&self, query: NamesQuery) -> Result<Vec<Repository>, StorageError> {
        Ok(self.known().await?.repositories.names_page(&query))
    }

    async fn tags(&self, repository: &Repository, query: NamesQuery) -> Result<Vec<Tag>, StorageError> {
        Ok(self.known().await?.repositories.tags_page(repository, &query))
    }

    fn known_tags(&self) -> std::io::Result<Vec<(Repository, Vec<Tag>)>> {
        Ok(self
            .bucket
            .repositories
            .names()
            .into_iter()
            .map(|it| (it.clone(), self.bucket.repositories.tags(&it)))
            .collect())
    }

    async fn referrers(
        &self,
        repository: &Repository,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Vec<Descriptor>, StorageError> {
        Ok(self.known().await?.repositories.referrers(repository, subject, query)?)
    }

    async fn manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        if self.bucket.repositories.manifest(repository, reference).is_none() {
            self.confirm_absence().await?;
        }
        match self.bucket.repositories.manifest(repository, reference) {
            Some((digest, media_type)) => self.read_manifest(&digest, &media_type).await.map(Some),
            None => Ok(None),
        }
    }

    async fn blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        is_head: bool,
        lookup: Lookup,
    ) -> Result<Option<HostedBlob>, StorageError> {
        let bucket = &self.bucket;
        // An upload is acknowledged before other replicas know of it.
        let seems_missing = !bucket.repositories.has_blob(repository, digest)
            || (is_head && bucket.objects.size(digest).is_none());
        match lookup {
            Lookup::Required if seems_missing => bucket.follower.refresh().await?,
            Lookup::Required => {}
            Lookup::Optional => bucket.follower.refresh_if_prompt().await,
        }
        if is_head {
            bucket.repositories.renew_blob(repository, digest).await;
        }
        if !bucket.repositories.has_blob(repository, digest) {
            return Ok(None);
        }
        let (size, key) = (bucket.objects.size(digest), digest.clone());
        Ok(if is_head {
            size.map(|_| HostedBlob::Remote(size))
        } else if let Ok(Some(stored)) = self.store.run(move |store| store.blobs.find(&key)).await {
            Some(HostedBlob::OnDisk(stored))
        } else {
            Some(HostedBlob::Remote(size))
        })
    }

    async fn missing_parts(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<Vec<Part>, WriteError> {
        self.bucket.follower.refresh().await?;
        Ok(self.bucket.repositories.missing_parts(repository, manifest))
    }

    async fn part_sizes(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<HashMap<Digest, u64>, WriteError> {
        let bucket = &self.bucket;
        // Another replica may have taken the upload.
        if !bucket.repositories.missing_parts(repository, manifest).is_empty() {
            bucket.follower.refresh().await?;
        }
        let size = |(Part { digest, .. }, _)| {
            let is_own = bucket.repositories.has_blob(repository, &digest)
                || bucket.repositories.manifest(repository, &Reference::Digest(digest.clone())).is_some();
            bucket.objects.size(&digest).filter(|_| is_own).map(|size| (digest, size))
        };
        Ok(manifest.distinct_parts().filter_map(size).collect())
    }

    async fn link_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool, WriteError> {
        Ok(self.bucket.repositories.link_blob(repository, digest).await?)
    }

    async fn put_manifest(
        &self,
        repository: &Repository,
        children: &[Arc<Manifest>],
        manifest: &Arc<Manifest>,
        tag: Option<&Tag>,
    ) -> Result<(), WriteError> {
        for child in children {
            self.bucket.repositories.put_manifest(repository, child, None).await?;
        }
        self.bucket.repositories.put_manifest(repository, manifest, tag).await?;
        self.bucket.follower.settle().await;
        Ok(())
    }

    async fn delete_manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<bool, WriteError> {
        Ok(self.bucket.repositories.delete_manifest(repository, reference).await?)
    }

    async fn delete_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool, WriteError> {
        Ok(self.bucket.repositories.delete_blob(repository, digest).await?)
    }

    async fn put_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        bytes: ByteStream<'_>,
    ) -> Result<(), WriteError> {
        uploads::whole(&self.bucket, repository, digest, bytes).await
    }

    async fn start_upload(&self, repository: &Repository, algorithm: Algorithm) -> Result<Uuid, WriteError> {
        Ok(self.bucket.uploads.start(repository, algorithm).await?.id)
    }

    async fn upload(&self, repository: &Repository, id: Uuid) -> Result<Option<Box<dyn Upload>>, WriteError> {
        let upload = self.bucket.uploads.get(repository, id).await?;
        Ok(upload.map(|upload| Box::new(S3Upload { bucket: self.bucket.clone(), upload }) as _))
    }
}

#[async_trait]
impl Images for S3Store {
    async fn image_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        lookup: Lookup,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        if lookup == Lookup::Optional && self.outage().is_some() {
            return Ok(self.manifests.get_or_read(&self.store, name, digest).await);
        }
        let image = self.store.pins.image_with(name, digest);
        let Some(media_type) = image.as_ref().and_then(|image| image.manifests.get(digest)) else {
            return Ok(None);
        };
        match self.read_manifest(digest, media_type).await {
            Err(_) if lookup == Lookup::Optional => Ok(None),
            found => found.map(Some),
        }
    }

    fn add_image(&self, name: &ImageName, image: &PinnedImage, staged: &StagedContent) -> anyhow::Result<()> {
        Ok(self.runtime.block_on(self.bucket.images.add(name, image, staged))?)
    }

    fn add_pushed_blobs(
        &self,
        repository: &Repository,
        digests: BTreeSet<Digest>,
        staged: &StagedContent,
    ) -> anyhow::Result<()> {
        Ok(self.runtime.block_on(self.bucket.repositories.add_blobs(repository, digests, staged))?)
    }

    fn drop_images(&self, names: &[ImageName]) -> anyhow::Result<()> {
        Ok(self.runtime.block_on(self.bucket.images.unpin(names))?)
    }

    fn purge_images(
        &self,
        name: &RemoteName,
        images: &[ImageName],
        content: &[Digest],
    ) -> anyhow::Result<()> {
        if images.is_empty() {
            return Ok(());
        }
        Ok(self.runtime.block_on(self.bucket.images.remove(name, images, content))?)
    }
}
