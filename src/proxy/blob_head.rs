//! Answers a HEAD for a blob that is not cached, without downloading it.

use std::sync::Arc;

use tokio::time::timeout;

use super::download::Downloads;
use super::manifest_cache::ManifestCache;
use super::parts::ProxyParts;
use super::router::Router;
use super::single_flight::{FlightKey, SingleFlight};
use super::{PullError, RequestContext};
use crate::oci::{Digest, RemoteName};
use crate::routing::{ChosenBy, Permit, Remote, Route};
use crate::tiers::{Source, unless_outage};
use crate::upstream::Upstreams;
use crate::upstream::{Cause, EndpointClient, Need, PROBE_DEADLINE, Subject};

pub struct BlobHeads {
    upstreams: Arc<Upstreams>,
    downloads: Arc<Downloads>,
    router: Arc<Router>,
    cache: Arc<ManifestCache>,
    probes: SingleFlight<Digest, (Option<u64>, Route)>,
}

impl BlobHeads {
    pub(super) fn new(parts: &ProxyParts) -> Self {
        Self {
            upstreams: parts.upstreams.clone(),
            downloads: parts.downloads.clone(),
            router: parts.router.clone(),
            cache: parts.cache.clone(),
            probes: SingleFlight::new(&parts.tasks),
        }
    }

    /// `None` if it takes a download to tell.
    pub async fn size(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        digest: &Digest,
    ) -> Result<Option<u64>, PullError> {
        let name = permit.name();
        if let Some(size) = self.downloads.size(name, digest) {
            return Ok(Some(size));
        }
        if !self.may_be_pushing_to(remote) {
            return self.upstream_size(request, name, digest).await;
        }
        if let Some(size) = self.cache.described_size(name, digest) {
            return Ok(Some(size));
        }
        if self.cache.recent.was_denied(name) {
            return Err(PullError::Unknown(format!(
                "{digest} is not known here, and {name} has just been denied"
            )));
        }
        let probed = self.probe_size(request, name, digest).await;
        if matches!(&probed, Err(PullError::Upstream(all)) if all.0.iter().all(|it| it.cause == Cause::Denied))
        {
            self.cache.recent.note_denied(name);
        }
        let size = probed.map_err(|error| match error {
            PullError::Upstream(failures) if failures.any(Cause::Loop) => failures.into(),
            error => PullError::Unknown(format!("{digest} is not known here: {error}")),
        })?;
        self.cache.recent.note_reported(name, digest);
        Ok(size)
    }

    /// Clients send a HEAD before each upload. A name such as `my.team/app` only looks like a registry's.
    pub fn may_be_pushing_to(&self, remote: &Remote) -> bool {
        remote.chosen_by == ChosenBy::Default
            || (self.router.may_not_be_a_registry(remote) && !self.cache.recent.has_served(&remote.name))
    }

    async fn upstream_size(
        &self,
        request: &mut RequestContext,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<u64>, PullError> {
        let (chain, subject) = (self.router.chain(name, &request.requester)?, Subject::blob_size(digest));
        let ask = |client: EndpointClient| async move { client.blob_size(digest).await };
        let asking = self.upstreams.first_success(&chain, Need::Miss, &subject, ask);
        let answer = unless_outage(asking, !self.downloads.tiers.is_empty());
        let Some((size, route)) = request.within_time_limit(&self.upstreams, &chain, answer).await? else {
            return Ok(None);
        };
        request.trace.source = Some(Source::Upstream(route));
        Ok(size)
    }

    /// A push must not wait for the upstream. The question outlives the wait, so that a silent endpoint is found out.
    async fn probe_size(
        &self,
        request: &mut RequestContext,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Option<u64>, PullError> {
        let chain = self.router.chain(name, &request.requester)?;
        let (upstreams, own_chain, own_digest) = (self.upstreams.clone(), chain.clone(), digest.clone());
        let probe = async move {
            let digest = &own_digest;
            let ask = |client: EndpointClient| async move { client.blob_size(digest).await };
            upstreams.first_success(&own_chain, Need::Probe, &Subject::blob_size(digest), ask).await
        };
        let key = FlightKey::new(name, &chain, digest.clone());
        let mut flight = self.probes.join(key, self.upstreams.client_time_limit(), probe)?;
        let answer = timeout(PROBE_DEADLINE, flight.answer()).await;
        let (size, route) = answer.map_err(|_| chain.unanswered(PROBE_DEADLINE))??;
        request.trace.source = Some(Source::Upstream(route));
        Ok(size)
    }

    /// Whether a HEAD for a blob that is not cached could have said 200.
    pub fn may_have_reported(&self, remote: &Remote, digest: &Digest) -> bool {
        // Another replica may have answered it.
        self.router.is_offline
            || self.router.has_replicas()
            || !self.may_be_pushing_to(remote)
            || self.cache.recent.was_reported(&remote.name, digest)
            || self.cache.described_size(&remote.name, digest).is_some()
    }
}
