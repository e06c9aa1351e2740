//! What reads do as one replica of several: keep in step with the bucket, and read from it where no
//! upstream could supply the same.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::{Blob, BlobSource, Call, Intent, Outcome, PullError, Puller};
use crate::bucket::{Bucket, BucketError, Removal, own_name};
use crate::nearby::Source;
use crate::oci::{Digest, ImageName, Manifest, RemoteName};
use crate::resolve::{Remote, Target};
use crate::store::Pointer;
use crate::upstream::Plan;

pub struct Replica {
    bucket: Arc<Bucket>,
    removed_until: AtomicU64,
    removing: tokio::sync::Mutex<()>,
}

impl Puller {
    pub fn with_bucket(self, bucket: Option<Arc<Bucket>>) -> Self {
        let replica = |bucket| Replica { bucket, removed_until: 0.into(), removing: Default::default() };
        Self { replica: bucket.map(replica), ..self }
    }

    pub fn bucket(&self) -> Option<&Arc<Bucket>> {
        self.replica.as_ref().map(|replica| &replica.bucket)
    }

    /// Whether another replica may have acknowledged a write that is not known here. Never waits.
    pub fn is_behind(&self) -> bool {
        let is_behind = |it: &Replica| {
            !it.bucket.is_current() || it.bucket.last_removal() > it.removed_until.load(SeqCst)
        };
        self.replica.as_ref().is_some_and(is_behind)
    }

    pub async fn catch_up(&self) {
        let Some(Replica { bucket, removed_until, removing }) = &self.replica else { return };
        bucket.catch_up().await;
        if bucket.last_removal() <= removed_until.load(SeqCst) {
            return;
        }
        let _alone = removing.lock().await;
        removed_until.fetch_max(bucket.applied_removal().await, SeqCst);
        for Removal { at, name, tags, content } in bucket.removals_after(removed_until.load(SeqCst)) {
            let images = tags.into_iter().map(|tag| ImageName::tagged(&name, tag));
            for image in
                images.chain(content.iter().map(|it| ImageName::by_digest(&name, it))).collect::<Vec<_>>()
            {
                self.forget(&image).await;
                self.store.history().forget_pull(&image);
            }
            let released = bucket.release(&content).await;
            let unlinked =
                self.store.run(move |store| content.iter().try_for_each(|it| store.unlink(&name, it)));
            if let Err(error) = unlinked.await.and(released) {
                tracing::warn!(%error, "cannot remove an image from this replica's disk");
            }
            bucket.note_applied_removal(at).await;
            removed_until.store(at, SeqCst);
        }
    }

    /// The bucket, unless nothing is known of it and it cannot be read.
    pub(super) async fn known_bucket(&self) -> Result<Option<&Arc<Bucket>>, PullError> {
        if let Some(bucket) = self.bucket().filter(|bucket| !bucket.is_known()) {
            bucket.refresh().await?;
        }
        Ok(self.bucket())
    }

    /// An outage is never "not found": a bucket that is being passed over might have it.
    pub(super) async fn confirm_absence(&self) -> Result<(), PullError> {
        match self.bucket().filter(|bucket| bucket.trouble().is_some()) {
            Some(bucket) => Ok(bucket.refresh().await?),
            None => Ok(()),
        }
    }

    /// A blob of an upstream's name that is in the bucket by upload, import or pin.
    pub(super) async fn blob_in_journal(
        self: &Arc<Self>,
        call: &mut Call,
        remote: &Remote,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Option<Blob>, PullError> {
        let (Some(bucket), name) = (self.bucket(), &remote.name) else { return Ok(None) };
        if let Some(repository) = &remote.local {
            bucket.refresh_if_prompt().await;
            if let Some(blob) = self.pushed_blob_in(bucket, call, repository, digest, intent).await? {
                call.trace.target = Some(Target::Local(repository.clone()));
                return Ok(Some(blob));
            }
        }
        let is_blob =
            self.store.kept().holder(name, digest).is_some_and(|image| image.blobs.contains(digest));
        match bucket.kept_size(digest).filter(|_| is_blob && self.permits(name)) {
            None => Ok(None),
            size if intent.is_head => Ok(Some(Blob { size, source: BlobSource::Elsewhere })),
            _ => self.blob_in_bucket(bucket, call, name, digest, intent).await.map(Some),
        }
    }

    /// Reads behind a fill a blob that the bucket has. An upstream stands in, if the name has one.
    pub(super) async fn blob_in_bucket(
        self: &Arc<Self>,
        bucket: &Bucket,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let no_upstream = Plan { routes: Vec::new(), via: call.via.clone() };
        let upstream = (*name != own_name()).then(|| self.plan(name, &call.via).ok()).flatten();
        let mut plans = [Some(no_upstream), upstream];
        if bucket.trouble().is_some() {
            plans.reverse();
        }
        for plan in plans.into_iter().flatten() {
            match self.follow_fill(call, name, digest, plan, intent).await {
                Err(PullError::Upstream(_)) => {}
                result => return result,
            }
        }
        Err(bucket.why_not(digest).into())
    }

    pub(super) async fn manifest_in_journal(
        &self,
        bucket: &Bucket,
        digest: &Digest,
        media_type: &str,
    ) -> Result<Arc<Manifest>, BucketError> {
        if let Some(manifest) = self.kept_manifests.0.get(digest).filter(|it| it.media_type == media_type) {
            self.store.touch(digest);
            return Ok(manifest);
        }
        let manifest = Arc::new(bucket.kept_manifest(digest, media_type).await?);
        self.kept_manifests.0.insert(digest.clone(), manifest.clone());
        Ok(manifest)
    }

    /// An imported or pinned manifest that is not on this disk.
    pub(super) async fn kept_in_bucket(
        &self,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Arc<Manifest>, PullError> {
        let media_type =
            self.store.kept().holder(name, digest).and_then(|it| it.manifests.get(digest).cloned());
        match self.bucket().zip(media_type) {
            Some((bucket, media_type)) => Ok(self.manifest_in_journal(bucket, digest, &media_type).await?),
            None => Err(PullError::Unknown(format!("{digest} has just been removed"))),
        }
    }

    /// Reads the bucket's cache: patiently where nothing else could answer, and else only if it is prompt.
    pub(super) async fn ask_bucket<T>(
        &self,
        bucket: &Bucket,
        name: &RemoteName,
        read: impl Future<Output = Result<Option<T>, BucketError>>,
    ) -> Result<Option<T>, BucketError> {
        match self.policy.offline && self.pushed_stand_ins(name).is_empty() {
            true => read.await,
            false => Ok(bucket.if_prompt(read).await.flatten()),
        }
    }

    /// A manifest from the bucket's cache, for when no upstream is to be asked.
    pub(super) async fn cached_in_bucket(
        &self,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<Arc<Manifest>>, BucketError> {
        let Some(bucket) = self.bucket() else { return Ok(None) };
        let found = self.ask_bucket(bucket, name, bucket.cached_manifest(name, digest)).await?;
        let Some((manifest, place)) = found else { return Ok(None) };
        let manifest = Arc::new(manifest);
        self.held.hold_manifest(name, &manifest, Source::Nearby(place).supplier()).await;
        Ok(Some(manifest))
    }

    /// The same for a tag.
    pub(super) async fn tag_in_bucket(
        &self,
        call: &mut Call,
        name: &RemoteName,
        pointer: &Pointer,
    ) -> Result<Option<Arc<Manifest>>, BucketError> {
        let Some(bucket) = self.bucket() else { return Ok(None) };
        let Some(record) = self.ask_bucket(bucket, name, bucket.cached_tag(name, pointer)).await? else {
            return Ok(None);
        };
        let Some(manifest) = self.cached_in_bucket(name, &record.digest).await? else { return Ok(None) };
        self.held.hold_tag(name, pointer, record, None).await;
        call.trace.outcome = Some(Outcome::Miss);
        Ok(Some(manifest))
    }
}
