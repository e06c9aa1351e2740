//! Memory for documents that must be read whole, such as manifests. Each has a limit of its own,
//! and this bounds them all together.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

const MAX_TOTAL_BYTES: usize = 128 << 20;
/// Ordinary documents always get through, so large ones cannot crowd them out.
const SMALL_BYTES: usize = 64 << 10;

static TOTAL: AtomicUsize = AtomicUsize::new(0);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Full {
    #[error("it is larger than the limit of {0} bytes")]
    TooLarge(usize),
    #[error("too many large documents are being read at once; try again shortly")]
    Crowded,
}

pub struct Buffer {
    bytes: Vec<u8>,
    limit: usize,
}

impl Buffer {
    pub fn new(limit: usize) -> Self {
        Self { bytes: Vec::new(), limit }
    }

    pub fn extend(&mut self, more: &[u8]) -> Result<(), Full> {
        let length = self.bytes.len() + more.len();
        if length > self.limit {
            return Err(Full::TooLarge(self.limit));
        }
        if length > SMALL_BYTES && TOTAL.load(Relaxed) + more.len() > MAX_TOTAL_BYTES {
            return Err(Full::Crowded);
        }
        TOTAL.fetch_add(more.len(), Relaxed);
        self.bytes.extend_from_slice(more);
        Ok(())
    }

    pub fn as_slice(&self) -> &[u8] {
        &self.bytes
    }

    /// Whoever keeps the result must bound it.
    pub fn to_bytes(&self) -> Bytes {
        Bytes::copy_from_slice(&self.bytes)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        TOTAL.fetch_sub(self.bytes.len(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_documents_share_a_budget_that_small_ones_do_not_need() {
        let (mut hog, mut large, mut small) =
            (Buffer::new(usize::MAX), Buffer::new(usize::MAX), Buffer::new(10));
        let megabyte = vec![0; 1 << 20];
        while hog.extend(&megabyte).is_ok() {}
        assert_eq!(large.extend(&megabyte), Err(Full::Crowded));
        assert_eq!((small.extend(&[0; 10]), small.extend(&[0])), (Ok(()), Err(Full::TooLarge(10))));
        drop(hog);
        assert_eq!(large.extend(&megabyte), Ok(()));
    }
}
