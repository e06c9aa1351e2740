//! What has been found in an archive, for the formats to make images of.

use std::collections::{HashMap, HashSet};

use super::bundle::BundleHeader;
use crate::oci::Digest;

/// What a file is for.
pub enum Role {
    /// With its digest, where the path gives that.
    Content(Option<Digest>),
    BundleHeader,
    Signature,
    /// Of the layer with this digest.
    Delta(Digest),
    Index,
    /// The `manifest.json` of `docker save`.
    DockerList,
    /// Only Docker's own image store writes `repositories`.
    DockerRepositories,
    /// In a registry's storage, a tag or else a manifest of a repository.
    Link {
        repository: String,
        tag: Option<String>,
    },
}

impl Role {
    pub(super) fn content(algorithm: &str, hex: &str) -> Option<Self> {
        Some(Self::Content(Some(format!("{algorithm}:{hex}").parse().ok()?)))
    }
}

/// Without `.` and `..`. Only ever compared, never opened.
pub fn normalise(path: &str) -> String {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    segments.join("/")
}

pub struct RegistryLink {
    pub repository: String,
    pub tag: Option<String>,
    pub target: String,
    /// In seconds since 1970, which is when it was pushed.
    pub modified: u64,
}

#[derive(Default)]
pub struct Contents {
    pub bundle_header: Option<BundleHeader>,
    pub has_signature: bool,
    /// In the archive's order, each as the digests of its layer and of its own file.
    pub deltas: Vec<(Digest, Digest)>,
    /// With its path.
    pub index: Option<(String, Vec<u8>)>,
    pub docker_list: Option<Vec<u8>>,
    pub has_docker_repositories: bool,
    pub links: Vec<RegistryLink>,
    pub files: HashMap<String, Digest>,
    pub(super) symlinks: HashMap<String, String>,
    /// Content whose bytes were not those of the digest in its path.
    pub damaged: HashSet<Digest>,
    /// Why the archive could not be read to its end.
    pub error: Option<anyhow::Error>,
}

impl Contents {
    /// The content at a path, or at the end of the links from it.
    pub fn file(&self, path: &str) -> Option<&Digest> {
        let path = normalise(path);
        let hops = std::iter::successors(Some(&path), |path| self.symlinks.get(*path));
        hops.take(8).find_map(|path| self.files.get(path))
    }
}
