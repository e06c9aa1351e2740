//! The id that a request has in the log and in its reply.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::{HeaderName, HeaderValue};

pub const HEADER: HeaderName = HeaderName::from_static("x-request-id");

/// It starts at random, so that the ids of a cluster's nodes do not collide.
static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    AtomicU64::new(high ^ low)
});

pub struct RequestId(hex::Buffer<8>);

impl RequestId {
    pub fn next() -> Self {
        Self(hex::Buffer::new().const_format(&NEXT.fetch_add(1, Relaxed).to_be_bytes()))
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub fn header_value(&self) -> HeaderValue {
        HeaderValue::from_str(self.as_str()).expect("it is hexadecimal")
    }
}
