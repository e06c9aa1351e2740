//! Blobs: from the store, or behind a download.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Outcome, Proxy, PullError, RequestContext};
use crate::net::zero_copy::Mappings;
use crate::oci::{Digest, MAX_BLOB_BYTES, RemoteName};
use crate::proxy::download::{DownloadReader, Order, Origin};
use crate::routing::Permit;
use crate::storage::disk::{StoredBlob, read_chunk};
use crate::upstream::UpstreamChain;

/// What a client wants of a blob.
#[derive(Clone, Copy, Debug)]
pub struct Intent {
    /// Only whether it exists, and its size.
    pub is_head: bool,
    /// Not from its start to its end, so the client is probably not pulling the whole image.
    pub is_partial: bool,
    pub needs_size: bool,
}

impl Intent {
    pub const WHOLE: Self = Self { is_head: false, is_partial: false, needs_size: false };
}

pub struct Blob {
    pub size: Option<u64>,
    pub source: BlobSource,
}

pub enum BlobSource {
    Stored(StoredBlob),
    Downloading(Box<DownloadReader>),
    /// The answer to a HEAD.
    Elsewhere,
}

impl From<StoredBlob> for Blob {
    fn from(stored: StoredBlob) -> Self {
        Self { size: Some(stored.size), source: BlobSource::Stored(stored) }
    }
}

impl From<DownloadReader> for Blob {
    fn from(reader: DownloadReader) -> Self {
        Self { size: reader.size, source: BlobSource::Downloading(Box::new(reader)) }
    }
}

impl Blob {
    /// The offsets of all its bytes.
    pub fn whole(&self) -> Range<u64> {
        0..self.size.unwrap_or(u64::MAX)
    }

    /// As [`Self::read`], for a connection that can send files without copying them.
    pub fn send(self, range: Range<u64>, mappings: &Mappings) -> BoxStream<'static, io::Result<Bytes>> {
        if let BlobSource::Stored(stored) = &self.source
            && let Some(windows) = mappings.send(stored.file.clone(), range.clone(), stored.clone())
        {
            return windows.boxed();
        }
        match self.source {
            BlobSource::Downloading(reader) => reader.read(range, Some(mappings.clone())).boxed(),
            _ => self.read(range),
        }
    }

    pub fn read(self, range: Range<u64>) -> BoxStream<'static, io::Result<Bytes>> {
        match self.source {
            BlobSource::Downloading(reader) => reader.read(range, None).boxed(),
            BlobSource::Elsewhere => stream::empty().boxed(),
            BlobSource::Stored(blob) => stream::try_unfold((blob, range), |(blob, range)| async move {
                if range.is_empty() {
                    return Ok(None);
                }
                let chunk = read_chunk(&blob.file, range.start, range.end).await?;
                let rest = range.start + chunk.len() as u64..range.end;
                Ok(Some((chunk, (blob, rest))))
            })
            .boxed(),
        }
    }
}

impl Proxy {
    /// A disk that cannot be read makes a miss.
    pub async fn blob_on_disk(&self, permit: &Permit, digest: &Digest) -> Option<StoredBlob> {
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
        self: &Arc<Self>,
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
        self: &Arc<Self>,
        request: &mut RequestContext,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let no_upstream = UpstreamChain { routes: Vec::new(), via: request.via.clone() };
        self.follow_download(request, &crate::hosted::download_name(), digest, no_upstream, intent).await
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
            .read(Order::new(permit, digest, chain, described_size))
            .map(Blob::from)
            .map_err(|_| PullError::Busy)
    }

    /// Waits until a blob that has been read to its end is in the cache, or is known not to fit.
    pub async fn blob_filed(&self, name: &RemoteName, digest: &Digest) {
        if let Some(download) = self.downloads.running_for(name, digest) {
            download.retired().await;
        }
    }

    async fn follow_download(
        self: &Arc<Self>,
        request: &mut RequestContext,
        name: &RemoteName,
        digest: &Digest,
        chain: UpstreamChain,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let described_size = self.described_size(name, digest);
        let follow = || {
            let order = Order::new(name, digest, chain.clone(), described_size);
            self.downloads.read(order).map_err(|_| PullError::Busy)
        };
        let (mut reader, began) = (follow()?, Instant::now());
        self.prefetch_layers(name, digest, &request.via, intent);
        self.link_for_others(name, digest);
        let limit = self.wait_limit(request);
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

    /// The size that a manifest served for this repository gave the blob.
    pub fn described_size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let manifests = self.cache.recently_served(name, Duration::MAX);
        let part = manifests
            .iter()
            .flat_map(|manifest| manifest.blobs())
            .find(|part| part.digest == *digest && !part.foreign)?;
        Some(part.size).filter(|&size| size <= MAX_BLOB_BYTES && (size > 0 || digest.matches(b"")))
    }
}
