//! Takes a gzip stream apart into its content and *recipes*, and puts it together again bit for bit.
//!
//! Undoing the Huffman coding is exact for any encoder. What is left to say is which matches the encoder chose. A
//! predictor proposes them from the content alone, and the recipe holds only the corrections. A poor predictor costs
//! bytes, and never gives a wrong result.

mod bits;
mod corrections;
mod huffman;
mod inflate;
mod predict;
mod range_coder;
mod recipe;
mod segment;

use anyhow::Result;

pub use self::inflate::Segments;
pub use self::predict::PREDICTORS;
pub use self::recipe::{Joiner, content_length, describe, pack};
pub use self::segment::Segment;

/// How much of a segment the predictors are tried on.
const SAMPLE_BYTES: usize = 192 << 10;
/// With fewer matches than this, a sample tells the predictors apart only by chance.
const TELLING_MATCHES: usize = 4096;
/// An unknown encoder's best predictor may vary with the content. It is chosen again after so many segments.
const RETRY_SEGMENTS: usize = 16;

/// Gives each segment the number of the predictor that needs the fewest corrections.
pub fn with_predictors(
    segments: impl Iterator<Item = Result<Segment>>,
) -> impl Iterator<Item = Result<(Segment, usize)>> {
    let (mut predictor, mut left) = (0, 0);
    segments.map(move |segment| {
        let segment = segment?;
        if left == 0 {
            let sample = segment.start(SAMPLE_BYTES);
            let cost =
                |number: &usize| corrections::encode(&sample, &predict::matches(*number, &sample.text)).len();
            predictor = (0..PREDICTORS.len()).min_by_key(cost).unwrap_or(0);
            left = if sample.matches.len() < TELLING_MATCHES { 1 } else { RETRY_SEGMENTS };
        }
        left -= 1;
        Ok((segment, predictor))
    })
}
