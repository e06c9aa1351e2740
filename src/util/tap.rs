//! Counting or bounding bytes as they are read, and holding back the last ones that are written.

use std::io::{self, Read, Write};

/// A reader that shows a function what each read yields, which at the end is nothing.
pub struct Tap<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(&[u8]) -> io::Result<()>> Read for Tap<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        let count = self.0.read(buffer)?;
        (self.1)(&buffer[..count]).map(|()| count)
    }
}

/// Passes on all but the last `count` bytes, which stay in `held`.
pub struct HoldBack<W> {
    pub inner: W,
    pub held: Vec<u8>,
    count: usize,
}

impl<W> HoldBack<W> {
    pub fn new(inner: W, count: usize) -> Self {
        Self { inner, held: Vec::new(), count }
    }
}

impl<W: Write> Write for HoldBack<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.held.extend(bytes);
        let ready = self.held.len().saturating_sub(self.count);
        self.inner.write_all(&self.held[..ready])?;
        self.held.drain(..ready);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
