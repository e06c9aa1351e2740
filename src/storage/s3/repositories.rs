//! Pushed repositories. Reads use the state as it is. Writes return when the bucket has them, and
//! deletes also wait to be seen everywhere, which for the rest takes [`Follower::settle`].

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::client::Client;
use super::follower::Follower;
use super::health::{Health, PULL_TIMEOUT};
use super::journal::Journal;
use super::objects::Objects;
use super::objects::{add_objects, own_provenance};
use super::repository_state::{PushedManifest, Times};
use super::state::{Change, Object, State};
use super::{BucketError, Result, now};
use crate::oci::{
    Descriptor, Digest, Manifest, NamesQuery, Part, Reference, ReferrersQuery, Repository, Tag,
};
use crate::storage::disk::{StagedContent, Store};

pub struct Repositories {
    pub(super) client: Arc<Client>,
    pub(super) journal: Arc<Journal>,
    pub(super) health: Arc<Health>,
    pub(super) follower: Arc<Follower>,
    pub(super) objects: Arc<Objects>,
    pub(super) store: Arc<Store>,
    /// How long what nothing refers to is left.
    pub(super) grace: Duration,
}

impl Repositories {
    pub fn contains(&self, repository: &Repository) -> bool {
        self.journal.state().is_pushed(repository)
    }

    /// The repositories that have a manifest, sorted.
    pub fn names(&self) -> Vec<Repository> {
        self.names_page(&NamesQuery::ALL)
    }

    pub fn names_page(&self, query: &NamesQuery) -> Vec<Repository> {
        query.repositories(&self.journal.state().repositories, |it| !it.manifests().is_empty())
    }

    /// Sorted.
    pub fn tags(&self, repository: &Repository) -> Vec<Tag> {
        self.tags_page(repository, &NamesQuery::ALL)
    }

    pub fn tags_page(&self, repository: &Repository, query: &NamesQuery) -> Vec<Tag> {
        self.journal.state().repositories.get(repository).map(|it| query.tags(it.tags())).unwrap_or_default()
    }

    /// Those on the page, and the one after them.
    pub fn referrers(
        &self,
        repository: &Repository,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> std::io::Result<Vec<Descriptor>> {
        let state = self.journal.state();
        let Some(pushed) = state.repositories.get(repository) else { return Ok(Vec::new()) };
        let load =
            |digest| pushed.manifests().get(&digest)?.referrer.as_ref().map(|it| it.descriptor.clone());
        query.load(pushed.referrers(subject).map(|it| it.digest.clone()).collect(), |digest| Ok(load(digest)))
    }

    /// The manifest's digest and media type.
    pub fn manifest(&self, repository: &Repository, reference: &Reference) -> Option<(Digest, String)> {
        let state = self.journal.state();
        state.manifest(repository, reference).map(|(digest, it)| (digest.clone(), it.media_type.clone()))
    }

    pub fn has_blob(&self, repository: &Repository, digest: &Digest) -> bool {
        self.journal.state().blob(repository, digest).is_some()
    }

    pub fn missing_parts(&self, repository: &Repository, manifest: &Manifest) -> Vec<Part> {
        self.journal.state().lacking(repository, manifest)
    }

    /// Gives a blob at least half a grace period, for a client that is about to rely on it, and tells pruning that it
    /// was asked about since the last push. If that fails, the worst outcome is a manifest that is refused.
    pub async fn renew_blob(&self, repository: &Repository, digest: &Digest) {
        let old = now().saturating_sub(self.grace.as_millis() as u64 / 2);
        let (repository, digest) = (repository.clone(), digest.clone());
        let renew = move |state: &State| {
            let due = old.max(state.repositories.get(&repository).map_or(0, |it| it.last_push + 1));
            let is_due = state.blob(&repository, &digest).is_some_and(|used| used < due);
            let renewal = || Change::Blob(repository.clone(), digest.clone(), Some(now().max(due)));
            Vec::from_iter(is_due.then(renewal))
        };
        if self.health.is_good() && !renew(&self.journal.state()).is_empty() {
            let commit = self.journal.commit(move |state| Ok(renew(state)));
            let _ = tokio::time::timeout(PULL_TIMEOUT, commit).await;
        }
    }

    /// Adds a blob that the bucket keeps or this disk has to a repository. False if neither does.
    pub async fn link_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool> {
        let key = (repository.clone(), digest.clone());
        let link = move |_: &State| Ok(vec![Change::Blob(key.0.clone(), key.1.clone(), Some(now()))]);
        match self.objects.publish(&[digest.clone()].into(), |it| self.objects.file_on_disk(it), link).await {
            Err(BucketError::Missing(_)) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Adds blobs that are in `staged`, on this disk or in the bucket to a repository.
    pub async fn add_blobs(
        &self,
        repository: &Repository,
        digests: BTreeSet<Digest>,
        staged: &StagedContent,
    ) -> Result<()> {
        let (repository, linked) = (repository.clone(), digests.clone());
        let link = move |_: &State| {
            Ok(linked.iter().map(|it| Change::Blob(repository.clone(), it.clone(), Some(now()))).collect())
        };
        self.objects.publish(&digests, |digest| std::future::ready(staged.open(&digest)), link).await
    }

    /// Fails with `Missing` if the repository lacks something that the manifest names.
    pub async fn put_manifest(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
        tag: Option<&Tag>,
    ) -> Result<()> {
        match self.try_put_manifest(repository, manifest, tag).await {
            // Pruning has moved the fence past the manifest's object.
            Err(BucketError::Missing(digest)) if digest == manifest.digest => {
                self.try_put_manifest(repository, manifest, tag).await
            }
            result => result,
        }
    }

    async fn try_put_manifest(
        &self,
        repository: &Repository,
        manifest: &Arc<Manifest>,
        tag: Option<&Tag>,
    ) -> Result<()> {
        let (digest, id) = (&manifest.digest, self.journal.new_object());
        self.client.write(&id.key(), manifest.bytes.clone()).await?;
        let object = Object { id, size: manifest.bytes.len() as u64, damaged: false };
        let uploaded = HashMap::from([(digest.clone(), object)]);
        let owned = (repository.clone(), manifest.clone(), tag.cloned());
        let put = move |state: &State| {
            let (repository, manifest, tag) = (&owned.0, &owned.1, owned.2.as_ref());
            let digest = &manifest.digest;
            if let Some(missing) = state.lacking(repository, manifest).into_iter().find(|part| !part.foreign)
            {
                return Err(BucketError::Missing(missing.digest));
            }
            let (mut changes, time) = (add_objects(state, [digest], &uploaded)?, now());
            let earlier = state.manifest(repository, &Reference::Digest(digest.clone()));
            let earlier = earlier.and_then(|(_, it)| it.times).unwrap_or_default();
            let times = Times { pushed: time, used: time, was_tagged: tag.is_some(), ..earlier };
            let pushed = PushedManifest { times: Some(times), ..(&**manifest).into() };
            changes.push(Change::Manifest(repository.clone(), digest.clone(), Box::new(pushed)));
            changes.extend(tag.iter().flat_map(|tag| state.moving_tag(repository, tag, Some(digest), time)));
            Ok(changes)
        };
        self.journal.commit(put).await?;
        let manifest = manifest.clone();
        let provenance = own_provenance(None);
        let _ = self
            .store
            .run(move |store| store.blobs.cache_bytes(&manifest.bytes, &manifest.digest, &provenance))
            .await;
        Ok(())
    }

    /// False if there was no such thing. Deleting by digest removes the manifest's tags too.
    pub async fn delete_manifest(&self, repository: &Repository, reference: &Reference) -> Result<bool> {
        let (repository, reference) = (repository.clone(), reference.clone());
        self.delete(move |state| match (state.manifest(&repository, &reference), &reference) {
            (None, _) => Vec::new(),
            (_, Reference::Tag(tag)) => state.moving_tag(&repository, tag, None, now()).collect(),
            (_, Reference::Digest(it)) => vec![Change::DeleteManifest(repository.clone(), it.clone(), now())],
        })
        .await
    }

    pub async fn delete_blob(&self, repository: &Repository, digest: &Digest) -> Result<bool> {
        let change = Change::Blob(repository.clone(), digest.clone(), None);
        let (repository, digest) = (repository.clone(), digest.clone());
        self.delete(move |state| Vec::from_iter(state.blob(&repository, &digest).map(|_| change.clone())))
            .await
    }

    async fn delete(&self, changes: impl Fn(&State) -> Vec<Change> + Send + 'static) -> Result<bool> {
        let existed = self.journal.commit(move |state| Ok(changes(state))).await?;
        self.follower.settle().await;
        Ok(existed)
    }
}

pub(super) fn outlasted_grace() -> BucketError {
    BucketError::Unavailable("the upload took longer than --gc-grace, and was collected; push again".into())
}
