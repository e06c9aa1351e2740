//! The operating system and processor that an image is for.

use std::fmt;
use std::str::FromStr;

use super::Invalid;

/// `os/architecture[/variant]`, in the spelling that indexes use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

/// What an index entry's `platform` and an image's config share.
#[derive(serde::Deserialize)]
pub struct PlatformFields {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
}

impl Platform {
    /// Linux on this machine's processor.
    pub fn local() -> Self {
        Self::new("linux", std::env::consts::ARCH, None)
    }

    fn new(os: &str, architecture: &str, variant: Option<&str>) -> Self {
        let architecture = match architecture {
            "x86_64" | "x86-64" => "amd64",
            "aarch64" => "arm64",
            "x86" | "i386" => "386",
            "powerpc64" => "ppc64le",
            "loongarch64" => "loong64",
            other => other,
        };
        // These are the baselines, which most indexes leave out.
        let variant = variant.filter(|&it| !matches!((architecture, it), ("arm64", "v8") | ("amd64", "v1")));
        Self { os: os.into(), architecture: architecture.into(), variant: variant.map(Into::into) }
    }

    pub fn of(PlatformFields { os, architecture, variant }: PlatformFields) -> Option<Self> {
        let text = format!("{}/{}/{}", os?, architecture?, variant.unwrap_or_default());
        text.trim_end_matches('/').parse().ok()
    }

    /// What a runtime on this platform takes from an index that lacks it, best first, as containerd has it.
    pub fn fallbacks(&self) -> Vec<Self> {
        let level = self
            .variant
            .as_deref()
            .and_then(|it| it.strip_prefix('v')?.split('.').next()?.parse::<u8>().ok());
        let levels = |architecture: &'static str, levels: std::ops::Range<u8>| {
            levels.rev().map(move |level| Self::new(&self.os, architecture, Some(&format!("v{level}"))))
        };
        match &*self.architecture {
            "arm" => levels("arm", 5..level.unwrap_or(7)).collect(),
            "arm64" => levels("arm", 5..9).collect(),
            "amd64" => {
                levels("amd64", 2..level.unwrap_or(1)).chain([Self::new(&self.os, "386", None)]).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Without a variant, a platform stands for all of them.
    pub fn covers(&self, other: &Self) -> bool {
        (&self.os, &self.architecture) == (&other.os, &other.architecture)
            && (self.variant.is_none() || other.variant.is_none() || self.variant == other.variant)
    }
}

impl FromStr for Platform {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lower = text.trim().to_ascii_lowercase();
        let words: Vec<&str> = lower.split('/').collect();
        let is_word = |word: &&str| {
            (1..=32).contains(&word.len())
                && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-.".contains(&b))
        };
        match (words.iter().all(is_word), &words[..]) {
            (true, [os, architecture]) => Ok(Self::new(os, architecture, None)),
            (true, [os, architecture, variant]) => Ok(Self::new(os, architecture, Some(variant))),
            _ => Err(Invalid::new("platform", text, "write it like linux/amd64 or linux/arm/v7")),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        self.variant.iter().try_for_each(|variant| write!(f, "/{variant}"))
    }
}

super::serde_as_text!(Platform);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_platform_covers_its_other_spellings_and_its_variants() {
        for (asked, offered, covers) in [
            ("linux/aarch64", "linux/arm64/v8", true),
            ("Linux/x86_64", "linux/amd64/v3", true),
            ("linux/arm", "linux/arm/v6", true),
            ("linux/arm/v7", "linux/arm/v6", false),
            ("linux/amd64", "windows/amd64", false),
        ] {
            let [asked, offered] = [asked, offered].map(|text| text.parse::<Platform>().unwrap());
            assert_eq!(asked.covers(&offered), covers, "{asked} {offered}");
        }
    }
}
