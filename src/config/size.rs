//! Sizes as people type them.

use std::fmt;
use std::str::FromStr;

/// Bytes. `G` and `GB` are powers of 1000 and `Gi` and `GiB` of 1024, as in Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a size; write it like 20GiB, 500M or 1.5TB");
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) =
            lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
        let unit = unit.trim_start();
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000_u128), |prefix| (prefix, 1024));
        let power = ["", "k", "m", "g", "t", "p"].iter().position(|&known| known == prefix);
        let power = power.filter(|_| unit != "i").ok_or_else(invalid)?;

        let decimals = number.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let digits: u64 = number.replacen('.', "", 1).parse().map_err(|_| invalid())?;
        let divisor =
            u32::try_from(decimals).ok().and_then(|n| 10_u128.checked_pow(n)).ok_or_else(invalid)?;
        let bytes = u128::from(digits) * base.pow(power as u32) / divisor;
        // Leaves room to add sizes together.
        u64::try_from(bytes).ok().filter(|&bytes| bytes <= 1 << 60).map(Self).ok_or_else(invalid)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() / 10).min(5);
        let value = format!("{:.1}", self.0 as f64 / (1_u64 << (10 * power)) as f64);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power as usize];
        write!(f, "{}{unit}", value.trim_end_matches(".0"))
    }
}

/// A size, or a share of a file system.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DiskShare {
    Bytes(u64),
    Percent(f64),
}

impl DiskShare {
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => (total as f64 * percent / 100.0) as u64,
        }
    }
}

impl FromStr for DiskShare {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text
                .parse()
                .map(|Size(bytes)| Self::Bytes(bytes))
                .map_err(|why| format!("{why}, or like 20%"));
        };
        let percent = number.trim().parse().ok().filter(|percent| (0.0..100.0).contains(percent));
        percent
            .map(Self::Percent)
            .ok_or_else(|| format!("{text:?} is not a percentage below 100; write it like 20%"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_read() {
        for (text, bytes) in [
            ("20GiB", 20 << 30),
            ("20Gi", 20 << 30),
            ("20G", 20_000_000_000),
            (" 20 GB ", 20_000_000_000),
            ("1.5mib", 3 << 19),
            ("4096", 4096),
            ("0B", 0),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn anything_doubtful_is_refused() {
        for text in ["", "GiB", "-1G", "1,5G", "1.2.3G", "20 gigs", "5i", "99999999P", "."] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_share_of_a_disk_is_a_size_or_a_percentage() {
        let of_1000 = |text: &str| text.parse().ok().map(|share: DiskShare| share.of(1000));
        assert_eq!(["22%", " 0.5 % ", "2kB"].map(of_1000), [Some(220), Some(5), Some(2000)]);
        assert_eq!(["100%", "-1%", "%", "NaN%", "5%%"].map(of_1000), [None; 5]);
    }

    #[test]
    fn sizes_print_in_binary_units() {
        assert_eq!([0, 1536, 20 << 30].map(|n| Size(n).to_string()), ["0B", "1.5KiB", "20GiB"]);
    }
}
