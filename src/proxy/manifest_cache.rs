//! Cached manifests and tags, with a bounded copy in memory in front of the store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::recent::Recent;
use crate::hosted::Forget;
use crate::oci::MutableRef;
use crate::oci::{Digest, ImageName, MAX_BLOB_BYTES, Manifest, Part, Reference, RemoteName};
use crate::storage::disk::{Provenance, Store, TagRecord};
use crate::util::memo::Memo;

/// Room for the largest manifest, or for a few thousand ordinary ones.
const MANIFEST_MEMORY_BYTES: u64 = 12 << 20;
const MAX_TAGS_IN_MEMORY: usize = 4096;
/// While something is served from memory, this often its file is looked at and replaced if it is
/// gone. So the disk heals, and catches up after it was full.
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a reply waits for its content to be on disk. A slow disk does not hold up a pull.
const SAVE_WAIT: Duration = Duration::from_secs(1);

/// Comes due once per [`DISK_CHECK_INTERVAL`].
struct Reminder(Mutex<Instant>);

impl Reminder {
    fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    fn is_due(&self) -> bool {
        let now = Instant::now();
        self.0
            .try_lock()
            .filter(|last| now - **last >= DISK_CHECK_INTERVAL)
            .map(|mut last| *last = now)
            .is_some()
    }
}

struct ManifestEntry {
    manifest: Arc<Manifest>,
    disk_check: Reminder,
}

pub struct TagEntry {
    pub record: TagRecord,
    confirmed: Mutex<Option<Instant>>,
    disk_check: Reminder,
}

impl TagEntry {
    /// `asked` is when the check began.
    pub fn confirm(&self, asked: Instant) {
        let mut confirmed = self.confirmed.lock();
        *confirmed = Some(asked).max(*confirmed);
    }

    pub fn confirmed_ago(&self) -> Option<Duration> {
        self.confirmed.lock().map(|confirmed| confirmed.elapsed())
    }
}

#[derive(Clone)]
struct BySize;

impl Weighter<(RemoteName, Digest), Arc<ManifestEntry>> for BySize {
    fn weight(&self, _: &(RemoteName, Digest), cached: &Arc<ManifestEntry>) -> u64 {
        let manifest = &cached.manifest;
        (manifest.bytes.len() + (manifest.layers.len() + manifest.children.len()) * size_of::<Part>() + 2048)
            as u64
    }
}

pub struct ManifestCache {
    store: Arc<Store>,
    manifests: Cache<(RemoteName, Digest), Arc<ManifestEntry>, BySize>,
    tags: Cache<(RemoteName, MutableRef), Arc<TagEntry>>,
    pub recent: Recent,
}

impl ManifestCache {
    pub fn new(store: Arc<Store>) -> Self {
        // One shard, because an entry must fit its shard. Readers share the lock.
        let options = quick_cache::OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(4096)
            .weight_capacity(MANIFEST_MEMORY_BYTES)
            .build()
            .expect("the options are constants");
        let manifests = Cache::with_options(options, BySize, Default::default(), Default::default());
        Self { store, manifests, tags: Cache::new(MAX_TAGS_IN_MEMORY), recent: Recent::default() }
    }

    /// Counts as a use. Never waits.
    pub fn manifest_in_memory(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Manifest>> {
        let cached = self.manifests.get(&(name.clone(), digest.clone()))?;
        self.store.blobs.touch(digest);
        if cached.disk_check.is_due() {
            self.recent.note(name, &cached.manifest);
            drop(self.save_manifest(name, &cached.manifest, None));
        }
        Some(cached.manifest.clone())
    }

    /// A store that cannot be read makes a miss.
    pub async fn manifest(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Manifest>> {
        if let Some(manifest) = self.manifest_in_memory(name, digest) {
            return Some(manifest);
        }
        let key = (name.clone(), digest.clone());
        let manifest =
            Arc::new(self.store.run(move |store| store.blobs.cached_manifest(&key.0, &key.1)).await.ok()??);
        self.remember(name, &manifest);
        Some(manifest)
    }

    /// The manifests lately served for a repository, newest first. Does not count as a use.
    pub fn recently_served(&self, name: &RemoteName, within: Duration) -> Vec<Arc<Manifest>> {
        let digests = self.recent.list(name, within).into_iter();
        digests
            .filter_map(|digest| Some(self.manifests.peek(&(name.clone(), digest))?.manifest.clone()))
            .collect()
    }

    /// The size that a manifest served for this repository gave the blob.
    pub fn described_size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let manifests = self.recently_served(name, Duration::MAX);
        let part = manifests
            .iter()
            .flat_map(|manifest| manifest.blobs())
            .find(|part| part.digest == *digest && !part.foreign)?;
        Some(part.size).filter(|&size| size <= MAX_BLOB_BYTES && (size > 0 || digest.matches(b"")))
    }

    fn remember(&self, name: &RemoteName, manifest: &Arc<Manifest>) {
        let cached = ManifestEntry { manifest: manifest.clone(), disk_check: Reminder::new() };
        self.manifests.insert((name.clone(), manifest.digest.clone()), Arc::new(cached));
        self.recent.note(name, manifest);
    }

    /// Caches a manifest that `supplier` has just sent.
    pub fn put_manifest(
        &self,
        name: &RemoteName,
        manifest: &Arc<Manifest>,
        supplier: Option<String>,
    ) -> impl Future<Output = ()> + use<> {
        self.remember(name, manifest);
        let (saving, name) = (self.save_manifest(name, manifest, supplier), name.clone());
        async move { await_save(saving, &name).await }
    }

    fn save_manifest(
        &self,
        name: &RemoteName,
        manifest: &Arc<Manifest>,
        supplier: Option<String>,
    ) -> impl Future<Output = std::io::Result<()>> + use<> {
        let provenance =
            Provenance { name: name.clone(), supplier, media_type: Some(manifest.media_type.clone()) };
        let manifest = manifest.clone();
        self.store.run(move |store| store.blobs.cache_manifest(&manifest, &provenance))
    }

    /// A tag is cached only together with its manifest.
    pub async fn tag(
        &self,
        name: &RemoteName,
        mutable_ref: &MutableRef,
    ) -> Option<(Arc<TagEntry>, Arc<Manifest>)> {
        let key = (name.clone(), mutable_ref.clone());
        let tag = match self.tags.get(&key) {
            Some(tag) => tag,
            None => {
                let (name, mutable_ref) = key.clone();
                let record =
                    self.store.run(move |store| store.tags.get(&name, &mutable_ref)).await.ok()??;
                let loaded = || {
                    Arc::new(TagEntry { record, confirmed: Mutex::new(None), disk_check: Reminder::new() })
                };
                // A check may have brought a newer one meanwhile.
                self.tags.get_or_make(&key, loaded)
            }
        };
        let manifest = self.manifest(name, &tag.record.digest).await?;
        if tag.disk_check.is_due() {
            drop(self.save_tag(key, &tag));
        }
        Some((tag, manifest))
    }

    /// `asked` is when the check that confirmed it began, if one did.
    pub async fn put_tag(
        &self,
        name: &RemoteName,
        mutable_ref: &MutableRef,
        record: TagRecord,
        asked: Option<Instant>,
    ) {
        let key = (name.clone(), mutable_ref.clone());
        // A slow check must not undo one that began after it.
        if self.tags.peek(&key).is_some_and(|cached| *cached.confirmed.lock() > asked) {
            return;
        }
        let tag = Arc::new(TagEntry { record, confirmed: Mutex::new(asked), disk_check: Reminder::new() });
        self.tags.insert(key.clone(), tag.clone());
        await_save(self.save_tag(key, &tag), name).await;
    }

    fn save_tag(
        &self,
        key: (RemoteName, MutableRef),
        tag: &TagEntry,
    ) -> impl Future<Output = std::io::Result<()>> + use<> {
        let record = tag.record.clone();
        self.store.run(move |store| store.tags.put(&key.0, &key.1, &record))
    }

    pub async fn drop_tag(&self, name: &RemoteName, mutable_ref: &MutableRef) {
        let key = (name.clone(), mutable_ref.clone());
        self.tags.remove(&key);
        await_save(self.store.run(move |store| store.tags.remove(&key.0, &key.1)), name).await;
    }
}

#[async_trait::async_trait]
impl Forget for ManifestCache {
    /// Drops a tag from the cache, or a manifest from memory along with its list of referrers.
    async fn forget(&self, image: &ImageName) {
        let mutable_ref = match &image.reference {
            Reference::Tag(tag) => MutableRef::Tag(tag.clone()),
            Reference::Digest(digest) => {
                self.manifests.remove(&(image.name.clone(), digest.clone()));
                MutableRef::Referrers(digest.clone())
            }
        };
        self.drop_tag(&image.name, &mutable_ref).await;
    }
}

async fn await_save(saving: impl Future<Output = std::io::Result<()>>, name: &RemoteName) {
    if let Ok(Err(error)) = tokio::time::timeout(SAVE_WAIT, saving).await {
        tracing::warn!(%name, %error, "holding a manifest or tag in memory only");
    }
}
