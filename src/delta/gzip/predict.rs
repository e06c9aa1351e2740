//! Predicts the matches that an encoder chose, by searching as it does.
//!
//! A recipe names its predictor by its place in [`PREDICTORS`]. Neither the list nor any result may ever change.

mod chains;
mod tables;

use std::ops::Range;

use self::chains::{Chains, Effort, Family};
use self::tables::{Finder, Tables};
use super::segment::{Match, Text};

#[derive(Clone, Copy)]
pub enum Predictor {
    Chains(Family, Effort),
    Tables(Finder),
    /// As pgzip, which starts afresh for each mebibyte.
    TablesInParallel(Finder),
}

const fn chains(family: Family, is_lazy: bool, [good, lazy, nice, steps]: [usize; 4]) -> Predictor {
    Predictor::Chains(family, Effort { is_lazy, good, lazy, nice, steps })
}

pub const PREDICTORS: [Predictor; 23] = [
    // Go up to 1.26: levels 1 to 9. Docker uses 6, and crane 1.
    Predictor::Tables(Finder::Snappy),
    chains(Family::Go, false, [0, 5, 16, 8]),
    chains(Family::Go, false, [0, 6, 32, 32]),
    chains(Family::Go, true, [0, 4, 16, 16]),
    chains(Family::Go, true, [0, 16, 32, 32]),
    chains(Family::Go, true, [0, 16, 128, 128]),
    chains(Family::Go, true, [0, 32, 128, 256]),
    chains(Family::Go, true, [0, 128, 258, 1024]),
    chains(Family::Go, true, [0, 258, 258, 4096]),
    // zlib, GNU gzip and pigz: levels 1 to 9.
    chains(Family::Zlib, false, [4, 4, 8, 4]),
    chains(Family::Zlib, false, [4, 5, 16, 8]),
    chains(Family::Zlib, false, [4, 6, 32, 32]),
    chains(Family::Zlib, true, [4, 4, 16, 16]),
    chains(Family::Zlib, true, [8, 16, 32, 32]),
    chains(Family::Zlib, true, [8, 16, 128, 128]),
    chains(Family::Zlib, true, [8, 32, 128, 256]),
    chains(Family::Zlib, true, [32, 128, 258, 1024]),
    chains(Family::Zlib, true, [32, 258, 258, 4096]),
    // klauspost/compress, on which Go's encoder is based from 1.27 on. Podman and skopeo use level 5, through pgzip.
    Predictor::Tables(Finder::Level1),
    Predictor::Tables(Finder::Level5),
    Predictor::Tables(Finder::Level6),
    Predictor::TablesInParallel(Finder::Level5),
    Predictor::TablesInParallel(Finder::Level1),
];

/// Encoders with tables take their input in chunks of this size, and no match crosses the end of one.
const CHUNK_BYTES: u64 = 65_535;
const PARALLEL_BYTES: u64 = 1 << 20;
/// How much of the mebibyte before pgzip gives its encoder.
const DICTIONARY_BYTES: usize = 16 << 10;
/// A shorter chunk is not searched.
const MIN_CHUNK_BYTES: usize = 128;
/// Chains hold nothing older, so they need no more of the history.
const CHAIN_HISTORY: usize = 48 << 10;

/// In order and apart, and each true of the text.
pub fn matches(predictor: usize, text: &Text) -> Vec<Match> {
    let (bytes, mut matches) = (&text.bytes[..], Vec::with_capacity(text.bytes.len() / 8));
    let starts = [0].into_iter().chain(text.members.iter().copied());
    let ends = text.members.iter().copied().chain([bytes.len()]);
    // Each with the offset in its member at which it begins.
    let offsets = [text.member_offset - text.start as u64].into_iter().chain(std::iter::repeat(0));
    let members = starts.zip(ends).map(|(start, end)| start..end).zip(offsets);
    match PREDICTORS[predictor] {
        Predictor::Chains(family, effort) => {
            let mut chains = Chains::new(family, effort, bytes.len());
            for (member, _) in members {
                let start = member.start.max(text.start.saturating_sub(CHAIN_HISTORY));
                chains.search(&bytes[..member.end], start, &mut matches);
            }
        }
        Predictor::Tables(finder) => {
            let mut tables = Tables::new(finder);
            members.for_each(|(member, offset)| {
                search_chunks(&mut tables, bytes, member.start, member, offset, &mut matches)
            });
        }
        Predictor::TablesInParallel(finder) => {
            let mut tables = Tables::new(finder);
            for (member, offset) in members {
                for (part, offset) in cut(member.clone(), offset, PARALLEL_BYTES) {
                    let floor = member.start.max(part.start.saturating_sub(DICTIONARY_BYTES));
                    if part.start > member.start {
                        tables = Tables::new(finder);
                    }
                    tables.search(&bytes[..part.start], floor, floor, &mut Vec::new());
                    search_chunks(&mut tables, bytes, floor, part, offset, &mut matches);
                }
            }
        }
    }
    matches
}

fn search_chunks(
    tables: &mut Tables,
    bytes: &[u8],
    floor: usize,
    part: Range<usize>,
    offset: u64,
    matches: &mut Vec<Match>,
) {
    for (chunk, _) in cut(part, offset, CHUNK_BYTES).filter(|(chunk, _)| chunk.len() >= MIN_CHUNK_BYTES) {
        tables.search(&bytes[..chunk.end], floor, chunk.start, matches);
    }
}

/// Cuts `range`, which begins at `offset`, at the multiples of `period`. Each part comes with its offset in its period.
fn cut(mut range: Range<usize>, offset: u64, period: u64) -> impl Iterator<Item = (Range<usize>, u64)> {
    let mut offset = offset % period;
    std::iter::from_fn(move || {
        let part = range.start..range.end.min(range.start + (period - offset) as usize);
        range.start = part.end;
        (!part.is_empty()).then(|| (part, std::mem::take(&mut offset)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{Algorithm, Digest};

    /// If this fails, released deltas no longer open. Add a predictor instead of changing one.
    #[test]
    fn every_predictor_gives_what_it_gave_when_format_2_was_released() {
        let files = testkit::source_files(20, 0).into_iter().flat_map(|(_, bytes)| bytes);
        let mut bytes: Vec<u8> = files.take(150_000).collect();
        bytes.splice(70_000..70_000, [vec![0; 700], testkit::seeded_bytes("noise", 3000)].concat());
        // Long chains and long matches, which tell the highest levels apart.
        let rare =
            testkit::seeded_bytes("rare", 20_000).into_iter().map(|it| if it < 4 { b'a' + it } else { b'.' });
        bytes.splice(90_000..90_000, rare);
        // A mebibyte and a member end within it.
        let text = Text { bytes, start: 60_000, member_offset: (1 << 20) - 40_000, members: vec![130_000] };
        let fingerprint = |predictor| {
            let matches = matches(predictor, &text);
            let printed: String =
                matches.iter().map(|it| format!("{} {} {},", it.at, it.length, it.distance)).collect();
            Digest::of(Algorithm::Sha256, printed.as_bytes()).hex()[..8].to_owned()
        };
        let expected = "f3df8606 78939bac ecfc9a2a 1f1bc94c fdc08653 5ca1e68f b567509c 02dc1816 563778d2 b2375a49 \
                        dc00092f b73accf2 5543eae3 842c5ef5 dd6d7e00 8bc25e68 89ef7c48 1b63bee2 306dde48 fa7b2f1c \
                        e49b5c26 02da1444 f78829b6";
        assert_eq!((0..PREDICTORS.len()).map(fingerprint).collect::<Vec<_>>().join(" "), expected);
    }
}
