//! A recipe: all that a segment needs besides its content.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};

use super::bits::{BitReader, BitWriter};
use super::corrections;
use super::huffman::{BlockCodes, END_OF_BLOCK};
use super::predict::{self, PREDICTORS};
use super::segment::{HISTORY, MAX_CONTENT, Match, Segment, Step, Text};
use crate::delta::varint::{self, Fields};
use crate::util::scratch::{ReadAt, bytes_at};

const MAX_STEPS: usize = 8192;
const MAX_STEP_BYTES: usize = 1 << 20;

pub fn describe(segment: &Segment, predictor: usize) -> Result<Vec<u8>> {
    let mut steps = Vec::new();
    for step in &segment.steps {
        let (kind, count, bits) = match step {
            Step::Verbatim(bits) => (0, bits.count(), Some(bits)),
            Step::BlockHeader(bits) => (1, bits.count(), Some(bits)),
            Step::SameBlock(bits) => (2, bits.count(), Some(bits)),
            Step::Stored(length) => (3, *length, None),
            Step::Coded(length) => (4, *length, None),
            Step::EndOfBlock => (5, 0, None),
            Step::Member => (6, 0, None),
        };
        varint::put(&mut steps, (count << 3 | kind) as u64);
        steps.extend(bits.cloned().unwrap_or_default().into_bytes());
    }
    let (text, mut recipe) = (&segment.text, Vec::new());
    for number in
        [segment.content().len() as u64, text.member_offset, segment.first_bit.into(), predictor as u64]
    {
        varint::put(&mut recipe, number);
    }
    varint::put_compressed(&mut recipe, &steps)?;
    recipe.extend(corrections::encode(segment, &predict::matches(predictor, text)));
    Ok(recipe)
}

pub fn content_length(recipe: &[u8]) -> Result<u64> {
    Ok(Fields(recipe).at_most(MAX_CONTENT)? as u64)
}

fn read_steps(bytes: &[u8]) -> Result<Vec<Step>> {
    let (mut fields, mut steps) = (Fields(bytes), Vec::new());
    while !fields.0.is_empty() {
        let number = fields.at_most(u32::MAX as usize)?;
        let (count, mut bits) = (number >> 3, BitWriter::default());
        if number & 7 <= 2 {
            bits.put_all(fields.take(count.div_ceil(8))?, count);
        }
        ensure!(steps.len() < MAX_STEPS, "a recipe has more than the limit of {MAX_STEPS} steps");
        steps.push(match number & 7 {
            0 => Step::Verbatim(bits),
            1 => Step::BlockHeader(bits),
            2 => Step::SameBlock(bits),
            3 => Step::Stored(count),
            4 => Step::Coded(count),
            5 => Step::EndOfBlock,
            6 => Step::Member,
            _ => bail!("a recipe has a step of no known kind"),
        });
    }
    Ok(steps)
}

/// The segment's bits, after as many zeros as `first_bit` says.
pub struct Packed {
    first_bit: u32,
    bits: BitWriter,
}

/// The segment's content is in `content` from `offset` on.
pub fn pack(recipe: &[u8], content: &dyn ReadAt, offset: u64) -> Result<Packed> {
    let mut fields = Fields(recipe);
    let (length, member_offset) = (fields.at_most(MAX_CONTENT)?, fields.number()?);
    let (first_bit, predictor) = (fields.at_most(7)? as u32, fields.at_most(PREDICTORS.len() - 1)?);
    let steps = read_steps(&fields.compressed(&mut { MAX_STEP_BYTES })?)?;
    ensure!(member_offset <= offset, "a recipe begins before the layer");
    let start = member_offset.min(HISTORY as u64) as usize;
    let (mut at, mut members) = (start, Vec::new());
    for step in &steps {
        match step {
            Step::Stored(length) | Step::Coded(length) => at += length,
            Step::Member => members.push(at),
            _ => {}
        }
    }
    ensure!(at == start + length, "a recipe's steps do not add up to its length");
    let text = Text {
        bytes: bytes_at(content, offset - start as u64, start + length)?,
        start,
        member_offset,
        members,
    };
    let matches = corrections::decode(fields.0, &text, &predict::matches(predictor, &text))?;

    let (mut bits, mut codes, mut at, mut matches) = (BitWriter::default(), None, start, &matches[..]);
    bits.put(0, first_bit);
    for step in steps {
        let is_written = !matches!(step, Step::SameBlock(_));
        match step {
            Step::Verbatim(verbatim) => bits.put_all(&verbatim.clone().into_bytes(), verbatim.count()),
            Step::BlockHeader(header) | Step::SameBlock(header) => {
                let (count, header) = (header.count(), header.into_bytes());
                let mut input = BitReader::new(&header[..]);
                codes = Some(BlockCodes::take(input.read(3)? >> 1, &mut input)?);
                bits.put_all(&header, if is_written { count } else { 0 });
            }
            Step::Stored(length) => {
                bits.put_all(&text.bytes[at..at + length], length * 8);
                at += length;
            }
            Step::Coded(length) => {
                let codes = codes.as_ref().context("a recipe has content before a block")?;
                let within =
                    matches.split_off(..matches.partition_point(|it| (it.at as usize) < at + length));
                write_content(&text.bytes[..at + length], at, within.unwrap_or_default(), codes, &mut bits)?;
                at += length;
            }
            Step::EndOfBlock => {
                codes.take().context("a recipe ends no block")?.literals.write(END_OF_BLOCK, &mut bits)?
            }
            Step::Member => {}
        }
    }
    Ok(Packed { first_bit, bits })
}

fn write_content(
    bytes: &[u8],
    mut at: usize,
    matches: &[Match],
    codes: &BlockCodes,
    out: &mut BitWriter,
) -> Result<()> {
    let literals = |literals: Option<&[u8]>, out: &mut BitWriter| {
        let literals = literals.context("a match lies across the end of a block")?;
        literals.iter().try_for_each(|&byte| codes.literals.write(byte.into(), out))
    };
    for &found in matches {
        literals(bytes.get(at..found.at as usize), out)?;
        codes.write_match(found, out)?;
        at = found.end();
    }
    literals(bytes.get(at..), out)
}

/// Writes segments one after another. Two may share a byte.
pub struct Joiner<'a> {
    out: &'a mut dyn Write,
    bytes_left: u64,
    /// The last segment's unfinished byte, and how many bits it has.
    partial: (u8, u32),
}

impl<'a> Joiner<'a> {
    pub fn new(out: &'a mut dyn Write, size: u64) -> Self {
        Self { out, bytes_left: size, partial: (0, 0) }
    }

    pub fn append(&mut self, Packed { first_bit, bits }: Packed) -> Result<()> {
        ensure!(first_bit == self.partial.1, "two recipes do not meet");
        let (count, mut bytes) = (bits.count(), bits.into_bytes());
        bytes.first_mut().into_iter().for_each(|first| *first |= self.partial.0);
        self.partial = (bytes.get(count / 8).copied().unwrap_or(0), (count % 8) as u32);
        self.bytes_left =
            self.bytes_left.checked_sub(count as u64 / 8).context("it gives more than its layer's size")?;
        Ok(self.out.write_all(&bytes[..count / 8])?)
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.bytes_left == 0 && self.partial.1 == 0, "it gives less than its layer's size");
        Ok(())
    }
}
