//! The compression of an archive or layer.

use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::rc::Rc;

use anyhow::{Result, bail};

use crate::util::tap::Tap;

/// zstd's own default limit. k3s and RKE2 use 32 MiB.
const MAX_WINDOW_LOG: u32 = 27;
/// Images compress about threefold.
const MAX_EXPANSION: u64 = 100;
const EXPANSION_ALLOWANCE: u64 = 256 << 20;
const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

/// Tells the compression by the first bytes, and bounds its memory and its output.
pub fn decompress<'a>(mut input: impl Read + 'a) -> Result<(Compression, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    input.by_ref().take(6).read_to_end(&mut start)?;
    let compression = match start[..] {
        [0x1f, 0x8b, ..] => Compression::Gzip,
        // Parallel compressors begin with a frame that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Compression::Zstd,
        [b'B', b'Z', b'h', ..] | [0xfd, b'7', b'z', b'X', b'Z', 0] | [4, 0x22, 0x4d, 0x18, ..] => {
            bail!("only gzip and zstd are read; decompress it into `pullgate import -`")
        }
        _ => Compression::None,
    };
    let allowance = Rc::new(Cell::new(EXPANSION_ALLOWANCE));
    let earned = allowance.clone();
    let earn = move |bytes: &[u8]| {
        earned.set(earned.get() + MAX_EXPANSION * bytes.len() as u64);
        Ok(())
    };
    let spend = move |bytes: &[u8]| {
        allowance.get().checked_sub(bytes.len() as u64).map(|left| allowance.set(left)).ok_or_else(|| {
            io::Error::other(format!(
                "it expands more than {MAX_EXPANSION}-fold; if you trust it, decompress it into `pullgate import -`"
            ))
        })
    };
    let input = BufReader::with_capacity(BUFFER_BYTES, Tap(io::Cursor::new(start).chain(input), earn));
    let output: Box<dyn Read> = match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(Tap(flate2::bufread::MultiGzDecoder::new(input), spend)),
        Compression::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(input)?;
            decoder.window_log_max(MAX_WINDOW_LOG)?;
            Box::new(Tap(decoder, spend))
        }
    };
    Ok((compression, output))
}
