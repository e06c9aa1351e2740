//! Looks for proof that a login has access to a repository: something that it may read, and that the registry
//! refuses to a request with no credentials at all.

use std::sync::Arc;

use http::StatusCode;

use crate::upstream::{Cause, Failure, Failures, Need, Readable, Requester, UpstreamChain, Upstreams};

pub struct ProofSearch<'a> {
    pub upstreams: &'a Arc<Upstreams>,
    /// The registry, with the client's login.
    pub chain: &'a UpstreamChain,
    /// `Check` for a login that already has a grant.
    pub need: Need,
}

impl ProofSearch<'_> {
    /// Tries the repository's last proof, and then what the client wants. `None` if that is public.
    pub async fn run(&self, last: Option<Readable>, wanted: &Readable) -> Result<Option<Readable>, Failures> {
        let first = last.as_ref().unwrap_or(wanted);
        let may_be_gone = |failures: &Failures| {
            [Cause::NotFound, Cause::Denied, Cause::Rejected].iter().any(|&cause| failures.any(cause))
        };
        let earlier = match self.is_proof(first, last.is_some() && self.need == Need::Check).await {
            Ok(false) if first != wanted => None,
            // It may have been deleted or quarantined.
            Err(failures) if first != wanted && may_be_gone(&failures) => Some(failures),
            result => return Ok(result?.then(|| first.clone())),
        };
        match self.is_proof(wanted, false).await {
            // A client that picks something on which the registry fails must not earn an outage's grace by it.
            Err(failures) if failures.is_outage() => {
                Err(earlier.unwrap_or_else(|| no_outage("with the client's login", failures)))
            }
            result => Ok(result?.then(|| wanted.clone())),
        }
    }

    /// False if `readable` is public. An earlier refusal does not settle that: it may have come from a mirror,
    /// or been of pullgate's own login, and a tag can be made public. What `was_proof` for this login stays so
    /// while the registry gives anonymous requests no verdict, as when it limits their rate.
    async fn is_proof(&self, readable: &Readable, was_proof: bool) -> Result<bool, Failures> {
        if let Err(failures) = self.upstreams.check_access(self.chain, self.need, readable).await {
            return Err(self.unmask_refusal(failures, readable).await);
        }
        match self.ask_anonymously(readable).await {
            Ok(()) => Ok(false),
            Err(failures) if was_proof || failures.refusal().is_some() => Ok(true),
            Err(failures) => Err(no_outage("without the client's login", failures)),
        }
    }

    /// A gateway may answer a wrong password with a login page, a redirect to one, or an empty token. That is
    /// an outage only if anonymous requests get no verdict either.
    async fn unmask_refusal(&self, failures: Failures, readable: &Readable) -> Failures {
        let is_suspect = |failure: &&Failure| match failure.cause {
            Cause::Nonsense => failure.was_sent,
            Cause::Broken => matches!(failure.status, Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)),
            _ => false,
        };
        let Some(mut refusal) = failures.0.iter().find(is_suspect).cloned() else { return failures };
        if self.ask_anonymously(readable).await.is_err_and(|anonymous| anonymous.is_outage()) {
            return failures;
        }
        refusal.cause = Cause::LoginRefused;
        refusal.reply = Some("it answered with a login page, or with no token".into());
        refusal.into()
    }

    async fn ask_anonymously(&self, readable: &Readable) -> Result<(), Failures> {
        let requester = Requester::anonymous(self.chain.requester.via.clone());
        let chain = UpstreamChain { requester, ..self.chain.clone() };
        self.upstreams.check_access(&chain, Need::Miss, readable).await
    }
}

/// The registry has just answered, so these failures earn no grace.
fn no_outage(subject: &str, failures: Failures) -> Failures {
    Failure::new(Cause::Rejected, subject, failures).into()
}
