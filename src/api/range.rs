//! `Range` on downloads, and `Content-Range` on uploads.

use std::ops::Range;

use http_range_header::{
    RangeInvalid, RangeUnsatisfiableError, SyntacticallyCorrectRange as Spec, parse_range_header,
};

/// One range of bytes that a client asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteRange(Spec);

impl ByteRange {
    /// `None` where RFC 9110 lets a server send everything: another unit, nonsense, or several ranges.
    pub fn parse(header: &str) -> Option<Self> {
        match parse_range_header(header).map(|ranges| ranges.into_ranges()).as_deref() {
            Ok([only]) => Some(Self(*only)),
            // Like the empty suffix, it selects nothing.
            Err(RangeUnsatisfiableError::Invalid(RangeInvalid::Reversed)) => Some(Self(Spec::FromLast(0))),
            _ => None,
        }
    }

    /// containerd asks for whole blobs this way.
    pub fn is_everything(self) -> bool {
        self.0 == Spec::FromStart(0)
    }

    /// The offsets selected in a blob of `size` bytes, or `None` if there are none.
    pub fn within(self, size: u64) -> Option<Range<u64>> {
        let range = match self.0 {
            Spec::FromStart(first) => first..size,
            Spec::FromLast(count) => size.saturating_sub(count)..size,
            Spec::Indexed(first, last) => first..size.min(last.saturating_add(1)),
        };
        Some(range).filter(|range| !range.is_empty())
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
    fn what_cannot_be_one_range_is_ignored() {
        for header in ["lines=1-2", "bytes=a-b", "bytes=0-1,5-6", ""] {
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
