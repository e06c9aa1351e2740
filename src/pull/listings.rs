//! Tag lists.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::time::{Instant, timeout};

use super::flights::{FlightKey, Flights};
use super::{Call, Outcome, Proxy, PullError};
use crate::oci::{RemoteName, Tag};
use crate::resolve::{Permit, Route};
use crate::tiers::{Source, When};
use crate::upstream::{CHECK_DEADLINE, Failures, Need, Plan, Subject, Visit};

/// The upstream's pages are gathered once for a client that pages through them within this time.
const PAGING_TIME: Duration = Duration::from_secs(60);
const TAG_LIST_MEMORY_BYTES: u64 = 16 << 20;

type TagList = Arc<[Tag]>;

/// A list whose first page has been served.
#[derive(Clone)]
struct Paged {
    made: Instant,
    tags: TagList,
    /// For the later pages.
    outcome: Outcome,
}

#[derive(Clone)]
struct BySize;

impl Weighter<FlightKey<()>, Paged> for BySize {
    fn weight(&self, _: &FlightKey<()>, Paged { tags, .. }: &Paged) -> u64 {
        tags.iter().map(|tag| tag.as_str().len() as u64 + 48).sum::<u64>() + 1024
    }
}

pub struct TagLists {
    fetches: Flights<(), (TagList, Route)>,
    being_paged: Cache<FlightKey<()>, Paged, BySize>,
}

impl Default for TagLists {
    fn default() -> Self {
        // Estimating few entries gives one shard, which a long list can fit.
        Self {
            fetches: Flights::default(),
            being_paged: Cache::with_weighter(32, TAG_LIST_MEMORY_BYTES, BySize),
        }
    }
}

/// Sorted, and each once.
pub fn merged(some: &[Tag], others: &[Tag]) -> Vec<Tag> {
    let mut tags = [some, others].concat();
    tags.sort();
    tags.dedup();
    tags
}

impl Proxy {
    /// The upstream's tags, or in an outage the cached ones together with `hosted`.
    pub async fn tags(
        self: &Arc<Self>,
        call: &mut Call,
        permit: &Permit,
        is_next_page: bool,
        hosted: &[Tag],
    ) -> Result<TagList, PullError> {
        let name = permit.name().clone();
        let offline = || Plan { routes: Vec::new(), via: call.via.clone() };
        let list_key =
            FlightKey::new(&name, &self.router.plan(&name, &call.via).unwrap_or_else(|_| offline()), ());
        if is_next_page
            && let Some(list) = self.tag_lists.being_paged.get(&list_key)
            && list.made.elapsed() < PAGING_TIME
        {
            call.trace.outcome = Some(list.outcome);
            return Ok(list.tags);
        }
        let (rewritten, key, proxy) = (self.router.rewritten(&name)?, name.clone(), self.clone());
        let held =
            self.store.run(move |store| store.held_tags(&key, |record| proxy.is_current(record, &rewritten)));
        let mut held = merged(&held.await.unwrap_or_default(), hosted);

        let (outcome, error) = match self.upstream_tags(call, &name, !held.is_empty()).await {
            Ok(tags) => return Ok(tags),
            Err(PullError::Upstream(failures)) if self.rules_out_copies(&failures) => {
                return Err(failures.into());
            }
            Err(error @ PullError::Offline(_)) => (Outcome::Hit, error),
            Err(error) => (Outcome::Stale, error),
        };
        if let Some(cache) = self.shared_cache() {
            held = merged(&held, &cache.stored_tags(&name, When::InOutage).await?);
        }
        if held.is_empty() {
            return Err(error);
        }
        (call.trace.outcome, call.trace.trouble) =
            (Some(outcome), (outcome == Outcome::Stale).then(|| error.to_string()));
        let tags = TagList::from(held);
        self.tag_lists
            .being_paged
            .insert(list_key, Paged { made: Instant::now(), tags: tags.clone(), outcome });
        Ok(tags)
    }

    async fn upstream_tags(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        has_fallback: bool,
    ) -> Result<TagList, PullError> {
        let plan = self.router.plan(name, &call.via)?;
        let fetch = self.clone().fetch_tags(plan.clone(), name.clone());
        let mut flight = self.tag_lists.fetches.join(
            FlightKey::new(name, &plan, ()),
            self.upstreams.client_patience(),
            fetch,
        )?;
        // A long list takes many round trips, so only silence is a reason to give the few tags held.
        if has_fallback
            && timeout(CHECK_DEADLINE, flight.answer()).await.is_err()
            && !self.upstreams.has_answered_within(&plan, flight.began.elapsed())
        {
            return Err(plan.unanswered(CHECK_DEADLINE).into());
        }
        let (tags, route) = self.within_patience(call, &plan, flight.answer()).await?;
        call.trace.outcome = Some(Outcome::of_fetch(flight.joined));
        call.trace.source = Some(Source::Upstream(route));
        Ok(tags)
    }

    async fn fetch_tags(self: Arc<Self>, plan: Plan, name: RemoteName) -> Result<(TagList, Route), Failures> {
        let list = |visit: Visit| async move { visit.tags().await };
        let found = self.upstreams.list(&plan, Need::Miss, &Subject::tags(), list).await?;
        // The cached tags may be from the endpoint that is down.
        if found.entries.is_empty() && found.failures.is_outage() {
            let key = name.clone();
            if self.store.run(move |store| store.has_held_tags(&key)).await {
                return Err(found.failures);
            }
        }
        let tags = TagList::from(merged(&found.entries, &self.store.kept().tags(&name)));
        self.tag_lists.being_paged.insert(
            FlightKey::new(&name, &plan, ()),
            Paged { made: Instant::now(), tags: tags.clone(), outcome: Outcome::Hit },
        );
        Ok((tags, found.route))
    }
}
