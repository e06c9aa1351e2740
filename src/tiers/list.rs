//! The tiers in the order in which they are asked.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{
    CacheTier, Content, Search, SharedCache, SharedRecord, Source, Supply, Tagged, TierSource, When,
};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, RemoteName, Repository};
use crate::storage::disk::TagRecord;

/// The first tier that has an answer gives it. The list may be empty.
#[derive(Clone, Default)]
pub struct Tiers(Arc<[Arc<dyn CacheTier>]>);

impl Tiers {
    pub fn new(tiers: impl IntoIterator<Item = Arc<dyn CacheTier>>) -> Self {
        Self(tiers.into_iter().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn relays_downloads(&self) -> bool {
        self.0.iter().any(|tier| tier.relays_downloads())
    }

    pub fn search(&self, name: &RemoteName, digest: &Digest, size: Option<u64>) -> Option<Box<dyn Search>> {
        let searches = self.0.iter().map(|tier| tier.clone().search(name, digest, size));
        (!self.is_empty()).then(|| Box::new(EachInTurn(searches.collect())) as _)
    }

    pub async fn manifest(
        &self,
        name: &RemoteName,
        digest: &Digest,
        when: When,
    ) -> Option<(Manifest, TierSource)> {
        for tier in self.0.iter() {
            if let found @ Some(_) = tier.manifest(name, digest, when).await {
                return found;
            }
        }
        None
    }

    pub async fn tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, TierSource)> {
        for tier in self.0.iter() {
            if let found @ Some(_) = tier.tag(name, reference, rewritten, when).await {
                return found;
            }
        }
        None
    }

    pub fn check_delay(&self, name: &RemoteName, reference: &MutableRef) -> Duration {
        self.0.iter().map(|tier| tier.check_delay(name, reference)).sum()
    }

    pub fn note_content(&self, name: &RemoteName, content: Content<'_>, source: Option<&Source>) {
        self.0.iter().for_each(|tier| tier.note_content(name, content, source));
    }

    pub fn note_tag(
        &self,
        name: &RemoteName,
        reference: &MutableRef,
        tag: Option<(&TagRecord, &Arc<Manifest>)>,
    ) {
        self.0.iter().for_each(|tier| tier.note_tag(name, reference, tag));
    }

    /// The first tier that is one.
    pub fn shared_cache(&self) -> Option<&dyn SharedCache> {
        self.0.iter().find_map(|tier| tier.shared_cache())
    }

    /// The first tier that is one.
    pub fn shared_record(&self) -> Option<&dyn SharedRecord> {
        self.0.iter().find_map(|tier| tier.shared_record())
    }
}

struct EachInTurn(Vec<Box<dyn Search>>);

#[async_trait]
impl Search for EachInTurn {
    async fn open(&mut self, offset: u64, when: When) -> Option<(Supply, TierSource)> {
        for search in &mut self.0 {
            if let found @ Some(_) = search.open(offset, when).await {
                return found;
            }
        }
        None
    }

    fn blame(&mut self) {
        self.0.iter_mut().for_each(|search| search.blame());
    }
}

#[cfg(test)]
mod tests {
    use super::super::in_memory::{MemoryTier, manifest};
    use super::*;

    #[tokio::test]
    async fn the_first_tier_that_has_it_answers_and_later_ones_are_not_asked() {
        let (name, wanted) = ("r.test/app".parse().unwrap(), manifest("wanted"));
        let tiers = [("empty", None), ("near", Some(&wanted)), ("far", Some(&wanted))]
            .map(|(label, content)| MemoryTier::new(label, content, None));
        let list = Tiers::new(tiers.iter().map(|tier| tier.clone() as _));
        let (_, place) = list.manifest(&name, &wanted.digest, When::BeforeUpstream).await.unwrap();
        assert_eq!(&*place.label, "near");
        assert_eq!(tiers.each_ref().map(|tier| tier.questions().len()), [1, 1, 0]);
        assert!(list.manifest(&name, &manifest("other").digest, When::InOutage).await.is_none());
    }

    #[tokio::test]
    async fn after_wrong_bytes_a_download_goes_on_to_the_next_tier() {
        let (name, wanted) = ("r.test/app".parse().unwrap(), manifest("wanted"));
        let list = Tiers::new(["near", "far"].map(|label| MemoryTier::new(label, Some(&wanted), None) as _));
        let (mut search, mut labels) = (list.search(&name, &wanted.digest, None).unwrap(), Vec::new());
        while let Some((_, place)) = search.open(0, When::BeforeUpstream).await {
            labels.push(place.label.to_string());
            search.blame();
        }
        assert_eq!(labels, ["near", "far"]);
        assert!(Tiers::default().search(&name, &wanted.digest, None).is_none());
    }
}
