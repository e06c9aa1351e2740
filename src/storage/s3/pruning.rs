//! Deletes many things from a pushed repository in one change, and frees their bytes without waiting for collection.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use super::collect::delete_unnamed;
use super::journal::Journal;
use super::layout::UPLOADS;
use super::repository_state::{PushedManifest, Times};
use super::state::{Change, State};
use super::uploads::Session;
use super::{Result, now};
use crate::oci::{Digest, Reference, Repository};
use crate::storage::pushed::{Decide, Deletion, Freed, ManifestEntry, PULL_LEASE, RepositoryContents, Use};

/// The server gives an object's time in whole seconds, by its own clock.
const CLOCK_MARGIN_MILLISECONDS: u64 = 1000;

pub struct Pruning {
    pub(super) journal: Arc<Journal>,
}

fn contents(state: &State, repository: &Repository) -> RepositoryContents {
    let Some(pushed) = state.repositories.get(repository) else { return RepositoryContents::default() };
    let entry = |(digest, manifest): (&Digest, &PushedManifest)| {
        let Times { pushed, was_tagged, pulled, leased_until, .. } = state.times(digest, manifest);
        let entry = ManifestEntry {
            parts: Some(manifest.parts.as_slice().into()),
            subject: manifest.referrer.as_ref().map(|it| it.subject.clone()),
            used: manifest.times.map(|it| it.used),
            pushed,
            was_tagged,
            pulled,
            leased_until,
        };
        (digest.clone(), entry)
    };
    RepositoryContents {
        manifests: pushed.manifests().iter().map(entry).collect(),
        tags: pushed.tags().clone(),
        blobs: pushed.blobs.clone(),
        damaged_tags: Vec::new(),
    }
}

fn deleting(
    state: &State,
    repository: &Repository,
    contents: &RepositoryContents,
    deletion: &Deletion,
) -> Vec<Change> {
    if deletion.ends_repository {
        return vec![Change::DeleteRepository(repository.clone())];
    }
    let (time, gone) = (now(), deletion.content().collect::<HashSet<_>>());
    let tags = deletion.tags.iter().filter(|tag| contents.tags.get(tag).is_some_and(|it| !gone.contains(it)));
    let mut changes: Vec<_> = tags.flat_map(|tag| state.moving_tag(repository, tag, None, time)).collect();
    let manifests = deletion.manifests.iter();
    changes.extend(manifests.clone().map(|it| Change::DeleteManifest(repository.clone(), it.clone(), time)));
    // Deleting a manifest renews its blobs, which would make those that stay look like part of a push.
    let parts = manifests.filter_map(|it| contents.manifests.get(it)?.parts.as_deref()).flatten();
    let unlinked: HashSet<_> = deletion.blobs.iter().collect();
    for digest in parts.chain(&deletion.blobs).collect::<HashSet<_>>() {
        if let Some(&used) = contents.blobs.get(digest) {
            let used = (!unlinked.contains(digest)).then_some(used);
            changes.push(Change::Blob(repository.clone(), digest.clone(), used));
        }
    }
    changes
}

/// Every write of the journal is read by all replicas, so most uses are not worth one.
fn noting(state: &State, repository: &Repository, uses: &[(Digest, Use)]) -> Vec<Change> {
    let Some(pushed) = state.repositories.get(repository) else { return Vec::new() };
    let is_tagged = |digest: &Digest| {
        let lists = |it| pushed.manifests().get(it).is_some_and(|index| index.parts.contains(digest));
        !pushed.tags_of(digest).is_empty() || pushed.tags().values().any(lists)
    };
    let (time, lease) = (now(), PULL_LEASE.as_millis() as u64);
    let note = |uses: &[(Digest, Use)]| {
        let digest = &uses[0].0;
        let recorded = pushed.manifests().get(digest)?.times;
        let Times { mut pulled, mut leased_until, mut used, .. } = recorded.unwrap_or_default();
        let before = (pulled, leased_until, used);
        for (_, seen) in uses {
            match *seen {
                Use::Pulled(at, within) if pulled.is_none_or(|it| it + (within.as_millis() as u64) < at) => {
                    (pulled, used) = (Some(at), used.max(at));
                }
                Use::BeingPulled if leased_until < time + lease / 2 && !is_tagged(digest) => {
                    leased_until = time + lease;
                }
                _ => {}
            }
        }
        used = if recorded.is_none() { time } else { used };
        let edit = |it: &mut Times| (it.pulled, it.leased_until) = (pulled, leased_until);
        let change = || state.use_of(repository, &Reference::Digest(digest.clone()), used, edit);
        (before != (pulled, leased_until, used)).then(change)?
    };
    uses.chunk_by(|one, other| one.0 == other.0).filter_map(note).collect()
}

impl Pruning {
    pub fn contents(&self, repository: &Repository) -> RepositoryContents {
        contents(&self.journal.state(), repository)
    }

    pub async fn note_uses(&self, repository: &Repository, mut uses: Vec<(Digest, Use)>) -> Result<()> {
        uses.sort_by(|one, other| one.0.cmp(&other.0));
        if noting(&self.journal.state(), repository, &uses).is_empty() {
            return Ok(());
        }
        let repository = repository.clone();
        self.journal.commit(move |state| Ok(noting(state, &repository, &uses))).await.map(drop)
    }

    pub async fn prune(&self, repository: &Repository, decide: Decide) -> Result<Deletion> {
        let (repository, last) = (repository.clone(), Arc::new(Mutex::new(Deletion::default())));
        let decided = last.clone();
        let prune = move |state: &State| {
            let contents = contents(state, &repository);
            let deletion = decide(&contents);
            let changes = deleting(state, &repository, &contents, &deletion);
            *decided.lock() = deletion;
            Ok(changes)
        };
        self.journal.commit(prune).await.map(|_| last.lock().clone())
    }

    /// Deletes the objects of those `digests` that nothing needs. The fence does not pass an upload that has been
    /// active since `active`.
    pub async fn free(&self, digests: HashSet<Digest>, active: u64) -> Result<Freed> {
        let dead = Arc::new(Mutex::new(Vec::new()));
        let found = dead.clone();
        let forget = move |state: &State| {
            let unused = state.unused(&digests);
            let objects = unused.iter().filter_map(|it| Some((it, state.objects.get(it)?)));
            *found.lock() = objects.clone().map(|(_, object)| (object.id, object.size)).collect();
            Ok(objects.map(|(digest, _)| Change::Object(digest.clone(), None)).collect())
        };
        if !self.journal.commit(forget).await? {
            return Ok(Freed::default());
        }
        let limit = self.oldest_upload(active).await?;
        let (old, young): (Vec<_>, Vec<_>) = dead.lock().iter().partition(|(id, _)| id.born < limit);
        let bytes = |objects: &[(_, u64)]| objects.iter().map(|(_, size)| size).sum();
        Ok(Freed { now: bytes(&delete_unnamed(&self.journal, &old).await?), later: bytes(&young) })
    }

    async fn oldest_upload(&self, active: u64) -> Result<u64> {
        let (client, mut oldest) = (&self.journal.client, u64::MAX);
        for upload in client.list(UPLOADS).await?.into_iter().filter(|it| it.written >= active) {
            if let Some((session, _)) =
                client.read_sealed::<Session>(&format!("{UPLOADS}/{}", upload.name)).await?
            {
                let began = upload.written.saturating_sub(CLOCK_MARGIN_MILLISECONDS);
                oldest = oldest.min(session.and_then(|it| it.oldest_piece()).unwrap_or(began));
            }
        }
        Ok(oldest)
    }
}
