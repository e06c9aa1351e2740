//! A checksum for each piece of a blob, so that a peer can be sent the blob without hashing it first.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, BufMut, Bytes};

use super::read::read_range;

/// A relay passes on whole pieces, so each node of a chain adds one piece's time.
const PIECE_BYTES: Range<u64> = 64 << 10..1 << 20;
const PIECES: u64 = 4096;
const MAGIC: &[u8] = b"pullgate pieces 1\n";

pub fn piece_size(blob_size: u64) -> u64 {
    (blob_size / PIECES).next_power_of_two().clamp(PIECE_BYTES.start, PIECE_BYTES.end)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub crc: u32,
    /// When the bytes arrived here, from the start of the download.
    pub milliseconds: u32,
}

#[derive(Debug, PartialEq)]
pub struct Piece {
    pub mark: Mark,
    pub bytes: Bytes,
}

impl Piece {
    pub fn is_intact(&self) -> bool {
        crc32fast::hash(&self.bytes) == self.mark.crc
    }
}

/// The piece that a blob's file holds is not the one that was recorded.
#[derive(Debug, thiserror::Error)]
#[error("its copy was damaged")]
pub struct DamagedPiece;

/// It grows as the blob's bytes arrive, in order.
#[derive(Clone)]
pub struct PieceTable {
    piece_size: u64,
    length: u64,
    /// The last may be of a piece that is not whole yet.
    marks: Vec<Mark>,
    began: Instant,
}

impl PieceTable {
    pub fn new(blob_size: u64) -> Self {
        Self { piece_size: piece_size(blob_size), length: 0, marks: Vec::new(), began: Instant::now() }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    pub fn extend(&mut self, mut bytes: &[u8]) {
        let milliseconds = self.began.elapsed().as_millis() as u32;
        while !bytes.is_empty() {
            let filled = self.length % self.piece_size;
            let (part, rest) = bytes.split_at(bytes.len().min((self.piece_size - filled) as usize));
            let earlier = if filled > 0 { self.marks.pop() } else { None };
            let mut crc = crc32fast::Hasher::new_with_initial(earlier.map_or(0, |mark| mark.crc));
            crc.update(part);
            self.marks.push(Mark { crc: crc.finalize(), milliseconds });
            (self.length, bytes) = (self.length + part.len() as u64, rest);
        }
    }

    /// Where the piece with this offset will end, if the blob does not before.
    pub fn piece_end(&self, offset: u64) -> u64 {
        (offset + 1).next_multiple_of(self.piece_size)
    }

    /// As much as has arrived of the piece with this offset, from there on. It is checked against its mark.
    pub fn read(&self, file: Arc<File>, offset: u64) -> impl Future<Output = io::Result<Piece>> + use<> {
        let range = offset - offset % self.piece_size..self.piece_end(offset).min(self.length);
        let mark =
            self.marks.get((offset / self.piece_size) as usize).copied().filter(|_| offset < self.length);
        async move {
            let mark = mark.ok_or(io::ErrorKind::UnexpectedEof)?;
            let mut piece = Piece { mark, bytes: read_range(file, range.clone()).await? };
            if !piece.is_intact() {
                return Err(io::Error::other(DamagedPiece));
            }
            if offset > range.start {
                piece.bytes.advance((offset - range.start) as usize);
                piece.mark.crc = crc32fast::hash(&piece.bytes);
            }
            Ok(piece)
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.put_u64(self.piece_size);
        for mark in &self.marks {
            bytes.put_u32(mark.crc);
            bytes.put_u32(mark.milliseconds);
        }
        bytes.put_u32(crc32fast::hash(&bytes));
        bytes
    }

    /// `None` unless it is a sound table for a blob of this size.
    pub(super) fn decode(bytes: &[u8], blob_size: u64) -> Option<Self> {
        let (body, crc) = bytes.split_last_chunk()?;
        let mut body =
            body.strip_prefix(MAGIC).filter(|_| crc32fast::hash(body) == u32::from_be_bytes(*crc))?;
        let mut table = Self { length: blob_size, ..Self::new(blob_size) };
        let is_fitting = body.try_get_u64().ok()? == table.piece_size
            && body.len() as u64 == 8 * blob_size.div_ceil(table.piece_size);
        while is_fitting && body.has_remaining() {
            table.marks.push(Mark { crc: body.get_u32(), milliseconds: body.get_u32() });
        }
        is_fitting.then_some(table)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[tokio::test]
    async fn any_offset_is_read_up_to_what_has_arrived_and_a_changed_byte_spoils_only_its_piece() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..200_000).map(|_| rng.u8(..)).collect();
        let (file, mut table) = (Arc::new(tempfile::tempfile().unwrap()), PieceTable::new(200_000));
        file.write_all_at(&bytes, 0).unwrap();
        for chunk in bytes.chunks(23_456) {
            table.extend(chunk);
            let offset = rng.u64(..table.length);
            let piece = table.read(file.clone(), offset).await.unwrap();
            let end = table.piece_end(offset).min(table.length);
            assert!(piece.is_intact() && piece.bytes == bytes[offset as usize..end as usize]);
        }
        let mut saved = table.encode();
        let table = PieceTable::decode(&saved, 200_000).unwrap();
        file.write_all_at(&[!bytes[70_000]], 70_000).unwrap();
        for (offset, is_intact) in [(0, true), (100_000, false), (131_072, true), (200_000, false)] {
            assert_eq!(table.read(file.clone(), offset).await.is_ok(), is_intact);
        }
        assert!(PieceTable::decode(&saved, 300_000).is_none());
        saved[30] ^= 1;
        assert!(PieceTable::decode(&saved, 200_000).is_none());
    }
}
