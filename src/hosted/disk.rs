//! Hosted content in the data directory.

mod uploads;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use uuid::Uuid;

use self::uploads::DiskUpload;
use super::memory::ManifestMemory;
use super::{ByteStream, HostedBlob, Images, Lookup, Pruning, Replication, Repositories, Upload, WriteError};
use crate::oci::{
    Algorithm, Descriptor, Digest, ImageName, Manifest, NamesQuery, Part, Reference, ReferrersQuery,
    RemoteName, Repository, Tag,
};
use crate::storage::StorageError;
use crate::storage::disk::{PinnedImage, PutError, StagedContent, Store, cache_cost};
use crate::storage::pushed::{Decide, Deletion, Freed, RepositoryContents, Use};

pub struct DiskStore {
    store: Arc<Store>,
    image_manifests: ManifestMemory,
    /// A page of referrers can take 20 MiB while it is read.
    referrer_reads: tokio::sync::Semaphore,
}

impl DiskStore {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            image_manifests: ManifestMemory::default(),
            referrer_reads: tokio::sync::Semaphore::new(4),
        }
    }

    /// Runs `work` off the runtime's threads, with copies of what it needs.
    fn run<K, T>(
        &self,
        repository: &Repository,
        key: &K,
        work: impl FnOnce(&Arc<Store>, &Repository, &K) -> T + Send + 'static,
    ) -> impl Future<Output = T>
    where
        K: Clone + Send + 'static,
        T: Send + 'static,
    {
        let (repository, key) = (repository.clone(), key.clone());
        self.store.run(move |store| work(store, &repository, &key))
    }
}

#[async_trait]
impl Repositories for DiskStore {
    fn has_repository(&self, repository: &Repository) -> bool {
        self.store.repositories.is_pushed(repository)
    }

    async fn catalog(&self, query: NamesQuery) -> Result<Vec<Repository>, StorageError> {
        Ok(self.store.run(move |store| store.repositories.catalog_page(&query)).await?)
    }

    async fn tags(&self, repository: &Repository, query: NamesQuery) -> Result<Vec<Tag>, StorageError> {
        Ok(self.run(repository, &(), move |store, it, ()| store.repositories.tags_page(it, &query)).await?)
    }

    fn known_tags(&self) -> io::Result<Vec<(Repository, Vec<Tag>)>> {
        let with_tags = |repository| self.store.repositories.tags(&repository).map(|tags| (repository, tags));
        self.store.repositories.catalog()?.into_iter().map(with_tags).collect()
    }

    async fn referrers(
        &self,
        repository: &Repository,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Vec<Descriptor>, StorageError> {
        let (_turn, query) = (self.referrer_reads.acquire().await, query.clone());
        Ok(self
            .run(repository, subject, move |store, it, subject| {
                store.repositories.referrers(it, subject, &query)
            })
            .await?)
    }

    async fn manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        let found = self
            .run(repository, reference, |store, it, reference| store.repositories.manifest(it, reference));
        Ok(found.await?.map(Arc::new))
    }

    async fn blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        is_head: bool,
        lookup: Lookup,
    ) -> Result<Option<HostedBlob>, StorageError> {
        let found = self.run(repository, digest, move |store, repository, digest| {
            if is_head {
                store.repositories.renew_blob(repository, digest);
            }
            store.repositories.blob(repository, digest)
        });
        match found.await {
            Err(_) if lookup == Lookup::Optional => Ok(None),
            found => Ok(found?.map(HostedBlob::OnDisk)),
        }
    }

    async fn missing_parts(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<Vec<Part>, WriteError> {
        Ok(self
            .run(repository, manifest, |store, it, manifest| store.repositories.missing_parts(it, manifest))
            .await?)
    }

    async fn part_sizes(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<HashMap<Digest, u64>, WriteError> {
        let sizes = self.run(repository, manifest, |store, repository, manifest| {
            let size = |(Part { digest, .. }, _)| {
                store.repositories.size(repository, &digest).map(|size| Some((digest, size?))).transpose()
            };
            manifest.distinct_parts().filter_map(size).collect::<io::Result<_>>()
        });
        Ok(sizes.await?)
    }

    async fn link_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool, WriteError> {
        Ok(self
            .run(repository, digest, |store, it, digest| store.repositories.adopt_blob(it, digest))
            .await?)
    }

    async fn put_manifest(
        &self,
        repository: &Repository,
        children: &[Arc<Manifest>],
        manifest: &Arc<Manifest>,
        tag: Option<&Tag>,
    ) -> Result<(), WriteError> {
        let (children, tag) = (children.to_vec(), tag.cloned());
        let put = self.run(repository, manifest, move |store, repository, manifest| {
            // The first manifest hides the upstream's repository, so all must fit before any is stored.
            if !children.is_empty() {
                let costs = children.iter().chain([manifest]).map(|it| cache_cost(it.bytes.len() as u64));
                store.space.check_room_outside_cap(costs.sum())?;
            }
            children.iter().try_for_each(|child| store.repositories.put_manifest(repository, child, None))?;
            store.repositories.put_manifest(repository, manifest, tag.as_ref())
        });
        put.await.map_err(|error| match error {
            PutError::Missing(digest) => WriteError::Missing(digest),
            PutError::Disk(error) => error.into(),
        })
    }

    async fn delete_manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<bool, WriteError> {
        Ok(self
            .run(repository, reference, |store, it, reference| {
                store.repositories.delete_manifest(it, reference)
            })
            .await?)
    }

    async fn delete_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool, WriteError> {
        Ok(self
            .run(repository, digest, |store, it, digest| store.repositories.delete_blob(it, digest))
            .await?)
    }

    async fn put_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        bytes: ByteStream<'_>,
    ) -> Result<(), WriteError> {
        DiskUpload::start(&self.store, repository, digest.algorithm())
            .await?
            .whole(repository, digest, bytes)
            .await
    }

    async fn start_upload(&self, repository: &Repository, algorithm: Algorithm) -> Result<Uuid, WriteError> {
        Ok(DiskUpload::start(&self.store, repository, algorithm).await?.id())
    }

    async fn upload(&self, repository: &Repository, id: Uuid) -> Result<Option<Box<dyn Upload>>, WriteError> {
        Ok(self.store.uploads.resume(repository, id).await.map(|upload| Box::new(DiskUpload(upload)) as _))
    }
}

#[async_trait]
impl Pruning for DiskStore {
    async fn contents(&self, repository: &Repository) -> Result<RepositoryContents, StorageError> {
        let none = RepositoryContents::default();
        Ok(self.run(repository, &(), move |store, it, ()| store.repositories.contents(it, &none)).await?)
    }

    fn size(&self, digest: &Digest) -> Option<u64> {
        self.store.blobs.durable_size(digest)
    }

    async fn note_uses(&self, repository: &Repository, uses: Vec<(Digest, Use)>) -> Result<(), StorageError> {
        self.run(repository, &(), move |store, repository, ()| {
            let used = uses.iter().filter(|(_, seen)| *seen != Use::BeingPulled);
            store.repositories.note_uses(repository, used.map(|(digest, _)| digest));
            Ok(())
        })
        .await
    }

    async fn prune(
        &self,
        repository: &Repository,
        known: RepositoryContents,
        decide: Decide,
    ) -> Result<Deletion, StorageError> {
        Ok(self
            .run(repository, &(), move |store, it, ()| store.repositories.prune(it, &known, &decide))
            .await?)
    }

    async fn free(&self, digests: HashSet<Digest>, _: u64) -> Result<Freed, StorageError> {
        Ok(Freed { now: self.store.run(move |store| store.collector.release(&digests)).await?, later: 0 })
    }
}

#[async_trait]
impl Images for DiskStore {
    /// A damaged image can be fetched again, so a disk that cannot be read always makes a miss.
    async fn image_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        _: Lookup,
    ) -> Result<Option<Arc<Manifest>>, StorageError> {
        Ok(self.image_manifests.get_or_read(&self.store, name, digest).await)
    }

    fn add_image(&self, name: &ImageName, image: &PinnedImage, staged: &StagedContent) -> anyhow::Result<()> {
        Ok(self.store.pin_files.add(name, image, staged)?)
    }

    fn add_pushed_blobs(
        &self,
        repository: &Repository,
        digests: BTreeSet<Digest>,
        staged: &StagedContent,
    ) -> anyhow::Result<()> {
        Ok(self.store.repositories.add_blobs(repository, &digests, staged)?)
    }

    fn drop_images(&self, names: &[ImageName]) -> anyhow::Result<()> {
        Ok(names.iter().try_for_each(|name| self.store.pin_files.remove(name))?)
    }
}

impl Replication for DiskStore {}
