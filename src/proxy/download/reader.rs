//! Follows a download. However it ends, a reader's last byte leaves only once the digest has matched, unless its range is forwarded.

mod forward;
mod pieces;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use tokio::sync::watch;
use tokio::time::sleep_until;

use super::overflow::WindowReader;
use super::progress::{Attempt, Backing, End, Origin, Progress};
use super::transfer::Transfer;
use super::{Download, Downloads};
use crate::net::zero_copy::Mappings;
use crate::storage::disk::read_chunk;
use crate::tiers::Source;
use crate::upstream::{Cause, DemandGuard, Failures, UpstreamChain};

pub struct DownloadReader {
    downloads: Arc<Downloads>,
    download: Arc<Download>,
    news: watch::Receiver<Progress>,
    /// The attempt that this reader is bound to, once it is open.
    attempt: Option<Arc<Attempt>>,
    pub origin: Origin,
    pub size: Option<u64>,
    /// Its client has been given headers, though it is not open yet.
    is_deferred: bool,
    /// Brings its whole range, unverified.
    forwarded: Option<Box<Transfer>>,
    _demand: DemandGuard,
}

impl DownloadReader {
    pub(super) fn new(downloads: Arc<Downloads>, download: Arc<Download>, joined: bool) -> Self {
        let _demand = download.spec.add_reader();
        let news = download.progress.subscribe();
        let origin = match (joined, &news.borrow().end) {
            (false, _) => Origin::Downloaded,
            (true, Some(End::Verified)) => Origin::Cached,
            (true, _) => Origin::Joined,
        };
        Self {
            downloads,
            download,
            news,
            attempt: None,
            origin,
            size: None,
            is_deferred: false,
            forwarded: None,
            _demand,
        }
    }

    /// Waits until there is something to promise a client. With `needs_size`, a blob of unknown
    /// size is waited for whole, if there is room for it.
    pub async fn open(&mut self, needs_size: bool) -> Result<(), Failures> {
        loop {
            let progress = self.news.borrow_and_update().clone();
            let size = progress.attempt.as_ref().and_then(|attempt| attempt.size);
            let may_go_early = size.is_some() || !needs_size;
            match &progress.end {
                Some(End::Failed(failures)) => return Err(failures.clone()),
                Some(End::Verified) => self.size = Some(progress.readable),
                Some(End::Overflowed(_)) if size == Some(0) && !self.download.spec.digest.matches(b"") => {
                    return Err(self
                        .own_transfer(0)
                        .wrong_bytes(&crate::oci::Digest::of(self.download.spec.digest.algorithm(), b""))
                        .into());
                }
                Some(End::Overflowed(_)) => self.size = size,
                None if progress.is_ready() && may_go_early => self.size = size,
                None => {
                    let due =
                        progress.attempt.and_then(|attempt| attempt.headers_at).filter(|_| may_go_early);
                    tokio::select! {
                        _ = self.news.changed() => {}
                        () = sleep_until(due.unwrap_or_else(tokio::time::Instant::now)), if due.is_some() => {}
                    }
                    continue;
                }
            }
            if let Some(Attempt { backing: Backing::Stored(_), source, .. }) = progress.attempt.as_deref() {
                self.origin = if source.is_some() { Origin::Confirmed } else { Origin::Cached };
            }
            self.attempt = progress.attempt;
            return Ok(());
        }
    }

    /// Promises a blob of `size`, and leaves the opening to the first read.
    pub fn defer(&mut self, size: Option<u64>) {
        (self.size, self.is_deferred) = (size, true);
    }

    async fn open_as_promised(&mut self) -> io::Result<()> {
        let promised = self.size;
        self.open(promised.is_some()).await.map_err(io::Error::other)?;
        if promised.is_some() && self.size != promised {
            return Err(io::Error::other("the blob does not have the size that its manifest gave"));
        }
        (self.size, self.is_deferred) = (promised, false);
        Ok(())
    }

    /// Whether the download that this joined failed for a reason that would not hold for a new one under `chain`.
    pub fn is_worth_restarting(&self, chain: &UpstreamChain, failures: &Failures) -> bool {
        let joined = &self.download.spec.chain;
        failures.any(Cause::Preempted)
            || joined.routes != chain.routes
            || joined.requester.login_id() != chain.requester.login_id()
    }

    /// Whether the download has found somewhere to get the bytes.
    pub fn has_begun(&self) -> impl Fn() -> bool + use<> {
        let download = self.download.clone();
        move || download.progress.borrow().attempt.is_some()
    }

    pub fn source(&self) -> Option<&Source> {
        self.attempt.as_ref()?.source.as_ref()
    }

    /// The bytes of `range`, which may reach past the end of a blob of unknown size. With `mappings`,
    /// they are only for that connection to send.
    pub fn read(
        self,
        range: Range<u64>,
        mappings: Option<Mappings>,
    ) -> impl Stream<Item = io::Result<Bytes>> {
        let cursor = Cursor { reader: self, range, mappings, last_byte: None, window: None };
        stream::try_unfold(cursor, |mut cursor| async {
            Ok(cursor.next().await?.map(|chunk| (chunk, cursor)))
        })
    }

    fn own_transfer(&self, position: u64) -> Transfer {
        let mut transfer = Transfer::new(
            self.downloads.clone(),
            self.download.spec.clone(),
            self.download.spec.chain.clone(),
            position,
        );
        transfer.size = self.size;
        transfer
    }

    /// Whether reading on will take a transfer of its own.
    pub fn has_overflowed(&self) -> bool {
        matches!(self.news.borrow().end, Some(End::Overflowed(_)))
    }

    fn is_verified(&self) -> bool {
        let progress = self.news.borrow();
        matches!(progress.end, Some(End::Verified)) && progress.is_of(self.attempt.as_ref())
    }

    /// Waits until there are bytes beyond `offset`, or there will be no more.
    async fn wait_beyond(&mut self, offset: u64) -> io::Result<(u64, Option<End>)> {
        let is_ours = |progress: &Progress| progress.is_of(self.attempt.as_ref());
        let ready = self
            .news
            .wait_for(|progress| progress.readable > offset || progress.end.is_some() || !is_ours(progress));
        let progress = ready.await.map_err(io::Error::other)?;
        match &progress.end {
            Some(End::Failed(failures)) => Err(io::Error::other(failures.clone())),
            _ if !is_ours(&progress) => {
                Err(io::Error::other("the upstream's bytes were not the blob's, and were discarded"))
            }
            end => Ok((progress.readable, end.clone())),
        }
    }
}

struct Cursor {
    reader: DownloadReader,
    /// What is still to be read.
    range: Range<u64>,
    mappings: Option<Mappings>,
    last_byte: Option<Bytes>,
    window: Option<WindowReader>,
}

impl Cursor {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        if let Some(transfer) = &mut self.reader.forwarded {
            match Box::pin(transfer.next(self.range.end)).await {
                Ok(chunk) => return Ok(chunk.inspect(|chunk| self.range.start += chunk.len() as u64)),
                // The download will get there.
                Err(_) => self.reader.forwarded = None,
            }
        }
        if self.reader.is_deferred {
            Box::pin(self.reader.open_as_promised()).await?;
        }
        while let Some(mut chunk) = self.next_unverified().await? {
            self.range.start += chunk.len() as u64;
            if let Some(held_back) = self.last_byte.take() {
                chunk = [held_back, chunk].concat().into();
            }
            // Of a blob of unknown size, any chunk may be the last.
            if self.range.is_empty() || self.reader.size.is_none() {
                if self.reader.is_verified() {
                    return Ok(Some(chunk));
                }
                self.last_byte = Some(chunk.split_off(chunk.len() - 1));
            }
            if !chunk.is_empty() {
                return Ok(Some(chunk));
            }
        }
        Ok(self.last_byte.take())
    }

    /// Never a byte that may be the last, since holding that back takes a copy.
    fn mapped(
        &self,
        file: &Arc<File>,
        readable: u64,
    ) -> Option<impl Stream<Item = io::Result<Bytes>> + use<>> {
        let end = readable.min(self.range.end.min(self.reader.size?).saturating_sub(1)).max(self.range.start);
        self.mappings.as_ref()?.send(file.clone(), self.range.start..end, self.reader.attempt.clone())
    }

    /// `None` only once the whole blob has been verified.
    async fn next_unverified(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            if let Some(window) = &mut self.window {
                return next_within(window, &self.range).await;
            }
            let offset = if self.range.is_empty() { u64::MAX } else { self.range.start };
            let (readable, end) = self.reader.wait_beyond(offset).await?;
            match (self.reader.attempt.as_ref().and_then(|attempt| attempt.backing.file()), end) {
                (Some(file), _) if offset < readable => {
                    return match self.mapped(file, readable) {
                        Some(windows) => pin!(windows).try_next().await,
                        None => read_chunk(file, offset, readable.min(self.range.end)).await.map(Some),
                    };
                }
                (_, Some(End::Overflowed(overflow))) => self.window = Some(overflow.join()),
                _ => return Ok(None),
            }
        }
    }
}

/// All of the blob passes, since only then is it verified.
async fn next_within(window: &mut WindowReader, range: &Range<u64>) -> io::Result<Option<Bytes>> {
    while let Some((start, chunk)) = window.next().await? {
        let end = start + chunk.len() as u64;
        let [from, to] = [range.start, range.end].map(|offset| (offset.clamp(start, end) - start) as usize);
        if from < to {
            return Ok(Some(chunk.slice(from..to)));
        }
    }
    Ok(None)
}
