//! Imported and pinned images, and `rm`. Writes are seen everywhere after [`Follower::settle`].

use std::sync::Arc;

use super::client::Client;
use super::follower::Follower;
use super::journal::Journal;
use super::objects::Objects;
use super::objects::own_provenance;
use super::state::{Change, Removal, State};
use super::{Result, now};
use crate::oci::{Digest, ImageName, Reference, RemoteName};
use crate::storage::disk::Store;
use crate::storage::disk::{PinnedImage, StagedContent};
use crate::storage::hosted_name;

pub struct Images {
    pub(super) client: Arc<Client>,
    pub(super) journal: Arc<Journal>,
    pub(super) follower: Arc<Follower>,
    pub(super) objects: Arc<Objects>,
    pub(super) store: Arc<Store>,
}

impl Images {
    /// Publishes an image whose content is in `staged`, on this disk or in the bucket.
    pub async fn add(&self, name: &ImageName, image: &PinnedImage, staged: &StagedContent) -> Result<()> {
        let owned = (name.clone(), image.clone());
        let pin = move |state: &State| Ok(pinning(state, &owned.0, &owned.1));
        let open = |digest| std::future::ready(staged.open(&digest));
        self.objects.publish(&image.content().cloned().collect(), open, pin).await?;
        image.content().for_each(|digest| staged.cache(digest, &own_provenance(None)));
        Ok(())
    }

    /// Their content is left to collection.
    pub async fn unpin(&self, names: &[ImageName]) -> Result<()> {
        let names = names.to_vec();
        self.journal.commit(move |state| Ok(unpinning(state, &names))).await.map(drop)
    }

    /// Drops images of one repository, and takes their tags and `content` out of every cache.
    pub async fn remove(&self, name: &RemoteName, images: &[ImageName], content: &[Digest]) -> Result<()> {
        let tags = images.iter().filter_map(|image| match &image.reference {
            Reference::Tag(tag) => Some(tag.clone()),
            Reference::Digest(_) => None,
        });
        let removal = Removal { at: 0, name: name.clone(), tags: tags.collect(), content: content.into() };
        // The cache goes first, so that no replica fetches again what it has just dropped.
        let (keys, images) = (removal.keys(), images.to_vec());
        self.client.delete(keys.clone()).await?;
        let remove = move |state: &State| {
            let at = now().max(state.removals.last().map_or(0, |last| last.at + 1));
            Ok([unpinning(state, &images), vec![Change::Removal(Removal { at, ..removal.clone() })]].concat())
        };
        self.journal.commit(remove).await?;
        // And again, for what other replicas wrote behind before they knew.
        self.follower.settle().await;
        self.client.delete(keys).await
    }

    /// Takes off this disk those of `content` that were cached for the journal, and that it no longer needs.
    pub async fn release(&self, content: &[Digest]) -> std::io::Result<()> {
        let unused = self.journal.state().unused(content);
        self.store
            .run(move |store| unused.iter().try_for_each(|it| store.blobs.unlink(&hosted_name(), it)))
            .await
    }
}

fn unpinning(state: &State, names: &[ImageName]) -> Vec<Change> {
    let pinned = names.iter().filter(|name| state.images.contains_key(name));
    pinned.map(|name| Change::Image(name.clone(), None)).collect()
}

pub(super) fn pinning(state: &State, name: &ImageName, image: &PinnedImage) -> Vec<Change> {
    let entries = image.entries(name, |name| state.images.get(name).cloned());
    entries.into_iter().map(|(name, image)| Change::Image(name, Some(Arc::new(image)))).collect()
}
