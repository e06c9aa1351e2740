//! Reads text files however an editor saved them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// A file naming a thousand registries is about a quarter of this.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = super::watched::read(path, MAX_FILE_BYTES + 1)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is larger than the limit of 1 MiB", path.display());
    decode_text(&bytes).with_context(|| format!("cannot read {}", path.display()))
}

/// UTF-8 or UTF-16 with any line ending, as UTF-8 with `\n` and no byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    // A byte-order mark overrides this.
    let unmarked = match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, encoding, has_errors) = unmarked.decode(bytes);
    if has_errors {
        let line = text.split('\u{fffd}').next().unwrap_or_default().split('\n').count();
        bail!("line {line} is not {}; save the file as UTF-8", encoding.name());
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The candidate that was most likely meant.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    let distance = |candidate: &str| strsim::damerau_levenshtein(&word, &candidate.to_ascii_lowercase());
    candidates.into_iter().min_by_key(|candidate| (distance(candidate), *candidate))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_windows_editors_save_reads_the_same() {
        let saved = "\u{feff}a: é\r\nb:\r\n";
        let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [saved.as_bytes(), &little, &big, &little[2..]] {
            assert_eq!(decode_text(bytes).unwrap(), "a: é\nb:\n");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert!(decode_text(b"a:\nb: \xe9\n").unwrap_err().to_string().contains("line 2"));
    }
}
