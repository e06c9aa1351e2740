//! The searches of the fast encoders, which remember one or two places for each hash and skip ahead where they
//! find nothing.

use crate::delta::gzip::segment::{MAX_MATCH, MIN_MATCH, Match, WINDOW};
use crate::delta::words::{common_length, word_at};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Finder {
    /// Level 1 of Go's older encoder.
    Snappy,
    // These are klauspost/compress's levels.
    Level1,
    Level5,
    Level6,
}

const SLOTS: usize = 1 << 15;
/// Added to each place in a table, so that an empty slot is out of reach.
const BIAS: usize = 2 * WINDOW;

pub struct Tables {
    finder: Finder,
    /// By a hash of four or five bytes.
    short: Box<[u32; SLOTS]>,
    /// The last two places, by a hash of seven bytes.
    long: Vec<[u32; 2]>,
}

/// One chunk of input, which ends with `bytes`.
struct Chunk<'a> {
    bytes: &'a [u8],
    /// No match reaches before this.
    floor: usize,
    /// Where the last match ended.
    done: usize,
    matches: &'a mut Vec<Match>,
}

/// A match before it is cut to deflate's lengths.
#[derive(Clone, Copy)]
struct Found {
    at: usize,
    source: usize,
    length: usize,
}

impl Chunk<'_> {
    /// The match at `at` with a table's `entry`, if that is at most `reach` back and has the same four bytes.
    #[inline]
    fn probe(&self, at: usize, entry: u32, reach: usize, longest: usize) -> Option<Found> {
        let source = (entry as usize)
            .checked_sub(BIAS)
            .filter(|&it| it >= self.floor && it < at && at - it <= reach)?;
        let is_same = word_at(self.bytes, at) as u32 == word_at(self.bytes, source) as u32;
        is_same.then(|| self.measure(at, source, longest)).filter(|found| found.length >= 4)
    }

    #[inline]
    fn measure(&self, at: usize, source: usize, longest: usize) -> Found {
        let ahead = &self.bytes[at..];
        Found { at, source, length: common_length(&ahead[..ahead.len().min(longest)], &self.bytes[source..]) }
    }

    /// Extends it backwards over the literals before it, and adds it. Returns it as extended.
    #[inline]
    fn add_extended(&mut self, Found { at, source, length }: Found) -> Found {
        let (before, earlier) =
            (self.bytes[self.done..at].iter().rev(), self.bytes[self.floor..source].iter().rev());
        let back = before.zip(earlier).take_while(|(one, other)| one == other).count();
        self.add(Found { at: at - back, source: source - back, length: length + back })
    }

    #[inline]
    fn add(&mut self, found: Found) -> Found {
        let (mut at, end) = (found.at, found.at + found.length);
        while at < end {
            // The last part must not be too short.
            let length = match end - at {
                left @ ..=MAX_MATCH => left,
                left if left <= MAX_MATCH + MIN_MATCH => MAX_MATCH - MIN_MATCH,
                _ => MAX_MATCH,
            };
            self.matches.push(Match::new(at, length, found.at - found.source));
            at += length;
        }
        self.done = end;
        found
    }
}

/// The later one only if it is longer.
fn longer(first: Found, second: Option<Found>) -> Found {
    second.filter(|second| second.length > first.length).unwrap_or(first)
}

impl Tables {
    pub fn new(finder: Finder) -> Self {
        Self { finder, short: Box::new([0; SLOTS]), long: vec![[0; 2]; SLOTS] }
    }

    /// Adds the matches of the chunk from `start` to the end of `bytes`.
    pub fn search(&mut self, bytes: &[u8], floor: usize, start: usize, matches: &mut Vec<Match>) {
        let mut chunk = Chunk { bytes, floor, done: start, matches };
        match self.finder {
            _ if bytes.len() < start + 16 => {}
            Finder::Snappy => self.search_as_snappy(&mut chunk),
            Finder::Level1 => self.search_one_table(&mut chunk),
            Finder::Level5 | Finder::Level6 => self.search_two_tables(&mut chunk),
        }
    }

    /// Returns what was in the slot.
    #[inline]
    fn put_short(&mut self, bytes: &[u8], at: usize) -> u32 {
        let word = word_at(bytes, at);
        let slot = match self.finder {
            Finder::Snappy => u64::from((word as u32).wrapping_mul(0x1e35_a7bd) >> 18),
            Finder::Level1 => (word << 24).wrapping_mul(889_523_592_379) >> 49,
            Finder::Level5 | Finder::Level6 => u64::from((word as u32).wrapping_mul(2_654_435_761) >> 17),
        };
        std::mem::replace(&mut self.short[slot as usize % SLOTS], (at + BIAS) as u32)
    }

    #[inline]
    fn long_slot(&mut self, bytes: &[u8], at: usize) -> &mut [u32; 2] {
        &mut self.long[((word_at(bytes, at) << 8).wrapping_mul(58_295_818_150_454_627) >> 49) as usize]
    }

    #[inline]
    fn put_long(&mut self, bytes: &[u8], at: usize) -> [u32; 2] {
        let slot = self.long_slot(bytes, at);
        std::mem::replace(slot, [(at + BIAS) as u32, slot[0]])
    }

    fn search_as_snappy(&mut self, chunk: &mut Chunk<'_>) {
        let (bytes, mut at, mut misses) = (chunk.bytes, chunk.done, 32);
        let limit = bytes.len() - 15;
        while at + (misses >> 5) <= limit {
            let mut found = chunk.probe(at, self.put_short(bytes, at), WINDOW, MAX_MATCH);
            (at, misses) = (at + (misses >> 5), misses + (misses >> 5));
            while let Some(next) = found {
                chunk.add(next);
                if chunk.done >= limit {
                    return;
                }
                self.put_short(bytes, chunk.done - 1);
                found = chunk.probe(chunk.done, self.put_short(bytes, chunk.done), WINDOW, MAX_MATCH);
                (at, misses) = (chunk.done + 1, 32);
            }
        }
    }

    fn search_one_table(&mut self, chunk: &mut Chunk<'_>) {
        let (bytes, mut at) = (chunk.bytes, chunk.done);
        let limit = bytes.len() - 11;
        loop {
            let mut next = at + 2 + ((at - chunk.done) >> 5);
            if next > limit {
                return;
            }
            let mut found = chunk.probe(at, self.put_short(bytes, at), WINDOW - 1, usize::MAX);
            let second = self.put_short(bytes, next);
            if found.is_none() {
                found = chunk.probe(next, second, WINDOW - 1, usize::MAX);
                next += 1;
                if found.is_some() {
                    // The encoder files this place under the hash of the one before it.
                    self.misfile(bytes, next - 1, next);
                }
            }
            at = next;
            while let Some(this) = found {
                chunk.add_extended(this);
                at = chunk.done.max(next + 1);
                if at >= limit {
                    return;
                }
                self.put_short(bytes, at - 2);
                found = chunk.probe(at, self.put_short(bytes, at), WINDOW, usize::MAX);
                at += 1;
            }
        }
    }

    fn misfile(&mut self, bytes: &[u8], hashed: usize, at: usize) {
        let slot = (word_at(bytes, hashed) << 24).wrapping_mul(889_523_592_379) >> 49;
        self.short[slot as usize] = (at + BIAS) as u32;
    }

    fn search_two_tables(&mut self, chunk: &mut Chunk<'_>) {
        let (bytes, is_level_6, mut at, mut last_distance) =
            (chunk.bytes, self.finder == Finder::Level6, chunk.done, 1);
        let limit = bytes.len() - 11;
        loop {
            let next = at + 1 + ((at - chunk.done) >> if is_level_6 { 7 } else { 6 });
            if next > limit {
                return;
            }
            let Some(found) = self.find_in_two_tables(chunk, at, next, last_distance) else {
                at = next;
                continue;
            };
            let found = if found.length == MAX_MATCH {
                chunk.measure(found.at, found.source, usize::MAX)
            } else {
                found
            };
            let found = self.improve_from_end(chunk, found, limit);
            let found = chunk.add_extended(found);
            (at, last_distance) = (chunk.done.max(next + 1), found.at - found.source);
            match (is_level_6, at >= limit) {
                (false, true) => return,
                (false, false) => self.index_every_third(bytes, at - found.length + 1, at - 1),
                (true, true) => {
                    return (next + 1..bytes.len() - 8).step_by(2).for_each(|it| self.put_both(bytes, it));
                }
                (true, false) => {
                    for inside in (next + 1..at - 1).step_by(2) {
                        self.put_both(bytes, inside);
                        self.put_long(bytes, inside + 1);
                    }
                }
            }
        }
    }

    #[inline]
    fn put_both(&mut self, bytes: &[u8], at: usize) {
        self.put_short(bytes, at);
        self.put_long(bytes, at);
    }

    /// A long hash's match is taken as it is. A short one's gives way to a longer match at `next`.
    #[inline]
    fn find_in_two_tables(
        &mut self,
        chunk: &Chunk<'_>,
        at: usize,
        next: usize,
        last_distance: usize,
    ) -> Option<Found> {
        let (bytes, probe) = (chunk.bytes, |at, entry| chunk.probe(at, entry, WINDOW - 1, MAX_MATCH));
        let (short, long) =
            (self.put_short(bytes, at), self.put_long(bytes, at).map(|entry| probe(at, entry)));
        if let Some(found) = long[0].map(|first| longer(first, long[1])).or(long[1]) {
            self.put_both(bytes, next);
            return Some(found);
        }
        let found = probe(at, short)?;
        self.put_short(bytes, next);
        let [first, second] =
            self.put_long(bytes, next).map(|entry| probe(next, entry).filter(|it| it.length > found.length));
        if self.finder == Finder::Level5 {
            return first.or(second).or(Some(found));
        }
        let repeated =
            probe(at + 1, (at + 1 + BIAS - last_distance) as u32).filter(|it| it.length > found.length);
        repeated.or(Some(longer(longer(found, first), second)))
    }

    /// Looks up the bytes at the match's end, for a longer one that may differ in its first two bytes.
    #[inline]
    fn improve_from_end(&mut self, chunk: &Chunk<'_>, found: Found, limit: usize) -> Found {
        let (end, at) = (found.at + found.length, found.at + 2);
        let tried = match self.finder {
            _ if end >= limit => 0,
            Finder::Level6 => 2,
            _ => usize::from(found.length < 30),
        };
        let mut best = found;
        for entry in self.long_slot(chunk.bytes, end).iter().take(tried) {
            match (*entry as usize + 2).checked_sub(BIAS + best.length).filter(|&it| it + WINDOW > at) {
                Some(source) if (chunk.floor..at).contains(&source) => {
                    best = longer(best, Some(chunk.measure(at, source, usize::MAX)))
                }
                Some(_) => {}
                None => break,
            }
        }
        best
    }

    /// Indexes a few places within a match, and its `last`.
    #[inline]
    fn index_every_third(&mut self, bytes: &[u8], first: usize, last: usize) {
        if first < last {
            self.put_both(bytes, first);
            self.put_long(bytes, first + 1);
            self.put_short(bytes, first + 2);
            for inside in (first + 4..last).step_by(3) {
                self.put_long(bytes, inside);
                self.put_short(bytes, inside + 1);
            }
        }
        self.put_both(bytes, last);
    }
}
