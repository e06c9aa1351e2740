//! `Range` on downloads, and `Content-Range` on uploads.

use std::num::NonZeroUsize;
use std::ops::Range;

use http_range_header::{
    RangeInvalid, RangeUnsatisfiableError, SyntacticallyCorrectRange as Spec,
    parse_range_header_with_max_ranges,
};

/// Podman asks for up to 1,024.
const MAX_RANGES: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// The ranges of bytes that a client asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ByteRange(Vec<Spec>);

impl ByteRange {
    /// `None` where RFC 9110 lets a server send everything: another unit, nonsense, or too many.
    pub fn parse(header: &str) -> Option<Self> {
        match parse_range_header_with_max_ranges(header, MAX_RANGES) {
            Ok(ranges) => Some(Self(ranges.into_ranges())),
            // It selects nothing.
            Err(RangeUnsatisfiableError::Invalid(RangeInvalid::Reversed)) => Some(Self(Vec::new())),
            Err(_) => None,
        }
    }

    /// containerd asks for whole blobs this way.
    pub fn is_everything(&self) -> bool {
        self.0 == [Spec::FromStart(0)]
    }

    pub fn is_open_ended(&self) -> bool {
        matches!(self.0[..], [Spec::FromStart(_)])
    }

    fn selected(&self, size: u64) -> impl Iterator<Item = Range<u64>> {
        let offsets = move |spec: &Spec| match *spec {
            Spec::FromStart(first) => first..size,
            Spec::FromLast(count) => size.saturating_sub(count)..size,
            Spec::Indexed(first, last) => first..size.min(last.saturating_add(1)),
        };
        self.0.iter().map(offsets).filter(|range| !range.is_empty())
    }

    /// From the first to the last offset selected in a blob of `size` bytes, or `None` if there are none.
    pub fn within(&self, size: u64) -> Option<Range<u64>> {
        self.selected(size).reduce(|span, range| span.start.min(range.start)..span.end.max(range.end))
    }

    /// The ranges to send. Those that overlap are joined, so that no byte is sent twice; those that only touch
    /// are not, since Podman counts the parts. Unless the blob `may_seek`, they ascend.
    pub fn parts(&self, size: u64, may_seek: bool) -> Vec<Range<u64>> {
        let asked: Vec<_> = self.selected(size).collect();
        let mut joined = asked.clone();
        joined.sort_by_key(|range| range.start);
        joined.dedup_by(|next, earlier| {
            let overlaps = next.start < earlier.end;
            if overlaps {
                earlier.end = earlier.end.max(next.end);
            }
            overlaps
        });
        if may_seek && joined.len() == asked.len() { asked } else { joined }
    }
}

/// `0-99`, inclusive. Some clients write it as HTTP does, `bytes 0-99/*`.
pub fn parse_chunk_range(header: &str) -> Option<Range<u64>> {
    let bounds = header.trim_start_matches("bytes").trim_start_matches([' ', '=']).split('/').next()?;
    let (first, last) = bounds.split_once('-')?;
    // An empty chunk ends before it starts, which at offset 0 is written `0--1`.
    let (start, end) =
        (first.parse().ok()?, if last == "-1" { 0 } else { last.parse::<u64>().ok()?.checked_add(1)? });
    (start <= end).then_some(start..end)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn a_range_selects_exactly_the_bytes_it_names(size in 0..20_u64, first in 0..25_u64, last in 0..25_u64) {
            let selected = |header: String| ByteRange::parse(&header).unwrap().within(size).into_iter().flatten().collect::<Vec<_>>();
            let those = |wanted: &dyn Fn(u64) -> bool| (0..size).filter(|&offset| wanted(offset)).collect::<Vec<_>>();
            prop_assert_eq!(selected(format!("bytes={first}-{last}")), those(&|offset| first <= offset && offset <= last));
            prop_assert_eq!(selected(format!("bytes={first}-")), those(&|offset| first <= offset));
            prop_assert_eq!(selected(format!("bytes=-{last}")), those(&|offset| offset + last >= size));
        }
    }

    #[test]
    fn only_ranges_that_overlap_are_joined() {
        let parts = |header, may_seek| ByteRange::parse(header).unwrap().parts(100, may_seek);
        assert_eq!(parts("bytes=0-9,10-19, -5,200-", false), [0..10, 10..20, 95..100]);
        assert_eq!(parts("bytes=50-59,0-9", true), [50..60, 0..10]);
        assert_eq!(parts("bytes=50-59,0-9", false), [0..10, 50..60]);
        assert_eq!(parts("bytes=50-59,0-29,5-9,20-39", true), [0..40, 50..60]);
    }

    #[test]
    fn what_is_no_range_is_ignored() {
        for header in ["lines=1-2", "bytes=a-b", ""] {
            assert_eq!(ByteRange::parse(header), None, "{header}");
        }
    }

    #[test]
    fn chunk_ranges_are_inclusive() {
        assert_eq!(
            ["0-99", "bytes 5-9/*", "0--1"].map(parse_chunk_range),
            [Some(0..100), Some(5..10), Some(0..0)]
        );
        assert_eq!(["9-5", "5-", "0-18446744073709551615"].map(parse_chunk_range), [None, None, None]);
    }
}
