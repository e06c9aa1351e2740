//! What `explain` prints.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::policy::PolicyView;
use crate::oci::{Digest, Repository};
use crate::storage::disk::Share;

#[derive(Default, Serialize)]
pub struct Explanation {
    pub image: String,
    /// Absent for a repository of pullgate's own.
    pub registry: Option<String>,
    pub reason: &'static str,
    /// Why no endpoint would be asked.
    pub refusal: Option<String>,
    pub rule: Option<AppliedRule>,
    pub endpoints: Vec<EndpointAttempt>,
    pub held: Option<StoredCopy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<PolicyView>,
    #[serde(skip)]
    pub data_dir: PathBuf,
}

#[derive(Serialize)]
pub struct AppliedRule {
    pub pattern: String,
    pub replacement: String,
    /// As `file:line`.
    pub place: String,
}

#[derive(Serialize)]
pub struct EndpointAttempt {
    pub url: String,
    pub credentials: Option<String>,
    pub guarded: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub live: Option<Live>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Live {
    Digest(Digest),
    Error(String),
}

#[derive(Serialize)]
pub struct StoredCopy {
    pub digest: Digest,
    pub source: Option<String>,
    pub since: String,
    /// What the name was rewritten to when the tag was fetched, if it no longer is.
    pub outdated_rewrite: Option<Repository>,
    pub manifests: Share,
    pub blobs: Share,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "image     {}", self.image)?;
        writeln!(
            f,
            "registry  {}, because {}",
            self.registry.as_deref().unwrap_or("this pullgate"),
            self.reason
        )?;
        match &self.rule {
            Some(rule) => writeln!(f, "rewrite   {} -> {} ({})", rule.pattern, rule.replacement, rule.place)?,
            None if self.registry.is_some() => writeln!(f, "rewrite   no rule matches")?,
            None => {}
        }
        match &self.refusal {
            Some(refusal) => writeln!(f, "refused   {refusal}")?,
            None if self.registry.is_some() && self.endpoints.is_empty() => {
                writeln!(f, "asks      nobody: --offline is set, or the image is imported or pinned")?;
            }
            None => {}
        }
        for (attempt, number) in self.endpoints.iter().zip(1..) {
            write!(f, "{:10}{number}. {attempt}", if number == 1 { "asks" } else { "" })?;
        }
        self.policy.iter().try_for_each(|policy| policy.fmt(f))?;
        match &self.held {
            Some(held) => write!(f, "holds     {held}"),
            None => writeln!(f, "holds     nothing under this name, in {}", self.data_dir.display()),
        }
    }
}

impl fmt::Display for EndpointAttempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.url)?;
        writeln!(f, "{:13}login: {}", "", self.credentials.as_deref().unwrap_or("none"))?;
        if self.guarded {
            writeln!(f, "{:13}not listed, so reached only at public addresses", "")?;
        }
        match &self.live {
            Some(Live::Digest(digest)) => writeln!(f, "{:13}live: has {digest}", ""),
            Some(Live::Error(error)) => writeln!(f, "{:13}live: FAILED: {error}", ""),
            None => Ok(()),
        }
    }
}

impl fmt::Display for StoredCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { digest, source, since, outdated_rewrite, manifests, blobs } = self;
        let source = source.as_ref().map_or("pushed".into(), |source| format!("from {source}"));
        writeln!(f, "{digest}\n{:10}{source}, since {since}", "")?;
        match manifests {
            Share { of: 0, .. } => writeln!(f, "{:10}{} of its {} blobs", "", blobs.held, blobs.of)?,
            Share { held, of } => {
                writeln!(
                    f,
                    "{:10}{held} of its {of} manifests, and {} of their {} blobs",
                    "", blobs.held, blobs.of
                )?;
            }
        }
        match outdated_rewrite {
            Some(old) => writeln!(f, "{:10}not served: it was fetched under another rewrite, as {old}", ""),
            None => Ok(()),
        }
    }
}
