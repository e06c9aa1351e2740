//! Tag lists.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::time::{Instant, timeout};

use super::parts::ProxyParts;
use super::router::Router;
use super::shared_cache::SharedReads;
use super::single_flight::{FlightKey, SingleFlight};
use super::tags::Tags;
use super::{Outcome, PullError, RequestContext};
use crate::oci::{RemoteName, Tag};
use crate::routing::{Permit, Route};
use crate::storage::disk::Store;
use crate::tiers::{Source, When};
use crate::upstream::Upstreams;
use crate::upstream::{CHECK_DEADLINE, EndpointClient, Failures, Need, Subject, UpstreamChain};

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

/// Sorted, and each once.
pub fn merged(some: &[Tag], others: &[Tag]) -> Vec<Tag> {
    let mut tags = [some, others].concat();
    tags.sort();
    tags.dedup();
    tags
}

pub struct TagLists {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    router: Arc<Router>,
    shared: Arc<SharedReads>,
    tags: Arc<Tags>,
    fetches: SingleFlight<(), (TagList, Route)>,
    being_paged: Cache<FlightKey<()>, Paged, BySize>,
}

impl TagLists {
    pub(super) fn new(parts: &ProxyParts, shared: &Arc<SharedReads>, tags: &Arc<Tags>) -> Self {
        Self {
            store: parts.store.clone(),
            upstreams: parts.upstreams.clone(),
            router: parts.router.clone(),
            shared: shared.clone(),
            tags: tags.clone(),
            fetches: SingleFlight::new(&parts.tasks),
            // Estimating few entries gives one shard, which a long list can fit.
            being_paged: Cache::with_weighter(32, TAG_LIST_MEMORY_BYTES, BySize),
        }
    }

    /// The upstream's tags, or in an outage the cached ones together with `hosted`.
    pub async fn list(
        self: &Arc<Self>,
        request: &mut RequestContext,
        permit: &Permit,
        is_next_page: bool,
        hosted: &[Tag],
    ) -> Result<TagList, PullError> {
        let name = permit.name().clone();
        let offline = || UpstreamChain { routes: Vec::new(), requester: request.requester.clone() };
        let list_key = FlightKey::new(
            &name,
            &self.router.chain(&name, &request.requester).unwrap_or_else(|_| offline()),
            (),
        );
        if is_next_page
            && let Some(list) = self.being_paged.get(&list_key)
            && list.made.elapsed() < PAGING_TIME
        {
            request.trace.outcome = Some(list.outcome);
            return Ok(list.tags);
        }
        let (rewritten, key, tags) = (self.router.rewritten(&name)?, name.clone(), self.tags.clone());
        let cached =
            self.store.run(move |store| store.tags.list(&key, |record| tags.is_current(record, &rewritten)));
        let mut cached = merged(&cached.await.unwrap_or_default(), hosted);

        let (outcome, error) = match self.upstream_tags(request, &name, !cached.is_empty()).await {
            Ok(tags) => return Ok(tags),
            Err(PullError::Upstream(failures)) if self.tags.rules_out_copies(&failures) => {
                return Err(failures.into());
            }
            Err(error @ PullError::Offline(_)) => (Outcome::Hit, error),
            Err(error) => (Outcome::Stale, error),
        };
        if let PullError::Upstream(failures) = &error {
            request.trace.note_refusal(failures);
        }
        if let Some(cache) = self.shared.tier() {
            cached = merged(&cached, &cache.stored_tags(&name, When::InOutage).await?);
        }
        if cached.is_empty() {
            return Err(error);
        }
        match outcome {
            Outcome::Stale => request.trace.note_stale(error),
            _ => request.trace.outcome = Some(outcome),
        }
        let tags = TagList::from(cached);
        self.being_paged.insert(list_key, Paged { made: Instant::now(), tags: tags.clone(), outcome });
        Ok(tags)
    }

    async fn upstream_tags(
        self: &Arc<Self>,
        request: &mut RequestContext,
        name: &RemoteName,
        has_fallback: bool,
    ) -> Result<TagList, PullError> {
        let chain = self.router.chain(name, &request.requester)?;
        let fetch = self.clone().fetch_tags(chain.clone(), name.clone());
        let mut flight =
            self.fetches.join(FlightKey::new(name, &chain, ()), self.upstreams.client_time_limit(), fetch)?;
        // A long list takes many round trips, so only silence is a reason to give only the few cached tags.
        if has_fallback
            && timeout(CHECK_DEADLINE, flight.answer()).await.is_err()
            && !self.upstreams.has_answered_within(&chain, flight.began.elapsed())
        {
            return Err(chain.unanswered(CHECK_DEADLINE).into());
        }
        let (tags, route) = request.within_time_limit(&self.upstreams, &chain, flight.answer()).await?;
        request.trace.outcome = Some(Outcome::of_fetch(flight.joined));
        request.trace.source = Some(Source::Upstream(route));
        Ok(tags)
    }

    async fn fetch_tags(
        self: Arc<Self>,
        chain: UpstreamChain,
        name: RemoteName,
    ) -> Result<(TagList, Route), Failures> {
        let list = |client: EndpointClient| async move { client.tags().await };
        let found = self.upstreams.list(&chain, Need::Miss, &Subject::tags(), list).await?;
        // The cached tags may be from the endpoint that is down.
        if found.entries.is_empty() && found.failures.is_outage() {
            let key = name.clone();
            if self.store.run(move |store| store.tags.has_any(&key)).await {
                return Err(found.failures);
            }
        }
        let tags = TagList::from(merged(&found.entries, &self.store.pins.tags(&name)));
        self.being_paged.insert(
            FlightKey::new(&name, &chain, ()),
            Paged { made: Instant::now(), tags: tags.clone(), outcome: Outcome::Hit },
        );
        Ok((tags, found.route))
    }
}
