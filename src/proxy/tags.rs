//! Tags and lists of referrers: names whose manifest the upstream may change.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::Either;
use tokio::time::timeout_at;

use super::manifest_cache::ManifestCache;
use super::manifest_cache::TagEntry;
use super::manifests::Manifests;
use super::manifests::{Fetched, Wanted};
use super::parts::ProxyOptions;
use super::parts::ProxyParts;
use super::referrers::fetch_referrers;
use super::router::Router;
use super::shared_cache::SharedReads;
use super::single_flight::FlightKey;
use super::{Outcome, PullError, RequestContext};
use crate::oci::MutableRef;
use crate::oci::{Manifest, Reference, RemoteName, Repository, Tag};
use crate::routing::{Permit, Route};
use crate::storage::disk::Store;
use crate::storage::disk::TagRecord;
use crate::tiers::Tiers;
use crate::tiers::{Source, Tagged, TierSource, When, upstream_or};
use crate::upstream::Upstreams;
use crate::upstream::{
    CHECK_DEADLINE, Cause, EndpointClient, Failure, Failures, Need, Subject, UpstreamChain,
};
use crate::util::clock::seconds_now;

/// A manifest from the upstream, and whether it had to be fetched.
type Answer = (Arc<Manifest>, bool);

/// One asking of where a tag or list of referrers stands.
struct TagCheck {
    chain: UpstreamChain,
    name: RemoteName,
    mutable_ref: MutableRef,
    rewritten: Repository,
    cached: Option<Arc<TagEntry>>,
}

pub struct Tags {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    tiers: Tiers,
    router: Arc<Router>,
    cache: Arc<ManifestCache>,
    options: ProxyOptions,
    shared: Arc<SharedReads>,
    manifests: Arc<Manifests>,
}

impl Tags {
    pub(super) fn new(parts: &ProxyParts, shared: &Arc<SharedReads>, manifests: &Arc<Manifests>) -> Self {
        Self {
            store: parts.store.clone(),
            upstreams: parts.upstreams.clone(),
            tiers: parts.downloads.tiers.clone(),
            router: parts.router.clone(),
            cache: parts.cache.clone(),
            options: parts.options,
            shared: shared.clone(),
            manifests: manifests.clone(),
        }
    }

    /// The manifest that a tag, or a list of referrers, stands for now.
    pub async fn current(
        self: &Arc<Self>,
        request: &mut RequestContext,
        permit: &Permit,
        mutable_ref: MutableRef,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let name = permit.name();
        let rewritten = self.router.rewritten(name)?;
        let cached = self
            .cache
            .tag(name, &mutable_ref)
            .await
            .filter(|(tag, _)| self.is_current(&tag.record, &rewritten));
        let may_dial = self.router.may_dial(name, &request.requester);
        if let Some((tag, manifest)) = &cached
            && (!may_dial || tag.confirmed_ago().is_some_and(|ago| ago < self.options.tag_ttl))
        {
            request.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest.clone());
        }
        if !may_dial && let Some(manifest) = Box::pin(self.shared.tag(request, name, &mutable_ref)).await? {
            return Ok(manifest);
        }
        let chain = self.router.chain(name, &request.requester)?;
        let wanted = FlightKey::new(name, &chain, Wanted::MutableRef(mutable_ref.clone()));
        let detour = self.tiers.check_delay(name, &mutable_ref);
        let max_age = CHECK_DEADLINE + detour;
        let deadline = self.upstreams.check_deadline(&chain, &subject_of(&mutable_ref)) + detour;
        let tag = cached.as_ref().map(|(tag, _)| tag.clone());
        let check =
            TagCheck { chain: chain.clone(), name: name.clone(), mutable_ref, rewritten, cached: tag };
        let check = self.clone().check(check);
        let Some((_, cached)) = cached else {
            let flight = self.manifests.fetches.join(wanted, self.upstreams.client_time_limit(), check)?;
            return self.manifests.await_miss(request, &chain, flight, is_probe).await;
        };

        let stale_reason = match self.manifests.fetches.join(wanted, max_age, check) {
            Err(busy) => busy,
            Ok(mut flight) => match timeout_at(flight.began + deadline, flight.answer()).await {
                Ok(Ok(fetched)) => {
                    request.trace.outcome = Some(if fetched.is_new {
                        Outcome::of_fetch(flight.joined)
                    } else {
                        Outcome::Revalidated
                    });
                    request.trace.source = Some(fetched.source);
                    return Ok(fetched.manifest);
                }
                Ok(Err(failures)) if self.rules_out_copies(&failures) => {
                    return Err(failures.into());
                }
                Ok(Err(failures)) => {
                    request.trace.note_refusal(&failures);
                    failures.into()
                }
                Err(_) => chain.unanswered(deadline).into(),
            },
        };
        request.trace.note_stale(stale_reason);
        Ok(cached)
    }

    /// The cached copy, without a check, unless it was fetched under another rewrite than `rewritten`.
    pub async fn cached(
        &self,
        permit: &Permit,
        mutable_ref: &MutableRef,
        rewritten: Option<&Repository>,
    ) -> Option<Tagged> {
        let (tag, manifest) = self.cache.tag(permit, mutable_ref).await?;
        let is_current = rewritten.is_none_or(|rewritten| self.is_current(&tag.record, rewritten));
        is_current.then(|| Tagged {
            manifest,
            record: tag.record.clone(),
            confirmed_ago: tag.confirmed_ago(),
        })
    }

    /// Whether a cached tag still means what the name does. Offline, there is nothing else it could mean.
    pub(super) fn is_current(&self, record: &TagRecord, rewritten: &Repository) -> bool {
        self.router.is_offline || record.rewritten == *rewritten
    }

    /// Whether no copy may stand in after these answers. After a loop the name is resolved again instead.
    pub(super) fn rules_out_copies(&self, failures: &Failures) -> bool {
        self.is_final(failures) || failures.any(Cause::Loop)
    }

    /// Whether these answers withdraw the tag.
    fn is_final(&self, failures: &Failures) -> bool {
        self.options.strict_tags && !failures.is_outage()
    }

    /// Asks where a tag or list of referrers stands, and caches the answer.
    async fn check(self: Arc<Self>, check: TagCheck) -> Result<Fetched, Failures> {
        let TagCheck { chain, name, mutable_ref, cached, .. } = &check;
        let asked = Instant::now();
        let (fetched, record, confirmed) = match self.ask_anyone(&check).await {
            Ok(Either::Left(((manifest, is_new), route))) => {
                let record = match cached.as_ref().filter(|cached| cached.record.digest == manifest.digest) {
                    Some(unchanged) => unchanged.record.clone(),
                    None => record_of(&manifest, &route, &check.rewritten),
                };
                self.tiers.note_tag(name, mutable_ref, Some((&record, &manifest)));
                (
                    Fetched { manifest, source: Source::Upstream(route), is_new, is_stale: false },
                    record,
                    Some(asked),
                )
            }
            Ok(Either::Right((Tagged { manifest, record, confirmed_ago }, place))) => {
                let is_new = self.cache.manifest(name, &manifest.digest).await.is_none();
                let is_stale = confirmed_ago.is_none();
                let confirmed = confirmed_ago.and_then(|ago| asked.checked_sub(ago));
                (Fetched { manifest, source: Source::Tier(place), is_new, is_stale }, record, confirmed)
            }
            Err(failures) => {
                // One client's refusal must not take a private tag from the others.
                if self.is_final(&failures) && !(name.is_private && failures.refusal().is_some()) {
                    self.tiers.note_tag(name, mutable_ref, None);
                    if cached.is_some() {
                        self.cache.drop_tag(name, mutable_ref).await;
                    }
                }
                return Err(failures);
            }
        };
        let manifest_saved = async {
            if fetched.is_new {
                self.manifests.cache_fetched(chain, name, &fetched).await;
            }
        };
        let tag_saved = async {
            match cached.as_ref().filter(|cached| cached.record.digest == record.digest) {
                Some(unchanged) => confirmed.into_iter().for_each(|asked| unchanged.confirm(asked)),
                None => self.cache.put_tag(name, mutable_ref, record, confirmed).await,
            }
        };
        // In any order: a tag whose manifest is missing does not count as cached.
        tokio::join!(biased; manifest_saved, tag_saved);
        Ok(fetched)
    }

    /// The upstream's answer, or one from a tier: its own check, or else its copy in an outage.
    async fn ask_anyone(
        &self,
        check: &TagCheck,
    ) -> Result<Either<(Answer, Route), (Tagged, TierSource)>, Failures> {
        let TagCheck { name, mutable_ref, rewritten, cached, .. } = check;
        let ask_tiers = |when| self.tiers.tag(name, mutable_ref, rewritten, when);
        let is_fresh = |tagged: &Tagged| tagged.confirmed_ago.is_some_and(|ago| ago <= self.options.tag_ttl);
        match ask_tiers(When::BeforeUpstream).await {
            Some(found) if is_fresh(&found.0) => Ok(Either::Right(found)),
            _ if cached.is_some() => self.ask_upstream(check).await.map(Either::Left),
            unconfirmed => {
                // A refused login is a verdict, which `--strict-tags` lets no copy overrule.
                let upstream = async {
                    match self.ask_upstream(check).await {
                        Err(failures) if self.rules_out_copies(&failures) => Ok(Err(failures)),
                        answer => answer.map(Ok),
                    }
                };
                match upstream_or(upstream, ask_tiers(When::InOutage)).await {
                    Ok(Either::Left(answer)) => answer.map(Either::Left),
                    Ok(Either::Right(found)) => Ok(Either::Right(found)),
                    Err(failures) => unconfirmed
                        .map(|(copy, place)| Either::Right((Tagged { confirmed_ago: None, ..copy }, place)))
                        .ok_or(failures),
                }
            }
        }
    }

    async fn ask_upstream(&self, check: &TagCheck) -> Result<(Answer, Route), Failures> {
        let TagCheck { chain, name, mutable_ref, cached, .. } = check;
        let tag = match mutable_ref {
            MutableRef::Tag(tag) => tag,
            MutableRef::Referrers(subject) => {
                let cached = cached.as_ref().map(|cached| &cached.record.digest);
                let (list, route) =
                    fetch_referrers(&self.upstreams, &self.cache, chain, name, subject, cached).await?;
                let unchanged = self.cache.manifest(name, &list.digest).await;
                return Ok((unchanged.map_or((Arc::new(list), true), |list| (list, false)), route));
            }
        };
        // In a repository that we know nothing of, a HEAD could only be followed by a GET.
        let key = name.clone();
        let may_be_cached = cached.is_some() || self.store.run(move |store| store.tags.has_any(&key)).await;
        let ask = |client: EndpointClient| self.ask_for_tag(client, name, tag, may_be_cached);
        let need = if cached.is_some() { Need::Check } else { Need::Miss };
        self.upstreams.first_success(chain, need, &subject_of(mutable_ref), ask).await
    }

    async fn ask_for_tag(
        &self,
        client: EndpointClient,
        name: &RemoteName,
        tag: &Tag,
        may_be_cached: bool,
    ) -> Result<Answer, Failure> {
        if may_be_cached && let Some(digest) = client.tag_digest(tag).await? {
            if let Some(manifest) = self.cache.manifest(name, &digest).await {
                return Ok((manifest, false));
            }
            match client.manifest(&Reference::Digest(digest)).await {
                // Some registries know a manifest only by its tag.
                Err(Failure { cause: Cause::NotFound, .. }) => {}
                result => return result.map(|manifest| (Arc::new(manifest), true)),
            }
        }
        client.manifest(&Reference::Tag(tag.clone())).await.map(|manifest| (Arc::new(manifest), true))
    }
}

fn subject_of(mutable_ref: &MutableRef) -> Subject {
    match mutable_ref {
        MutableRef::Tag(tag) => Subject::manifest(tag),
        MutableRef::Referrers(subject) => Subject::referrers(subject),
    }
}

fn record_of(manifest: &Manifest, route: &Route, rewritten: &Repository) -> TagRecord {
    TagRecord {
        digest: manifest.digest.clone(),
        rewritten: rewritten.clone(),
        source: format!("{}/{}", route.endpoint, route.repository),
        since: seconds_now(),
    }
}
