//! Reads a gzip stream into segments, and loses no bit of it.

use std::io::BufRead;
use std::mem::take;

use anyhow::{Result, ensure};

use super::bits::{BitReader, BitWriter};
use super::huffman::{BlockCodes, Decoder, END_OF_BLOCK, read_match};
use super::segment::{
    FULL_STEPS, FULL_VERBATIM_BYTES, HISTORY, MAX_CONTENT, MAX_MATCH, Match, SEGMENT_BYTES, Segment, Step,
    Text,
};

/// For a member's name and comment, and for what follows the last member.
const MAX_VERBATIM_BYTES: usize = 128 << 10;
const MAGIC: u32 = 0x08_8b1f;

enum State {
    Member,
    BlockHeader,
    InBlock { header: BitWriter, decoders: [Decoder; 2] },
    Trailer,
    Done,
}

pub struct Segments<R> {
    input: BitReader<R>,
    state: State,
    is_last_block: bool,
    segment: Segment,
    /// Where the present member's content begins in the segment's text, or 0 if that is earlier.
    floor: usize,
    verbatim_bytes: usize,
}

impl<R: BufRead> Iterator for Segments<R> {
    type Item = Result<Segment>;

    fn next(&mut self) -> Option<Result<Segment>> {
        (!matches!(self.state, State::Done))
            .then(|| self.read_segment().inspect_err(|_| self.state = State::Done))
    }
}

impl<R: BufRead> Segments<R> {
    pub fn new(input: R) -> Self {
        let (input, segment) = (BitReader::new(input), Segment::default());
        Self { input, state: State::Member, is_last_block: false, segment, floor: 0, verbatim_bytes: 0 }
    }

    fn read_segment(&mut self) -> Result<Segment> {
        if let State::InBlock { header, .. } = &self.state {
            self.segment.steps.push(Step::SameBlock(header.clone()));
        }
        while self.segment.content().len() < SEGMENT_BYTES
            && self.segment.steps.len() < FULL_STEPS
            && self.verbatim_bytes < FULL_VERBATIM_BYTES
        {
            self.state = match std::mem::replace(&mut self.state, State::Done) {
                State::Member => self.member_header()?,
                State::BlockHeader => self.block_header()?,
                State::InBlock { header, decoders } => match self.coded_content(&decoders)? {
                    true => self.after_block(),
                    false => State::InBlock { header, decoders },
                },
                State::Trailer => self.trailer()?,
                State::Done => break,
            };
        }
        let Text { bytes, start, member_offset, members } = &self.segment.text;
        let member_offset = match members.last() {
            Some(member) => (bytes.len() - member) as u64,
            None => member_offset + (bytes.len() - start) as u64,
        };
        let start = member_offset.min(HISTORY as u64) as usize;
        let text =
            Text { bytes: bytes[bytes.len() - start..].into(), start, member_offset, members: Vec::new() };
        let next = Segment { text, first_bit: (self.input.position() % 8) as u32, ..Segment::default() };
        (self.floor, self.verbatim_bytes, self.segment.packed_end) = (0, 0, self.input.position() / 8);
        Ok(std::mem::replace(&mut self.segment, next))
    }

    fn keep(&mut self, step: fn(BitWriter) -> Step) {
        self.verbatim_bytes += self.input.taken.count() / 8;
        self.segment.steps.push(step(take(&mut self.input.taken)));
    }

    fn take_bytes(&mut self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| self.take_byte().map(drop))
    }

    fn take_byte(&mut self) -> Result<u32> {
        ensure!(self.input.taken.count() / 8 < MAX_VERBATIM_BYTES, "it has too much outside its content");
        self.input.take(8)
    }

    fn member_header(&mut self) -> Result<State> {
        if self.input.peek()? & 0xff_ffff != MAGIC {
            while !self.input.is_at_end()? {
                self.take_byte()?;
            }
            self.keep(Step::Verbatim);
            return Ok(State::Done);
        }
        self.take_bytes(3)?;
        let flags = self.take_byte()?;
        let [has_checksum, has_extra, has_name, has_comment] = [2, 4, 8, 16].map(|flag| flags & flag != 0);
        self.take_bytes(6)?;
        if has_extra {
            let length = self.input.take(16)?;
            self.take_bytes(length)?;
        }
        for _ in 0..u8::from(has_name) + u8::from(has_comment) {
            while self.take_byte()? != 0 {}
        }
        self.take_bytes(if has_checksum { 2 } else { 0 })?;
        self.keep(Step::Verbatim);
        self.floor = self.segment.text.bytes.len();
        self.segment.text.members.push(self.floor);
        self.segment.steps.push(Step::Member);
        Ok(State::BlockHeader)
    }

    fn block_header(&mut self) -> Result<State> {
        self.is_last_block = self.input.take(1)? == 1;
        let block_type = self.input.take(2)?;
        if block_type != 0 {
            let codes = BlockCodes::take(block_type, &mut self.input)?;
            let header = self.input.taken.clone();
            self.keep(Step::BlockHeader);
            return Ok(State::InBlock {
                header,
                decoders: [&codes.literals, &codes.distances].map(Decoder::new),
            });
        }
        self.input.take_to_byte_end()?;
        let length = self.input.take(16)?;
        ensure!(self.input.take(16)? == !length & 0xffff, "a stored block has two lengths");
        self.keep(Step::Verbatim);
        for _ in 0..length {
            self.segment.text.bytes.push(self.input.read(8)? as u8);
        }
        self.segment.steps.push(Step::Stored(length as usize));
        Ok(self.after_block())
    }

    fn after_block(&self) -> State {
        if self.is_last_block { State::Trailer } else { State::BlockHeader }
    }

    /// False if the segment is full before the block has ended.
    fn coded_content(&mut self, [literals, distances]: &[Decoder; 2]) -> Result<bool> {
        let Segment { text: Text { bytes, start, .. }, matches, steps, .. } = &mut self.segment;
        let (first, mut has_ended) = (bytes.len(), false);
        while !has_ended && bytes.len() + MAX_MATCH <= *start + MAX_CONTENT {
            match literals.read(&mut self.input)? {
                byte @ ..END_OF_BLOCK => bytes.push(byte as u8),
                END_OF_BLOCK => has_ended = true,
                symbol => {
                    let (at, (length, distance)) =
                        (bytes.len(), read_match(symbol, distances, &mut self.input)?);
                    ensure!(distance <= at - self.floor, "a match reaches before the start");
                    matches.push(Match::new(at, length, distance));
                    // A match may overlap itself, and then repeats.
                    while bytes.len() < at + length {
                        let count = (at + length - bytes.len()).min(bytes.len() - (at - distance));
                        bytes.extend_from_within(at - distance..at - distance + count);
                    }
                }
            }
        }
        steps.push(Step::Coded(bytes.len() - first));
        steps.extend(has_ended.then_some(Step::EndOfBlock));
        Ok(has_ended)
    }

    fn trailer(&mut self) -> Result<State> {
        self.input.take_to_byte_end()?;
        self.take_bytes(8)?;
        self.keep(Step::Verbatim);
        Ok(if self.input.is_at_end()? { State::Done } else { State::Member })
    }
}
