//! Chooses tags by pattern, version range and recency.

use std::str::FromStr;

use anyhow::{Result, anyhow};
use semver::{Version, VersionReq};

use crate::config::Glob;

/// As Helm and npm take it, such as `>=1.31 <1.32`, `1.31.x`, `~1.31`, `1.30 - 1.32` or `1.30 || 1.32`.
pub struct VersionRange {
    pub text: String,
    alternatives: Vec<VersionReq>,
}

impl FromStr for VersionRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let alternative = |text: &str| {
            let text = text
                .split_once(" - ")
                .map_or_else(|| text.to_owned(), |(from, to)| format!(">={from} <={to}"));
            let (mut comparators, mut operator) = (Vec::new(), String::new());
            for word in text.split([' ', ',']).filter(|word| !word.is_empty()) {
                let version = word.trim_start_matches(['<', '>', '=', '~', '^']);
                operator.push_str(&word[..word.len() - version.len()]);
                if !version.is_empty() {
                    // To Cargo a bare version means any compatible one.
                    let is_bare = operator.is_empty() && version.contains(|c: char| c.is_ascii_digit());
                    let operator = if is_bare { "=".into() } else { std::mem::take(&mut operator) };
                    comparators.push(operator + version.trim_start_matches(['v', 'V']));
                }
            }
            VersionReq::parse(&comparators.join(",")).ok().filter(|_| operator.is_empty())
        };
        let alternatives = text.split("||").map(alternative).collect::<Option<_>>();
        let alternatives =
            alternatives.ok_or_else(|| anyhow!("write a version, or a range like \">=1.31 <1.32\""))?;
        Ok(Self { text: text.into(), alternatives })
    }
}

impl VersionRange {
    /// The one version that it names in full.
    pub fn exact(&self) -> Option<&str> {
        Version::parse(self.text.trim_start_matches('v')).is_ok().then_some(&self.text)
    }

    fn matches(&self, version: &Version) -> bool {
        self.alternatives.iter().any(|range| range.matches(version))
    }
}

/// The version of a chart that Helm would take: that of `range` as it is spelled, or else the latest in it.
pub fn latest_chart<'a>(
    versions: impl Iterator<Item = &'a str>,
    range: Option<&VersionRange>,
) -> Option<&'a str> {
    // In a tag, `_` stands for `+`.
    let parse =
        |text: &'a str| Some((Version::parse(text.replace('_', "+").trim_start_matches('v')).ok()?, text));
    let is_wanted =
        |(version, _): &(Version, _)| range.map_or(version.pre.is_empty(), |range| range.matches(version));
    let is_named = |text: &str| range.is_some_and(|range| range.text == text.replace('_', "+"));
    let found = versions
        .filter_map(parse)
        .filter(is_wanted)
        .max_by_key(|(version, text)| (is_named(text), version.clone()));
    found.map(|(_, text)| text)
}

#[derive(Default)]
pub struct TagFilter {
    /// Any tag, if there is none.
    pub globs: Vec<Glob>,
    pub range: Option<VersionRange>,
    pub latest: Option<usize>,
}

/// Orders `r9` before `r10`.
fn natural(text: &str) -> Vec<(usize, &[u8])> {
    let runs = text.as_bytes().chunk_by(|one, other| one.is_ascii_digit() == other.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run)).collect()
}

/// The numbers in `tag`. What `glob` asks for around them is no part of the version, and any other suffix makes a pre-release.
fn version_of(tag: &str, Glob(glob): &Glob) -> Option<Version> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let prefix = glob.split('*').next()?.trim_end_matches(is_numeric);
    let asked_suffix = glob[prefix.len()..].trim_start_matches(|c| is_numeric(c) || c == '*');
    let text = tag.strip_prefix(prefix)?;
    let text = text.strip_prefix('v').unwrap_or(text);
    let (numbers, suffix) = text.split_at(text.find(|c| !is_numeric(c)).unwrap_or(text.len()));
    let numbers: Vec<u64> =
        numbers.trim_end_matches('.').split('.').map(|it| it.parse().ok()).collect::<Option<_>>()?;
    // A date or a build number would outrank every release.
    if matches!(numbers[..], [only] if only >= 1000) {
        return None;
    }
    let part = |at: usize| numbers.get(at).copied().unwrap_or(0);
    let [suffix, asked_suffix] = [suffix, asked_suffix].map(|it| it.trim_start_matches(['-', '_']));
    let is_release = suffix.is_empty() || Glob(asked_suffix.into()).matches(suffix);
    let pre = if is_release { semver::Prerelease::EMPTY } else { suffix.replace('_', "-").parse().ok()? };
    Some(Version { pre, ..Version::new(part(0), part(1), part(2)) })
}

impl TagFilter {
    /// The tags that it names outright, if it needs no list of tags.
    pub fn literal(&self) -> Option<Vec<&str>> {
        let is_literal = !self.globs.is_empty() && self.globs.iter().all(|glob| !glob.0.contains('*'));
        (is_literal && self.range.is_none()).then(|| self.globs.iter().map(|glob| &*glob.0).collect())
    }

    /// A tag that is newer than any that is chosen, with a suffix that may not mean a pre-release, as in `3.5.21-0`.
    pub fn passed_over<'a>(&self, tags: impl Iterator<Item = &'a str> + Clone) -> Option<&'a str> {
        if self.latest.is_none() || !self.globs.is_empty() {
            return None;
        }
        let version = |tag: &str| version_of(tag, &Glob("*".into()));
        let newest = version(self.choose(tags.clone()).first()?)?;
        let is_preview = |tag: &str| {
            ["alpha", "beta", "rc", "pre", "dev", "nightly"].iter().any(|word| tag.contains(word))
        };
        let releases = tags.filter(|tag| !is_preview(tag));
        let releases = releases
            .filter_map(|tag| Some((Version { pre: semver::Prerelease::EMPTY, ..version(tag)? }, tag)));
        let newer = releases
            .filter(|(it, _)| *it > newest && self.range.as_ref().is_none_or(|range| range.matches(it)));
        newer.max().map(|(_, tag)| tag)
    }

    /// Newest first.
    pub fn choose<'a>(&self, tags: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let any = [Glob("*".into())];
        let globs = if self.globs.is_empty() { &any[..] } else { &self.globs };
        let read = |tag: &'a str| {
            let versions = globs.iter().filter(|glob| glob.matches(tag)).map(|glob| version_of(tag, glob));
            Some((versions.max()?, tag))
        };
        let mut found: Vec<_> = tags.filter_map(read).collect();
        let is_release = |version: &Option<Version>| version.as_ref().is_some_and(|it| it.pre.is_empty());
        if let Some(range) = &self.range {
            found.retain(|(version, _)| version.as_ref().is_some_and(|it| range.matches(it)));
        } else if self.latest.is_some() && found.iter().any(|(version, _)| is_release(version)) {
            found.retain(|(version, _)| is_release(version));
        }
        found.sort_by_cached_key(|(version, tag)| std::cmp::Reverse((version.clone(), natural(tag))));
        found.dedup();
        found.into_iter().map(|(_, tag)| tag).take(self.latest.unwrap_or(usize::MAX)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_chosen_by_their_numbers() {
        let rke2 = "v1.30.9-rke2r1 v1.31.2-rke2r1 v1.31.10-rke2r1 v1.31.10-rke2r2 v1.31.11-rc1-rke2r1 v1.32.0-rke2r1";
        let nginx = "latest 20240101 1.9.0 1.27 1.27.2 1.27.10 1.27.10-alpine 1.28.0-rc.1 1.28.0-alpine3.21";
        for (tags, globs, range, latest, expected) in [
            (rke2, "v*-rke2r1", ">=1.31 <1.32", 2, "v1.31.10-rke2r1 v1.31.2-rke2r1"),
            (rke2, "v*-rke2r*", "1.31", 0, "v1.31.10-rke2r2 v1.31.10-rke2r1 v1.31.2-rke2r1"),
            (rke2, "v1.31.*-rke2r1", "", 1, "v1.31.10-rke2r1"),
            (rke2, "v*-rke2r1", "v1.30.x || >= v1.32", 0, "v1.32.0-rke2r1 v1.30.9-rke2r1"),
            (rke2, "", "1.31", 0, ""),
            (nginx, "", "", 2, "1.27.10 1.27.2"),
            (nginx, "", "1.9 - 1.27", 0, "1.27.10 1.27.2 1.27 1.9.0"),
            (nginx, "", ">=1.28.0-rc", 0, "1.28.0-rc.1"),
            (nginx, "*alpine*", "^1.27", 0, "1.28.0-alpine3.21 1.27.10-alpine"),
            (nginx, "latest 1.9.*", "", 0, "1.9.0 latest"),
            ("k8s-1.9.0 k8s-1.10.0 k8s-2.0.0", "k8s-*", "~1.9, <2", 0, "k8s-1.9.0"),
            ("build-9999 build-10000 build-1001", "build-*", "", 2, "build-10000 build-9999"),
        ] {
            let filter = TagFilter {
                globs: globs.split_whitespace().map(|it| Glob(it.into())).collect(),
                range: (!range.is_empty()).then(|| range.parse().unwrap()),
                latest: (latest > 0).then_some(latest),
            };
            assert_eq!(filter.choose(tags.split(' ')).join(" "), expected, "{globs} {range}");
        }
        for range in ["newest", ">=", "1.2 <", "=> 1.2", "1.2 ||"] {
            assert!(range.parse::<VersionRange>().is_err(), "{range}");
        }
    }

    #[test]
    fn a_newer_tag_with_a_suffix_that_means_no_preview_is_pointed_out() {
        let passed_over = |tags: &'static str| {
            TagFilter { latest: Some(1), ..Default::default() }.passed_over(tags.split(' '))
        };
        assert_eq!(passed_over("3.3.10 3.5.21-0 3.6.0-rc.1"), Some("3.5.21-0"));
        assert_eq!(passed_over("1.27.1 1.27.1-alpine 1.28.0-beta"), None);
    }

    #[test]
    fn a_chart_is_the_version_as_spelled_or_the_latest_release() {
        let choose = |range: &str| {
            let range = range.parse().ok();
            latest_chart("1.2.0_up3 1.2.0_up4 v1.10.0 2.0.0-rc.1 junk".split(' '), range.as_ref())
        };
        let chosen = ["", "1.2.0+up3", "1.2", "1.10.0", "3"].map(choose);
        assert_eq!(chosen, [Some("v1.10.0"), Some("1.2.0_up3"), Some("1.2.0_up4"), Some("v1.10.0"), None]);
    }
}
