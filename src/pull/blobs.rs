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
use crate::oci::{Digest, MAX_BLOB_BYTES, MAX_MANIFEST_BYTES, RemoteName, Repository};
use crate::resolve::{Remote, Target};
use crate::store::{Store, StoredBlob, read_chunk};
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
        let (target, key) = (self.resolve(call)?, digest.clone());
        call.start_header_clock();
        // What a push under way has uploaded.
        if let Target::Local(local) = &target
            && let Some(own) = call.asked.own_repository(local).cloned()
            && let Some(blob) = Box::pin(self.pushed_blob(call, &own, digest, intent)).await?
        {
            return Ok(blob);
        }
        if let (Target::Local(repository), Some(_)) = (&target, self.bucket()) {
            return match Box::pin(self.pushed_blob(call, repository, digest, intent)).await? {
                Some(blob) => Ok(blob),
                None => Box::pin(self.fallback_blob(call, repository, digest, intent)).await,
            };
        }
        let admitted = match &target {
            Target::Remote(remote) => self.admit(&remote.name),
            Target::Local(_) => Ok(()),
        };
        if let (Target::Remote(remote), false) = (&target, intent.is_head) {
            call.trace.was_prefetched = self.claim_prefetch(&remote.name, digest);
        }
        let use_cache =
            admitted.is_ok() || matches!(&target, Target::Remote(it) if self.is_kept(&it.name, digest));
        let look = move |store: &Arc<Store>| {
            look_up(store, &target, &key, use_cache, intent.is_head).map(|found| (found, target))
        };
        let (found, target) = self.store.run(look).await?;
        match (found, target) {
            (Some((stored, outcome)), target) => {
                match (outcome, target) {
                    (Outcome::Hit, Target::Remote(remote))
                        if self.is_only_a_manifest(&remote.name, digest, &stored) =>
                    {
                        Box::pin(self.confirm_as_blob(call, &remote, digest)).await?
                    }
                    (Outcome::Hit, Target::Remote(remote)) => {
                        self.prefetch_layers_after(&remote.name, digest, &call.via, intent)
                    }
                    (_, Target::Remote(remote)) => call.trace.target = remote.local.map(Target::Local),
                    (_, Target::Local(_)) => {}
                }
                call.trace.outcome = Some(outcome);
                Ok(stored.into())
            }
            (None, Target::Local(repository)) => {
                Box::pin(self.fallback_blob(call, &repository, digest, intent)).await
            }
            (None, Target::Remote(remote)) => {
                if let Some(blob) = Box::pin(self.blob_in_journal(call, &remote, digest, intent)).await? {
                    return Ok(blob);
                }
                admitted.map_err(|refusal| match intent.is_head && self.may_be_pushing_to(&remote) {
                    true => PullError::Unknown(refusal.to_string()),
                    false => refusal.into(),
                })?;
                Box::pin(self.missing_blob(call, &remote, digest, intent)).await
            }
        }
    }

    async fn fallback_blob(
        self: &Arc<Self>,
        call: &mut Call,
        repository: &Repository,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let found = match self.fallback_for(&call.asked, repository) {
            Some(other) => self.pushed_blob(call, &other, digest, intent).await?,
            None => None,
        };
        found.ok_or_else(|| not_in(repository, digest))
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
        if let Some(bucket) = self.bucket().filter(|_| intent.is_head)
            && let size @ Some(_) = self.ask_bucket(bucket, name, bucket.size_of(name, digest)).await?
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
        if let Some(bucket) = self.bucket()
            && self.ask_bucket(bucket, name, bucket.size_of(name, digest)).await?.is_some()
        {
            return self.blob_in_bucket(bucket, call, name, digest, intent).await;
        }
        for repository in self.pushed_stand_ins(name) {
            if let Some(blob) = self.pushed_blob(call, &repository, digest, intent).await? {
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

fn not_in(repository: &Repository, digest: &Digest) -> PullError {
    PullError::Unknown(format!("{digest} is not in the local repository {repository}"))
}

/// Until its first manifest arrives, a name means the upstream's repository and its uploads too.
fn look_up(
    store: &Store,
    target: &Target,
    digest: &Digest,
    use_cache: bool,
    is_head: bool,
) -> io::Result<Option<(StoredBlob, Outcome)>> {
    let (remote, local) = match target {
        Target::Local(repository) => (None, Some(repository)),
        Target::Remote(remote) => (Some(&remote.name).filter(|_| use_cache), remote.local.as_ref()),
    };
    // A cache that cannot be read makes a miss.
    if let Some(name) = remote
        && let Ok(Some(blob)) = store.find(digest)
        && store.serves(name, digest, &blob)
    {
        return Ok(Some((blob, Outcome::Hit)));
    }
    let Some(repository) = local else { return Ok(None) };
    if is_head {
        store.renew_blob(repository, digest);
    }
    match store.pushed_blob(repository, digest) {
        Err(_) if remote.is_some() => Ok(None),
        found => Ok(found?.map(|blob| (blob, Outcome::Local))),
    }
}
