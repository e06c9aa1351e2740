//! Blobs: from the store, or behind a download.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

use super::blob::{Blob, Intent};
use super::download::DownloadReport;
use super::download::Downloads;
use super::manifest_cache::ManifestCache;
use super::mentions::Mentions;
use super::parts::ProxyParts;
use super::prefetch::Prefetcher;
use super::{Outcome, PullError, RequestContext};
use crate::oci::{Digest, RemoteName};
use crate::proxy::download::{DownloadSpec, Origin};
use crate::routing::Permit;
use crate::storage::disk::Store;
use crate::storage::disk::StoredBlob;
use crate::upstream::UpstreamChain;
use crate::upstream::Upstreams;

pub struct Blobs {
    store: Arc<Store>,
    upstreams: Arc<Upstreams>,
    downloads: Arc<Downloads>,
    cache: Arc<ManifestCache>,
    mentions: Arc<Mentions>,
    prefetcher: Arc<Prefetcher>,
}

impl Blobs {
    pub(super) fn new(parts: &ProxyParts, mentions: &Arc<Mentions>, prefetcher: &Arc<Prefetcher>) -> Self {
        Self {
            store: parts.store.clone(),
            upstreams: parts.upstreams.clone(),
            downloads: parts.downloads.clone(),
            cache: parts.cache.clone(),
            mentions: mentions.clone(),
            prefetcher: prefetcher.clone(),
        }
    }

    /// A disk that cannot be read makes a miss.
    pub async fn on_disk(&self, permit: &Permit, digest: &Digest) -> Option<StoredBlob> {
        let name = permit.name();
        let (name, digest) = (name.clone(), digest.clone());
        self.store
            .run(move |store| {
                store.blobs.find(&digest).ok()?.filter(|blob| store.blobs.serves(&name, &digest, blob))
            })
            .await
    }

    /// Reads behind the download of a blob from a tier or `chain`'s endpoints, and starts that if there is none.
    pub async fn download(
        &self,
        request: &mut RequestContext,
        permit: &Permit,
        digest: &Digest,
        chain: UpstreamChain,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        self.follow_download(request, permit, digest, chain, intent).await
    }

    /// The same for a pushed blob that is not on this disk. No upstream has it, so no policy applies.
    pub async fn download_hosted(
        &self,
        request: &mut RequestContext,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let no_upstream = UpstreamChain { routes: Vec::new(), requester: request.requester.clone() };
        self.follow_download(request, &crate::storage::hosted_name(), digest, no_upstream, intent).await
    }

    pub fn report(&self) -> Vec<DownloadReport> {
        self.downloads.report()
    }

    pub fn running_download(&self, permit: &Permit, digest: &Digest) -> Option<Blob> {
        self.downloads.read_running(permit, digest).map(Blob::from)
    }

    /// Does not wait for its first byte, and prefetches nothing.
    pub fn start_download(
        &self,
        permit: &Permit,
        digest: &Digest,
        chain: UpstreamChain,
        described_size: Option<u64>,
    ) -> Result<Blob, PullError> {
        self.downloads
            .read(DownloadSpec::new(permit, digest, chain, described_size))
            .map(Blob::from)
            .map_err(|_| PullError::Busy)
    }

    /// Waits until a blob that has been read to its end is in the cache, or is known not to fit.
    pub async fn wait_until_stored(&self, name: &RemoteName, digest: &Digest) {
        if let Some(download) = self.downloads.running_for(name, digest) {
            download.retired().await;
        }
    }

    async fn follow_download(
        &self,
        request: &mut RequestContext,
        name: &RemoteName,
        digest: &Digest,
        chain: UpstreamChain,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let described_size = self.cache.described_size(name, digest);
        let follow = || {
            let spec = DownloadSpec::new(name, digest, chain.clone(), described_size);
            self.downloads.read(spec).map_err(|_| PullError::Busy)
        };
        let (mut reader, began) = (follow()?, Instant::now());
        self.prefetcher.layers_after(name, digest, &request.requester, intent);
        self.mentions.link_for_others(name, digest);
        let limit = request.wait_limit(&self.upstreams);
        let mut opened = timeout(limit, reader.open(intent.needs_size)).await;
        if matches!(&opened, Ok(Err(failures)) if reader.is_worth_restarting(&chain, failures)) {
            reader = follow()?;
            opened = timeout_at(began + limit, reader.open(intent.needs_size)).await;
        }
        // An upstream that is alive has been given longer than a client waits for headers, but not for a body.
        let size = described_size.filter(|&size| size > 0);
        let may_defer = limit + Duration::from_secs(1) < self.upstreams.client_time_limit()
            && (size.is_some() || !intent.needs_size)
            && self.upstreams.has_had_contact_since(&chain, began);
        match opened {
            Ok(opened) => opened?,
            Err(_) if may_defer => reader.defer(size),
            Err(_) => return Err(chain.unanswered(limit).into()),
        }
        request.trace.source = reader.source().cloned();
        request.trace.outcome = Some(match reader.origin {
            Origin::Downloaded => Outcome::Miss,
            Origin::Joined => Outcome::Collapsed,
            Origin::Confirmed => Outcome::Revalidated,
            Origin::Cached => Outcome::Hit,
        });
        Ok(reader.into())
    }
}
