//! Where things are in the bucket. Only validated names become keys.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{BucketError, Result};
use crate::oci::MutableRef;
use crate::oci::excerpt;
use crate::oci::{Digest, ImageName, RemoteName};
use crate::storage::disk::fingerprint;

pub const VERSION: &str = "pullgate bucket 1";
pub const FORMAT: &str = "format";
pub const JOURNAL: &str = "journal";
pub const SECRETS: &str = "secrets";
pub const KEPT: &str = "kept";
pub const UPLOADS: &str = "uploads";
pub const CACHE: &str = "cache";

/// Names an object under `kept/`. No name is used twice, so deleting one cannot hit a later upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ObjectId {
    /// When its upload began, in milliseconds since 1970.
    pub born: u64,
    unique: Uuid,
}

impl ObjectId {
    pub fn new(born: u64) -> Self {
        Self { born, unique: Uuid::new_v4() }
    }

    pub fn key(self) -> String {
        format!("{KEPT}/{self}")
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.born, self.unique.simple())
    }
}

impl From<ObjectId> for String {
    fn from(id: ObjectId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ObjectId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parts =
            text.split_once('-').and_then(|(born, unique)| born.parse().ok().zip(unique.parse().ok()));
        let id = parts.map(|(born, unique)| Self { born, unique });
        id.filter(|id| id.to_string() == text).ok_or("not the name of a kept object")
    }
}

pub fn upload(id: Uuid) -> String {
    format!("{UPLOADS}/{id}")
}

pub fn cached_blob(digest: &Digest) -> String {
    format!("{CACHE}/blobs/{}", digest.dashed())
}

pub fn cached_link(name: &RemoteName, digest: &Digest) -> String {
    format!("{CACHE}/links/{}.{}", digest.dashed(), fingerprint(&name.to_string()))
}

/// No part of a repository's name starts with an underscore.
pub fn cached_tags(name: &RemoteName) -> String {
    format!("{CACHE}/tags/{name}/_tags")
}

pub fn cached_mutable_ref(name: &RemoteName, mutable_ref: &MutableRef) -> String {
    match mutable_ref {
        MutableRef::Tag(tag) => format!("{}/{tag}", cached_tags(name)),
        MutableRef::Referrers(subject) => format!("{CACHE}/tags/{name}/_referrers/{}", subject.dashed()),
    }
}

/// When the first replica began to keep the policy's record.
pub const POLICY_BEGAN: &str = "policy/began";

/// One of 256 objects for tags, or for digests.
pub fn policy_shard(image: &ImageName) -> String {
    let kind = if image.reference.digest().is_some() { "digests" } else { "tags" };
    format!("policy/{kind}/{:.2}", fingerprint(&image.to_string()))
}

pub fn check_format(format: &str) -> Result<()> {
    match format {
        VERSION => Ok(()),
        found => Err(BucketError::Unusable(format!(
            "it has the format {:?}, and this pullgate reads {VERSION:?}; use a newer pullgate, or another prefix",
            excerpt(found)
        ))),
    }
}
