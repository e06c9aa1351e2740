//! pullgate's own format: an OCI layout with a header file in front. `docs/air-gap.md` specifies it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::contents::Role;
use crate::oci::Digest;

/// The format of a bundle that has every blob whole or not at all.
pub const FORMAT: u64 = 1;
/// The format of one that may have deltas.
pub const DELTA_FORMAT: u64 = 2;
pub const HEADER_FILE: &str = "pullgate-bundle.json";
pub const SIGNATURE_FILE: &str = "pullgate-bundle.sig";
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

pub fn role_of(path: &[&str]) -> Option<Role> {
    match path {
        [HEADER_FILE] | [_, HEADER_FILE] => Some(Role::BundleHeader),
        [SIGNATURE_FILE] => Some(Role::Signature),
        ["deltas", algorithm, hex] | [_, "deltas", algorithm, hex] => {
            format!("{algorithm}:{hex}").parse().ok().map(Role::Delta)
        }
        _ => None,
    }
}

pub fn parse_header(bytes: &[u8]) -> Result<BundleHeader> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u64,
    }
    if let Some(format) = serde_json::from_slice(bytes)
        .ok()
        .map(|it: Versioned| it.format)
        .filter(|it| ![FORMAT, DELTA_FORMAT].contains(it))
    {
        bail!(
            "the bundle has format {format}, and this pullgate reads formats {FORMAT} and {DELTA_FORMAT}; use a newer one"
        );
    }
    serde_json::from_slice(bytes).context("it is damaged")
}
