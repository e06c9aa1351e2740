//! Tags and lists of referrers: names whose manifest the upstream may change.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::Either;
use tokio::time::timeout_at;

use super::flights::FlightKey;
use super::held::HeldTag;
use super::manifests::{Fetched, Wanted};
use super::{Call, Outcome, Proxy, PullError};
use crate::clock::seconds_now;
use crate::oci::{Manifest, Reference, RemoteName, Repository, Tag};
use crate::resolve::{Permit, Route};
use crate::store::{Pointer, TagRecord};
use crate::tiers::{Place, Source, Tagged, When, upstream_or};
use crate::upstream::{CHECK_DEADLINE, Cause, Failure, Failures, Need, Plan, Subject, Visit};

/// A manifest from the upstream, and whether it had to be fetched.
type Answer = (Arc<Manifest>, bool);

/// One asking of where a pointer stands.
struct Check {
    plan: Plan,
    name: RemoteName,
    pointer: Pointer,
    rewritten: Repository,
    held: Option<Arc<HeldTag>>,
}

impl Proxy {
    /// The manifest that a tag, or a list of referrers, stands for now.
    pub async fn by_pointer(
        self: &Arc<Self>,
        call: &mut Call,
        permit: &Permit,
        pointer: Pointer,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let name = permit.name();
        let rewritten = self.router.rewritten(name)?;
        let held =
            self.held.tag(name, &pointer).await.filter(|(tag, _)| self.is_current(&tag.record, &rewritten));
        if let Some((tag, manifest)) = &held
            && (self.router.is_offline || tag.confirmed_ago().is_some_and(|ago| ago < self.options.tag_ttl))
        {
            call.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest.clone());
        }
        if self.router.is_offline
            && let Some(manifest) = Box::pin(self.shared_tag(call, name, &pointer)).await?
        {
            return Ok(manifest);
        }
        let plan = self.router.plan(name, &call.via)?;
        let wanted = FlightKey::new(name, &plan, Wanted::Pointer(pointer.clone()));
        let detour = self.fills.tiers.check_delay(name, &pointer);
        let max_age = CHECK_DEADLINE + detour;
        let deadline = self.upstreams.check_deadline(&plan, &subject_of(&pointer)) + detour;
        let tag = held.as_ref().map(|(tag, _)| tag.clone());
        let check = Check { plan: plan.clone(), name: name.clone(), pointer, rewritten, held: tag };
        let check = self.clone().check(check);
        let Some((_, held)) = held else {
            let flight = self.manifest_fetches.join(wanted, self.upstreams.client_patience(), check)?;
            return self.await_miss(call, &plan, flight, is_probe).await;
        };

        let trouble = match self.manifest_fetches.join(wanted, max_age, check) {
            Err(busy) => busy,
            Ok(mut flight) => match timeout_at(flight.began + deadline, flight.answer()).await {
                Ok(Ok(fetched)) => {
                    call.trace.outcome = Some(if fetched.is_new {
                        Outcome::of_fetch(flight.joined)
                    } else {
                        Outcome::Revalidated
                    });
                    call.trace.source = Some(fetched.source);
                    return Ok(fetched.manifest);
                }
                Ok(Err(failures)) if self.rules_out_copies(&failures) => {
                    return Err(failures.into());
                }
                Ok(Err(failures)) => failures.into(),
                Err(_) => plan.unanswered(deadline).into(),
            },
        };
        (call.trace.outcome, call.trace.trouble) = (Some(Outcome::Stale), Some(trouble.to_string()));
        Ok(held)
    }

    /// The cached copy, without a check, unless it was fetched under another rewrite than `rewritten`.
    pub async fn cached_tag(
        &self,
        permit: &Permit,
        pointer: &Pointer,
        rewritten: Option<&Repository>,
    ) -> Option<Tagged> {
        let (tag, manifest) = self.held.tag(permit, pointer).await?;
        let is_current = rewritten.is_none_or(|rewritten| self.is_current(&tag.record, rewritten));
        is_current.then(|| Tagged {
            manifest,
            record: tag.record.clone(),
            confirmed_ago: tag.confirmed_ago(),
        })
    }

    /// Whether a held tag still means what the name does. Offline, there is nothing else it could mean.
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

    /// Asks where a pointer stands, and holds the answer.
    async fn check(self: Arc<Self>, check: Check) -> Result<Fetched, Failures> {
        let Check { plan, name, pointer, held, .. } = &check;
        let asked = Instant::now();
        let (fetched, record, confirmed) = match self.ask_anyone(&check).await {
            Ok(Either::Left(((manifest, is_new), route))) => {
                let record = match held.as_ref().filter(|held| held.record.digest == manifest.digest) {
                    Some(unchanged) => unchanged.record.clone(),
                    None => record_of(&manifest, &route, &check.rewritten),
                };
                self.fills.tiers.note_tag(name, pointer, Some((&record, &manifest)));
                (
                    Fetched { manifest, source: Source::Upstream(route), is_new, is_stale: false },
                    record,
                    Some(asked),
                )
            }
            Ok(Either::Right((Tagged { manifest, record, confirmed_ago }, place))) => {
                let is_new = self.held.manifest(name, &manifest.digest).await.is_none();
                let is_stale = confirmed_ago.is_none();
                let confirmed = confirmed_ago.and_then(|ago| asked.checked_sub(ago));
                (Fetched { manifest, source: Source::Tier(place), is_new, is_stale }, record, confirmed)
            }
            Err(failures) => {
                if self.is_final(&failures) {
                    self.fills.tiers.note_tag(name, pointer, None);
                    if held.is_some() {
                        self.held.drop_tag(name, pointer).await;
                    }
                }
                return Err(failures);
            }
        };
        let manifest_saved = async {
            if fetched.is_new {
                self.take_in(plan, name, &fetched).await;
            }
        };
        let tag_saved = async {
            match held.as_ref().filter(|held| held.record.digest == record.digest) {
                Some(unchanged) => confirmed.into_iter().for_each(|asked| unchanged.confirm(asked)),
                None => self.held.hold_tag(name, pointer, record, confirmed).await,
            }
        };
        // In any order: a tag whose manifest is missing is not held.
        tokio::join!(biased; manifest_saved, tag_saved);
        Ok(fetched)
    }

    /// The upstream's answer, or one from a tier: its own check, or else its copy in an outage.
    async fn ask_anyone(&self, check: &Check) -> Result<Either<(Answer, Route), (Tagged, Place)>, Failures> {
        let Check { name, pointer, rewritten, held, .. } = check;
        let ask_tiers = |when| self.fills.tiers.tag(name, pointer, rewritten, when);
        let is_fresh = |tagged: &Tagged| tagged.confirmed_ago.is_some_and(|ago| ago <= self.options.tag_ttl);
        match ask_tiers(When::BeforeUpstream).await {
            Some(found) if is_fresh(&found.0) => Ok(Either::Right(found)),
            _ if held.is_some() => self.ask_upstream(check).await.map(Either::Left),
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

    async fn ask_upstream(&self, check: &Check) -> Result<(Answer, Route), Failures> {
        let Check { plan, name, pointer, held, .. } = check;
        let tag = match pointer {
            Pointer::Tag(tag) => tag,
            Pointer::Referrers(subject) => {
                let cached = held.as_ref().map(|held| &held.record.digest);
                let (list, route) = self.fetch_referrers(plan, name, subject, cached).await?;
                let unchanged = self.held.manifest(name, &list.digest).await;
                return Ok((unchanged.map_or((Arc::new(list), true), |list| (list, false)), route));
            }
        };
        // In a repository that we know nothing of, a HEAD could only be followed by a GET.
        let key = name.clone();
        let may_be_held = held.is_some() || self.store.run(move |store| store.has_held_tags(&key)).await;
        let ask = |visit: Visit| self.ask_for_tag(visit, name, tag, may_be_held);
        let need = if held.is_some() { Need::Check } else { Need::Miss };
        self.upstreams.first_success(plan, need, &subject_of(pointer), ask).await
    }

    async fn ask_for_tag(
        &self,
        visit: Visit,
        name: &RemoteName,
        tag: &Tag,
        may_be_held: bool,
    ) -> Result<Answer, Failure> {
        if may_be_held && let Some(digest) = visit.tag_digest(tag).await? {
            if let Some(manifest) = self.held.manifest(name, &digest).await {
                return Ok((manifest, false));
            }
            match visit.manifest(&Reference::Digest(digest)).await {
                // Some registries know a manifest only by its tag.
                Err(Failure { cause: Cause::NotFound, .. }) => {}
                result => return result.map(|manifest| (Arc::new(manifest), true)),
            }
        }
        visit.manifest(&Reference::Tag(tag.clone())).await.map(|manifest| (Arc::new(manifest), true))
    }
}

fn subject_of(pointer: &Pointer) -> Subject {
    match pointer {
        Pointer::Tag(tag) => Subject::manifest(tag),
        Pointer::Referrers(subject) => Subject::referrers(subject),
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
