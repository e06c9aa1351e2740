//! A tier for unit tests, with at most one manifest, which every tag points to.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream;
use parking_lot::Mutex;

use super::{CacheTier, Search, Supply, Tagged, TierSource, When};
use crate::oci::MutableRef;
use crate::oci::{Algorithm, Digest, INDEX, Manifest, RemoteName, Repository};
use crate::storage::disk::TagRecord;

pub fn manifest(note: &str) -> Arc<Manifest> {
    let text = serde_json::json!({ "schemaVersion": 2, "manifests": [], "annotations": { "note": note } })
        .to_string();
    let digest = Digest::of(Algorithm::Sha256, text.as_bytes());
    Arc::new(Manifest::parse(text.into(), digest, Some(INDEX)).unwrap())
}

pub struct MemoryTier {
    place: TierSource,
    content: Option<Arc<Manifest>>,
    confirmed_ago: Option<Duration>,
    questions: Mutex<Vec<When>>,
}

impl MemoryTier {
    pub fn new(label: &str, content: Option<&Arc<Manifest>>, confirmed_ago: Option<Duration>) -> Arc<Self> {
        let place = TierSource { label: label.into(), supplier: None };
        Arc::new(Self { place, content: content.cloned(), confirmed_ago, questions: Mutex::default() })
    }

    pub fn questions(&self) -> Vec<When> {
        self.questions.lock().clone()
    }
}

#[async_trait]
impl CacheTier for MemoryTier {
    fn search(self: Arc<Self>, _: &RemoteName, digest: &Digest, _: Option<u64>) -> Box<dyn Search> {
        let content = self.content.clone().filter(|it| it.digest == *digest);
        Box::new(MemorySearch { place: self.place.clone(), content, has_supplied: false })
    }

    async fn manifest(&self, _: &RemoteName, digest: &Digest, when: When) -> Option<(Manifest, TierSource)> {
        self.questions.lock().push(when);
        let found = self.content.as_ref().filter(|it| it.digest == *digest)?;
        Some((Manifest::parse(found.bytes.clone(), digest.clone(), Some(INDEX)).ok()?, self.place.clone()))
    }

    async fn tag(
        &self,
        _: &RemoteName,
        _: &MutableRef,
        rewritten: &Repository,
        when: When,
    ) -> Option<(Tagged, TierSource)> {
        self.questions.lock().push(when);
        let manifest = self.content.clone()?;
        let (digest, rewritten) = (manifest.digest.clone(), rewritten.clone());
        let record = TagRecord { digest, rewritten, source: String::new(), since: 1 };
        Some((Tagged { manifest, record, confirmed_ago: self.confirmed_ago }, self.place.clone()))
    }
}

struct MemorySearch {
    place: TierSource,
    content: Option<Arc<Manifest>>,
    has_supplied: bool,
}

#[async_trait]
impl Search for MemorySearch {
    async fn open(&mut self, offset: u64, _: When) -> Option<(Supply, TierSource)> {
        let bytes = &self.content.as_ref()?.bytes;
        let chunks = Box::pin(stream::iter([Ok(bytes.slice(offset as usize..))]));
        self.has_supplied = true;
        Some((Supply { size: Some(bytes.len() as u64), chunks }, self.place.clone()))
    }

    fn blame(&mut self) {
        self.content.take_if(|_| self.has_supplied);
    }
}
