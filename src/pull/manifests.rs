//! Manifests by digest and by tag.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::{timeout, timeout_at};

use super::flights::Flight;
use super::held::HeldTag;
use super::{Call, Outcome, PullError, Puller};
use crate::oci::{Algorithm, Digest, INDEX, Manifest, Reference, RemoteName, Repository, Tag};
use crate::resolve::{ChosenBy, Remote, Route, Target};
use crate::store::{Pointer, TagRecord};
use crate::upstream::{CHECK_DEADLINE, Cause, Failure, Failures, Need, Plan, Visit};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Wanted {
    Digest(RemoteName, Digest),
    Pointer(RemoteName, Pointer),
}

#[derive(Clone)]
pub struct Fetched {
    manifest: Arc<Manifest>,
    route: Route,
    /// False if the upstream only confirmed what was held.
    is_new: bool,
}

type Check = (RemoteName, Pointer, Repository, Option<Arc<HeldTag>>);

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
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                let unknown =
                    PullError::Unknown(format!("{reference} is not in the local repository {repository}"));
                let manifest =
                    self.store.run(move |store| store.pushed_manifest(&repository, &reference)).await?;
                call.trace.outcome = Some(Outcome::Local);
                return manifest.map(Arc::new).ok_or(unknown);
            }
        };
        self.admit(&remote.name)?;
        let is_probe = is_head && remote.chosen_by == ChosenBy::Default;
        let result = match &reference {
            Reference::Digest(digest) => self.by_digest(call, &remote.name, digest, is_probe).await,
            Reference::Tag(tag) => {
                self.by_pointer(call, &remote.name, Pointer::Tag(tag.clone()), is_probe).await
            }
        };
        match result {
            Err(PullError::Offline(name)) => self
                .find_among_pushed(call, name, move |store, it| store.pushed_manifest(it, &reference))
                .await
                .map(Arc::new),
            // A push must work without a network. The client's GET, if it sends one, gets the real cause.
            Err(PullError::Upstream(failures)) if is_probe && !failures.any(Cause::Loop) => {
                Err(PullError::Unknown(PullError::Upstream(failures).to_string()))
            }
            result => result,
        }
    }

    /// A kept or cached manifest, without dialling.
    pub async fn held_manifest(&self, name: &RemoteName, digest: &Digest) -> Option<Arc<Manifest>> {
        match self.kept_manifest(name, &Reference::Digest(digest.clone())).await {
            None => self.held.manifest(name, digest).await,
            kept => kept,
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
        let plan = self.plan(name, &call.via)?;
        let fetch = self.clone().fetch_by_digest(plan.clone(), name.clone(), digest.clone());
        let wanted = Wanted::Digest(name.clone(), digest.clone());
        let flight = self.manifest_fetches.join(wanted, self.upstreams.client_patience(), fetch)?;
        self.await_miss(call, &plan, flight, is_probe).await
    }

    async fn fetch_by_digest(
        self: Arc<Self>,
        plan: Plan,
        name: RemoteName,
        digest: Digest,
    ) -> Result<Fetched, Failures> {
        let reference = &Reference::Digest(digest);
        let get = |visit: Visit| async move { visit.manifest(reference).await };
        let (manifest, route) = self.upstreams.first_success(&plan, Need::Miss, get).await?;
        let fetched = Fetched { manifest: Arc::new(manifest), route, is_new: true };
        self.take_in(&plan, &name, &fetched).await;
        Ok(fetched)
    }

    async fn take_in(self: &Arc<Self>, plan: &Plan, name: &RemoteName, fetched: &Fetched) {
        let saved = self.held.hold_manifest(name, &fetched.manifest, fetched.route.supplier());
        self.prefetch_config(plan, name, &fetched.manifest);
        saved.await;
    }

    async fn await_miss(
        &self,
        call: &mut Call,
        plan: &Plan,
        mut flight: Flight<Fetched>,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        call.trace.outcome = Some(Outcome::of_fetch(flight.joined));
        let answer = async {
            loop {
                match timeout(CHECK_DEADLINE, flight.answer()).await {
                    Ok(answer) => return answer,
                    // A slow upstream is waited for, and one that says nothing at all is not.
                    Err(_)
                        if is_probe && !self.upstreams.has_answered_within(plan, flight.began.elapsed()) =>
                    {
                        return Err(plan.unanswered(CHECK_DEADLINE));
                    }
                    Err(_) => {}
                }
            }
        };
        let fetched = self.within_patience(plan, answer).await?;
        call.trace.route = Some(fetched.route);
        Ok(fetched.manifest)
    }

    /// The manifest that a tag, or a list of referrers, stands for now.
    pub(super) async fn by_pointer(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        pointer: Pointer,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        let rewritten = self.resolver.get().rewritten(name)?;
        let held =
            self.held.tag(name, &pointer).await.filter(|(tag, _)| self.is_current(&tag.record, &rewritten));
        if let Some((tag, manifest)) = &held
            && (self.policy.offline || tag.was_confirmed_within(self.policy.tag_ttl))
        {
            call.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest.clone());
        }
        let plan = self.plan(name, &call.via)?;
        let wanted = Wanted::Pointer(name.clone(), pointer.clone());
        let check = (name.clone(), pointer, rewritten, held.as_ref().map(|(tag, _)| tag.clone()));
        let check = self.clone().check(plan.clone(), check);
        let Some((_, held)) = held else {
            let flight = self.manifest_fetches.join(wanted, self.upstreams.client_patience(), check)?;
            return self.await_miss(call, &plan, flight, is_probe).await;
        };

        let trouble = match self.manifest_fetches.join(wanted, CHECK_DEADLINE, check) {
            Err(busy) => busy,
            Ok(mut flight) => match timeout_at(flight.began + CHECK_DEADLINE, flight.answer()).await {
                Ok(Ok(fetched)) => {
                    call.trace.outcome = Some(if fetched.is_new {
                        Outcome::of_fetch(flight.joined)
                    } else {
                        Outcome::Revalidated
                    });
                    call.trace.route = Some(fetched.route);
                    return Ok(fetched.manifest);
                }
                Ok(Err(failures)) if self.is_final(&failures) || failures.any(Cause::Loop) => {
                    return Err(failures.into());
                }
                Ok(Err(failures)) => failures.into(),
                Err(_) => plan.unanswered(CHECK_DEADLINE).into(),
            },
        };
        (call.trace.outcome, call.trace.trouble) = (Some(Outcome::Stale), Some(trouble.to_string()));
        Ok(held)
    }

    /// Whether a held tag still means what the name does. Offline, there is nothing else it could mean.
    pub(super) fn is_current(&self, record: &TagRecord, rewritten: &Repository) -> bool {
        self.policy.offline || record.rewritten == *rewritten
    }

    /// Whether a held copy is to be withheld after these answers.
    pub(super) fn is_final(&self, failures: &Failures) -> bool {
        self.policy.strict_tags && !failures.is_outage()
    }

    /// Asks where a pointer stands, and holds the answer.
    async fn check(
        self: Arc<Self>,
        plan: Plan,
        (name, pointer, rewritten, held): Check,
    ) -> Result<Fetched, Failures> {
        let asked = std::time::Instant::now();
        // In a repository that we know nothing of, a HEAD could only be followed by a GET.
        let key = name.clone();
        let may_be_held = held.is_some() || self.store.run(move |store| store.has_held_tags(&key)).await;
        let ask = |visit: Visit| async {
            match &pointer {
                Pointer::Tag(tag) => self.ask_for_tag(visit, &name, tag, may_be_held).await,
                Pointer::Referrers(subject) => self.ask_for_referrers(visit, &name, subject).await,
            }
        };
        let need = if held.is_some() { Need::Check } else { Need::Miss };
        let ((manifest, is_new), route) = match self.upstreams.first_success(&plan, need, ask).await {
            Ok(answer) => answer,
            Err(failures) => {
                if held.is_some() && self.is_final(&failures) {
                    self.held.drop_tag(&name, &pointer).await;
                }
                return Err(failures);
            }
        };
        let fetched = Fetched { manifest, route, is_new };
        let manifest_saved = async {
            if is_new {
                self.take_in(&plan, &name, &fetched).await;
            }
        };
        let tag_saved = async {
            match held.filter(|held| held.record.digest == fetched.manifest.digest) {
                Some(unchanged) => unchanged.confirm(asked),
                None => self.held.hold_tag(&name, &pointer, record_of(&fetched, rewritten), asked).await,
            }
        };
        // In any order: a tag whose manifest is missing is not held.
        tokio::join!(biased; manifest_saved, tag_saved);
        Ok(fetched)
    }

    /// The manifest, and whether it had to be fetched.
    async fn ask_for_tag(
        &self,
        visit: Visit,
        name: &RemoteName,
        tag: &Tag,
        may_be_held: bool,
    ) -> Result<(Arc<Manifest>, bool), Failure> {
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

    /// The list is itself an index, so it is held as any other.
    async fn ask_for_referrers(
        &self,
        visit: Visit,
        name: &RemoteName,
        subject: &Digest,
    ) -> Result<(Arc<Manifest>, bool), Failure> {
        let bytes = visit.referrers(subject).await?.to_bytes();
        let digest = Digest::of(Algorithm::Sha256, &bytes);
        if let Some(unchanged) = self.held.manifest(name, &digest).await {
            return Ok((unchanged, false));
        }
        let index = Manifest::parse(bytes, digest, Some(INDEX));
        index
            .map(|index| (Arc::new(index), true))
            .map_err(|error| Failure::new(Cause::Nonsense, &visit.route.endpoint, error))
    }
}

fn record_of(fetched: &Fetched, rewritten: Repository) -> TagRecord {
    TagRecord {
        digest: fetched.manifest.digest.clone(),
        rewritten,
        source: format!("{}/{}", fetched.route.endpoint, fetched.route.repository),
        since: SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO).as_secs(),
    }
}
