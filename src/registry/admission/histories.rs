//! Keeps the histories of tags: seeds them from the cache, and exchanges them with peers or the bucket.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use quick_cache::sync::Cache;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::oci::{Digest, ImageName, MutableRef, RemoteName, Tag};
use crate::policy::{Seconds, TagHistory};
use crate::storage::disk::Store;
use crate::telemetry::metrics::METRICS;
use crate::tiers::{SharedRecord, Sharing, Tiers};
use crate::util::clock::Reading;

/// A slow disk does not hold up a pull.
const SAVE_WAIT: Duration = Duration::from_secs(1);
/// After an exchange in which someone did not answer.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub struct Histories {
    store: Arc<Store>,
    tiers: Tiers,
    pub(super) max_tags: usize,
    seeded: OnceCell<()>,
    /// The tags that the others have been asked about, with when to ask again if that is needed.
    exchanged: Cache<ImageName, Option<Instant>>,
}

impl Histories {
    pub fn new(store: &Arc<Store>, tiers: Tiers, max_tags: usize) -> Self {
        Self { store: store.clone(), tiers, max_tags, seeded: OnceCell::new(), exchanged: Cache::new(16_384) }
    }

    pub(super) fn shared(&self) -> Option<&dyn SharedRecord> {
        self.tiers.shared_record()
    }

    /// Records every cached tag, once, before the upstream or eviction can replace it.
    pub async fn begin(&self) {
        let limit = self.limit(false);
        let seed_all = async || {
            if let Err(error) = self.store.run(move |store| seed_all(store, limit)).await {
                tracing::warn!(%error, "cannot read the cached tags for the policy's record");
            }
            self.save().await;
        };
        self.seeded.get_or_init(seed_all).await;
    }

    /// Tags that no rule depends on get half of the room, so that a flood of them cannot take it all.
    fn limit(&self, has_rule: bool) -> usize {
        self.max_tags / if has_rule { 1 } else { 2 }
    }

    /// The tag's history, or else what the cache says of it.
    pub async fn known(&self, name: &RemoteName, tag: &Tag) -> TagHistory {
        let history = self.store.policy_record.history(&ImageName::tagged(name, tag.clone()));
        if history.current().is_some() {
            return history;
        }
        let (name, tag) = (name.clone(), tag.clone());
        self.store.run(move |store| seed(store, &name, &tag, false)).await
    }

    /// The history after `change`, and whether there was room to record it.
    pub(super) fn change(
        &self,
        tag: &ImageName,
        has_rule: bool,
        change: impl FnOnce(&mut TagHistory),
    ) -> (TagHistory, bool) {
        self.store.policy_record.change_history(tag, self.limit(has_rule), change)
    }

    /// Whether it told this node anything new.
    pub async fn take_in(&self, tag: &ImageName, other: &TagHistory, has_rule: bool) -> bool {
        self.begin().await;
        let before = self.store.policy_record.history(tag);
        let is_news = self.change(tag, has_rule, |history| history.merge(other)).0.differs_from(&before);
        if is_news {
            self.save().await;
        }
        is_news
    }

    /// Whether the others have not been asked about this tag since the start, or should be asked again.
    pub(super) fn is_due(&self, tag: &ImageName) -> bool {
        self.shared().is_some()
            && self.exchanged.get(tag).is_none_or(|again| again.is_some_and(|at| at <= Instant::now()))
    }

    /// Whether the last exchange must be repeated.
    pub(super) fn is_in_doubt(&self, tag: &ImageName) -> bool {
        self.exchanged.peek(tag).flatten().is_some()
    }

    /// What the others have seen of a tag, by its public name.
    pub(super) async fn ask_others(&self, name: &RemoteName, tag: &Tag) -> TagHistory {
        let Some(shared) = self.shared() else { return TagHistory::default() };
        let mut found = shared.history(name, tag).await;
        let again = (!found.is_complete).then(|| Instant::now() + RETRY_INTERVAL);
        self.exchanged.insert(ImageName::tagged(name, tag.clone()), again);
        found.history.follow_clock(0, Reading::now().seconds);
        found.history
    }

    pub(super) async fn tell_others(
        &self,
        name: &RemoteName,
        tag: &Tag,
        history: &TagHistory,
        has_rule: bool,
    ) {
        let Some(shared) = self.shared() else { return };
        match shared.share_history(name, tag, history, has_rule).await {
            Sharing::Done => {}
            Sharing::Full => count_unrecorded(),
            Sharing::Failed => {
                self.exchanged
                    .insert(ImageName::tagged(name, tag.clone()), Some(Instant::now() + RETRY_INTERVAL));
            }
        }
    }

    pub async fn save(&self) {
        let _ = timeout(SAVE_WAIT, self.store.run(|store| store.policy_record.save(&store.dir))).await;
    }
}

pub(super) fn count_unrecorded() {
    METRICS.policy_unrecorded_tags.get_or_create(&[]).inc();
}

fn seed_all(store: &Store, limit: usize) -> io::Result<()> {
    let record = &store.policy_record;
    for (name, tags) in store.tags.list_all()? {
        for tag in tags {
            let image = ImageName::tagged(&name, tag.clone());
            let history = record.history(&image);
            let is_known = |digest: &Digest| !history.up_to(digest).is_empty();
            match (history.current(), store.history.last_pull(&image)) {
                _ if image.attached_to().is_some() => {}
                (None, _) => {
                    let seed = seed(store, &name, &tag, !record.had_file());
                    record.change_history(&image, limit, |history| history.merge(&seed));
                }
                // It moved while the server ran without the policy.
                (Some(last), Some(pull))
                    if !is_known(&pull.digest)
                        && pull.time as Seconds >= last.seen
                        && seed(store, &name, &tag, false)
                            .current()
                            .is_some_and(|cached| cached.digest == pull.digest) =>
                {
                    record.change_history(&image, limit, |it| {
                        it.observe_served(&pull.digest, pull.time as Seconds)
                    });
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Under a policy, a tag is cached even if it is refused. So unless the cache `predates_policy`, only a pull shows
/// that it was served.
fn seed(store: &Store, name: &RemoteName, tag: &Tag, predates_policy: bool) -> TagHistory {
    let cached = |name: RemoteName| {
        let record = store.tags.get(&name, &MutableRef::Tag(tag.clone())).ok()??;
        let pull = store.history.last_pull(&ImageName::tagged(&name, tag.clone()));
        let was_served = predates_policy || pull.is_some_and(|pull| pull.digest == record.digest);
        Some(TagHistory::seeded(record.digest, record.since, was_served))
    };
    let mut history = cached(name.private()).or_else(|| cached(name.public())).unwrap_or_default();
    history.follow_clock(0, Reading::now().seconds);
    history
}
