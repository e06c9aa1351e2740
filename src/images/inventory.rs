//! What a site has, as text that is small enough to carry out of it.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::oci::{Digest, Platform, excerpt};

const HEADING: &str = "pullgate inventory";
const FORMAT: &str = "1";
/// 96 bits. A false match would only leave out a blob, which the import would then ask for.
const PREFIX_DIGITS: usize = 24;

#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub platforms: BTreeSet<Platform>,
    prefixes: BTreeSet<String>,
}

fn prefix(digest: &Digest) -> String {
    hex::encode(&digest.as_bytes()[..PREFIX_DIGITS / 2])
}

impl Inventory {
    pub fn new(platforms: BTreeSet<Platform>, digests: &[Digest]) -> Self {
        Self { platforms, prefixes: digests.iter().map(prefix).collect() }
    }

    pub fn has(&self, digest: &Digest) -> bool {
        self.prefixes.contains(&prefix(digest))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = super::list::lines(text);
        let format = lines.next().and_then(|(_, line)| line.strip_prefix(HEADING));
        let format = format.context("it is not what `pullgate inventory` prints")?.trim();
        ensure!(
            format == FORMAT,
            "it has format {}, and this pullgate reads format {FORMAT}",
            excerpt(format)
        );
        let mut inventory = Self::default();
        for (number, line) in lines {
            if let Some(platform) = line.strip_prefix("platform ") {
                inventory.platforms.insert(platform.parse().with_context(|| format!("line {number}"))?);
            } else if line.len() == PREFIX_DIGITS && line.bytes().all(|b| b.is_ascii_hexdigit()) {
                inventory.prefixes.insert(line.to_ascii_lowercase());
            } else {
                bail!("line {number}: {:?} is not {PREFIX_DIGITS} hex digits or a platform", excerpt(line));
            }
        }
        Ok(inventory)
    }
}

impl fmt::Display for Inventory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADING} {FORMAT}")?;
        self.platforms.iter().try_for_each(|platform| writeln!(f, "platform {platform}"))?;
        self.prefixes.iter().try_for_each(|prefix| writeln!(f, "{prefix}"))
    }
}
