//! Finds a chart in a classic Helm repository's `index.yaml`.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use url::Url;

use super::versions::{VersionRange, latest_chart};
use crate::config::nearest;
use crate::oci::Digest;

/// The largest public ones are about 25 MiB.
pub const MAX_INDEX_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
pub struct ChartIndex {
    entries: HashMap<String, Vec<Release>>,
}

#[derive(Deserialize)]
struct Release {
    #[serde(default)]
    version: String,
    #[serde(default)]
    urls: Vec<String>,
    #[serde(default)]
    digest: Option<String>,
}

impl ChartIndex {
    pub fn parse(text: &str) -> Result<Self> {
        let options = serde_saphyr::options! {
            with_snippet: false,
            budget: serde_saphyr::budget! { max_nodes: 8_000_000, max_events: 16_000_000, max_total_scalar_bytes: MAX_INDEX_BYTES, enforce_alias_anchor_ratio: false },
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        };
        serde_saphyr::from_str_with_options(text, options)
            .map_err(|_| anyhow!("it is not a chart repository's index"))
    }

    /// Where the archive is, and its digest if the index gives one.
    pub fn find(
        &self,
        repository: &Url,
        chart: &str,
        range: Option<&VersionRange>,
    ) -> Result<(Url, Option<Digest>)> {
        let releases = self.entries.get(chart).with_context(|| {
            let meant = nearest(chart, self.entries.keys().map(String::as_str));
            format!(
                "{repository} has no such chart{}",
                meant.map(|it| format!("; did you mean {it}?")).unwrap_or_default()
            )
        })?;
        let versions = || releases.iter().map(|release| &*release.version);
        let version = latest_chart(versions(), range).with_context(|| {
            format!(
                "{repository} has no such version; its latest is {}",
                latest_chart(versions(), None).unwrap_or("a pre-release")
            )
        })?;
        let release = releases.iter().find(|release| release.version == version);
        let (url, digest) =
            release.and_then(|it| Some((it.urls.first()?, &it.digest))).context("the index gives no URL")?;
        let digest = digest
            .as_ref()
            .and_then(|hex| format!("sha256:{}", hex.trim_start_matches("sha256:")).parse().ok());
        Ok((repository.join(url)?, digest))
    }
}
