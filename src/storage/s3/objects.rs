//! The bytes of what is pushed, imported and pinned: putting them in the bucket, and reading them back.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::client::Client;
use super::follower::Follower;
use super::health::Health;
use super::journal::Journal;
use super::state::{Change, Object, State};
use super::{BucketError, Result};
use crate::oci::{Digest, Hasher, MAX_MANIFEST_BYTES, Manifest};
use crate::storage::disk::StagedBlob;
use crate::storage::disk::Store;
use crate::storage::disk::{Provenance, Verification};
use crate::storage::hosted_name;
use crate::telemetry::metrics::METRICS;
use crate::util::task::{PumpError, pump};

/// Collection can take an object away between its upload and its commit, or just after it was found.
const TRIES: usize = 3;
const UPLOADS_AT_ONCE: usize = 4;

pub(super) fn own_provenance(media_type: Option<&str>) -> Provenance {
    Provenance { name: hosted_name(), supplier: None, media_type: media_type.map(String::from) }
}

/// The changes that make sure of `needed`, from what was `uploaded` or what the state has.
pub(super) fn add_objects<'a>(
    state: &State,
    needed: impl IntoIterator<Item = &'a Digest>,
    uploaded: &HashMap<Digest, Object>,
) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for digest in needed {
        match uploaded.get(digest).filter(|object| object.id.born >= state.fence) {
            Some(object) => changes.push(Change::Object(digest.clone(), Some(*object))),
            None if state.is_sound(digest) => {}
            None => return Err(BucketError::Missing(digest.clone())),
        }
    }
    Ok(changes)
}

pub struct Objects {
    pub(super) client: Arc<Client>,
    pub(super) journal: Arc<Journal>,
    pub(super) health: Arc<Health>,
    pub(super) follower: Arc<Follower>,
    pub(super) store: Arc<Store>,
}

impl Objects {
    /// Commits what `decide` asks for, together with the content that it needs. What the bucket lacks
    /// is uploaded from the verified file that `open` gives.
    pub(super) async fn publish<F: Future<Output = Option<Arc<File>>>>(
        &self,
        needed: &BTreeSet<Digest>,
        open: impl Fn(Digest) -> F,
        decide: impl Fn(&State) -> Result<Vec<Change>> + Send + Sync + 'static,
    ) -> Result<()> {
        let (mut uploaded, mut tries, decide) = (HashMap::new(), 0, Arc::new(decide));
        loop {
            tries += 1;
            self.follower.refresh().await?;
            let is_lacking =
                |digest: &&Digest| add_objects(&self.journal.state(), [*digest], &uploaded).is_err();
            let lacking: Vec<Digest> = needed.iter().filter(is_lacking).cloned().collect();
            let upload = |digest: Digest| async {
                let file = open(digest.clone()).await.ok_or_else(|| BucketError::Missing(digest.clone()))?;
                let (id, size) = (self.journal.new_object(), file.metadata()?.len());
                self.client.send_file(&id.key(), file, size).await?;
                Ok::<_, BucketError>((digest, Object { id, size, damaged: false }))
            };
            let uploads = stream::iter(lacking).map(upload).buffer_unordered(UPLOADS_AT_ONCE);
            uploaded.extend(uploads.try_collect::<Vec<_>>().await?);
            let (content, objects, decide) = (needed.clone(), uploaded.clone(), decide.clone());
            let commit =
                move |state: &State| Ok([add_objects(state, &content, &objects)?, decide(state)?].concat());
            match self.journal.commit(commit).await {
                Err(BucketError::Missing(digest)) if tries < TRIES && needed.contains(&digest) => {}
                result => return result.map(drop),
            }
        }
    }

    pub(super) async fn file_on_disk(&self, digest: Digest) -> Option<Arc<File>> {
        Some(self.store.run(move |store| store.blobs.find(&digest)).await.ok()??.file)
    }

    pub fn get(&self, digest: &Digest) -> Option<Object> {
        self.journal.state().objects.get(digest).copied()
    }

    /// The size of sound content that is pushed, imported or pinned, whoever may have it.
    pub fn size(&self, digest: &Digest) -> Option<u64> {
        self.get(digest).filter(|object| !object.damaged).map(|object| object.size)
    }

    pub fn digests(&self) -> Vec<Digest> {
        let state = self.journal.state();
        state.objects.keys().filter(|digest| state.is_sound(digest)).cloned().collect()
    }

    /// A manifest or config that the journal names, verified, from the disk or else from the bucket.
    pub async fn document(&self, digest: &Digest) -> Result<Bytes> {
        let key = digest.clone();
        if let Some(bytes) = self.store.run(move |store| store.blobs.document(&key)).await {
            return Ok(bytes);
        }
        let mut tried = None;
        // Another upload may have replaced the object since the journal was read.
        while let Some(object) = self.get(digest).filter(|object| tried != Some(object.id)) {
            let found = self.client.read(&object.id.key(), MAX_MANIFEST_BYTES as u64).await?;
            if let Some((bytes, _)) = found.filter(|(bytes, _)| digest.matches(bytes)) {
                let (key, copy) = (digest.clone(), bytes.clone());
                let _ = self
                    .store
                    .run(move |store| store.blobs.cache_bytes(&copy, &key, &own_provenance(None)))
                    .await;
                return Ok(bytes);
            }
            tried = Some(object.id);
            self.follower.refresh().await?;
        }
        self.check(digest).await?;
        Err(BucketError::Lost(digest.clone()))
    }

    pub async fn manifest(&self, digest: &Digest, media_type: &str) -> Result<Manifest> {
        let manifest = Manifest::parse(self.document(digest).await?, digest.clone(), Some(media_type));
        manifest.map_err(|_| BucketError::Lost(digest.clone()))
    }

    /// Verified content that the journal names, from the disk or else from the bucket.
    pub async fn file(&self, digest: &Digest) -> Result<Arc<File>> {
        let key = digest.clone();
        if let Some((file, _)) = self.store.run(move |store| store.blobs.peek_file(&key)).await {
            return Ok(file);
        }
        let lost = || BucketError::Lost(digest.clone());
        let object = self.get(digest).ok_or_else(lost)?;
        let reading = self.client.open(&object.id.key(), 0).await?.ok_or_else(lost)?;
        let algorithm = digest.algorithm();
        let staged = self.store.run(move |store| StagedBlob::new(&store.blobs, algorithm)).await?;
        match pump(reading.chunks, staged).await {
            (staged, Ok(())) => (staged.digest() == *digest).then_some(staged.file).ok_or_else(lost),
            (_, Err(PumpError::Source(error))) => Err(error),
            (_, Err(PumpError::Sink(error))) => Err(error.into()),
        }
    }

    /// Hashes the bucket's copy, and tells the journal whether it is damaged. The object stays either
    /// way, since the fault may be a passing one of the server's.
    pub async fn check(&self, digest: &Digest) -> Result<bool> {
        let Some(object) = self.get(digest) else { return Ok(true) };
        let is_sound = match self.client.open(&object.id.key(), 0).await? {
            None => false,
            Some(reading) => match pump(reading.chunks, Hasher::new(digest.algorithm())).await {
                (hasher, Ok(())) => hasher.digest() == *digest,
                (_, Err(PumpError::Source(error))) => return Err(error),
                (_, Err(PumpError::Sink(error))) => return Err(error.into()),
            },
        };
        let key = digest.clone();
        let mark = move |state: &State| {
            let change = Change::Object(key.clone(), Some(Object { damaged: !is_sound, ..object }));
            Ok(Vec::from_iter((state.objects.get(&key) == Some(&object)).then_some(change)))
        };
        if object.damaged == is_sound && self.journal.commit(mark).await? && !is_sound {
            METRICS.damaged_blobs.get_or_create(&[("tier", "bucket")]).inc();
            tracing::error!(%digest, "content in the bucket is damaged; push it again, or import or pin its image again");
        }
        Ok(is_sound)
    }

    /// Why a download got no blob from the bucket.
    pub fn download_error(&self, digest: &Digest) -> BucketError {
        match self.health.outage() {
            Some(outage) => BucketError::Unavailable(outage),
            None if self.get(digest).is_some_and(|it| it.damaged) => BucketError::Lost(digest.clone()),
            None => BucketError::Unavailable(format!("it did not supply {digest} intact")),
        }
    }

    /// Hashes all that the journal names, and adds it to `report`.
    pub async fn verify(&self, report: &mut Verification) -> Result<()> {
        self.repair().await?;
        let objects: Vec<_> =
            self.journal.state().objects.iter().map(|(it, object)| (it.clone(), object.size)).collect();
        (report.blobs, report.bytes) =
            (report.blobs + objects.len() as u64, report.bytes + objects.iter().map(|it| it.1).sum::<u64>());
        let check = |(digest, _): (Digest, u64)| async move { self.check(&digest).await.map(drop) };
        stream::iter(objects).map(check).buffer_unordered(UPLOADS_AT_ONCE).try_collect::<()>().await?;
        self.repair().await?;
        let state = self.journal.state();
        for (repository, pushed) in &state.repositories {
            let lost = pushed.blobs.keys().chain(pushed.manifests().keys()).filter(|it| !state.is_sound(it));
            report.lost.extend(lost.map(|digest| format!("{repository}@{digest}")));
        }
        let broken = state.images.iter().filter(|(_, image)| !image.content().all(|it| state.is_sound(it)));
        report.broken.extend(broken.map(|(name, _)| name.to_string()));
        report.broken.sort();
        Ok(())
    }

    /// Replaces damaged objects of which this disk has a good copy.
    pub(super) async fn repair(&self) -> Result<()> {
        let damaged: Vec<Digest> = {
            let state = self.journal.state();
            state.objects.keys().filter(|digest| !state.is_sound(digest)).cloned().collect()
        };
        for digest in damaged {
            // A copy that has rotted unseen is removed here, not passed on as good.
            let key = digest.clone();
            self.store.run(move |store| store.blobs.rehash(&key)).await?;
            if self.file_on_disk(digest.clone()).await.is_some() {
                self.publish(&[digest.clone()].into(), |it| self.file_on_disk(it), |_| Ok(Vec::new()))
                    .await?;
                tracing::info!(%digest, "replaced damaged content in the bucket from this disk");
            }
        }
        Ok(())
    }
}
