//! A few megabytes of a gzip stream, which can be packed again without the others.

use super::bits::BitWriter;

pub const MIN_MATCH: usize = 3;
pub const MAX_MATCH: usize = 258;
/// How far back a match can reach.
pub const WINDOW: usize = 32 << 10;
/// How much earlier content a predictor sees, to come to the state that the encoder was in.
pub const HISTORY: usize = 192 << 10;
/// A segment ends with the first block that takes it past one of these three.
pub const SEGMENT_BYTES: usize = 2 << 20;
pub const FULL_STEPS: usize = 4096;
pub const FULL_VERBATIM_BYTES: usize = 512 << 10;
/// Or here, within a block.
pub const MAX_CONTENT: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    /// In [`Text::bytes`].
    pub at: u32,
    pub length: u16,
    pub distance: u16,
}

impl Match {
    pub fn new(at: usize, length: usize, distance: usize) -> Self {
        Self { at: at as u32, length: length as u16, distance: distance as u16 }
    }

    pub fn end(self) -> usize {
        self.at as usize + usize::from(self.length)
    }
}

/// What a predictor has to go by.
#[derive(Default)]
pub struct Text {
    /// Earlier content of the same gzip member, and then the segment's own.
    pub bytes: Vec<u8>,
    /// Where the segment's own begins.
    pub start: usize,
    /// How much content the member has before `start`.
    pub member_offset: u64,
    /// Where later members begin.
    pub members: Vec<usize>,
}

pub enum Step {
    /// Bits that are written as they are: gzip's header and trailer, and the head of a stored block.
    Verbatim(BitWriter),
    /// The head of a compressed block. It gives the codes for what follows.
    BlockHeader(BitWriter),
    /// The same for a block that began in an earlier segment, so it is not written.
    SameBlock(BitWriter),
    /// So many bytes of content, as they are.
    Stored(usize),
    /// So many bytes of content, as literals and matches.
    Coded(usize),
    EndOfBlock,
    /// A gzip member begins, and with it a fresh encoder.
    Member,
}

#[derive(Default)]
pub struct Segment {
    pub text: Text,
    pub matches: Vec<Match>,
    pub steps: Vec<Step>,
    /// How many bits of its first byte belong to the segment before.
    pub first_bit: u32,
    /// How much of the stream has been read with it.
    pub packed_end: u64,
}

impl Segment {
    pub fn content(&self) -> &[u8] {
        &self.text.bytes[self.text.start..]
    }

    /// The text and matches of at most its first `length` bytes.
    pub fn start(&self, length: usize) -> Self {
        let Text { bytes, start, member_offset, members } = &self.text;
        let end = bytes.len().min(start + length);
        let members = members.iter().copied().filter(|&at| at < end).collect();
        let text = Text { bytes: bytes[..end].into(), start: *start, member_offset: *member_offset, members };
        Self {
            text,
            matches: self.matches.iter().copied().take_while(|it| it.end() <= end).collect(),
            ..Self::default()
        }
    }
}
