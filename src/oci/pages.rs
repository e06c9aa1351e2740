//! The part of a listing that one request asks for, so that no more of it has to be read.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::str::FromStr;

use super::{Descriptor, Digest, Repository, Tag};

/// Under the 4 MiB that most clients read, with room for the index around them.
const REFERRERS_PAGE_BYTES: usize = (4 << 20) - 1024;

/// The first `count` names after `last`, which need not be a name itself.
#[derive(Clone, Debug)]
pub struct NamesQuery {
    pub last: Option<String>,
    pub count: usize,
}

impl NamesQuery {
    pub const ALL: Self = Self { last: None, count: usize::MAX };

    pub fn tags<V>(&self, all: &BTreeMap<Tag, V>) -> Vec<Tag> {
        self.select(all, |tag, last| Tag::order(tag.as_str(), last), |_| true)
    }

    pub fn repositories<V>(
        &self,
        all: &BTreeMap<Repository, V>,
        is_listed: fn(&V) -> bool,
    ) -> Vec<Repository> {
        self.select(all, |repository, last| repository.as_str().cmp(last), is_listed)
    }

    fn select<K: Clone + Ord + FromStr, V>(
        &self,
        all: &BTreeMap<K, V>,
        order: fn(&K, &str) -> Ordering,
        is_listed: fn(&V) -> bool,
    ) -> Vec<K> {
        let last = self.last.as_deref();
        let start = last.and_then(|last| last.parse::<K>().ok()).map_or(Bound::Unbounded, Bound::Included);
        let after = all
            .range((start, Bound::Unbounded))
            .skip_while(|(name, _)| last.is_some_and(|last| order(name, last).is_le()));
        after.filter(|(_, value)| is_listed(value)).take(self.count).map(|(name, _)| name.clone()).collect()
    }
}

/// A page of referrers, in the order of their digests.
#[derive(Clone, Debug, Default)]
pub struct ReferrersQuery {
    pub last: Option<Digest>,
    pub artifact_type: Option<String>,
}

impl ReferrersQuery {
    /// Loads those of `digests` that are on the page, and the one after them if there is one.
    pub fn load(
        &self,
        mut digests: Vec<Digest>,
        load: impl Fn(Digest) -> io::Result<Option<Descriptor>>,
    ) -> io::Result<Vec<Descriptor>> {
        digests.retain(|digest| self.is_ahead(digest));
        digests.sort_unstable();
        let (mut referrers, mut length) = (Vec::new(), Length(0));
        for digest in digests {
            if let Some(referrer) = load(digest)?.filter(|it| self.has_type(it)) {
                let overflows = length.overflows_with(&referrer) && !referrers.is_empty();
                referrers.push(referrer);
                if overflows {
                    break;
                }
            }
        }
        Ok(referrers)
    }

    /// Keeps the referrers that are on the page, and names the last if more follow.
    pub fn cut(&self, referrers: &mut Vec<Descriptor>) -> Option<Digest> {
        referrers.retain(|referrer| self.is_ahead(&referrer.digest) && self.has_type(referrer));
        referrers.sort_by(|left, right| left.digest.cmp(&right.digest));
        let mut length = Length(0);
        let count = referrers.iter().position(|referrer| length.overflows_with(referrer))?.max(1);
        let has_more = count < referrers.len();
        referrers.truncate(count);
        referrers.last().filter(|_| has_more).map(|referrer| referrer.digest.clone())
    }

    fn is_ahead(&self, digest: &Digest) -> bool {
        self.last.as_ref().is_none_or(|last| digest > last)
    }

    fn has_type(&self, referrer: &Descriptor) -> bool {
        self.artifact_type.is_none() || referrer.artifact_type == self.artifact_type
    }
}

/// Measures a page's JSON without keeping it.
struct Length(usize);

impl Length {
    fn overflows_with(&mut self, referrer: &Descriptor) -> bool {
        let _ = serde_json::to_writer(&mut *self, referrer);
        self.0 += ",".len();
        self.0 > REFERRERS_PAGE_BYTES
    }
}

impl io::Write for Length {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_start_after_any_text() {
        let all = BTreeMap::from(["a", "B", "b", "c1"].map(|tag| (tag.parse::<Tag>().unwrap(), ())));
        let page = |last: &str, count| {
            let tags = NamesQuery { last: Some(last.into()), count }.tags(&all);
            tags.iter().map(Tag::as_str).collect::<String>()
        };
        assert_eq!(
            [page("a", 2), page("B", 9), page("b!", 9), page("!", 1), page("c1", 9)],
            ["Bb", "bc1", "c1", "a", ""]
        );
    }
}
