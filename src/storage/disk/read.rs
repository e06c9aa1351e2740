//! Reads files for async code without blocking it, and without a thread hop when the page cache has them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

const CHUNK_BYTES: usize = 128 << 10;
const MAX_SPARE_BUFFERS: usize = 16;

/// Zeroing a new buffer costs about as much as filling it.
static SPARE_BUFFERS: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

struct ReadBuffer(Vec<u8>);

impl ReadBuffer {
    fn new(length: usize) -> Self {
        let spare = if length > CHUNK_BYTES / 4 {
            SPARE_BUFFERS.lock().pop().or_else(|| Some(vec![0; CHUNK_BYTES]))
        } else {
            None
        };
        Self(spare.unwrap_or_else(|| vec![0; length]))
    }
}

impl AsRef<[u8]> for ReadBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for ReadBuffer {
    fn drop(&mut self) {
        let mut spare = SPARE_BUFFERS.lock();
        if self.0.len() == CHUNK_BYTES && spare.len() < MAX_SPARE_BUFFERS {
            spare.push(std::mem::take(&mut self.0));
        }
    }
}

/// At least one byte from `offset`, and none from `end` on.
pub async fn read_chunk(file: &Arc<File>, offset: u64, end: u64) -> io::Result<Bytes> {
    let length = (end - offset).min(CHUNK_BYTES as u64) as usize;
    let mut buffer = ReadBuffer::new(length);
    let count = match crate::util::os::read_if_in_memory(file, &mut buffer.0[..length], offset) {
        Some(count) => count,
        None => {
            let file = file.clone();
            let count;
            (buffer, count) = crate::util::task::blocking(move || {
                let count = file.read_at(&mut buffer.0[..length], offset);
                (buffer, count)
            })
            .await;
            count?
        }
    };
    if count == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the stored file is shorter than it was"));
    }
    Ok(Bytes::from_owner(buffer).slice(..count))
}

/// All of `range`, which must be small enough for memory.
pub async fn read_range(file: Arc<File>, range: Range<u64>) -> io::Result<Bytes> {
    let mut buffer = vec![0; (range.end - range.start) as usize];
    if crate::util::os::read_if_in_memory(&file, &mut buffer, range.start) == Some(buffer.len()) {
        return Ok(buffer.into());
    }
    crate::util::task::blocking(move || file.read_exact_at(&mut buffer, range.start).map(|()| buffer.into()))
        .await
}
