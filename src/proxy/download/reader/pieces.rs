//! Follows a download piece by piece, for a peer.

use std::io;
use std::time::Duration;

use futures_util::{Stream, stream};
use tokio::time::timeout;

use super::DownloadReader;
use crate::proxy::download::progress::End;
use crate::storage::disk::Piece;

/// How long the start of a piece waits for its end. Each frame wakes every node below its sender.
const LONGEST_DELAY: Duration = Duration::from_millis(100);

impl DownloadReader {
    pub fn has_pieces(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.pieces.is_some())
    }

    /// The last comes once the digest has matched, so that no peer takes this node for the source of wrong bytes.
    pub fn pieces(self, offset: u64) -> impl Stream<Item = io::Result<Piece>> {
        stream::try_unfold((self, offset), |(mut reader, offset)| async move {
            let piece = reader.piece(offset).await?;
            let next = offset + piece.as_ref().map_or(0, |piece| piece.bytes.len() as u64);
            Ok(piece.map(|piece| (piece, (reader, next))))
        })
    }

    async fn piece(&mut self, offset: u64) -> io::Result<Option<Piece>> {
        let attempt = self.attempt.clone().ok_or(io::ErrorKind::NotConnected)?;
        let (Some(file), Some(pieces), Some(size)) = (attempt.backing.file(), &attempt.pieces, attempt.size)
        else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let mut piece = None;
        if offset < size {
            if self.wait_beyond(offset).await?.0 <= offset {
                return Err(io::Error::new(io::ErrorKind::StorageFull, "there is no room for the blob"));
            }
            let end = pieces.lock().piece_end(offset).min(size);
            timeout(LONGEST_DELAY, self.wait_beyond(end - 1)).await.ok().transpose()?;
            let reading = pieces.lock().read(file.clone(), offset);
            piece = Some(reading.await?);
        }
        if offset + piece.as_ref().map_or(0, |piece| piece.bytes.len() as u64) == size {
            let settled =
                self.news.wait_for(|it| it.is_verified || it.end.is_some() || !it.is_of(Some(&attempt)));
            let progress = settled.await.map_err(io::Error::other)?;
            if !(progress.is_of(Some(&attempt))
                && (progress.is_verified || matches!(progress.end, Some(End::Verified))))
            {
                return Err(io::Error::other("the upstream's bytes were not the blob's, and were discarded"));
            }
        }
        Ok(piece)
    }
}
