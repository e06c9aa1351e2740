//! One reply's worth of a blob, from the upstream or from a tier.

use bytes::Bytes;
use futures_util::StreamExt;

use crate::tiers::{Supply, TierSource};
use crate::upstream::{BlobBody, Cause, Failure};

pub struct BlobConnection {
    pub body: BlobStream,
    /// The offset of the first byte of `pending`.
    pub offset: u64,
    pub pending: Bytes,
}

pub enum BlobStream {
    Upstream(Box<BlobBody>),
    Tier(Supply, TierSource),
}

impl BlobConnection {
    pub fn new(body: BlobStream, offset: u64) -> Self {
        Self { body, offset, pending: Bytes::new() }
    }

    pub fn is_from_tier(&self) -> bool {
        matches!(self.body, BlobStream::Tier(..))
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        match &mut self.body {
            BlobStream::Upstream(body) => body.chunk().await,
            BlobStream::Tier(supply, _) => {
                supply.chunks.next().await.transpose().map_err(|error| self.broken(&error.to_string()))
            }
        }
    }

    pub fn broken(&self, result: &str) -> Failure {
        match &self.body {
            BlobStream::Upstream(body) => body.failure(Cause::Broken, result),
            BlobStream::Tier(_, place) => Failure::new(Cause::Broken, &place.label, result),
        }
    }
}
