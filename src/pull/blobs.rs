//! Blobs: from the store, or behind a fill.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Call, Outcome, PullError, Puller};
use crate::fill::{Order, Origin, Reader};
use crate::hosted::Lookup;
use crate::oci::{Digest, MAX_BLOB_BYTES, MAX_MANIFEST_BYTES, RemoteName, Repository};
use crate::resolve::{Remote, Target};
use crate::store::{StoredBlob, read_chunk};
use crate::upstream::Plan;
use crate::zero_copy::Mappings;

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
    Filling(Box<Reader>),
    /// The answer to a HEAD.
    Elsewhere,
}

impl From<StoredBlob> for Blob {
    fn from(stored: StoredBlob) -> Self {
        Self { size: Some(stored.size), source: BlobSource::Stored(stored) }
    }
}

impl From<Reader> for Blob {
    fn from(reader: Reader) -> Self {
        Self { size: reader.size, source: BlobSource::Filling(Box::new(reader)) }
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
            BlobSource::Filling(reader) => reader.read(range, Some(mappings.clone())).boxed(),
            _ => self.read(range),
        }
    }

    pub fn read(self, range: Range<u64>) -> BoxStream<'static, io::Result<Bytes>> {
        match self.source {
            BlobSource::Filling(reader) => reader.read(range, None).boxed(),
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

impl Puller {
    pub async fn blob(
        self: &Arc<Self>,
        call: &mut Call,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let target = self.resolve(call)?;
        call.start_header_clock();
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                return Box::pin(self.local_blob(call, repository, digest, intent)).await;
            }
        };
        let (name, admitted) = (&remote.name, self.admit(&remote.name));
        if !intent.is_head {
            call.trace.was_prefetched = self.claim_prefetch(name, digest);
        }
        if (admitted.is_ok() || self.is_kept(name, digest))
            && let Some(stored) = self.blob_on_disk(name, digest).await
        {
            match self.is_only_a_manifest(name, digest, &stored) {
                true => Box::pin(self.confirm_as_blob(call, &remote, digest)).await?,
                false => self.prefetch_layers_after(name, digest, &call.via, intent),
            }
            call.trace.outcome = Some(Outcome::Hit);
            return Ok(stored.into());
        }
        // Until its first manifest arrives, a name means the upstream's repository and its uploads too.
        if let Some(repository) = &remote.local
            && let Some(blob) =
                Box::pin(self.pushed_blob(call, repository, digest, intent, Lookup::Optional)).await?
        {
            call.trace.target = Some(Target::Local(repository.clone()));
            return Ok(blob);
        }
        if let Some(blob) = Box::pin(self.kept_remote_blob(call, name, digest, intent)).await? {
            return Ok(blob);
        }
        admitted.map_err(|refusal| match intent.is_head && self.may_be_pushing_to(&remote) {
            true => PullError::Unknown(refusal.to_string()),
            false => refusal.into(),
        })?;
        Box::pin(self.missing_blob(call, &remote, digest, intent)).await
    }

    /// A disk that cannot be read makes a miss.
    pub(super) async fn blob_on_disk(&self, name: &RemoteName, digest: &Digest) -> Option<StoredBlob> {
        let (name, digest) = (name.clone(), digest.clone());
        self.store
            .run(move |store| store.find(&digest).ok()?.filter(|blob| store.serves(&name, &digest, blob)))
            .await
    }

    async fn local_blob(
        self: &Arc<Self>,
        call: &mut Call,
        repository: Repository,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let being_pushed = call.asked.own_repository(&repository).cloned();
        let fallback = self.fallback_for(&call.asked, &repository);
        for candidate in [being_pushed.as_ref(), Some(&repository), fallback.as_ref()].into_iter().flatten() {
            if let Some(blob) = self.pushed_blob(call, candidate, digest, intent, Lookup::Required).await? {
                return Ok(blob);
            }
        }
        Err(PullError::Unknown(format!("{digest} is not in the local repository {repository}")))
    }

    /// Manifests and blobs are stored together, but a registry serves each only under its own path.
    fn is_only_a_manifest(&self, name: &RemoteName, digest: &Digest, stored: &StoredBlob) -> bool {
        stored.size <= MAX_MANIFEST_BYTES as u64
            && self
                .store
                .kept()
                .holder(name, digest)
                .map_or(stored.is_manifest(), |it| !it.blobs.contains(digest))
            && self.described_size(name, digest).is_none()
    }

    /// A few registries do serve a manifest as a blob too.
    async fn confirm_as_blob(
        self: &Arc<Self>,
        call: &mut Call,
        remote: &Remote,
        digest: &Digest,
    ) -> Result<(), PullError> {
        let may_ask = !self.policy.offline && !self.is_kept(&remote.name, digest);
        match may_ask && self.blob_size(call, remote, digest).await?.is_some() {
            true => Ok(()),
            false => Err(PullError::Unknown(format!("{digest} is a manifest; ask for it under manifests/"))),
        }
    }

    async fn missing_blob(
        self: &Arc<Self>,
        call: &mut Call,
        remote: &Remote,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let name = &remote.name;
        if intent.is_head && remote.local.is_some() && self.held.recent.is_withdrawn(name, digest) {
            return Err(PullError::Unknown(format!("{digest} could not be had from {name}")));
        }
        call.trace.outcome = Some(Outcome::Miss);
        if intent.is_head
            && let size @ Some(_) = self.shared_blob_size(name, digest).await?
        {
            return Ok(Blob { size, source: BlobSource::Elsewhere });
        }
        if intent.is_head
            && !self.policy.offline
            && let size @ Some(_) = self.blob_size(call, remote, digest).await?
        {
            return Ok(Blob { size, source: BlobSource::Elsewhere });
        }
        self.fetch_blob(call, name, digest, intent).await
    }

    /// Reads a blob of an upstream repository, behind its fill.
    pub async fn fetch_blob(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        if !self.policy.offline {
            return self.follow_fill(call, name, digest, self.plan(name, &call.via)?, intent).await;
        }
        if self.shared_blob_size(name, digest).await?.is_some() {
            return self.download_stored(call, name, digest, intent).await;
        }
        for repository in self.pushed_stand_ins(name) {
            if let Some(blob) = self.pushed_blob(call, &repository, digest, intent, Lookup::Required).await? {
                return Ok(blob);
            }
        }
        Err(self.offline_miss(name.clone()).await)
    }

    pub(super) async fn follow_fill(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
        plan: Plan,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let described_size = self.described_size(name, digest);
        let follow = || {
            let order = Order::new(name, digest, plan.clone(), described_size);
            self.fills.read(order).map_err(|_| PullError::Busy)
        };
        let (mut reader, began) = (follow()?, Instant::now());
        self.prefetch_layers_after(name, digest, &call.via, intent);
        self.link_for_others(name, digest);
        let limit = self.wait_limit(call);
        let mut opened = timeout(limit, reader.open(intent.needs_size)).await;
        if matches!(&opened, Ok(Err(failures)) if reader.is_worth_restarting(&plan, failures)) {
            reader = follow()?;
            opened = timeout_at(began + limit, reader.open(intent.needs_size)).await;
        }
        // An upstream that is alive has been given longer than a client waits for headers, but not for a body.
        let size = described_size.filter(|&size| size > 0);
        let may_defer = limit + Duration::from_secs(1) < self.upstreams.client_patience()
            && (size.is_some() || !intent.needs_size)
            && self.upstreams.has_had_contact_since(&plan, began);
        match opened {
            Ok(opened) => opened?,
            Err(_) if may_defer => reader.defer(size),
            Err(_) => return Err(plan.unanswered(limit).into()),
        }
        call.trace.source = reader.source().cloned();
        call.trace.outcome = Some(match reader.origin {
            Origin::Downloaded => Outcome::Miss,
            Origin::Joined => Outcome::Collapsed,
            Origin::Confirmed => Outcome::Revalidated,
            Origin::Held => Outcome::Hit,
        });
        Ok(reader.into())
    }

    /// The size that a manifest served for this repository gave the blob.
    pub fn described_size(&self, name: &RemoteName, digest: &Digest) -> Option<u64> {
        let manifests = self.held.recently_served(name, Duration::MAX);
        let part = manifests
            .iter()
            .flat_map(|manifest| manifest.blobs())
            .find(|part| part.digest == *digest && !part.foreign)?;
        Some(part.size).filter(|&size| size <= MAX_BLOB_BYTES && (size > 0 || digest.matches(b"")))
    }

    /// Stops telling clients that they need not push this.
    pub fn withdraw(&self, name: &RemoteName, digest: &Digest) {
        self.held.recent.withdraw(name, digest);
    }
}
