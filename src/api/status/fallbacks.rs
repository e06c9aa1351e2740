//! The pulls that went round pullgate since it started, by cause.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use parking_lot::Mutex;

use crate::api::fallback::Fallback;
use crate::oci::RemoteName;

const MAX_IMAGES_PER_CAUSE: usize = 8;

#[derive(Clone)]
pub struct FallbackRow {
    pub cause: Fallback,
    pub requests: u64,
    pub last: Instant,
    /// Newest first, each with its `:tag` or `@digest`, or with nothing if a blob failed.
    pub images: VecDeque<(RemoteName, String)>,
}

#[derive(Default)]
pub struct Fallbacks(Mutex<BTreeMap<Fallback, FallbackRow>>);

impl Fallbacks {
    pub fn note(&self, cause: Fallback, name: Option<&RemoteName>, reference: Option<String>, now: Instant) {
        let mut rows = self.0.lock();
        let row = rows.entry(cause).or_insert(FallbackRow {
            cause,
            requests: 0,
            last: now,
            images: VecDeque::new(),
        });
        (row.requests, row.last) = (row.requests + 1, now);
        if let Some(image) = name.map(|name| (name.clone(), reference.unwrap_or_default())) {
            row.images.retain(|other| *other != image);
            row.images.truncate(MAX_IMAGES_PER_CAUSE - 1);
            row.images.push_front(image);
        }
    }

    pub fn rows(&self) -> Vec<FallbackRow> {
        self.0.lock().values().cloned().collect()
    }
}
