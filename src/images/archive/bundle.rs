//! pullgate's own format: an OCI layout with a header file in front. `docs/air-gap.md` specifies it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::oci::Digest;

/// The version of the bundle format.
pub const FORMAT: u64 = 1;
pub const HEADER_FILE: &str = "pullgate-bundle.json";
pub const ATTACHMENT_NAME: &str = "pullgate.attachment.name";
pub const ATTACHMENT_SUBJECT: &str = "pullgate.attachment.subject";

/// The first file of a bundle. It lets an import tell a platform that was left out from one that was lost.
#[derive(Debug, Serialize, Deserialize)]
pub struct BundleHeader {
    pub format: u64,
    /// Of `index.json`, which nothing else protects.
    pub index: Digest,
    pub manifests: BTreeSet<Digest>,
}

pub fn is_header(path: &[&str]) -> bool {
    matches!(path, [HEADER_FILE] | [_, HEADER_FILE])
}

pub fn parse_header(bytes: &[u8]) -> Result<BundleHeader> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }
    if let Some(format) =
        serde_json::from_slice(bytes).ok().map(|it: Versioned| it.format).filter(|&it| it != FORMAT)
    {
        bail!("the bundle has format {format}, and this pullgate reads format {FORMAT}; use a newer one");
    }
    serde_json::from_slice(bytes).context("it is damaged")
}
