//! Writes a download's bytes in order, hashing them and letting readers have them.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;

use super::Download;
use super::hashing::Hashing;
use super::progress::SharedPieces;
use crate::storage::disk::Partial;
use crate::util::task::{BATCH_BYTES, Sink};

/// From here on, a download is worth the memory of larger batches, which spare it thread switches.
const LONG_DOWNLOAD_BYTES: u64 = 128 << 20;
const LONG_DOWNLOAD_BATCH_BYTES: usize = 1 << 20;

pub struct DownloadWriter {
    pub partial: Arc<Partial>,
    pub download: Arc<Download>,
    /// Of the first `length` bytes of the file.
    pub hashing: Hashing,
    /// The same.
    pub pieces: Option<SharedPieces>,
    pub length: u64,
}

pub fn read_back(partial: &Partial, range: Range<u64>, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; 128 << 10];
    for offset in range.clone().step_by(buffer.len()) {
        let length = (range.end - offset).min(buffer.len() as u64) as usize;
        partial.spool.file.read_exact_at(&mut buffer[..length], offset)?;
        take(&buffer[..length]);
    }
    Ok(())
}

/// glibc returns free memory to the kernel beyond twice the largest block that was ever freed (`man mallopt`). Without
/// this, each network buffer of a fast download is given back, and then faulted in and zeroed again.
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(3 * LONG_DOWNLOAD_BATCH_BYTES)));
}

impl DownloadWriter {
    /// Takes in bytes that something else has written, up to `end`.
    pub fn catch_up(&mut self, end: u64) -> io::Result<()> {
        self.hashing.with_hasher(|hasher| {
            read_back(&self.partial, self.length..end, |bytes| {
                hasher.update(bytes);
                self.pieces.iter().for_each(|pieces| pieces.lock().extend(bytes));
                self.length += bytes.len() as u64;
            })
        })?;
        self.publish();
        self.partial.mark_whole_up_to(self.length)
    }

    pub fn publish(&self) {
        self.download.progress.send_modify(|progress| progress.readable = self.length);
    }
}

impl Sink for DownloadWriter {
    fn write(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let before = self.length;
        self.length = self.partial.write_at(chunks, before)?;
        if (before..self.length).contains(&LONG_DOWNLOAD_BYTES) {
            keep_freed_memory();
        }
        if let Some(pieces) = &self.pieces {
            chunks.iter().for_each(|chunk| pieces.lock().extend(chunk));
        }
        self.publish();
        self.hashing.add(chunks);
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        if self.length < LONG_DOWNLOAD_BYTES { BATCH_BYTES } else { LONG_DOWNLOAD_BATCH_BYTES }
    }
}
