//! Says which matches a segment has, given those that were predicted.
//!
//! While the predictions are right, each costs one likely choice. After a wrong one the text is walked byte by byte,
//! and the real match is named among the places where the same four bytes stood before.

use anyhow::{Result, ensure};

use super::range_coder::{Coder, Decoder, Encoder, Probability};
use super::segment::{MAX_MATCH, MIN_MATCH, Match, Segment, Text, WINDOW};
use crate::delta::words::{common_length, word_at};

const HASH_BITS: u32 = 15;
const MAX_CANDIDATES: usize = 32;
const LENGTH_CLASSES: usize = 8;

pub fn encode(segment: &Segment, predicted: &[Match]) -> Vec<u8> {
    let mut walk = Walk::new(Encoder::new(), &segment.text);
    // It fails only on matches that no stream has.
    let _ = walk.run(predicted, &segment.matches);
    walk.coder.finish()
}

pub fn decode(corrections: &[u8], text: &Text, predicted: &[Match]) -> Result<Vec<Match>> {
    Walk::new(Decoder::new(corrections), text).run(predicted, &[])
}

fn length_class(length: usize) -> usize {
    [4, 5, 6, 7, 9, 16, 64].iter().filter(|&&least| length >= least).count()
}

/// Chains of the places with the same four bytes, built only as far as corrections need them.
struct Places {
    heads: Vec<u32>,
    earlier: Vec<u32>,
    next: usize,
}

impl Places {
    /// The distances and lengths of the matches at `at`, nearest first.
    fn candidates(&mut self, bytes: &[u8], at: usize, found: &mut Vec<(usize, usize)>) {
        let slot = |at| ((word_at(bytes, at) as u32).wrapping_mul(0x9e37_79b1) >> (32 - HASH_BITS)) as usize;
        for place in self.next.max(at.saturating_sub(WINDOW))..at {
            self.earlier[place % WINDOW] = std::mem::replace(&mut self.heads[slot(place)], place as u32 + 1);
        }
        self.next = at;
        found.clear();
        let (ahead, mut link) = (&bytes[at..bytes.len().min(at + MAX_MATCH)], self.heads[slot(at)] as usize);
        for _ in 0..MAX_CANDIDATES {
            let Some(place) = link.checked_sub(1).filter(|place| at - place <= WINDOW) else { break };
            found.extend(
                Some((at - place, common_length(ahead, &bytes[place..]))).filter(|(_, length)| *length >= 4),
            );
            link = self.earlier[place % WINDOW] as usize;
        }
    }
}

struct Walk<'a, C> {
    coder: C,
    text: &'a Text,
    places: Places,
    candidates: Vec<(usize, usize)>,
    /// By whether each of the last six predictions was right.
    is_predicted: [Probability; 64],
    /// By the nearest and the longest candidate, whether a match was predicted here, and whether one has just ended.
    starts_here: [[[[Probability; 2]; 2]; LENGTH_CLASSES]; LENGTH_CLASSES],
    /// By its rank, its length, and a few facts about it.
    is_candidate: [[[Probability; 16]; LENGTH_CLASSES]; 4],
    has_full_length: [Probability; 2],
    distance_bits: [Probability; 16],
    length_tree: [Probability; 256],
}

impl<'a, C: Coder> Walk<'a, C> {
    fn new(coder: C, text: &'a Text) -> Self {
        const EVEN: Probability = Probability::EVEN;
        Self {
            coder,
            text,
            places: Places { heads: vec![0; 1 << HASH_BITS], earlier: vec![0; WINDOW], next: 0 },
            candidates: Vec::new(),
            is_predicted: [EVEN; _],
            starts_here: [[[[EVEN; _]; _]; _]; _],
            is_candidate: [[[EVEN; _]; _]; _],
            has_full_length: [EVEN; _],
            distance_bits: [EVEN; _],
            length_tree: [EVEN; _],
        }
    }

    /// A decoder has no `actual` matches.
    fn run(&mut self, mut predicted: &[Match], actual: &[Match]) -> Result<Vec<Match>> {
        let (end, mut matches) = (self.text.bytes.len(), Vec::with_capacity(predicted.len()));
        let (mut at, mut record) = (self.text.start, 0);
        while at < end {
            // The last one that is passed over may reach this far, and so hint at the distance.
            let mut overlapping = None;
            while let Some(passed) = predicted.first().filter(|it| (it.at as usize) < at) {
                (overlapping, predicted) = (Some(*passed), &predicted[1..]);
            }
            let (next, wanted) = (predicted.first().copied(), actual.get(matches.len()).copied());
            let is_right = next.is_some() && self.coder.code(&mut self.is_predicted[record], next == wanted);
            record = (record << 1 | usize::from(is_right)) % self.is_predicted.len();
            if let Some(next) = next.filter(|_| is_right) {
                matches.push(next);
                (at, predicted) = (next.end(), &predicted[1..]);
                continue;
            }
            let last = next.map_or(end - 1, |next| next.at as usize);
            while at <= last {
                let hint = overlapping.filter(|it| it.end() > at && at < last).or(next);
                let follows_match = matches.last().is_some_and(|it| it.end() == at);
                if let Some(found) =
                    self.match_at(at, hint, follows_match, wanted.filter(|it| it.at as usize == at))?
                {
                    matches.push(found);
                    at = found.end();
                    break;
                }
                at += 1;
            }
        }
        Ok(matches)
    }

    fn match_at(
        &mut self,
        at: usize,
        hint: Option<Match>,
        follows_match: bool,
        wanted: Option<Match>,
    ) -> Result<Option<Match>> {
        let bytes = &self.text.bytes;
        self.places.candidates(bytes, at, &mut self.candidates);
        let nearest = self.candidates.first().map_or(0, |it| it.1);
        let longest = self.candidates.iter().map(|it| it.1).max().unwrap_or(0);
        let is_hinted = hint.is_some_and(|it| it.at as usize == at);
        let context = &mut self.starts_here[length_class(nearest)][length_class(longest)];
        if !self
            .coder
            .code(&mut context[usize::from(is_hinted)][usize::from(follows_match)], wanted.is_some())
        {
            return Ok(None);
        }
        let (wanted_distance, wanted_length) =
            wanted.map_or((1, MIN_MATCH), |it| (it.distance.into(), it.length.into()));
        let (mut chosen, mut best) = (None, 0);
        for (rank, &(distance, length)) in self.candidates.iter().enumerate() {
            let has_hint = hint.is_some_and(|it| usize::from(it.distance) == distance);
            let facts = [length > best, length == longest, has_hint, is_hinted]
                .iter()
                .fold(0, |all, &it| all << 1 | usize::from(it));
            if self.coder.code(
                &mut self.is_candidate[rank.min(3)][length_class(length)][facts],
                distance == wanted_distance,
            ) {
                chosen = Some(distance);
                break;
            }
            best = best.max(length);
        }
        let distance = chosen.unwrap_or_else(|| {
            let bit = |place: usize| {
                usize::from(
                    self.coder.code(&mut self.distance_bits[place], (wanted_distance - 1) >> place & 1 == 1),
                ) << place
            };
            1 + (0..WINDOW.ilog2() as usize).map(bit).sum::<usize>()
        });
        ensure!(distance <= at, "a match reaches before the start");
        let full = common_length(&bytes[at..bytes.len().min(at + MAX_MATCH)], &bytes[at - distance..]);
        let length = match self
            .coder
            .code(&mut self.has_full_length[usize::from(full == MAX_MATCH)], wanted_length == full)
        {
            true => full,
            false => {
                let descend = |node: usize, place: u32| {
                    let bit = self
                        .coder
                        .code(&mut self.length_tree[node], (wanted_length - MIN_MATCH) >> place & 1 == 1);
                    node << 1 | usize::from(bit)
                };
                MIN_MATCH + (0..8).rev().fold(1, descend) - 256
            }
        };
        ensure!((MIN_MATCH..=full).contains(&length), "a match is not in the content");
        Ok(Some(Match::new(at, length, distance)))
    }
}
