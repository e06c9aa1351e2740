//! Private images: reads with a client's own login, where the registry refuses pullgate's.
//!
//! What such a read fetches is stored under the repository's private name. This file is the only place that
//! reads that name for a client, and it does so only after `checks` has accepted the login.

mod checks;
mod grants;
mod lockout;
mod proof;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

pub use self::checks::AccessChecks;
use self::checks::{Check, Verdict};
use super::Reader;
use crate::oci::{Reference, RemoteName};
use crate::proxy::{Denial, Offer, Outcome, PullError, RequestContext, Trace};
use crate::routing::{ChosenBy, Remote, Target};
use crate::upstream::{CHECK_DEADLINE, ClientLogin, Failure, Readable};

#[derive(Clone, Copy, Debug)]
pub struct AccessOptions {
    /// How long the registry's verdict on a login is trusted.
    pub ttl: Duration,
    /// How long after it was last accepted a login works in an outage.
    pub grace: Duration,
}

/// One of the reads that a client can make.
pub(super) trait Read: Sync {
    type Output: Send;

    /// What the registry is asked about, to learn whether a login may make this read.
    fn readable(&self) -> Readable;

    fn run(
        &self,
        reader: &Reader,
        request: &mut RequestContext,
        target: Target,
    ) -> impl Future<Output = Result<Self::Output, PullError>> + Send;
}

impl Reader {
    /// Every read passes through here.
    pub(super) async fn read<R: Read>(
        &self,
        request: &mut RequestContext,
        read: R,
    ) -> Result<R::Output, PullError> {
        let mut target = self.router.resolve(request)?;
        if request.rights.is_some() {
            target = self.permitted_target(request, target).inspect_err(super::rights::count)?;
            request.trace.target = Some(target.clone());
        }
        match (target, &self.access_checks) {
            // A name without a registry may be about to be pushed to, and its login would be meant for pullgate.
            (Target::Remote(remote), Some(checks))
                if request.offer.is_some() && remote.chosen_by != ChosenBy::Default =>
            {
                Box::pin(ClientRead { reader: self, checks, read, remote }.run(request)).await
            }
            (target, _) => read.run(self, request, target).await,
        }
    }

    /// Whether a client's login has been needed for this repository. May wait for the disk.
    pub fn is_known_private(&self, name: &RemoteName) -> bool {
        name.is_private
            || self.access_checks.as_ref().is_some_and(|checks| checks.grants.proof(name).is_some())
            || self.store.tags.has_any(&name.private())
    }
}

/// A read by a client that may be asked for a login.
struct ClientRead<'a, R> {
    reader: &'a Reader,
    checks: &'a Arc<AccessChecks>,
    read: R,
    remote: Remote,
}

/// How a read without the client's login ended.
enum PublicRead<T> {
    Final(Result<T, PullError>),
    /// The registry refused it, or a repository known to be private could not be asked.
    NeedsLogin {
        /// What was cached while the repository was public.
        stale_copy: Option<Box<(T, Trace)>>,
    },
}

impl<R: Read> ClientRead<'_, R> {
    async fn run(self, request: &mut RequestContext) -> Result<R::Output, PullError> {
        let (name, grants) = (&self.remote.name, &self.checks.grants);
        let is_anonymous = matches!(request.offer, Some(Offer::Anonymous));
        let login = match request.offer.clone() {
            Some(Offer::Login(credentials, registry))
                if registry.as_ref().is_none_or(|it| *it == name.registry) =>
            {
                Some(ClientLogin::new(grants.id_of(&name.registry, &credentials), credentials))
            }
            _ => None,
        };
        let known = grants.standing(name, login.as_ref().map(|login| &login.id));
        let known = known.filter(|_| !self.has_public_answer());
        let skips_public = !is_anonymous
            && known.is_some_and(|it| it.has_grant || it.was_refused_lately || self.is_unreachable(request));
        let mut public = None;
        if skips_public {
            self.reader.router.permit(request.caller, name)?;
        } else {
            match self.read_public(request, known.is_some(), !is_anonymous).await {
                PublicRead::Final(result) => {
                    // An outage or a 404 does not show that it is public.
                    request.trace.needs_login |= result.is_err() && login.is_some();
                    return result;
                }
                needs_login => public = Some(needs_login),
            }
        }
        request.trace.needs_login = true;
        let denial = match self.read_private(request, login).await {
            Ok(Some(found)) => return Ok(found),
            Ok(None) => {
                return self.read.run(self.reader, request, Target::Remote(self.remote.clone())).await;
            }
            Err(PullError::Denied(denial)) if !matches!(*denial, Denial::Challenge(_)) => denial,
            Err(error) => return Err(error),
        };
        // Without a login that works, the client still gets whatever anyone may have.
        let public = match public {
            Some(public) => public,
            None => self.read_public(request, true, true).await,
        };
        match public {
            PublicRead::Final(Ok(found)) => Ok(found),
            PublicRead::NeedsLogin { stale_copy: Some(copy) } => {
                let (found, trace) = *copy;
                request.trace = Trace { needs_login: true, ..trace };
                Ok(found)
            }
            _ => Err(denial.into()),
        }
    }

    /// An imported or pinned image stands for its name. A blob that a push could not adopt must stay absent.
    fn has_public_answer(&self) -> bool {
        let (name, pins) = (&self.remote.name, &self.reader.store.pins);
        match self.read.readable() {
            Readable::Tag(tag) => pins.resolve(name, &Reference::Tag(tag)).is_some(),
            Readable::Manifest(digest) | Readable::Blob(digest) => {
                pins.image_with(name, &digest).is_some()
                    || (self.remote.local.is_some()
                        && self.reader.proxy.cache.recent.is_withdrawn(name, &digest))
            }
            Readable::TagList => false,
        }
    }

    fn is_unreachable(&self, request: &RequestContext) -> bool {
        let chain = self.reader.router.chain(&self.remote.name, &request.requester);
        chain.map_or(self.reader.router.is_offline, |chain| self.reader.upstreams.are_all_down(&chain))
    }

    /// If the client `has_other_way`, a known private repository's silent registry is not waited for.
    async fn read_public(
        &self,
        request: &mut RequestContext,
        is_known_private: bool,
        has_other_way: bool,
    ) -> PublicRead<R::Output> {
        let (name, target) = (&self.remote.name, Target::Remote(self.remote.clone()));
        let unanswered = PublicRead::NeedsLogin { stale_copy: None };
        let reading = self.read.run(self.reader, request, target.clone());
        let result = match is_known_private && has_other_way {
            true => timeout(CHECK_DEADLINE, reading).await.ok(),
            false => Some(reading.await),
        };
        let refusal = match &result {
            Some(Err(PullError::Upstream(failures))) => failures.refusal(),
            _ => request.trace.refusal.as_deref(),
        };
        let was_refused = refusal.is_some();
        let mut clear_trace = || {
            std::mem::replace(&mut request.trace, Trace { target: Some(target.clone()), ..Trace::default() })
        };
        match result {
            Some(result) if was_refused => {
                self.checks.grants.note_anonymous(name, true);
                let trace = clear_trace();
                let copy = result.ok().filter(|_| trace.outcome == Some(Outcome::Stale));
                PublicRead::NeedsLogin { stale_copy: copy.map(|copy| Box::new((copy, trace))) }
            }
            Some(result) if !is_known_private => PublicRead::Final(result),
            Some(Ok(found)) => match request.trace.outcome {
                // An offline server's empty list of referrers.
                None => unanswered,
                Some(outcome) => {
                    if matches!(outcome, Outcome::Miss | Outcome::Revalidated) {
                        self.checks.grants.note_anonymous(name, false);
                    }
                    PublicRead::Final(Ok(found))
                }
            },
            Some(Err(error)) if error.is_absence() && !matches!(error, PullError::Offline(_)) => {
                PublicRead::Final(Err(error))
            }
            _ => {
                clear_trace();
                unanswered
            }
        }
    }

    /// `None` if what is asked for has turned out to be public.
    async fn read_private(
        &self,
        request: &mut RequestContext,
        login: Option<Arc<ClientLogin>>,
    ) -> Result<Option<R::Output>, PullError> {
        let name = &self.remote.name;
        let Some(login) = login else {
            self.checks.require_login_route(name)?;
            return Err(match request.offer {
                Some(Offer::Anonymous) => Denial::NoLogin(name.clone()),
                _ => Denial::Challenge(name.clone()),
            }
            .into());
        };
        let check = || Check::new(name, &login, self.read.readable());
        if !self.checks.grants.is_fresh(name, &login.id)
            && Box::pin(self.checks.check(request, check())).await? == Verdict::Public
        {
            return Ok(None);
        }
        let remote = Remote { name: name.private(), local: None, ..self.remote };
        request.requester.login = Some(login.clone());
        let result = self.read.run(self.reader, request, Target::Remote(remote)).await;
        request.requester.login = None;
        let refusal: Option<&Failure> = match &result {
            Err(PullError::Upstream(failures)) => failures.refusal(),
            _ => request.trace.refusal.as_deref(),
        };
        // It may concern only this tag or blob, so the repository is asked about again.
        if refusal.or(login.refusal.get()).is_some() {
            self.checks.grants.suspend(name, &login.id).await;
            if Box::pin(self.checks.check(request, check())).await? == Verdict::Public {
                return Ok(None);
            }
        }
        result.map(Some)
    }
}
