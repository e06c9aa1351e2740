//! Manifests, and the fetching of one by its digest.

use std::sync::Arc;

use futures_util::future::Either;
use tokio::time::timeout;

use super::flights::{Flight, FlightKey};
use super::{Call, Outcome, PullError, Puller};
use crate::hosted::Lookup;
use crate::oci::{Digest, Manifest, Reference, RemoteName};
use crate::resolve::{ChosenBy, Remote, Target};
use crate::store::Pointer;
use crate::tiers::{Content, Source, When, upstream_or};
use crate::upstream::{CHECK_DEADLINE, Cause, Failures, Need, Plan, Subject, Visit};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Wanted {
    Digest(Digest),
    Pointer(Pointer),
}

#[derive(Clone)]
pub struct Fetched {
    pub manifest: Arc<Manifest>,
    pub source: Source,
    /// False if the answer only confirmed what was held.
    pub is_new: bool,
    /// A tag as a tier last saw it, since the upstream did not say.
    pub is_stale: bool,
}

impl Puller {
    /// `is_head` matters where a client may be probing before a push.
    pub async fn manifest(
        self: &Arc<Self>,
        call: &mut Call,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let target = self.resolve(call)?;
        if let Target::Remote(remote) = &target
            && let Some(manifest) = self.kept_manifest(&remote.name, reference).await
        {
            call.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest);
        }
        let may_be_pushing = is_head && matches!(target, Target::Remote(Remote { local: Some(_), .. }));
        if let (Target::Remote(remote), Reference::Digest(digest)) = (&target, reference) {
            self.admit(&remote.name)?;
            if may_be_pushing && self.held.recent.is_withdrawn(&remote.name, digest) {
                return Err(PullError::Unknown(format!(
                    "{digest} could not be had whole from {}",
                    remote.name
                )));
            }
            if let Some(manifest) = self.held.manifest_in_memory(&remote.name, digest) {
                call.trace.outcome = Some(Outcome::Hit);
                return Ok(manifest);
            }
        }
        // Boxed, so that a hit does not pay to set up the state of a miss.
        Box::pin(self.find_manifest(call, target, reference.clone(), is_head)).await
    }

    async fn find_manifest(
        self: &Arc<Self>,
        call: &mut Call,
        target: Target,
        reference: Reference,
        is_head: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        call.start_header_clock();
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                let unknown =
                    PullError::Unknown(format!("{reference} is not in the local repository {repository}"));
                let mut manifest = self.hosted.manifest(&repository, &reference).await?;
                if let (None, Some(other)) = (&manifest, self.fallback_for(&call.asked, &repository)) {
                    manifest = self.hosted.manifest(&other, &reference).await?;
                }
                call.trace.outcome = Some(Outcome::Local);
                return manifest.ok_or(unknown);
            }
        };
        // An imported or pinned manifest could not be read. The upstream may have it, but has no say in the tag.
        if let Some(digest) = self.kept_digest(&remote.name, &reference) {
            let error = match self.by_digest(call, &remote.name, &digest, false).await {
                Err(error) => error,
                found => return found,
            };
            match self.hosted.image_manifest(&remote.name, &digest, Lookup::Required).await? {
                Some(manifest) => return Ok(manifest),
                None if matches!(reference, Reference::Digest(_)) => return Err(error),
                None => {}
            }
        }
        self.admit(&remote.name)?;
        let is_probe = is_head && remote.chosen_by == ChosenBy::Default;
        let result = match &reference {
            Reference::Digest(digest) => self.by_digest(call, &remote.name, digest, is_probe).await,
            Reference::Tag(tag) => {
                self.by_pointer(call, &remote.name, Pointer::Tag(tag.clone()), is_probe).await
            }
        };
        match result {
            Err(PullError::Offline(name)) => {
                for repository in self.pushed_stand_ins(&name) {
                    if let Some(manifest) = self.hosted.manifest(&repository, &reference).await? {
                        call.trace.outcome = Some(Outcome::Local);
                        return Ok(manifest);
                    }
                }
                Err(self.offline_miss(name).await)
            }
            // A push must work without a network. The client's GET, if it sends one, gets the real cause.
            Err(PullError::Upstream(failures)) if is_probe && !failures.any(Cause::Loop) => {
                Err(PullError::Unknown(PullError::Upstream(failures).to_string()))
            }
            result => result,
        }
    }

    /// A kept or cached manifest, without dialling an upstream.
    pub async fn held_manifest(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Manifest>> {
        if let Some(kept) = self.kept_manifest(name, &Reference::Digest(digest.clone())).await {
            return Some(kept);
        }
        match self.held.manifest(name, digest).await {
            None => self.shared_manifest(name, digest).await.ok()?,
            held => held,
        }
    }

    pub(super) async fn by_digest(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        if let Some(manifest) = self.held.manifest(name, digest).await {
            call.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest);
        }
        if self.policy.offline
            && let Some(manifest) = self.shared_manifest(name, digest).await?
        {
            call.trace.outcome = Some(Outcome::Miss);
            return Ok(manifest);
        }
        let plan = self.plan(name, &call.via)?;
        let flight = self.fetch_manifest(&plan, name, digest)?;
        self.await_miss(call, &plan, flight, is_probe).await
    }

    pub(super) fn fetch_manifest(
        self: &Arc<Self>,
        plan: &Plan,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Flight<Fetched>, PullError> {
        let fetch = self.clone().fetch_by_digest(plan.clone(), name.clone(), digest.clone());
        let wanted = FlightKey::new(name, plan, Wanted::Digest(digest.clone()));
        self.manifest_fetches.join(wanted, self.upstreams.client_patience(), fetch)
    }

    async fn fetch_by_digest(
        self: Arc<Self>,
        plan: Plan,
        name: RemoteName,
        digest: Digest,
    ) -> Result<Fetched, Failures> {
        let reference = &Reference::Digest(digest.clone());
        let get = |visit: Visit| async move { visit.manifest(reference).await };
        let ask_tiers = |when| self.fills.tiers.manifest(&name, &digest, when);
        let answer = match ask_tiers(When::BeforeUpstream).await {
            Some(found) => Either::Right(found),
            None => {
                let subject = Subject::manifest(reference);
                let upstream = self.upstreams.first_success(&plan, Need::Miss, &subject, get);
                upstream_or(upstream, ask_tiers(When::InOutage)).await?
            }
        };
        let (manifest, source) = match answer {
            Either::Left((manifest, route)) => (manifest, Source::Upstream(route)),
            Either::Right((manifest, place)) => (manifest, Source::Tier(place)),
        };
        let fetched = Fetched { manifest: Arc::new(manifest), source, is_new: true, is_stale: false };
        self.take_in(&plan, &name, &fetched).await;
        Ok(fetched)
    }

    pub(super) async fn take_in(self: &Arc<Self>, plan: &Plan, name: &RemoteName, fetched: &Fetched) {
        let saved = self.held.hold_manifest(name, &fetched.manifest, fetched.source.supplier());
        self.fills.tiers.note_content(name, Content::Manifest(&fetched.manifest), Some(&fetched.source));
        self.prefetch_config(plan, name, &fetched.manifest);
        saved.await;
        self.link_for_others(name, &fetched.manifest.digest);
    }

    pub(super) async fn await_miss(
        &self,
        call: &mut Call,
        plan: &Plan,
        mut flight: Flight<Fetched>,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        call.trace.outcome = Some(Outcome::of_fetch(flight.joined));
        // Time for a silent peer, then for a silent upstream, and then to look for a copy in a tier.
        let wait = CHECK_DEADLINE * if self.fills.tiers.is_empty() { 1 } else { 3 };
        let answer = async {
            loop {
                match timeout(wait, flight.answer()).await {
                    Ok(answer) => return answer,
                    // A slow upstream is waited for, and one that says nothing at all is not.
                    Err(_)
                        if is_probe && !self.upstreams.has_answered_within(plan, flight.began.elapsed()) =>
                    {
                        return Err(plan.unanswered(wait));
                    }
                    Err(_) => {}
                }
            }
        };
        let fetched = self.within_patience(call, plan, answer).await?;
        if fetched.is_stale {
            let trouble =
                format!("the upstream did not confirm it, so this is the copy of {}", fetched.source.label());
            (call.trace.outcome, call.trace.trouble) = (Some(Outcome::Stale), Some(trouble));
        }
        call.trace.source = Some(fetched.source);
        Ok(fetched.manifest)
    }
}
