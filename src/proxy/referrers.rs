//! Fetches a list of referrers from the upstream.

use std::sync::Arc;

use super::manifest_cache::ManifestCache;
use crate::oci::{Algorithm, Digest, INDEX, Index, Manifest, RemoteName};
use crate::routing::Route;
use crate::upstream::{Cause, EndpointClient, Failure, Failures, Need, Subject, UpstreamChain, Upstreams};

/// The upstream's list, which is itself an index, and so is cached as any other.
pub async fn fetch_referrers(
    upstreams: &Arc<Upstreams>,
    cache: &ManifestCache,
    chain: &UpstreamChain,
    name: &RemoteName,
    subject: &Digest,
    cached: Option<&Digest>,
) -> Result<(Manifest, Route), Failures> {
    let need = if cached.is_some() { Need::Check } else { Need::Miss };
    let had_referrers = cached.is_some_and(|digest| !digest.matches(&Index::default().to_bytes()));
    let ask = |client: EndpointClient| async move { client.referrers(subject).await };
    let found = upstreams.list(chain, need, &Subject::referrers(subject), ask).await;
    let (mut manifests, route) = match (found, chain.routes.first()) {
        (Ok(found), _) if had_referrers && found.entries.is_empty() && found.failures.is_outage() => {
            return Err(found.failures);
        }
        (Ok(found), _) => (found.entries, found.route),
        // Recorded so that it is known in an outage too, but not for every digest that a client makes up.
        (Err(failures), Some(first))
            if failures.means_not_found(false)
                && failures.refusal().is_none_or(|refusal| !refusal.is_from_registry)
                && !had_referrers
                && cache.manifest(name, subject).await.is_some() =>
        {
            (Vec::new(), first.clone())
        }
        (Err(failures), _) => return Err(failures),
    };
    let mut seen = std::collections::HashSet::new();
    manifests.retain(|referrer| seen.insert(referrer.digest.clone()));
    let bytes = Index { manifests }.to_bytes();
    let digest = Digest::of(Algorithm::Sha256, &bytes);
    match Manifest::parse(bytes, digest, Some(INDEX)) {
        Ok(index) => Ok((index, route)),
        Err(error) => Err(Failure::new(Cause::Nonsense, &route.endpoint, error).into()),
    }
}
