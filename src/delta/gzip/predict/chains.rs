//! The search of zlib and of Go's older encoder: every earlier place with the same hash, nearest first.

use crate::delta::gzip::segment::{MAX_MATCH, Match, WINDOW};
use crate::delta::words::{common_length, word_at};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Zlib,
    Go,
}

/// In zlib's terms.
#[derive(Clone, Copy)]
pub struct Effort {
    /// Whether a match gives way to a longer one at the next byte.
    pub is_lazy: bool,
    /// zlib looks only a quarter as far for something better than a match of this length.
    pub good: usize,
    /// If lazy, a match of this length is taken at once. If not, the places within a longer one are not indexed.
    pub lazy: usize,
    /// A match of this length ends the search.
    pub nice: usize,
    pub steps: usize,
}

/// A match of the shortest length is not worth a greater distance.
const TOO_FAR: usize = 4096;
/// Steps for each byte of the text. Real content takes a fraction of them, and content that is made to be slow gets no more.
const STEPS_PER_BYTE: usize = 256;
/// Added to each place in `heads`, so that an empty slot is out of reach.
const BIAS: usize = 2 * WINDOW;
/// A second set of chains goes by this many bytes. It finds the same long matches in far fewer steps.
const LONG: usize = 6;
const LONG_BITS: u32 = 16;

/// What is known of a place in the window.
#[derive(Clone, Copy, Default)]
struct Links {
    /// The distance to the place before it with the encoder's hash.
    short: u16,
    /// The same by the hash of [`LONG`] bytes.
    long: u16,
}

#[derive(Clone, Copy)]
struct Search<'a> {
    bytes: &'a [u8],
    at: usize,
    /// The greatest distance.
    reach: usize,
    /// How many places the encoder would try.
    steps: usize,
}

pub struct Chains {
    family: Family,
    effort: Effort,
    /// The last place with each of the encoder's hashes.
    heads: Vec<u32>,
    long_heads: Box<[u32; 1 << LONG_BITS]>,
    links: Box<[Links; WINDOW]>,
    /// Each place's count in its chain. A difference tells how many steps the encoder would have taken.
    counts: Box<[u16; WINDOW]>,
    steps_left: usize,
}

impl Chains {
    pub fn new(family: Family, effort: Effort, text_length: usize) -> Self {
        Self {
            family,
            effort,
            heads: vec![0; if family == Family::Go { 1 << 17 } else { 1 << 15 }],
            long_heads: Box::new([0; _]),
            links: Box::new([Links::default(); _]),
            counts: Box::new([0; _]),
            steps_left: text_length * STEPS_PER_BYTE,
        }
    }

    #[inline(always)]
    fn insert(&mut self, bytes: &[u8], at: usize) -> Links {
        let word = word_at(bytes, at);
        let short = word as u32;
        let slot = match self.family {
            Family::Zlib => (short << 10 ^ short >> 3 & 0x1fe0 ^ short >> 16 & 0xff) & 0x7fff,
            Family::Go => short.swap_bytes().wrapping_mul(0x1e35_a7bd) >> 15,
        };
        let long_slot = (word << (64 - 8 * LONG)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LONG_BITS);
        let place = (at + BIAS) as u32;
        let earlier = std::mem::replace(&mut self.heads[slot as usize], place);
        let earlier_long = std::mem::replace(&mut self.long_heads[long_slot as usize], place);
        let distance = |earlier: u32| (place - earlier).min(u16::MAX.into()) as u16;
        let links = Links { short: distance(earlier), long: distance(earlier_long) };
        self.links[at % WINDOW] = links;
        self.counts[at % WINDOW] = self.counts[earlier as usize % WINDOW].wrapping_add(1);
        links
    }

    /// The length and distance of the nearest longest match at `at`, if it is longer than `best`.
    #[inline]
    fn longest(
        &mut self,
        bytes: &[u8],
        at: usize,
        links: Links,
        reach: usize,
        best: usize,
    ) -> Option<(usize, usize)> {
        let is_good = self.family == Family::Zlib && best >= self.effort.good;
        let steps = self.effort.steps >> if is_good { 2 } else { 0 };
        let search = Search { bytes, at, reach, steps };
        let long = self.walk::<true>(search, links.long, best.max(LONG - 1), self.effort.nice);
        if long.is_some() || best >= LONG - 1 {
            return long;
        }
        self.walk::<false>(search, links.short, best, LONG - 1)
    }

    /// Follows one chain from `distance` on, until a match is `enough`.
    #[inline(always)]
    fn walk<const IS_LONG: bool>(
        &mut self,
        Search { bytes, at, reach, steps: allowed }: Search<'_>,
        distance: u16,
        mut best: usize,
        enough: usize,
    ) -> Option<(usize, usize)> {
        let ahead = &bytes[at..bytes.len().min(at + MAX_MATCH)];
        let most = allowed.min(self.steps_left);
        let (mut distance, mut steps, mut found) = (usize::from(distance), most, None);
        // A longer match must have the same last two bytes.
        let pair = |bytes: &[u8], end: usize| {
            bytes.get(end - 1..end + 1).map(|it| u16::from_le_bytes([it[0], it[1]]))
        };
        let mut wanted = pair(ahead, best)?;
        while distance <= reach && steps > 0 {
            steps -= 1;
            let place = at - distance;
            if pair(bytes, place + best) == Some(wanted) {
                let length = common_length(ahead, &bytes[place..]);
                if length > best {
                    if IS_LONG
                        && usize::from(self.counts[at % WINDOW].wrapping_sub(self.counts[place % WINDOW]))
                            > allowed
                    {
                        break;
                    }
                    (best, found) = (length, Some((length, distance)));
                    let Some(next) = pair(ahead, best).filter(|_| length < enough) else { break };
                    wanted = next;
                }
            }
            let links = self.links[place % WINDOW];
            distance += usize::from(if IS_LONG { links.long } else { links.short });
        }
        self.steps_left -= most - steps;
        found
    }

    /// Adds the matches of a stream that begins at `start` and ends with `bytes`.
    pub fn search(&mut self, bytes: &[u8], start: usize, matches: &mut Vec<Match>) {
        let (shortest, window) = if self.family == Family::Go { (4, WINDOW) } else { (3, WINDOW - 262) };
        let Effort { is_lazy, lazy, .. } = self.effort;
        let takes_far = self.family == Family::Zlib && !is_lazy;
        let (mut at, mut held): (usize, Option<(usize, usize)>) = (start, None);
        while at < bytes.len() {
            let (links, reach) = (self.insert(bytes, at), window.min(at - start));
            let best = held.map_or(shortest - 1, |(length, _)| length);
            let is_worthy =
                |&(length, distance): &(usize, usize)| length > shortest || distance <= TOO_FAR || takes_far;
            let found = match usize::from(links.short) <= reach && (held.is_none() || best < lazy) {
                true => self.longest(bytes, at, links, reach, best).filter(is_worthy),
                false => None,
            };
            let taken = match (is_lazy, found) {
                (false, _) => found.map(|(length, distance)| Match::new(at, length, distance)),
                (true, None) => held.map(|(length, distance)| Match::new(at - 1, length, distance)),
                (true, Some(_)) => None,
            };
            (held, at) = (found.filter(|_| is_lazy), at + 1);
            if let Some(taken) = taken {
                if is_lazy || usize::from(taken.length) <= lazy {
                    for inside in at..taken.end() {
                        self.insert(bytes, inside);
                    }
                }
                matches.push(taken);
                at = taken.end();
            }
        }
    }
}
