//! Where things are in the bucket, and the version of that. Only validated names become keys.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::client::{Client, Version};
use super::{BucketError, Result};
use crate::oci::{Digest, RemoteName, excerpt};
use crate::store::{Pointer, fingerprint};

const VERSION: &str = "pullgate bucket 1";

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

pub fn cached_pointer(name: &RemoteName, pointer: &Pointer) -> String {
    match pointer {
        Pointer::Tag(tag) => format!("{}/{tag}", cached_tags(name)),
        Pointer::Referrers(subject) => format!("{CACHE}/tags/{name}/_referrers/{}", subject.dashed()),
    }
}

/// Whether the bucket has been set up. Fails if it has another format, or has none and has objects
/// where pullgate would collect them.
pub async fn has_format(client: &Client) -> Result<bool> {
    if read_format(client).await? {
        return Ok(true);
    }
    for directory in [CACHE, KEPT, UPLOADS] {
        if !client.is_empty(directory).await? {
            // Another replica may have set it up just now.
            let why =
                format!("it has no {FORMAT} but has objects under {directory}/, which pullgate would delete");
            return read_format(client)
                .await?
                .then_some(true)
                .ok_or(BucketError::Unusable(why + "; use another prefix"));
        }
    }
    Ok(false)
}

async fn read_format(client: &Client) -> Result<bool> {
    let Some((bytes, _)) = client.read(FORMAT, 1 << 20).await? else { return Ok(false) };
    check_format(String::from_utf8_lossy(&bytes).trim()).map(|()| true)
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

pub async fn write_format(client: &Client) -> Result<()> {
    client.replace(FORMAT, None, format!("{VERSION}\n").into()).await.map(drop)
}

/// Some servers accept the conditions and ignore them, which would lose pushes without a sign.
pub async fn check_conditional_writes(client: &Client) -> Result<()> {
    let key = format!("probe-{}", Uuid::new_v4());
    let attempt = async {
        let write = async |expected: Option<&Version>, text: &'static str| {
            client.replace(&key, expected, text.into()).await
        };
        client.write(&key, "first\n".into()).await?;
        let first = client.read(&key, 64).await?.map(|(_, version)| version);
        let first =
            first.ok_or_else(|| BucketError::Unusable("an object just written cannot be read".into()))?;
        let overwrote = write(None, "first\n").await?.is_some();
        write(Some(&first), "second\n").await?;
        let ignored_version = write(Some(&first), "third\n").await?.is_some();
        let last = client.read(&key, 64).await?;
        Ok::<_, BucketError>(
            !overwrote && !ignored_version && last.is_some_and(|(text, _)| text == "second\n"),
        )
    };
    let is_enforced = attempt.await?;
    client.delete(vec![key]).await?;
    let why = "its server does not enforce conditional writes (If-None-Match and If-Match)";
    if is_enforced { Ok(()) } else { Err(BucketError::Unusable(why.into())) }
}
