//! The id that a request has in the log and in its reply.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::{HeaderMap, HeaderName, HeaderValue};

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

    pub fn add_to(&self, headers: &mut HeaderMap) {
        let id = HeaderValue::from_str(self.as_str()).expect("it is hexadecimal");
        // `insert` grows a full map even to replace a value, and a manifest's is full.
        match headers.get_mut(HEADER) {
            Some(placeholder) => *placeholder = id,
            None => _ = headers.insert(HEADER, id),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_replaces_its_placeholder_without_growing_the_headers() {
        let mut headers = HeaderMap::with_capacity(6);
        RequestId::next().add_to(&mut headers);
        for name in ["a", "b", "c", "d", "e"] {
            headers.insert(name, 0.into());
        }
        assert_eq!(headers.capacity(), headers.len());
        let id = RequestId::next();
        id.add_to(&mut headers);
        assert_eq!(
            (headers[HEADER].to_str().unwrap(), headers.len(), headers.capacity()),
            (id.as_str(), 6, 6)
        );
    }
}
