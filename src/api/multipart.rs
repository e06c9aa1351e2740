//! `multipart/byteranges`: several ranges of one blob in one reply, as Podman's partial pulls ask for them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use crate::oci::Digest;
use crate::proxy::{Blob, BlobSource};

type Chunks = BoxStream<'static, io::Result<Bytes>>;

pub struct Multipart {
    boundary: String,
    /// Each range with what goes before it.
    parts: Vec<(Bytes, Range<u64>)>,
}

impl Multipart {
    /// `ranges` do not overlap. Unless the blob is stored, they ascend.
    pub fn new(digest: &Digest, size: u64, ranges: Vec<Range<u64>>) -> Self {
        // No blob contains its own digest.
        let boundary = format!("{:.64}", digest.hex());
        let part = |range: Range<u64>| {
            let (first, last) = (range.start, range.end - 1);
            let head = format!(
                "\r\n--{boundary}\r\nContent-Type: application/octet-stream\r\n\
                 Content-Range: bytes {first}-{last}/{size}\r\n\r\n"
            );
            (Bytes::from(head), range)
        };
        let mut parts: Vec<_> = ranges.into_iter().map(part).collect();
        parts.iter_mut().take(1).for_each(|(head, _)| head.advance(2));
        Self { boundary, parts }
    }

    pub fn content_type(&self) -> String {
        format!("multipart/byteranges; boundary={}", self.boundary)
    }

    fn ending(&self) -> Bytes {
        format!("\r\n--{}--\r\n", self.boundary).into()
    }

    pub fn length(&self) -> u64 {
        let parts = self.parts.iter().map(|(head, range)| head.len() as u64 + range.end - range.start);
        parts.sum::<u64>() + self.ending().len() as u64
    }

    pub fn body(self, blob: Blob) -> Chunks {
        let once = |bytes| stream::iter([Ok(bytes)]);
        let ending = once(self.ending());
        let BlobSource::Stored(stored) = blob.source else {
            return cut(blob, self.parts.into()).chain(ending).boxed();
        };
        let part = move |(head, range)| once(head).chain(Blob::from(stored.clone()).read(range));
        stream::iter(self.parts).flat_map(part).chain(ending).boxed()
    }
}

/// Reads a download from the first range to the last as one, so that only the very last byte waits for the digest.
fn cut(blob: Blob, mut parts: VecDeque<(Bytes, Range<u64>)>) -> Chunks {
    let mut offset = parts.front().map_or(0, |(_, range)| range.start);
    let span = offset..parts.back().map_or(0, |(_, range)| range.end);
    let pieces = move |chunk: Bytes| {
        let (start, end) = (offset, offset + chunk.len() as u64);
        let mut pieces = Vec::new();
        while let Some((head, range)) = parts.front_mut().filter(|(_, range)| range.start < end) {
            let [from, to] = [range.start, range.end].map(|it| (it.clamp(start, end) - start) as usize);
            pieces.extend([std::mem::take(head), chunk.slice(from..to)]);
            if range.end > end {
                break;
            }
            parts.pop_front();
        }
        offset = end;
        stream::iter(pieces.into_iter().filter(|piece| !piece.is_empty()).map(Ok))
    };
    blob.read(span).map_ok(pieces).try_flatten().boxed()
}
