//! The task behind a download: share bytes that are here already, or else download, verify and store.

mod share;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::hashing::Hashing;
use super::overflow::Overflow;
use super::progress::{Attempt, Backing, End, Progress, SharedPieces};
use super::transfer::Transfer;
use super::writer::{DownloadWriter, read_back};
use super::{Download, DownloadSpec, Downloads, parallel};
use crate::oci::Hasher;
use crate::storage::disk::{Partial, PieceTable, Provenance};
use crate::telemetry::metrics::METRICS;
use crate::tiers::{Content, Search, Source};
use crate::upstream::{Cause, Failure, Failures, UpstreamChain};
use crate::util::task::{PumpError, blocking, pump};

/// A blob this small is worth a moment's wait, to verify it before promising anything.
const SMALL_BLOB_BYTES: u64 = 256 << 10;
const SMALL_BLOB_WAIT: Duration = Duration::from_millis(250);
/// How long the last bytes wait for the blob to be committed. A slow disk does not hold up a pull.
const COMMIT_WAIT: Duration = Duration::from_millis(100);
/// A blob this large is not waited for, since it would not be committed in that time.
const SLOW_COMMIT_BYTES: u64 = 128 << 20;
/// Tries at an endpoint whose wrong bytes may not have been its fault.
const SECOND_CHANCES: usize = 2;

pub struct DownloadTask {
    downloads: Arc<Downloads>,
    download: Arc<Download>,
    end: Option<End>,
    _slot: OwnedSemaphorePermit,
}

/// The bytes did not have the digest.
struct WrongBytes {
    transfer: Box<Transfer>,
    failure: Failure,
}

impl Drop for DownloadTask {
    /// Also after a panic, so that no reader waits for ever.
    fn drop(&mut self) {
        METRICS.downloads.dec();
        let abandoned = || {
            End::Failed(
                Failure::new(Cause::Broken, &self.download.spec.digest, "the download was abandoned").into(),
            )
        };
        self.downloads.finish(&self.download, self.end.take().unwrap_or_else(abandoned));
    }
}

impl DownloadTask {
    pub fn new(downloads: Arc<Downloads>, download: Arc<Download>, slot: OwnedSemaphorePermit) -> Self {
        METRICS.downloads.inc();
        Self { downloads, download, end: None, _slot: slot }
    }

    /// `earlier` are downloads of the same digest for other repositories.
    pub async fn run(mut self, earlier: Vec<Arc<Download>>) {
        let end = match self.share(earlier).await {
            Ok(Some(end)) => end,
            Ok(None) => Box::pin(self.download()).await,
            Err(failures) => End::Failed(failures),
        };
        self.end = Some(end);
    }

    fn spec(&self) -> &DownloadSpec {
        &self.download.spec
    }

    fn provenance(&self, source: Option<&Source>) -> Provenance {
        Provenance {
            name: self.spec().name.clone(),
            supplier: source.and_then(Source::supplier),
            media_type: None,
        }
    }

    fn publish(&self, attempt: Attempt, readable: u64) {
        self.download.progress.send_replace(Progress {
            attempt: Some(Arc::new(attempt)),
            readable,
            ..Progress::default()
        });
    }

    fn note_committed<T>(&self, committed: std::io::Result<T>, source: Option<&Source>) {
        match committed {
            Err(error) => self.warn_not_cached(&error),
            Ok(_) => self.downloads.tiers.note_content(
                &self.spec().name,
                Content::Blob(&self.spec().digest),
                source,
            ),
        }
    }

    async fn download(&self) -> End {
        let (name, digest) = (self.spec().name.clone(), self.spec().digest.clone());
        let mut resumed =
            self.downloads.store.run(move |store| store.partials.resume(&name, &digest)).await.ok().flatten();
        let mut chain = self.spec().chain.clone();
        let (mut wrong, mut second_chances) = (Vec::new(), SECOND_CHANCES);
        let mut search = None;
        loop {
            let WrongBytes { mut transfer, failure } =
                match self.attempt(&chain, resumed.take(), search.take(), wrong.is_empty()).await {
                    Ok(End::Failed(failures)) => return End::Failed(Failures([wrong, failures.0].concat())),
                    Ok(end) => return end,
                    Err(wrong_bytes) => wrong_bytes,
                };
            self.download.progress.send_replace(Progress::default());
            tracing::warn!(name = %self.spec().name, error = %failure, "discarded a download");
            wrong.push(failure);
            search = transfer.search.take();
            search.iter_mut().for_each(|search| search.blame());
            if transfer.route().is_none() {
                continue;
            }
            if transfer.blame_wrong_bytes() && second_chances > 0 {
                second_chances -= 1;
            } else {
                chain.routes.retain(|route| Some(route) != transfer.route());
            }
            if chain.routes.is_empty() {
                return End::Failed(Failures(wrong));
            }
        }
    }

    async fn attempt(
        &self,
        chain: &UpstreamChain,
        resumed: Option<(Partial, u64, Hasher)>,
        search_so_far: Option<Box<dyn Search>>,
        may_split: bool,
    ) -> Result<End, WrongBytes> {
        let digest = &self.spec().digest;
        let (partial, length, hasher) = match resumed {
            Some((partial, length, hasher)) => (Some(Arc::new(partial)), length, hasher),
            None => (None, 0, Hasher::new(digest.algorithm())),
        };
        // A crash came between the last byte and the rename.
        if let Some(partial) = partial.as_ref().filter(|_| hasher.digest() == *digest) {
            let backing = Backing::Spool(partial.spool.clone());
            self.publish(
                Attempt { backing, size: Some(length), source: None, headers_at: None, pieces: None },
                length,
            );
            return Ok(self.commit(partial.clone(), None, None).await);
        }
        let mut transfer =
            Transfer::new(self.downloads.clone(), self.download.spec.clone(), chain.clone(), length);
        if search_so_far.is_some() {
            transfer.search = search_so_far;
        }
        if let Err(failures) = transfer.connect().await {
            if let Some(partial) = partial {
                blocking(move || partial.suspend(length)).await;
            }
            return Ok(End::Failed(failures));
        }

        let (name, key, size, earlier) =
            (self.spec().name.clone(), digest.clone(), transfer.size, partial.clone());
        let room = self.downloads.store.run(move |store| match earlier {
            Some(partial) => partial.reserve(size.unwrap_or(0)).map(|()| partial),
            None => store.partials.begin(&name, &key, size).map(Arc::new),
        });
        let room = room.await;
        let partial = room.as_ref().ok().cloned().or(partial);
        let pieces = match (&room, size.filter(|_| self.downloads.tiers.relays_downloads())) {
            (Ok(partial), Some(size)) => pieces_so_far(partial.clone(), length, size).await,
            _ => None,
        };
        let backing =
            partial.as_ref().map_or(Backing::Nothing, |partial| Backing::Spool(partial.spool.clone()));
        self.publish(
            Attempt {
                backing,
                size,
                source: transfer.source.clone(),
                headers_at: self.headers_at(&transfer),
                pieces: pieces.clone(),
            },
            length,
        );
        let mut writer = match room {
            Ok(partial) => DownloadWriter {
                partial,
                download: self.download.clone(),
                hashing: Hashing::new(hasher),
                pieces,
                length,
            },
            Err(error) => return Ok(self.overflow(partial, (length, hasher), transfer, &error).await),
        };

        let mut result = Ok(());
        if may_split {
            (writer, result) = parallel::fetch(&mut transfer, writer).await;
        }
        if result.is_ok() {
            (writer, result) = pump(transfer.until(u64::MAX), writer).await;
        }
        writer.publish();
        let DownloadWriter { partial, hashing, pieces, length, .. } = writer;
        let hasher = blocking(move || hashing.with_hasher(|hasher| hasher.clone())).await;
        match result {
            Ok(()) if hasher.digest() == *digest => {
                Ok(self.commit(partial, pieces, transfer.source.as_ref()).await)
            }
            Ok(()) => {
                blocking(move || partial.discard()).await;
                Err(WrongBytes {
                    failure: transfer.wrong_bytes(&hasher.digest()),
                    transfer: Box::new(transfer),
                })
            }
            Err(PumpError::Source(failures)) => {
                tracing::warn!(name = %self.spec().name, %digest, offset = length, error = %failures, "a download failed");
                blocking(move || partial.suspend(length)).await;
                Ok(End::Failed(failures))
            }
            Err(PumpError::Sink(error)) => {
                transfer.seek(length);
                Ok(self.overflow(Some(partial), (length, hasher), transfer, &error).await)
            }
        }
    }

    fn headers_at(&self, transfer: &Transfer) -> Option<Instant> {
        let wait = match transfer.size {
            // With no byte to hold back, the headers are the whole reply.
            Some(0) => return None,
            _ if transfer.looks_wrong => self.downloads.upstreams.timeout,
            Some(size) if size > SMALL_BLOB_BYTES => Duration::ZERO,
            _ => SMALL_BLOB_WAIT,
        };
        Some(Instant::now() + wait)
    }

    async fn commit(
        &self,
        partial: Arc<Partial>,
        pieces: Option<SharedPieces>,
        source: Option<&Source>,
    ) -> End {
        self.download.progress.send_modify(|progress| progress.is_verified = true);
        let (digest, provenance) = (self.spec().digest.clone(), self.provenance(source));
        let mut committing = pin!(self.downloads.store.run(move |store| {
            partial.commit(&digest, &provenance).inspect_err(|_| partial.discard())?;
            // Peers are still reading the table, and must not wait for the disk.
            let table = pieces.map(|pieces| pieces.lock().clone());
            table.iter().for_each(|table| store.partials.save_pieces(&digest, table));
            Ok(())
        }));
        let is_large = self.download.progress.borrow().readable >= SLOW_COMMIT_BYTES;
        let committed =
            match timeout(if is_large { Duration::ZERO } else { COMMIT_WAIT }, &mut committing).await {
                Ok(committed) => committed,
                Err(_) => {
                    self.download.progress.send_modify(|progress| progress.end = Some(End::Verified));
                    committing.await
                }
            };
        self.note_committed(committed, source);
        End::Verified
    }

    async fn overflow(
        &self,
        partial: Option<Arc<Partial>>,
        (position, hasher): (u64, Hasher),
        transfer: Transfer,
        cause: &std::io::Error,
    ) -> End {
        self.warn_not_cached(cause);
        if let Some(partial) = partial {
            blocking(move || partial.discard()).await;
        }
        let overflow = Arc::new(Overflow::new(self.downloads.tasks.clone(), position, hasher, transfer));
        let end = End::Overflowed(overflow.clone());
        self.download.progress.send_modify(|progress| progress.end = Some(end.clone()));
        // Until it is retired, further clients join this download.
        overflow.gather().await;
        end
    }

    fn warn_not_cached(&self, error: &std::io::Error) {
        METRICS.uncached_blobs.inc();
        tracing::warn!(name = %self.spec().name, digest = %self.spec().digest, %error, "serving a blob without caching it");
    }
}

/// For a download that may have been resumed.
async fn pieces_so_far(partial: Arc<Partial>, length: u64, size: u64) -> Option<SharedPieces> {
    let mut table = PieceTable::new(size);
    if length > 0 {
        let read = move || read_back(&partial, 0..length, |bytes| table.extend(bytes)).map(|()| table);
        table = blocking(read).await.ok()?;
    }
    Some(Arc::new(Mutex::new(table)))
}
