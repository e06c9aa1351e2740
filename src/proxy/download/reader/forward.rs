//! A small range of a large download goes straight to the upstream, for runtimes that read layers lazily and check
//! each piece against an index of their own. Its bytes are not stored.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::timeout;

use super::DownloadReader;
use crate::proxy::download::progress::End;
use crate::upstream::CHECK_DEADLINE;

const MIN_BLOB_BYTES: u64 = 64 << 20;
const MAX_RANGE_BYTES: u64 = 8 << 20;

impl DownloadReader {
    /// Prepares to read `range` without waiting for the download, if that is allowed and an endpoint obliges.
    pub async fn forward(&mut self, range: Range<u64>) {
        let (size, length) = (self.size.unwrap_or(0), range.end - range.start);
        let is_ahead = {
            let progress = self.news.borrow();
            progress.readable < range.end && matches!(progress.end, None | Some(End::Overflowed(_)))
        };
        let is_small = size >= MIN_BLOB_BYTES && length <= MAX_RANGE_BYTES;
        // So no client gets a whole blob this way, and the upstream sends at most half a copy more.
        let spend = |spent: u64| Some(spent + length).filter(|&spent| spent <= size / 2);
        if is_ahead
            && is_small
            && self.downloads.options.forwards_ranges
            && self.download.forwarded_bytes.try_update(Relaxed, Relaxed, spend).is_ok()
        {
            let forwarding = self.own_transfer(range.start).forward(range.end);
            self.forwarded = timeout(CHECK_DEADLINE, forwarding).await.ok().flatten().map(Box::new);
        }
    }
}
