//! A blob that has been found, and how its bytes are read.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::download::DownloadReader;
use crate::net::zero_copy::Mappings;
use crate::storage::disk::{StoredBlob, read_chunk};

/// What a client wants of a blob.
#[derive(Clone, Copy, Debug)]
pub struct Intent {
    /// Only whether it exists, and its size.
    pub is_head: bool,
    /// Not from its start to its end, so the client is probably not pulling the whole image.
    pub is_partial: bool,
    pub needs_size: bool,
}

impl Intent {
    pub const WHOLE: Self = Self { is_head: false, is_partial: false, needs_size: false };
}

pub struct Blob {
    pub size: Option<u64>,
    pub source: BlobSource,
}

pub enum BlobSource {
    Stored(StoredBlob),
    Downloading(Box<DownloadReader>),
    /// The answer to a HEAD.
    Elsewhere,
}

impl From<StoredBlob> for Blob {
    fn from(stored: StoredBlob) -> Self {
        Self { size: Some(stored.size), source: BlobSource::Stored(stored) }
    }
}

impl From<DownloadReader> for Blob {
    fn from(reader: DownloadReader) -> Self {
        Self { size: reader.size, source: BlobSource::Downloading(Box::new(reader)) }
    }
}

impl Blob {
    /// The offsets of all its bytes.
    pub fn whole(&self) -> Range<u64> {
        0..self.size.unwrap_or(u64::MAX)
    }

    /// As [`Self::read`], for a connection that can send files without copying them.
    pub fn send(self, range: Range<u64>, mappings: &Mappings) -> BoxStream<'static, io::Result<Bytes>> {
        if let BlobSource::Stored(stored) = &self.source
            && let Some(windows) = mappings.send(stored.file.clone(), range.clone(), stored.clone())
        {
            return windows.boxed();
        }
        match self.source {
            BlobSource::Downloading(reader) => reader.read(range, Some(mappings.clone())).boxed(),
            _ => self.read(range),
        }
    }

    pub fn read(self, range: Range<u64>) -> BoxStream<'static, io::Result<Bytes>> {
        match self.source {
            BlobSource::Downloading(reader) => reader.read(range, None).boxed(),
            BlobSource::Elsewhere => stream::empty().boxed(),
            BlobSource::Stored(blob) => stream::try_unfold((blob, range), |(blob, range)| async move {
                if range.is_empty() {
                    return Ok(None);
                }
                let chunk = read_chunk(&blob.file, range.start, range.end).await?;
                let rest = range.start + chunk.len() as u64..range.end;
                Ok(Some((chunk, (blob, rest))))
            })
            .boxed(),
        }
    }
}
