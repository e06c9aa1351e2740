//! Tries changes out on the state and takes them back, which costs far less than a copy of it.

use crate::oci::Repository;
use crate::storage::s3::repository_state::RepositoryState;
use crate::storage::s3::state::{Change, State};

type Undo = Box<dyn FnOnce(&mut State)>;

/// Restores the state when it is dropped.
pub struct Trial<'a> {
    state: &'a mut State,
    undo: Vec<Undo>,
}

impl<'a> Trial<'a> {
    pub fn new(state: &'a mut State) -> Self {
        Self { state, undo: Vec::new() }
    }

    pub fn state(&self) -> &State {
        self.state
    }

    pub fn apply(&mut self, change: &Change) {
        self.undo.push(undo_for(self.state, change));
        self.state.apply(change);
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.undo.drain(..).rev().for_each(|undo| undo(self.state));
    }
}

/// What reverses `change`, which is about to be applied. It may take what the change would drop.
fn undo_for(state: &mut State, change: &Change) -> Undo {
    match change.clone() {
        Change::Object(digest, _) => {
            let object = state.objects.get(&digest).copied();
            by(Change::Object(digest, object))
        }
        Change::Image(name, _) => {
            let image = state.images.get(&name).cloned();
            by(Change::Image(name, image))
        }
        Change::Blob(repository, digest, _) => within(state, repository.clone(), |pushed| {
            let used = pushed.blobs.get(&digest).copied();
            by(Change::Blob(repository, digest, used))
        }),
        Change::Tag(repository, tag, _) => within(state, repository.clone(), |pushed| {
            let target = pushed.tags().get(&tag).cloned();
            by(Change::Tag(repository, tag, target))
        }),
        Change::Manifest(repository, digest, _) => within(state, repository.clone(), |pushed| {
            let manifest = pushed.manifests().get(&digest).cloned();
            Box::new(move |state| _ = state.entry(&repository).set_manifest(&digest, manifest))
        }),
        Change::DeleteManifest(repository, digest, _) => within(state, repository.clone(), |pushed| {
            let (manifest, deleted) = (pushed.manifests().get(&digest).cloned(), pushed.deleted);
            let parts = manifest.iter().flat_map(|manifest| &manifest.parts);
            let blobs: Vec<_> = parts.filter_map(|it| Some((it.clone(), *pushed.blobs.get(it)?))).collect();
            let tags = pushed.tags_of(&digest);
            Box::new(move |state| {
                let pushed = state.entry(&repository);
                pushed.set_manifest(&digest, manifest);
                tags.iter().for_each(|tag| pushed.set_tag(tag, Some(digest.clone())));
                pushed.blobs.extend(blobs);
                pushed.deleted = deleted;
            })
        }),
        Change::DeleteRepository(repository) => {
            let removed = state.repositories.remove_entry(&repository);
            Box::new(move |state| state.repositories.extend(removed))
        }
        Change::Removal(_) => Box::new(|state| _ = state.removals.pop()),
        Change::ExpireRemovals(_) => {
            let removals = state.removals.clone();
            Box::new(move |state| state.removals = removals)
        }
        Change::Fence(_) => {
            let fence = state.fence;
            Box::new(move |state| state.fence = fence)
        }
    }
}

fn by(change: Change) -> Undo {
    Box::new(move |state| state.apply(&change))
}

/// A change to a repository that does not exist creates it.
fn within(state: &State, repository: Repository, undo: impl FnOnce(&RepositoryState) -> Undo) -> Undo {
    state.repositories.get(&repository).map_or_else(|| by(Change::DeleteRepository(repository)), undo)
}
