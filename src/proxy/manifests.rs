//! Manifests by digest.

use std::sync::Arc;

use futures_util::future::Either;
use tokio::time::timeout;

use super::manifest_cache::ManifestCache;
use super::mentions::Mentions;
use super::parts::ProxyParts;
use super::prefetch::Prefetcher;
use super::router::Router;
use super::shared_cache::SharedReads;
use super::single_flight::{Flight, FlightKey, SingleFlight};
use super::{Outcome, PullError, RequestContext};
use crate::oci::MutableRef;
use crate::oci::{Digest, Manifest, Reference, RemoteName};
use crate::routing::Permit;
use crate::tiers::Tiers;
use crate::upstream::Upstreams;

use crate::tiers::{Content, Source, When, upstream_or};
use crate::upstream::{CHECK_DEADLINE, EndpointClient, Failures, Need, Subject, UpstreamChain};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Wanted {
    Digest(Digest),
    MutableRef(MutableRef),
}

#[derive(Clone)]
pub struct Fetched {
    pub manifest: Arc<Manifest>,
    pub source: Source,
    /// False if the answer only confirmed what was cached.
    pub is_new: bool,
    /// A tag as a tier last saw it, since the upstream did not say.
    pub is_stale: bool,
}

pub struct Manifests {
    upstreams: Arc<Upstreams>,
    tiers: Tiers,
    router: Arc<Router>,
    cache: Arc<ManifestCache>,
    shared: Arc<SharedReads>,
    mentions: Arc<Mentions>,
    prefetcher: Arc<Prefetcher>,
    pub(super) fetches: SingleFlight<Wanted, Fetched>,
}

impl Manifests {
    pub(super) fn new(
        parts: &ProxyParts,
        shared: &Arc<SharedReads>,
        mentions: &Arc<Mentions>,
        prefetcher: &Arc<Prefetcher>,
    ) -> Self {
        Self {
            upstreams: parts.upstreams.clone(),
            tiers: parts.downloads.tiers.clone(),
            router: parts.router.clone(),
            cache: parts.cache.clone(),
            shared: shared.clone(),
            mentions: mentions.clone(),
            prefetcher: prefetcher.clone(),
            fetches: SingleFlight::new(&parts.tasks),
        }
    }

    /// Never waits.
    pub fn in_memory(&self, permit: &Permit, digest: &Digest) -> Option<Arc<Manifest>> {
        self.cache.manifest_in_memory(permit, digest)
    }

    /// Without asking a peer or an upstream.
    pub async fn cached(&self, permit: &Permit, digest: &Digest) -> Option<Arc<Manifest>> {
        match self.cache.manifest(permit, digest).await {
            None => self.shared.manifest(permit, digest).await.ok()?,
            cached => cached,
        }
    }

    /// The manifests with blobs that were lately served, newest first.
    pub fn recently_served(&self, permit: &Permit) -> Vec<Arc<Manifest>> {
        self.cache.recently_served(permit, std::time::Duration::MAX)
    }

    pub(super) async fn by_digest(
        self: &Arc<Self>,
        request: &mut RequestContext,
        name: &RemoteName,
        digest: &Digest,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        if let Some(manifest) = self.cache.manifest(name, digest).await {
            request.trace.outcome = Some(Outcome::Hit);
            return Ok(manifest);
        }
        if !self.router.may_dial(name, &request.requester)
            && let Some(manifest) = self.shared.manifest(name, digest).await?
        {
            request.trace.outcome = Some(Outcome::Miss);
            return Ok(manifest);
        }
        let chain = self.router.chain(name, &request.requester)?;
        let flight = self.fetch(&chain, name, digest)?;
        self.await_miss(request, &chain, flight, is_probe).await
    }

    pub(super) fn fetch(
        self: &Arc<Self>,
        chain: &UpstreamChain,
        name: &RemoteName,
        digest: &Digest,
    ) -> Result<Flight<Fetched>, PullError> {
        let fetch = self.clone().fetch_by_digest(chain.clone(), name.clone(), digest.clone());
        let wanted = FlightKey::new(name, chain, Wanted::Digest(digest.clone()));
        self.fetches.join(wanted, self.upstreams.client_time_limit(), fetch)
    }

    async fn fetch_by_digest(
        self: Arc<Self>,
        chain: UpstreamChain,
        name: RemoteName,
        digest: Digest,
    ) -> Result<Fetched, Failures> {
        let reference = &Reference::Digest(digest.clone());
        let get = |client: EndpointClient| async move { client.manifest(reference).await };
        let ask_tiers = |when| self.tiers.manifest(&name, &digest, when);
        let answer = match ask_tiers(When::BeforeUpstream).await {
            Some(found) => Either::Right(found),
            None => {
                let subject = Subject::manifest(reference);
                let upstream = self.upstreams.first_success(&chain, Need::Miss, &subject, get);
                upstream_or(upstream, ask_tiers(When::InOutage)).await?
            }
        };
        let (manifest, source) = match answer {
            Either::Left((manifest, route)) => (manifest, Source::Upstream(route)),
            Either::Right((manifest, place)) => (manifest, Source::Tier(place)),
        };
        let fetched = Fetched { manifest: Arc::new(manifest), source, is_new: true, is_stale: false };
        self.cache_fetched(&chain, &name, &fetched).await;
        Ok(fetched)
    }

    pub(super) async fn cache_fetched(&self, chain: &UpstreamChain, name: &RemoteName, fetched: &Fetched) {
        let saved = self.cache.put_manifest(name, &fetched.manifest, fetched.source.supplier());
        self.tiers.note_content(name, Content::Manifest(&fetched.manifest), Some(&fetched.source));
        self.prefetcher.config_of(chain, name, &fetched.manifest);
        saved.await;
        self.mentions.link_for_others(name, &fetched.manifest.digest);
    }

    pub(super) async fn await_miss(
        &self,
        request: &mut RequestContext,
        chain: &UpstreamChain,
        mut flight: Flight<Fetched>,
        is_probe: bool,
    ) -> Result<Arc<Manifest>, PullError> {
        request.trace.outcome = Some(Outcome::of_fetch(flight.joined));
        // Time for a silent peer, then for a silent upstream, and then to look for a copy in a tier.
        let wait = CHECK_DEADLINE * if self.tiers.is_empty() { 1 } else { 3 };
        let answer = async {
            loop {
                match timeout(wait, flight.answer()).await {
                    Ok(answer) => return answer,
                    // A slow upstream is waited for, and one that says nothing at all is not.
                    Err(_)
                        if is_probe && !self.upstreams.has_answered_within(chain, flight.began.elapsed()) =>
                    {
                        return Err(chain.unanswered(wait));
                    }
                    Err(_) => {}
                }
            }
        };
        let fetched = request.within_time_limit(&self.upstreams, chain, answer).await?;
        if fetched.is_stale {
            let stale_reason =
                format!("the upstream did not confirm it, so this is the copy of {}", fetched.source.label());
            (request.trace.outcome, request.trace.stale_reason) = (Some(Outcome::Stale), Some(stale_reason));
        }
        request.trace.source = Some(fetched.source);
        Ok(fetched.manifest)
    }
}
