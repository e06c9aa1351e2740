//! Fetches a large blob as several ranges at once, where one connection is the limit.
//!
//! The transfer that is already open brings the first segment, while helpers write later ones into
//! the same file. The writer hashes them in order, so readers see only the contiguous part. At any
//! error the helpers stop, and the one transfer goes on from there.
//!
//! Bytes that come out of order must be read back, and reach clients and peers late. So a fast transfer is left alone,
//! and the first range is a trial: if it only takes its share of the same link, no more follow.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Download;
use super::transfer::Transfer;
use super::writer::DownloadWriter;
use crate::storage::disk::Partial;
use crate::upstream::Failures;
use crate::util::task::{PumpError, Sink, blocking, pump};

/// Below this, more connections cost more in round trips than they bring.
const MIN_BLOB_BYTES: u64 = 64 << 20;
const HELPERS: usize = 4;
/// Long enough to outweigh a request, short enough to keep readers fed.
const SEGMENT_BYTES: Range<u64> = 8 << 20..32 << 20;
/// A cache that is itself fetching the blob may hold a range back, while the open connection would go on.
const FIRST_RANGE_WAIT: Duration = Duration::from_secs(1);

/// Beyond this the hash and the disk are nearer to being the limit than the connection is.
const FAST_BYTES_PER_SECOND: f64 = (256 << 20) as f64;
/// How long one connection's rate is measured for. After each trial that gains nothing, many times as long.
const WATCH_TIME: Duration = Duration::from_millis(100);
const BACK_OFF: u32 = 32;
/// The two segments of a trial each take one connection this long, and are watched for less.
const TRIAL_SECONDS: f64 = 0.3;
const TRIAL_WATCH_TIME: Duration = Duration::from_millis(150);
const MIN_TRIAL_BYTES: u64 = 1 << 20;

struct Segment {
    range: Range<u64>,
    /// The offset up to which it is in the file.
    written: watch::Sender<u64>,
}

struct Crew {
    segments: Vec<Arc<Segment>>,
    next_segment: AtomicUsize,
    /// Only a pattern for the helpers' own transfers.
    template: Transfer,
    partial: Arc<Partial>,
    /// Whether the trial has gained enough for more ranges.
    gains: watch::Sender<Option<bool>>,
    stop: CancellationToken,
}

type Pumped = (DownloadWriter, Result<(), PumpError<Failures>>);

/// Gets as much as ranges will give. Afterwards `transfer` stands where `writer` does.
pub async fn fetch(transfer: &mut Transfer, mut writer: DownloadWriter) -> Pumped {
    let (size, mut watch_time) = (transfer.size.unwrap_or(0), WATCH_TIME);
    while size >= MIN_BLOB_BYTES && writer.length + SEGMENT_BYTES.start < size && transfer.can_split() {
        let (began, before) = (Instant::now(), writer.length);
        let mut result;
        (writer, result) = pump(transfer.until(u64::MAX).take_until(sleep(watch_time)), writer).await;
        let rate = (writer.length - before) as f64 / began.elapsed().as_secs_f64();
        let trial_bytes = MIN_TRIAL_BYTES.max((rate * TRIAL_SECONDS) as u64);
        let mut goes_on = true;
        if result.is_ok()
            && rate < FAST_BYTES_PER_SECOND
            && writer.length + 2 * trial_bytes < size
            && transfer.can_split()
        {
            ((writer, result), goes_on) = split(transfer, writer, rate, trial_bytes).await;
            watch_time = watch_time.saturating_mul(BACK_OFF);
        } else if rate < FAST_BYTES_PER_SECOND {
            goes_on = false;
        }
        if result.is_err() || !goes_on {
            return (writer, result);
        }
    }
    (writer, Ok(()))
}

/// `rate` is the one connection's so far. Also says whether ranges work, and only gain nothing now.
async fn split(
    transfer: &mut Transfer,
    writer: DownloadWriter,
    rate: f64,
    trial_bytes: u64,
) -> (Pumped, bool) {
    let (size, partial, length) = (transfer.size.unwrap_or(0), writer.partial.clone(), writer.length);
    if let Err(error) = blocking(move || partial.mark_whole_up_to(length)).await {
        return ((writer, Err(PumpError::Sink(error))), false);
    }
    let step = (size / 16).clamp(SEGMENT_BYTES.start, SEGMENT_BYTES.end);
    let (boundary, trial_end) = (length + trial_bytes, length + 2 * trial_bytes);
    let later = ((trial_end + MIN_TRIAL_BYTES).next_multiple_of(step)..size).step_by(step as usize);
    let starts: Vec<_> = [boundary, trial_end].into_iter().chain(later).chain([size]).collect();
    let segment =
        |ends: &[u64]| Arc::new(Segment { range: ends[0]..ends[1], written: watch::Sender::new(ends[0]) });
    let crew = Crew {
        segments: starts.windows(2).map(segment).collect(),
        next_segment: AtomicUsize::new(0),
        template: transfer.of_range(0..0),
        partial: writer.partial.clone(),
        gains: watch::Sender::new(None),
        stop: CancellationToken::new(),
    };
    let progress = writer.download.clone();
    let lead = async {
        let _stop_helpers = crew.stop.drop_guard_ref();
        match pump(transfer.until(boundary), writer).await {
            (writer, Ok(())) if timeout(FIRST_RANGE_WAIT, crew.ranges_work()).await == Ok(true) => {
                transfer.seek(boundary);
                let (writer, result) = crew.follow(writer).await;
                transfer.seek(writer.length);
                (writer, result.map_err(PumpError::Sink))
            }
            ended => ended,
        }
    };
    // Every helper has stopped writing before this returns.
    let helpers = join_all((0..HELPERS).map(|index| crew.help(index)));
    let ((writer, result), ..) = tokio::join!(lead, helpers, crew.judge(&progress, rate));
    if result.is_err() || writer.length != trial_end || *crew.gains.borrow() != Some(false) {
        return ((writer, result), false);
    }
    let result = blocking(move || crew.partial.mark_whole()).await;
    ((writer, result.map_err(PumpError::Sink)), true)
}

impl Crew {
    /// In doubt, as when either connection has stalled or run out of work, ranges gain.
    async fn judge(&self, download: &Download, rate_before: f64) {
        let trial = &self.segments[0];
        let look = || (Instant::now(), download.progress.borrow().readable, *trial.written.borrow());
        let mut gains = self.ranges_work().await;
        if gains {
            let (began, lead_before, helper_before) = look();
            let _ = timeout(TRIAL_WATCH_TIME, self.written_beyond(trial, trial.range.end - 1)).await;
            let (ended, lead, helper) = look();
            let share = |bytes: u64| bytes as f64 / (ended - began).as_secs_f64() / rate_before;
            let (lead_share, helper_share) = (share(lead - lead_before), share(helper - helper_before));
            let is_shared = lead > lead_before && lead < trial.range.start && lead_share + helper_share < 1.3;
            gains = !is_shared;
        }
        self.gains.send_replace(Some(gains));
    }

    async fn is_gaining(&self) -> bool {
        self.gains.subscribe().wait_for(Option::is_some).await.is_ok_and(|gains| *gains == Some(true))
    }

    /// Waits until the segment is written beyond `offset`, and says how far, or until the helpers stop.
    async fn written_beyond(&self, segment: &Segment, offset: u64) -> Option<u64> {
        let mut written = segment.written.subscribe();
        tokio::select! {
            biased;
            written = written.wait_for(|&written| written > offset) => written.ok().map(|written| *written),
            () = self.stop.cancelled() => None,
        }
    }

    async fn ranges_work(&self) -> bool {
        self.written_beyond(&self.segments[0], self.segments[0].range.start).await.is_some()
    }

    async fn follow(&self, mut writer: DownloadWriter) -> (DownloadWriter, io::Result<()>) {
        for (index, segment) in self.segments.iter().enumerate() {
            if index > 0 && !self.is_gaining().await {
                break;
            }
            while writer.length < segment.range.end {
                let Some(written) = self.written_beyond(segment, writer.length).await else {
                    return (writer, Ok(()));
                };
                let result;
                (writer, result) = blocking(move || {
                    let result = writer.catch_up(written);
                    (writer, result)
                })
                .await;
                if result.is_err() {
                    return (writer, result);
                }
            }
        }
        (writer, Ok(()))
    }

    async fn help(&self, index: usize) {
        // One request is enough to find out that the server ignores ranges.
        let mut is_trial = index == 0;
        while (std::mem::take(&mut is_trial) || self.is_gaining().await)
            && !self.stop.is_cancelled()
            && let Some(segment) = self.segments.get(self.next_segment.fetch_add(1, Relaxed))
        {
            let mut transfer = self.template.of_range(segment.range.clone());
            let chunks = transfer.until(segment.range.end).take_until(self.stop.cancelled());
            let _ =
                pump(chunks, SegmentWriter { partial: self.partial.clone(), segment: segment.clone() }).await;
            if *segment.written.borrow() < segment.range.end {
                self.stop.cancel();
            }
        }
    }
}

struct SegmentWriter {
    partial: Arc<Partial>,
    segment: Arc<Segment>,
}

impl Sink for SegmentWriter {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let offset = *self.segment.written.borrow();
        self.segment.written.send_replace(self.partial.write_at(chunks, offset)?);
        Ok(())
    }
}
