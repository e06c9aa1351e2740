//! Bits in the order of deflate: the least significant of each byte first.

use std::io::BufRead;

use anyhow::{Result, ensure};

#[derive(Clone, Default)]
pub struct BitWriter {
    bytes: Vec<u8>,
    pending: u64,
    /// Under 32.
    pending_count: u32,
}

impl BitWriter {
    /// At most 32 bits.
    #[inline]
    pub fn put(&mut self, bits: u32, count: u32) {
        self.pending |= u64::from(bits) << self.pending_count;
        self.pending_count += count;
        if self.pending_count >= 32 {
            self.bytes.extend_from_slice(&(self.pending as u32).to_le_bytes());
            (self.pending, self.pending_count) = (self.pending >> 32, self.pending_count - 32);
        }
    }

    /// The first `count` bits of `bytes`.
    pub fn put_all(&mut self, bytes: &[u8], count: usize) {
        let (words, _) = bytes[..count / 32 * 4].as_chunks();
        words.iter().for_each(|word| self.put(u32::from_le_bytes(*word), 32));
        (count / 32 * 32..count).for_each(|bit| self.put(u32::from(bytes[bit / 8] >> (bit % 8) & 1), 1));
    }

    pub fn count(&self) -> usize {
        self.bytes.len() * 8 + self.pending_count as usize
    }

    /// The last is filled up with zeros.
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.bytes.extend(&self.pending.to_le_bytes()[..self.pending_count.div_ceil(8) as usize]);
        self.bytes
    }
}

pub struct BitReader<R> {
    input: R,
    buffer: u64,
    buffered: u32,
    bytes_read: u64,
    /// What [`Self::take`] has given.
    pub taken: BitWriter,
}

impl<R: BufRead> BitReader<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: 0, buffered: 0, bytes_read: 0, taken: BitWriter::default() }
    }

    pub fn position(&self) -> u64 {
        self.bytes_read * 8 - u64::from(self.buffered)
    }

    /// At least the next 32 bits, with zeros past the end.
    #[inline]
    pub fn peek(&mut self) -> Result<u32> {
        if self.buffered < 32 {
            self.fill()?;
        }
        Ok(self.buffer as u32)
    }

    fn fill(&mut self) -> Result<()> {
        while self.buffered < 32 {
            let available = self.input.fill_buf()?;
            let (word, count) = match (available.first_chunk(), available.first()) {
                (Some(word), _) => (u32::from_le_bytes(*word), 4),
                (None, Some(&byte)) => (byte.into(), 1),
                (None, None) => break,
            };
            self.buffer |= u64::from(word) << self.buffered;
            (self.buffered, self.bytes_read) =
                (self.buffered + 8 * count, self.bytes_read + u64::from(count));
            self.input.consume(count as usize);
        }
        Ok(())
    }

    pub fn is_at_end(&mut self) -> Result<bool> {
        self.peek().map(|_| self.buffered == 0)
    }

    /// At most 16 bits.
    #[inline]
    pub fn read(&mut self, count: u32) -> Result<u32> {
        let bits = self.peek()? & ((1 << count) - 1);
        ensure!(count <= self.buffered, "it is cut short");
        (self.buffer, self.buffered) = (self.buffer >> count, self.buffered - count);
        Ok(bits)
    }

    /// The same, for bits that must be kept as they are.
    pub fn take(&mut self, count: u32) -> Result<u32> {
        self.read(count).inspect(|&bits| self.taken.put(bits, count))
    }

    pub fn take_to_byte_end(&mut self) -> Result<u32> {
        self.take(self.buffered % 8)
    }
}
