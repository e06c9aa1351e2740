//! Answers a HEAD for a blob that is not cached, without downloading it.

use std::sync::Arc;

use tokio::time::timeout;

use super::flights::FlightKey;
use super::{Call, Proxy, PullError};
use crate::oci::{Digest, RemoteName};
use crate::resolve::{ChosenBy, Permit, Remote};
use crate::tiers::{Source, unless_out};
use crate::upstream::{Cause, Need, PROBE_DEADLINE, Subject, Visit};

impl Proxy {
    /// `None` if it takes a download to tell.
    pub async fn blob_size(
        self: &Arc<Self>,
        call: &mut Call,
        remote: &Remote,
        permit: &Permit,
        digest: &Digest,
    ) -> Result<Option<u64>, PullError> {
        let name = permit.name();
        if let Some(size) = self.fills.size(name, digest) {
            return Ok(Some(size));
        }
        if !self.may_be_pushing_to(remote) {
            return self.upstream_size(call, name, digest).await;
        }
        if let Some(size) = self.described_size(name, digest) {
            return Ok(Some(size));
        }
        if self.held.recent.was_denied(name) {
            return Err(PullError::Unknown(format!(
                "{digest} is not known here, and {name} has just been denied"
            )));
        }
        let probed = self.probe_size(call, name, digest).await;
        if matches!(&probed, Err(PullError::Upstream(all)) if all.0.iter().all(|it| it.cause == Cause::Denied))
        {
            self.held.recent.note_denied(name);
        }
        let size = probed.map_err(|error| match error {
            PullError::Upstream(failures) if failures.any(Cause::Loop) => failures.into(),
            error => PullError::Unknown(format!("{digest} is not known here: {error}")),
        })?;
        self.held.recent.note_reported(name, digest);
        Ok(size)
    }

    /// Clients send a HEAD before each upload. A name such as `my.team/app` only looks like a registry's.
    pub fn may_be_pushing_to(&self, remote: &Remote) -> bool {
        remote.chosen_by == ChosenBy::Default
            || (self.router.may_not_be_a_registry(remote) && !self.held.recent.has_served(&remote.name))
    }

    async fn upstream_size(
        &self,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<u64>, PullError> {
        let (plan, subject) = (self.router.plan(name, &call.via)?, Subject::blob_size(digest));
        let ask = |visit: Visit| async move { visit.blob_size(digest).await };
        let asking = self.upstreams.first_success(&plan, Need::Miss, &subject, ask);
        let answer = unless_out(asking, !self.fills.tiers.is_empty());
        let Some((size, route)) = self.within_patience(call, &plan, answer).await? else { return Ok(None) };
        call.trace.source = Some(Source::Upstream(route));
        Ok(size)
    }

    /// A push must not wait for the upstream. The question outlives the wait, so that a silent endpoint is found out.
    async fn probe_size(
        &self,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<u64>, PullError> {
        let plan = self.router.plan(name, &call.via)?;
        let (upstreams, own_plan, own_digest) = (self.upstreams.clone(), plan.clone(), digest.clone());
        let probe = async move {
            let digest = &own_digest;
            let ask = |visit: Visit| async move { visit.blob_size(digest).await };
            upstreams.first_success(&own_plan, Need::Probe, &Subject::blob_size(digest), ask).await
        };
        let key = FlightKey::new(name, &plan, digest.clone());
        let mut flight = self.size_probes.join(key, self.upstreams.client_patience(), probe)?;
        let answer = timeout(PROBE_DEADLINE, flight.answer()).await;
        let (size, route) = answer.map_err(|_| plan.unanswered(PROBE_DEADLINE))??;
        call.trace.source = Some(Source::Upstream(route));
        Ok(size)
    }

    /// Whether a HEAD for a blob that is not held could have said 200.
    pub fn may_have_vouched_for(&self, remote: &Remote, digest: &Digest) -> bool {
        // Another replica may have answered it.
        self.router.is_offline
            || self.shared_cache().is_some()
            || !self.may_be_pushing_to(remote)
            || self.held.recent.was_reported(&remote.name, digest)
            || self.described_size(&remote.name, digest).is_some()
    }
}
