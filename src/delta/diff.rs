//! Finds the stretches of old bytes that new bytes resemble, in the manner of bsdiff: an alignment is followed through
//! its mismatches until an exact match elsewhere is clearly better.

use super::patch::Stretch;
use super::words::{common_length, word_at};

/// Every so many places of the old bytes are indexed.
const STEP: usize = 2;
const CANDIDATES: usize = 24;
/// Candidates are compared this far.
const LOOKAHEAD: usize = 512;
/// Another alignment takes over if it matches this many more bytes.
const GAIN: usize = 12;
/// A shorter stretch costs more than its bytes do.
const SHORTEST: usize = 32;
/// In matching bytes. A correction compresses worse than a new byte. These three were tuned on Go programs.
const MISMATCH_COST: isize = 3;

/// Chains of the places that begin with the same eight bytes.
struct Index<'a> {
    old: &'a [u8],
    heads: Vec<u32>,
    earlier: Vec<u32>,
}

impl<'a> Index<'a> {
    fn new(old: &'a [u8]) -> Self {
        let places = old.len() / STEP;
        let mut index = Self {
            old,
            heads: vec![0; (places / 2).max(2).next_power_of_two()],
            earlier: vec![0; places + 1],
        };
        for place in 0..places {
            let (at, word) = (place * STEP, word_at(old, place * STEP));
            // The start of a run stands for all of it.
            if at < STEP || word != word_at(old, at - STEP) {
                let slot = index.slot(word);
                index.earlier[place + 1] = std::mem::replace(&mut index.heads[slot], place as u32 + 1);
            }
        }
        index
    }

    fn slot(&self, word: u64) -> usize {
        (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.heads.len().ilog2())) as usize
    }

    /// The length and place of the longest match for the start of `new`. Of equals, the one nearest to `near`.
    fn longest(&self, new: &[u8], near: usize) -> (usize, usize) {
        let new = &new[..new.len().min(LOOKAHEAD)];
        let chain = std::iter::successors(Some(self.heads[self.slot(word_at(new, 0))]), |&it| {
            Some(self.earlier[it as usize])
        });
        let places = chain.take_while(|&it| it != 0).take(CANDIDATES).map(|it| (it as usize - 1) * STEP);
        let matches = places.map(|at| (common_length(new, &self.old[at..]), at));
        matches.max_by_key(|&(length, at)| (length, std::cmp::Reverse(at.abs_diff(near)))).unwrap_or_default()
    }
}

/// How far it pays to go along these pairs of bytes: the length at which matches most outweigh mismatches.
fn best_reach<'a>(pairs: impl Iterator<Item = (&'a u8, &'a u8)>) -> usize {
    let (mut score, mut best, mut latest) = (0_isize, (0, 0), [0; 4]);
    for (length, (new, old)) in (1..).zip(pairs) {
        score += match new.wrapping_sub(*old) {
            0 => 1,
            // A table of addresses that have all moved by the same amount.
            difference if latest.contains(&difference) => 0,
            difference => {
                latest = [difference, latest[0], latest[1], latest[2]];
                -MISMATCH_COST
            }
        };
        best = if score > best.0 { (score, length) } else { best };
    }
    best.1
}

/// In order, and apart. Their sources are offsets in `old`.
pub fn stretches(new: &[u8], old: &[u8]) -> Vec<Stretch> {
    let (index, mut found) = (Index::new(old), Vec::new());
    // The present alignment: where it began, and where it has been seen to be good up to.
    let (mut start, mut sure, mut source) = (0, 0, old.len());
    let mut at = 0;
    let mut close = |start: usize, end: usize, source: usize| {
        found.extend((end - start >= SHORTEST).then_some(Stretch {
            at: start,
            source: source as u64,
            length: end - start,
        }));
    };
    loop {
        let aligned = |at: usize| old.get(source + at - start..).unwrap_or_default();
        at += common_length(&new[at..], aligned(at));
        if at >= new.len() {
            close(start, sure + best_reach(new[sure..].iter().zip(aligned(sure))), source);
            return found;
        }
        let (length, place) = index.longest(&new[at..], source + at - start);
        let matched = || new[at..at + length].iter().zip(aligned(at)).filter(|(new, old)| new == old).count();
        if length <= GAIN || length <= matched() + GAIN {
            at += 1;
            continue;
        }
        let mut end = sure + best_reach(new[sure..at].iter().zip(aligned(sure)));
        let mut next = at - best_reach(new[sure..at].iter().rev().zip(old[..place].iter().rev()));
        if next < end {
            // Both reach over the same bytes, so they part where the first is furthest ahead.
            let (first, second) = (aligned(next), &old[place - (at - next)..]);
            let leads = (next..end).scan(0, |lead, it| {
                *lead += i32::from(new[it] == first[it - next]) - i32::from(new[it] == second[it - next]);
                Some((*lead, it + 1))
            });
            end = leads.chain([(0, next)]).max().map_or(next, |(_, end)| end);
            next = end;
        }
        close(start, end, source);
        (start, sure, source) = (next, at, place - (at - next));
        at += length;
    }
}
