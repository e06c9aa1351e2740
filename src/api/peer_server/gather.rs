//! Joins the small chunks of a slow download, since each frame wakes every node below its sender.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use futures_util::stream::FusedStream;
use tokio::time::{Instant, timeout_at};

/// Less than the store reads at once, so that a relay passes such a frame on whole and without delay.
const WORTHWHILE_BYTES: u64 = 96 << 10;
const LONGEST_DELAY: Duration = Duration::from_millis(200);

/// The next frame's worth of `chunks`, of which `left` bytes are to come.
pub async fn next(
    chunks: &mut (impl FusedStream<Item = io::Result<Bytes>> + Unpin),
    left: u64,
) -> io::Result<Option<Bytes>> {
    let Some(first) = chunks.try_next().await? else { return Ok(None) };
    // The last byte waits for the digest, and the others need not.
    let wanted = WORTHWHILE_BYTES.min(left.saturating_sub(1)) as usize;
    if first.len() >= wanted {
        return Ok(Some(first));
    }
    let (mut gathered, deadline) = (BytesMut::from(&first[..]), Instant::now() + LONGEST_DELAY);
    while gathered.len() < wanted
        && let Some(chunk) = timeout_at(deadline, chunks.try_next()).await.unwrap_or(Ok(None))?
    {
        gathered.extend_from_slice(&chunk);
    }
    Ok(Some(gathered.freeze()))
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::{StreamExt, stream};

    use super::*;

    /// Each chunk and frame is a size in bytes, and a time in milliseconds from the start.
    async fn frames(chunks: &[(usize, u64)]) -> Vec<(usize, u64)> {
        let (start, mut left) = (Instant::now(), chunks.iter().map(|&(size, _)| size as u64).sum());
        let arrive = async |&(size, time): &(usize, u64)| {
            tokio::time::sleep_until(start + Duration::from_millis(time)).await;
            Ok(Bytes::from(vec![0; size]))
        };
        let (mut chunks, mut frames) = (pin!(stream::iter(chunks).then(arrive).fuse()), Vec::new());
        while let Some(frame) = next(&mut chunks, left).await.unwrap() {
            left -= frame.len() as u64;
            frames.push((frame.len(), start.elapsed().as_millis() as u64));
        }
        frames
    }

    #[tokio::test(start_paused = true)]
    async fn a_frame_leaves_once_it_is_large_or_late_or_lacks_only_the_last_byte() {
        let chunks =
            [(60_000, 0), (60_000, 10), (100_000, 20), (5, 30), (6, 40), (7, 500), (8, 510), (1, 600)];
        assert_eq!(frames(&chunks).await, [(120_000, 10), (100_000, 20), (11, 230), (15, 510), (1, 600)]);
    }
}
