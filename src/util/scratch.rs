//! Room for more bytes than fit in memory.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

/// Bytes that several threads can read at any offset.
pub trait ReadAt: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `buffer`, or fails.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
}

/// A temporary file. It is written from start to end.
pub trait Scratch: ReadAt + Write {}

impl<T: ReadAt + Write> Scratch for T {}

/// Returns how many bytes `source` had.
pub fn append(mut source: impl Read, scratch: &mut dyn Scratch) -> io::Result<u64> {
    let mut writer = io::BufWriter::with_capacity(1 << 20, scratch);
    let count = io::copy(&mut source, &mut writer)?;
    writer.flush().map(|()| count)
}

pub fn bytes_at(source: &dyn ReadAt, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    source.read_at(offset, &mut bytes).map(|()| bytes)
}

pub fn reader(source: &dyn ReadAt) -> impl Read {
    io::BufReader::with_capacity(256 << 10, Reader { source, offset: 0 })
}

struct Reader<'a> {
    source: &'a dyn ReadAt,
    offset: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.size().saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        self.source.read_at(self.offset, &mut buffer[..count])?;
        self.offset += count as u64;
        Ok(count)
    }
}

/// A file that no longer changes.
pub struct WholeFile {
    pub file: Arc<File>,
    pub size: u64,
}

impl ReadAt for WholeFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

#[cfg(any(test, fuzzing))]
impl ReadAt for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.get(offset as usize..).unwrap_or_default().read_exact(buffer)
    }
}
