//! Writes a download's bytes in order, hashing them and letting readers have them.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::Download;
use crate::oci::Hasher;
use crate::storage::disk::Partial;
use crate::util::task::Sink;

pub struct DownloadWriter {
    pub partial: Arc<Partial>,
    pub download: Arc<Download>,
    /// The hash of the first `length` bytes of the file.
    pub hasher: Hasher,
    pub length: u64,
}

impl DownloadWriter {
    /// Takes in bytes that something else has written, up to `end`.
    pub fn catch_up(&mut self, end: u64) -> io::Result<()> {
        let mut buffer = vec![0; 32 << 10];
        while self.length < end {
            let length = buffer.len().min(usize::try_from(end - self.length).unwrap_or(usize::MAX));
            self.partial.spool.file.read_exact_at(&mut buffer[..length], self.length)?;
            self.hasher.update(&buffer[..length]);
            self.length += length as u64;
        }
        self.publish();
        self.partial.mark_whole_up_to(self.length)
    }

    pub fn publish(&self) {
        self.download.progress.send_modify(|progress| progress.readable = self.length);
    }
}

impl Sink for DownloadWriter {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let end = self.partial.write_at(chunks, self.length)?;
        chunks.iter().for_each(|chunk| self.hasher.update(chunk));
        self.length = end;
        self.publish();
        Ok(())
    }
}
