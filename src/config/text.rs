//! Reads text files however an editor saved them.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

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
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty()).context("it is not valid UTF-16")
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes)?,
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(error) => {
                let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&b| b == b'\n').count();
                bail!("line {line} is not UTF-8; save the file as UTF-8");
            }
        },
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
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
