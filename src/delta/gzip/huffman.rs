//! The Huffman codes of a deflate block, as RFC 1951 has them. Incomplete codes are taken too, as Go writes some.

use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};

use super::bits::{BitReader, BitWriter};
use super::segment::{MAX_MATCH, MIN_MATCH, Match};

pub const END_OF_BLOCK: usize = 256;
const MAX_BITS: usize = 15;
/// Codes up to this length are decoded by one lookup.
const TABLE_BITS: u32 = 10;
const LENGTH_ORDER: [usize; 19] = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];

/// For each symbol its bits and their count, which is 0 if it has none.
pub struct Code(Vec<(u16, u8)>);

impl Code {
    fn new(lengths: &[u8]) -> Result<Self> {
        let (mut next, mut code) = ([0_u32; MAX_BITS + 1], 0);
        lengths.iter().filter(|&&length| length > 0).for_each(|&length| next[usize::from(length)] += 1);
        for (length, slot) in next.iter_mut().enumerate().skip(1) {
            let count = std::mem::replace(slot, code);
            ensure!(code + count <= 1 << length, "a block has more codes than there is room for");
            code = (code + count) << 1;
        }
        let assign = |&length: &u8| {
            let slot = &mut next[usize::from(length)];
            *slot += 1;
            ((u64::from(*slot - 1).reverse_bits() >> 1 >> (63 - length)) as u16, length)
        };
        Ok(Self(lengths.iter().map(assign).collect()))
    }

    #[inline]
    pub fn write(&self, symbol: usize, out: &mut BitWriter) -> Result<()> {
        let Some(&(bits, count @ 1..)) = self.0.get(symbol) else {
            bail!("a block has no code for a symbol")
        };
        out.put(bits.into(), count.into());
        Ok(())
    }
}

pub struct Decoder {
    /// The symbol and the length, by the next bits.
    table: Vec<(u16, u8)>,
    /// Bits, length and symbol of the codes that are too long for it, shortest first.
    long: Vec<(u16, u8, u16)>,
}

impl Decoder {
    pub fn new(code: &Code) -> Self {
        let (mut table, mut long) = (vec![(0, 0); 1 << TABLE_BITS], Vec::new());
        for (&(bits, length), symbol) in code.0.iter().zip(0..).filter(|((_, length), _)| *length > 0) {
            match u32::from(length) <= TABLE_BITS {
                true => {
                    table[bits.into()..].iter_mut().step_by(1 << length).for_each(|it| *it = (symbol, length))
                }
                false => long.push((bits, length, symbol)),
            }
        }
        long.sort_unstable_by_key(|&(_, length, _)| length);
        Self { table, long }
    }

    /// The symbol that `next` begins with, and the length of its code.
    #[inline]
    fn find(&self, next: u32) -> Result<(usize, u32)> {
        let (symbol, length) = match self.table[(next & ((1 << TABLE_BITS) - 1)) as usize] {
            (_, 0) => {
                let found =
                    self.long.iter().find(|(bits, length, _)| next & ((1 << length) - 1) == u32::from(*bits));
                found
                    .map(|&(_, length, symbol)| (symbol, length))
                    .context("a block uses a code that it lacks")?
            }
            found => found,
        };
        Ok((symbol.into(), length.into()))
    }

    #[inline]
    pub fn read(&self, input: &mut BitReader<impl BufRead>) -> Result<usize> {
        let (symbol, length) = self.find(input.peek()?)?;
        input.read(length).map(|_| symbol)
    }
}

pub struct BlockCodes {
    /// And lengths, and the end of the block.
    pub literals: Code,
    pub distances: Code,
}

impl BlockCodes {
    /// Takes what follows the three bits at the head of a block of type 1 or 2.
    pub fn take(block_type: u32, input: &mut BitReader<impl BufRead>) -> Result<Self> {
        if block_type == 1 {
            let literals = [&[8; 144][..], &[9; 112], &[7; 24], &[8; 8]].concat();
            return Ok(Self { literals: Code::new(&literals)?, distances: Code::new(&[5; 30])? });
        }
        ensure!(block_type == 2, "a block is of no known type");
        let (literals, distances) = (input.take(5)? as usize + 257, input.take(5)? as usize + 1);
        let mut lengths = [0; LENGTH_ORDER.len()];
        for &symbol in &LENGTH_ORDER[..input.take(4)? as usize + 4] {
            lengths[symbol] = input.take(3)? as u8;
        }
        let (decoder, mut lengths) = (Decoder::new(&Code::new(&lengths)?), Vec::new());
        while lengths.len() < literals + distances {
            let (symbol, bits) = decoder.find(input.peek()?)?;
            input.take(bits)?;
            let (length, count) = match symbol {
                16 => (
                    *lengths.last().context("a block repeats a length before the first")?,
                    3 + input.take(2)?,
                ),
                17 => (0, 3 + input.take(3)?),
                18 => (0, 11 + input.take(7)?),
                length => (length as u8, 1),
            };
            lengths.extend(std::iter::repeat_n(length, count as usize));
        }
        ensure!(lengths.len() == literals + distances, "a block has too many lengths");
        Ok(Self { literals: Code::new(&lengths[..literals])?, distances: Code::new(&lengths[literals..])? })
    }

    #[inline]
    pub fn write_match(&self, found: Match, out: &mut BitWriter) -> Result<()> {
        let length = usize::from(found.length);
        let (symbol, extra, count) =
            if length == MAX_MATCH { (28, 0, 0) } else { split(length - MIN_MATCH, 2) };
        self.literals.write(END_OF_BLOCK + 1 + symbol, out)?;
        out.put(extra, count);
        let (symbol, extra, count) = split(usize::from(found.distance) - 1, 1);
        self.distances.write(symbol, out)?;
        out.put(extra, count);
        Ok(())
    }
}

/// A number as a symbol, and its extra bits with their count. The symbol holds the number's magnitude, and the
/// `precision` bits after its first.
#[inline]
fn split(number: usize, precision: u32) -> (usize, u32, u32) {
    let count = (number | 1).ilog2().saturating_sub(precision);
    (((count as usize) << precision) + (number >> count), (number & ((1 << count) - 1)) as u32, count)
}

#[inline]
fn read_number(symbol: usize, precision: u32, input: &mut BitReader<impl BufRead>) -> Result<usize> {
    let count = (symbol >> precision).saturating_sub(1);
    Ok(((symbol - (count << precision)) << count) + input.read(count as u32)? as usize)
}

/// The length and distance of the match that begins with `symbol`.
#[inline]
pub fn read_match(
    symbol: usize,
    distances: &Decoder,
    input: &mut BitReader<impl BufRead>,
) -> Result<(usize, usize)> {
    let length = match symbol - END_OF_BLOCK - 1 {
        28 => MAX_MATCH,
        // The longest length could also be written with the symbol before its own, which no encoder does.
        symbol => Some(MIN_MATCH + read_number(symbol, 2, input)?)
            .filter(|&it| it < MAX_MATCH)
            .context("a length is not in its usual form")?,
    };
    let symbol = distances.read(input)?;
    ensure!(symbol < 30, "a distance is too large");
    Ok((length, 1 + read_number(symbol, 1, input)?))
}
