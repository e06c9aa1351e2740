//! Content that exists only here: pushed repositories, and imported and pinned images.
//!
//! It is on the local disk, or in a bucket that replicas share. `app` chooses, and nothing else asks which.

mod disk;
mod memory;
mod s3;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use uuid::Uuid;

pub use self::disk::DiskStore;
pub use self::s3::S3Store;
use crate::oci::{
    Algorithm, Descriptor, Digest, ImageName, Manifest, NamesQuery, Part, Reference, ReferrersQuery,
    RemoteName, Repository, Tag,
};
use crate::storage::StorageError;
use crate::storage::disk::{PinnedImage, StagedContent, StoredBlob, UploadError, Verification};
use crate::storage::pushed::{Decide, Deletion, Freed, RepositoryContents, Use};

pub trait HostedStore: Repositories + Pruning + Images + Replication {}

impl<T: Repositories + Pruning + Images + Replication> HostedStore for T {}

/// Pushed repositories. A write returns once it is on stable storage.
#[async_trait]
pub trait Repositories: Send + Sync {
    /// Whether it has a manifest. Never waits.
    fn has_repository(&self, repository: &Repository) -> bool;

    /// Sorted.
    async fn catalog(&self, query: NamesQuery) -> Result<Vec<Repository>, StorageError>;

    /// Sorted.
    async fn tags(&self, repository: &Repository, query: NamesQuery) -> Result<Vec<Tag>, StorageError>;

    /// Every repository with its tags, as far as they are known without the network. May wait for the disk.
    fn known_tags(&self) -> io::Result<Vec<(Repository, Vec<Tag>)>>;

    /// At least those on the page, and the one after them.
    async fn referrers(
        &self,
        repository: &Repository,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Vec<Descriptor>, StorageError>;

    async fn manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<Option<Arc<Manifest>>, StorageError>;

    /// A HEAD also defers the blob's collection, since a push may be about to rely on it.
    async fn blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        is_head: bool,
        lookup: Lookup,
    ) -> Result<Option<HostedBlob>, StorageError>;

    /// What the manifest names and the repository lacks.
    async fn missing_parts(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<Vec<Part>, WriteError>;

    /// The sizes of what the manifest names. Only of the repository's own content, so that naming a digest tells
    /// nothing about another's.
    async fn part_sizes(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<HashMap<Digest, u64>, WriteError>;

    /// Adds a blob that is hosted or cached under any name. The caller has checked that it may. False if there is none.
    async fn link_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool, WriteError>;

    /// Stores `children` in order, and then `manifest`. Fails with `Missing` if the repository lacks a part.
    async fn put_manifest(
        &self,
        repository: &Repository,
        children: &[Arc<Manifest>],
        manifest: &Arc<Manifest>,
        tag: Option<&Tag>,
    ) -> Result<(), WriteError>;

    /// False if there was none. Deleting by digest removes the manifest's tags too.
    async fn delete_manifest(
        &self,
        repository: &Repository,
        reference: &Reference,
    ) -> Result<bool, WriteError>;

    async fn delete_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool, WriteError>;

    /// An upload that nobody can resume, so nothing is left of it if it fails.
    async fn put_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        bytes: ByteStream<'_>,
    ) -> Result<(), WriteError>;

    async fn start_upload(&self, repository: &Repository, algorithm: Algorithm) -> Result<Uuid, WriteError>;

    async fn upload(&self, repository: &Repository, id: Uuid) -> Result<Option<Box<dyn Upload>>, WriteError>;
}

/// Pushed repositories as wholes, for listing and pruning.
#[async_trait]
pub trait Pruning: Send + Sync {
    async fn contents(&self, repository: &Repository) -> Result<RepositoryContents, StorageError>;

    /// Of a pushed, imported or pinned manifest or blob. May wait for the disk.
    fn size(&self, digest: &Digest) -> Option<u64>;

    async fn note_uses(&self, repository: &Repository, uses: Vec<(Digest, Use)>) -> Result<(), StorageError>;

    /// No push comes between the decision and the deletion. `known` only saves reading manifests again.
    async fn prune(
        &self,
        repository: &Repository,
        known: RepositoryContents,
        decide: Decide,
    ) -> Result<Deletion, StorageError>;

    /// Deletes the bytes of those `digests` that nothing needs. Uploads that have been idle since `active`, in
    /// milliseconds since 1970, may fail.
    async fn free(&self, digests: HashSet<Digest>, active: u64) -> Result<Freed, StorageError>;
}

/// Imported and pinned images. The `PinIndex` lists them, wherever their bytes are.
///
/// The methods that are not `async` block, and are for a command's own thread.
#[async_trait]
pub trait Images: Send + Sync {
    async fn image_manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        lookup: Lookup,
    ) -> Result<Option<Arc<Manifest>>, StorageError>;

    fn add_image(&self, name: &ImageName, image: &PinnedImage, staged: &StagedContent) -> anyhow::Result<()>;

    /// For an import into a pushed repository.
    fn add_pushed_blobs(
        &self,
        repository: &Repository,
        digests: BTreeSet<Digest>,
        staged: &StagedContent,
    ) -> anyhow::Result<()>;

    /// Their content is left to collection.
    fn drop_images(&self, names: &[ImageName]) -> anyhow::Result<()>;

    /// Drops images of one repository, and takes their tags and `content` out of the caches of other replicas.
    fn purge_images(
        &self,
        _name: &RemoteName,
        images: &[ImageName],
        _content: &[Digest],
    ) -> anyhow::Result<()> {
        self.drop_images(images)
    }
}

/// What differs when the content is shared with other replicas, and so may not be on this disk. The defaults are
/// for content that is neither.
#[async_trait]
pub trait Replication: Send + Sync {
    /// Whether other processes serve the same content.
    fn has_replicas(&self) -> bool {
        false
    }

    /// Whether another replica may have acknowledged a write that is not known here. Never waits.
    fn is_behind(&self) -> bool {
        false
    }

    /// Takes in other replicas' writes, unless that would be slow, and applies their removals to `cache`.
    async fn catch_up(&self, _cache: &dyn Forget) {}

    /// Takes in other replicas' writes, however long that takes.
    async fn refresh(&self) -> Result<(), StorageError> {
        Ok(())
    }

    /// Waits until every replica answers with what a command has written.
    async fn settle(&self) {}

    /// Why the shared storage is being passed over, if it is.
    fn outage(&self) -> Option<String> {
        None
    }

    /// Fails if the shared storage is being passed over. Never waits.
    fn check_outage(&self) -> Result<(), StorageError> {
        Ok(())
    }

    /// An outage is never "not found": storage that is being passed over might have it.
    async fn confirm_absence(&self) -> Result<(), StorageError> {
        if self.outage().is_some() { self.refresh().await } else { Ok(()) }
    }

    /// The size of sound content in the shared storage, whoever may have it.
    fn remote_size(&self, _digest: &Digest) -> Option<u64> {
        None
    }

    fn remote_digests(&self) -> Vec<Digest> {
        Vec::new()
    }

    /// The verified bytes of a manifest or config in the shared storage.
    async fn remote_document(&self, _digest: &Digest) -> Option<Bytes> {
        None
    }

    /// Why a download of a [`HostedBlob::Remote`] failed.
    fn download_error(&self, digest: &Digest) -> StorageError {
        StorageError::Unavailable(format!("{digest} is missing"))
    }

    /// Hashes the content in the shared storage, and adds it to `report`.
    async fn verify_remote(&self, _report: &mut Verification) -> Result<(), StorageError> {
        Ok(())
    }
}

/// A cache from which an image that was removed elsewhere must go too.
#[async_trait]
pub trait Forget: Send + Sync {
    async fn forget(&self, image: &ImageName);
}

/// A blob upload in progress.
#[async_trait]
pub trait Upload: Send {
    fn id(&self) -> Uuid;

    fn length(&self) -> u64;

    /// The chunk starts at [`Self::length`]. If it breaks off, what arrived stays, and the client can go on from there.
    async fn append(self: Box<Self>, chunk: Chunk<'_>) -> Result<Box<dyn Upload>, WriteError>;

    async fn finish(self: Box<Self>, repository: &Repository, digest: &Digest) -> Result<(), WriteError>;

    async fn cancel(self: Box<Self>) -> Result<(), WriteError>;
}

pub type ByteStream<'a> = BoxStream<'a, io::Result<Bytes>>;

/// The body of one request.
pub struct Chunk<'a> {
    pub bytes: ByteStream<'a>,
    /// Where the client says it goes. Docker and Podman do not say.
    pub range: Option<Range<u64>>,
    /// The same request closes the upload.
    pub is_last: bool,
}

/// How much depends on an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Nothing else could answer, so slow storage is waited for, and its failure is an error.
    Required,
    /// An upstream could answer, so storage that is slow or failing counts as not having it.
    Optional,
}

pub enum HostedBlob {
    OnDisk(StoredBlob),
    /// It arrives through a download. Its size is unknown if it is thought to be damaged.
    Remote(Option<u64>),
}

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("the manifest names {0}, which the repository does not have; push that first")]
    Missing(Digest),
    #[error("no such upload in this repository; it may have ended or expired")]
    UnknownUpload,
    #[error("the chunk is out of order: the upload has {length} bytes")]
    OutOfOrder { length: u64 },
    #[error("the body's length is not that of its Content-Range")]
    WrongLength,
    #[error("the body did not arrive whole: {0}")]
    Body(io::Error),
    #[error(transparent)]
    Upload(#[from] UploadError),
    #[error("{0}")]
    Unavailable(String),
}

impl From<io::Error> for WriteError {
    fn from(error: io::Error) -> Self {
        Self::Upload(error.into())
    }
}

impl From<StorageError> for WriteError {
    fn from(error: StorageError) -> Self {
        match error {
            StorageError::Disk(error) => error.into(),
            StorageError::Unavailable(why) | StorageError::Lost(why) => Self::Unavailable(why),
        }
    }
}
