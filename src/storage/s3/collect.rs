//! Removes what nothing refers to, while any replica pushes. Every replica may do so at any time.
//!
//! An object is deleted only after a state has been read that does not name it, and whose fence is
//! past its birth. No later state can name it, because a commit checks the fence.

use std::collections::HashSet;
use std::sync::Arc;

use super::journal::Journal;
use super::layout::{self, KEPT, ObjectId, UPLOADS};
use super::state::{Change, State};
use super::{Result, now};
use crate::oci::Digest;

/// A replica that was away for longer keeps its copies of what `rm` removed, as a cache may.
const REMOVAL_LIFETIME_MILLISECONDS: u64 = 7 * 24 * 3600 * 1000;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Collected {
    pub objects: usize,
    pub bytes: u64,
    pub uploads: usize,
}

/// The changes that take out of the state what has been unused since `before`.
fn garbage(state: &State, before: u64) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut live: HashSet<&Digest> = state.images.values().flat_map(|image| image.content()).collect();
    for (repository, pushed) in &state.repositories {
        let needed: HashSet<&Digest> = pushed.manifests().values().flat_map(|it| &it.parts).collect();
        let (in_use, unused): (Vec<_>, Vec<_>) =
            pushed.blobs.iter().partition(|(digest, used)| needed.contains(digest) || **used >= before);
        if in_use.is_empty() && pushed.manifests().is_empty() && pushed.deleted.is_none_or(|at| at < before) {
            changes.push(Change::DeleteRepository(repository.clone()));
            continue;
        }
        changes.extend(unused.into_iter().map(|(it, _)| Change::Blob(repository.clone(), it.clone(), None)));
        live.extend(in_use.into_iter().map(|(digest, _)| digest).chain(pushed.manifests().keys()));
    }
    let dead = state.objects.keys().filter(|digest| !live.contains(digest));
    changes.extend(dead.map(|digest| Change::Object(digest.clone(), None)));
    let expired = before.min(now().saturating_sub(REMOVAL_LIFETIME_MILLISECONDS));
    changes
        .extend(state.removals.first().filter(|it| it.at < expired).map(|_| Change::ExpireRemovals(expired)));
    changes
}

/// Those of `listed` that were born before `before` and that nothing names.
fn unnamed(
    state: &State,
    snapshot: Option<ObjectId>,
    listed: &[(ObjectId, u64)],
    before: u64,
) -> Vec<(ObjectId, u64)> {
    let named: HashSet<ObjectId> = state.objects.values().map(|object| object.id).chain(snapshot).collect();
    listed.iter().filter(|(id, _)| id.born < before && !named.contains(id)).copied().collect()
}

/// Moves the fence past `objects`, and then deletes and returns those that nothing names.
pub(super) async fn delete_unnamed(
    journal: &Arc<Journal>,
    objects: &[(ObjectId, u64)],
) -> Result<Vec<(ObjectId, u64)>> {
    let fence = objects.iter().map(|(id, _)| id.born + 1).max().unwrap_or(0);
    journal
        .commit(move |state| Ok(Vec::from_iter((state.fence < fence).then_some(Change::Fence(fence)))))
        .await?;
    let dead = journal.inspect(|state, snapshot| unnamed(state, snapshot, objects, state.fence)).await?;
    journal.client.delete(dead.iter().map(|(id, _)| id.key()).collect()).await.map(|()| dead)
}

/// Leaves alone what has been uploaded or used since `before`, in milliseconds since 1970.
pub(super) async fn collect(journal: &Arc<Journal>, before: u64) -> Result<Collected> {
    journal.commit(move |state| Ok(garbage(state, before))).await?;

    let listed = journal.client.list(KEPT).await?.into_iter();
    let listed: Vec<_> = listed.filter_map(|it| Some((ObjectId::try_from(it.name).ok()?, it.size))).collect();
    // The fence moves no further than it must, since it also stops uploads that are merely slow.
    let old = journal.inspect(|state, snapshot| unnamed(state, snapshot, &listed, before)).await?;
    let dead = delete_unnamed(journal, &old).await?;

    let idle = journal.client.list(UPLOADS).await?.into_iter().filter(|upload| upload.written < before);
    let idle: Vec<_> = idle.flat_map(|upload| upload.name.parse()).map(layout::upload).collect();
    let collected = Collected {
        objects: dead.len(),
        bytes: dead.iter().map(|(_, size)| size).sum(),
        uploads: idle.len(),
    };
    journal.client.delete(idle).await.map(|()| collected)
}
