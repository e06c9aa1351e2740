//! Imported and pinned images, and `rm`. Writes are seen everywhere after [`Bucket::settle`].

use std::collections::HashSet;
use std::sync::Arc;

use super::content::{own_name, own_provenance};
use super::state::{Change, Removal, State};
use super::{Bucket, Result, layout, now};
use crate::oci::MutableRef;
use crate::oci::{Digest, ImageName, Reference, RemoteName};
use crate::storage::disk::{PinnedImage, StagedContent};

const REMOVED: &str = "removed";

impl Bucket {
    /// Publishes an image whose content is in `arrivals`, on this disk or in the bucket.
    pub async fn keep_image(
        &self,
        name: &ImageName,
        image: &PinnedImage,
        arrivals: &StagedContent,
    ) -> Result<()> {
        let owned = (name.clone(), image.clone());
        let keep = move |state: &State| Ok(keeping(state, &owned.0, &owned.1));
        let open = |digest| std::future::ready(arrivals.open(&digest));
        self.publish(&image.content().cloned().collect(), open, keep).await?;
        image.content().for_each(|digest| arrivals.cache(digest, &own_provenance(None)));
        Ok(())
    }

    /// Their content is left to collection.
    pub async fn drop_images(&self, names: &[ImageName]) -> Result<()> {
        let names = names.to_vec();
        self.journal.commit(move |state| Ok(dropping(state, &names))).await.map(drop)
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
            Ok([dropping(state, &images), vec![Change::Removal(Removal { at, ..removal.clone() })]].concat())
        };
        self.journal.commit(remove).await?;
        // And again, for what other replicas wrote behind before they knew.
        self.settle().await;
        self.client.delete(keys).await
    }

    /// Takes off this disk those of `content` that were cached for the journal, and that it no longer needs.
    pub async fn release(&self, content: &[Digest]) -> std::io::Result<()> {
        let mut unused: HashSet<Digest> = content.iter().cloned().collect();
        {
            let state = self.journal.state();
            let pushed =
                state.repositories.values().flat_map(|it| it.blobs.keys().chain(it.manifests().keys()));
            pushed
                .chain(state.images.values().flat_map(|it| it.content()))
                .for_each(|it| _ = unused.remove(it));
        }
        self.backlog.forget_tags();
        self.store
            .run(move |store| unused.iter().try_for_each(|it| store.blobs.unlink(&own_name(), it)))
            .await
    }

    /// When the last removal was made. Never waits.
    pub fn last_removal(&self) -> u64 {
        self.journal.state().removals.last().map_or(0, |removal| removal.at)
    }

    /// When the last removal that has been applied to this disk was made.
    pub async fn applied_removal(&self) -> u64 {
        self.load(REMOVED).await.unwrap_or(0)
    }

    pub async fn note_applied_removal(&self, at: u64) {
        self.save(REMOVED, &at).await;
    }

    pub fn removals_after(&self, at: u64) -> Vec<Removal> {
        self.journal.state().removals.iter().filter(|removal| removal.at > at).cloned().collect()
    }
}

fn dropping(state: &State, names: &[ImageName]) -> Vec<Change> {
    let kept = names.iter().filter(|name| state.images.contains_key(name));
    kept.map(|name| Change::Image(name.clone(), None)).collect()
}

pub(super) fn keeping(state: &State, name: &ImageName, image: &PinnedImage) -> Vec<Change> {
    let entries = image.entries(name, |name| state.images.get(name).cloned());
    entries.into_iter().map(|(name, image)| Change::Image(name, Some(Arc::new(image)))).collect()
}

impl Removal {
    pub(super) fn keys(&self) -> Vec<String> {
        let tags = self.tags.iter().cloned().map(MutableRef::Tag);
        let mutable_refs = tags.chain(self.content.iter().cloned().map(MutableRef::Referrers));
        let links = self.content.iter().map(|digest| layout::cached_link(&self.name, digest));
        mutable_refs
            .map(|mutable_ref| layout::cached_mutable_ref(&self.name, &mutable_ref))
            .chain(links)
            .collect()
    }
}
