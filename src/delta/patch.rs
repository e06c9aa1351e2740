//! A patch: one piece of an unpacked layer, as new bytes and as stretches of the bases with corrections.
//!
//! A stretch need not match exactly. When code moves, every address in it changes by the same amount, so the
//! corrections repeat and compress well.

use anyhow::{Context, Result, ensure};

use super::varint::{self, Fields};

pub const PIECE_BYTES: usize = 8 << 20;

/// `length` bytes of the piece from `at` on are much like those of the bases from `source` on.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub at: usize,
    pub source: u64,
    pub length: usize,
}

fn allowance(piece_length: usize) -> usize {
    2 * piece_length + 1024
}

/// Each stretch comes with its bytes of the bases.
pub fn write<'a>(piece: &[u8], stretches: impl Iterator<Item = (Stretch, &'a [u8])>) -> Result<Vec<u8>> {
    let [mut steps, mut jumps, mut gaps, mut corrections, mut literals] = [const { Vec::new() }; 5];
    let (mut done, mut shift, mut gap) = (0, 0_i64, 0);
    for (Stretch { at, source, length }, old) in stretches {
        let jump = source as i64 - at as i64 - shift;
        varint::put(&mut steps, (at - done) as u64);
        varint::put(&mut steps, length as u64);
        varint::put(&mut jumps, (jump << 1 ^ jump >> 63) as u64);
        literals.extend(&piece[done..at]);
        // With a carry, the same change to two addresses gives the same bytes, whatever the addresses were.
        let mut carry = 0;
        for (&new, &old) in piece[at..at + length].iter().zip(old) {
            let correction = new.wrapping_sub(old).wrapping_sub(carry as u8) as i8;
            carry = (i32::from(old) + i32::from(correction) + carry) >> 8;
            if correction == 0 {
                gap += 1;
            } else {
                varint::put(&mut gaps, std::mem::take(&mut gap));
                corrections.push(correction as u8);
            }
        }
        (done, shift) = (at + length, shift + jump);
    }
    literals.extend(&piece[done..]);
    let (streams, mut patch) = ([steps, jumps, gaps, corrections, literals], Vec::new());
    ensure!(streams.iter().map(Vec::len).sum::<usize>() <= allowance(piece.len()), "a patch is too long");
    streams.iter().try_for_each(|stream| varint::put_compressed(&mut patch, stream))?;
    Ok(patch)
}

/// `read_bases` fills a buffer from an offset.
pub fn apply(
    patch: &[u8],
    length: usize,
    read_bases: impl Fn(u64, &mut [u8]) -> Result<()>,
) -> Result<Vec<u8>> {
    let (mut fields, mut allowance) = (Fields(patch), allowance(length));
    let mut stream = || fields.compressed(&mut allowance);
    let streams = [stream()?, stream()?, stream()?, stream()?, stream()?];
    let [mut steps, mut jumps, mut gaps, mut corrections, mut literals] =
        streams.each_ref().map(|it| Fields(it));
    let mut next_gap = || if gaps.0.is_empty() { Ok(usize::MAX) } else { gaps.at_most(length) };
    let (mut piece, mut shift, mut gap) = (Vec::with_capacity(length), 0_i64, next_gap()?);
    while !steps.0.is_empty() {
        piece.extend(literals.take(steps.at_most(length - piece.len())?)?);
        let (at, count, jump) = (piece.len(), steps.at_most(length - piece.len())?, jumps.number()?);
        ensure!(count > 0, "a stretch is empty");
        shift = shift.wrapping_add((jump >> 1) as i64 ^ -((jump & 1) as i64));
        piece.resize(at + count, 0);
        let source = (at as u64).checked_add_signed(shift).context("a stretch lies outside the bases")?;
        read_bases(source, &mut piece[at..])?;
        let (mut rest, mut carry) = (&mut piece[at..], 0);
        while !rest.is_empty() {
            let skipped = if carry == 0 { gap.min(rest.len()) } else { 0 };
            (gap, rest) = (gap - skipped, &mut rest[skipped..]);
            let Some(byte) = rest.split_off_first_mut() else { break };
            let correction = if gap == 0 { corrections.take(1)?[0] as i8 } else { 0 };
            gap = if gap == 0 { next_gap()? } else { gap - 1 };
            let sum = i32::from(*byte) + i32::from(correction) + carry;
            (*byte, carry) = (sum as u8, sum >> 8);
        }
    }
    ensure!(piece.len() + literals.0.len() == length, "a patch is not of its stated length");
    piece.extend(literals.0);
    Ok(piece)
}
