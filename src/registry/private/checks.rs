//! Checks a client's login with the registry, for one repository.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::AccessOptions;
use super::grants::Grants;
use super::lockout::Lockout;
use super::proof::ProofSearch;
use crate::oci::RemoteName;
use crate::proxy::single_flight::{Flight, FlightKey, SingleFlight};
use crate::proxy::{Denial, PullError, RequestContext, Router};
use crate::routing::Unroutable;
use crate::storage::disk::Store;
use crate::upstream::{
    Cause, ClientLogin, Failures, LoginId, Need, Readable, Requester, UpstreamChain, Upstreams,
};
use crate::util::memo::Memo;
use crate::util::task::Tasks;

/// A registry that answers pings gets this long for a check before that counts as an outage.
const SLOW_CHECK: Duration = Duration::from_secs(5);
const HEALTH_POLL_INTERVAL: Duration = Duration::from_millis(100);
const SILENCE_MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accepted,
    /// What was asked for needs no login, so it says nothing about this one.
    Public,
}

#[derive(Clone)]
enum Answer {
    Verdict(Verdict),
    /// With the registry's reply.
    Refused(String),
    TooManyRefusals,
}

pub struct Check {
    name: RemoteName,
    login: Arc<ClientLogin>,
    wanted: Readable,
}

impl Check {
    pub fn new(name: &RemoteName, login: &ClientLogin, wanted: Readable) -> Self {
        // A copy, so that the read's refusals and the check's are kept apart.
        Self { name: name.clone(), login: login.copy(), wanted }
    }
}

/// Exists with `--forward-credentials`.
pub struct AccessChecks {
    router: Arc<Router>,
    upstreams: Arc<Upstreams>,
    pub(super) grants: Grants,
    lockout: Lockout,
    flights: SingleFlight<Readable, Answer>,
    /// A pull's parallel requests take turns, and all but the first find the answer.
    turns: Cache<(RemoteName, LoginId), Arc<Mutex<()>>>,
}

/// A 429 or another 4xx comes from a registry that could have refused the login.
fn is_outage(failures: &Failures) -> bool {
    failures.0.iter().all(|failure| failure.cause.is_endpoint_down())
}

impl AccessChecks {
    pub fn new(
        store: &Arc<Store>,
        router: &Arc<Router>,
        upstreams: &Arc<Upstreams>,
        options: AccessOptions,
        tasks: &Tasks,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            router: router.clone(),
            upstreams: upstreams.clone(),
            grants: Grants::load(store, options)?,
            lockout: Lockout::new(options.ttl),
            flights: SingleFlight::new(tasks),
            turns: Cache::new(4096),
        })
    }

    pub(super) fn require_login_route(&self, name: &RemoteName) -> Result<(), PullError> {
        self.router.require_login_route(name).map_err(|cause| match cause {
            Unroutable::Forbidden(_) | Unroutable::BadRewrite(..) => cause.into(),
            cause => Denial::NotForwarded { name: name.clone(), cause }.into(),
        })
    }

    /// The check goes on if the client leaves, so that a refusal is never missed.
    pub(super) async fn check(
        self: &Arc<Self>,
        request: &mut RequestContext,
        check: Check,
    ) -> Result<Verdict, PullError> {
        let (name, login) = (check.name.clone(), check.login.id);
        self.require_login_route(&name)?;
        request.start_header_clock();
        let requester = Requester { login: Some(check.login.clone()), ..request.requester.clone() };
        let answer = async {
            let chain = self.router.chain(&name.private(), &requester)?;
            let key = FlightKey::new(&name, &chain, check.wanted.clone());
            let asking = self.clone().ask_in_turn(chain.clone(), check);
            let mut flight = self.flights.join(key, self.upstreams.client_time_limit(), asking)?;
            match self.grants.holds_in_outage(&name, &login) {
                true => Ok(self.await_briefly(&name, &chain, flight).await?),
                false => request.within_time_limit(&self.upstreams, &chain, flight.answer()).await,
            }
        };
        let cause = match answer.await {
            Ok(Answer::Verdict(verdict)) => return Ok(verdict),
            Ok(Answer::Refused(reply)) => return Err(Denial::Refused { name, reply }.into()),
            Ok(Answer::TooManyRefusals) => return Err(Denial::TooManyRefusals(name).into()),
            Err(PullError::Offline(_)) => PullError::Offline(name.clone()),
            Err(PullError::Upstream(failures)) if is_outage(&failures) => failures.into(),
            Err(error) => return Err(error),
        };
        match self.grants.holds_in_outage(&name, &login) {
            true => Ok(Verdict::Accepted),
            false => Err(Denial::Unchecked { name, cause: cause.into() }.into()),
        }
    }

    async fn await_briefly(
        &self,
        name: &RemoteName,
        chain: &UpstreamChain,
        mut flight: Flight<Answer>,
    ) -> Result<Answer, Failures> {
        let (began, down) = (flight.began, async {
            sleep(HEALTH_POLL_INTERVAL).await;
            while !self.upstreams.are_all_down(chain) {
                sleep(HEALTH_POLL_INTERVAL).await;
            }
        });
        tokio::select! {
            biased;
            answer = flight.answer() => answer,
            _ = timeout_at(began + SLOW_CHECK, down) => {
                let login = chain.requester.login_id();
                login.inspect(|login| self.grants.postpone_check(name, login, SILENCE_MEMORY));
                Err(chain.unanswered(began.elapsed()))
            }
        }
    }

    async fn ask_in_turn(self: Arc<Self>, chain: UpstreamChain, check: Check) -> Result<Answer, Failures> {
        let (name, login) = (&check.name, &check.login.id);
        let turn = self.turns.get_or_make(&(name.clone(), *login), Arc::default);
        let _turn = turn.lock().await;
        if self.grants.is_fresh(name, login) {
            return Ok(Answer::Verdict(Verdict::Accepted));
        } else if let Some(reply) = self.lockout.recent_refusal(name, login) {
            return Ok(Answer::Refused(reply));
        }
        // Others' guesses at a user's password must not shut out the password that works.
        let has_grant = self.grants.standing(name, Some(login)).is_some_and(|it| it.has_grant);
        let is_guess = || !has_grant && !self.lockout.is_right_password(login);
        let allowance = self.lockout.allowance(&name.registry, &check.login.credentials);
        let mut allowance =
            if is_guess() { Some(allowance.lock().await).filter(|_| is_guess()) } else { None };
        if allowance.as_ref().is_some_and(|allowance| allowance.is_used_up()) {
            return Ok(Answer::TooManyRefusals);
        }
        let asked = Instant::now();
        let need = if self.grants.holds_in_outage(name, login) { Need::Check } else { Need::Miss };
        let search = ProofSearch { upstreams: &self.upstreams, chain: &chain, need };
        let failures = match search.run(self.grants.proof(name), &check.wanted).await {
            Ok(None) => return Ok(Answer::Verdict(Verdict::Public)),
            Ok(Some(proof)) => {
                self.lockout.note_accepted(name, login);
                drop(allowance);
                self.grants.accept(name, login, proof, asked).await;
                return Ok(Answer::Verdict(Verdict::Accepted));
            }
            Err(failures) => failures,
        };
        let Some(refusal) = failures.refusal() else {
            // Any reply may be the registry's way to refuse a password.
            if failures.0.iter().any(|failure| failure.was_sent && failure.reply.is_some()) {
                allowance.iter_mut().for_each(|allowance| allowance.spend_on_other_error());
            }
            // Some registries hide a repository from those who may not read it.
            if failures.any(Cause::NotFound) {
                self.grants.revoke(Some(name), login).await;
            }
            return Err(failures);
        };
        tracing::info!(%name, error = %refusal, "the registry refused a client's login");
        let reply = refusal.reply.as_deref().unwrap_or("its token server cannot be used safely");
        allowance.iter_mut().for_each(|allowance| allowance.spend_on_refusal());
        self.lockout.note_refused(name, login, reply);
        // A password that used to work here and is now wrong is wrong everywhere.
        let is_revoked = refusal.cause == Cause::LoginRefused
            && (has_grant || self.is_refused_elsewhere(&chain, &check.login).await);
        if is_revoked {
            self.lockout.note_revoked(login);
        }
        self.grants.revoke(Some(name).filter(|_| !is_revoked), login).await;
        Ok(Answer::Refused(reply.into()))
    }

    /// Whether a repository that accepted the login now refuses it. Some registries answer a lack of permission
    /// as they do a wrong password, so one repository's refusal proves nothing about another.
    async fn is_refused_elsewhere(&self, chain: &UpstreamChain, login: &ClientLogin) -> bool {
        let Some((name, proof)) = self.grants.any_granted_to(&login.id) else { return false };
        let requester = Requester { login: Some(login.copy()), ..chain.requester.clone() };
        let Ok(chain) = self.router.chain(&name.private(), &requester) else { return false };
        let answer = self.upstreams.check_access(&chain, Need::Check, &proof).await;
        answer.is_err_and(|failures| failures.any(Cause::LoginRefused))
    }
}
