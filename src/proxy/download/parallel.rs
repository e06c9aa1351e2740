//! Fetches a large blob as several ranges at once.
//!
//! The transfer that is already open brings the first segment, while helpers write later ones into
//! the same file. The writer hashes them in order, so readers see only the contiguous part. At any
//! error the helpers stop, and the one transfer goes on from there.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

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
    stop: CancellationToken,
}

/// Gets as much as ranges will give. Afterwards `transfer` stands where `writer` does.
pub async fn fetch(
    transfer: &mut Transfer,
    writer: DownloadWriter,
) -> (DownloadWriter, Result<(), PumpError<Failures>>) {
    let size = transfer.size.unwrap_or(0);
    let step = (size / 16).clamp(SEGMENT_BYTES.start, SEGMENT_BYTES.end);
    let boundary = writer.length + step;
    if size < MIN_BLOB_BYTES || boundary >= size || !transfer.can_split() {
        return (writer, Ok(()));
    }
    let (partial, length) = (writer.partial.clone(), writer.length);
    if let Err(error) = blocking(move || partial.mark_whole_up_to(length)).await {
        return (writer, Err(PumpError::Sink(error)));
    }
    let segment = |start: u64| {
        Arc::new(Segment { range: start..size.min(start + step), written: watch::Sender::new(start) })
    };
    let crew = Crew {
        segments: (boundary..size).step_by(step as usize).map(segment).collect(),
        next_segment: AtomicUsize::new(0),
        template: transfer.of_range(0..0),
        partial: writer.partial.clone(),
        stop: CancellationToken::new(),
    };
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
    tokio::join!(lead, join_all((0..HELPERS).map(|index| crew.help(index)))).0
}

impl Crew {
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
        for segment in &self.segments {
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
        if index > 0 && !self.ranges_work().await {
            return;
        }
        while !self.stop.is_cancelled()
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
