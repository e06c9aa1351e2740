//! Numbers as LEB128, and byte strings with their length in front.

use anyhow::{Context, Result, ensure};

/// The tools' slowest level that needs no more than 8 MiB to decode. Every byte saved crosses the gap.
const ZSTD_LEVEL: i32 = 19;

pub fn put(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put(out, bytes.len() as u64);
    out.extend(bytes);
}

/// Their length, and then a zstd frame.
pub fn put_compressed(out: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    put(out, bytes.len() as u64);
    put_bytes(out, &zstd::bulk::compress(bytes, ZSTD_LEVEL)?);
    Ok(())
}

pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn number(&mut self) -> Result<u64> {
        let end = self.0.iter().take(9).position(|byte| *byte < 0x80).context("a number is cut short")?;
        Ok(self.take(end + 1)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
    }

    pub fn at_most(&mut self, limit: usize) -> Result<usize> {
        let number = self.number()?;
        ensure!(number <= limit as u64, "a length of {number} is over its limit of {limit}");
        Ok(number as usize)
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("a field is cut short")
    }

    pub fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.at_most(self.0.len())?;
        self.take(length)
    }

    /// Takes the length from `allowance`.
    pub fn compressed(&mut self, allowance: &mut usize) -> Result<Vec<u8>> {
        let length = self.at_most(*allowance)?;
        *allowance -= length;
        let mut bytes = Vec::with_capacity(length);
        zstd::bulk::Decompressor::new()?.decompress_to_buffer(self.bytes()?, &mut bytes)?;
        ensure!(bytes.len() == length, "a stream is not of its stated length");
        Ok(bytes)
    }
}
