//! The specification's error codes, and the error for text that is not what it should be.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Code {
    BlobUnknown,
    BlobUploadInvalid,
    BlobUploadUnknown,
    DigestInvalid,
    ManifestBlobUnknown,
    ManifestInvalid,
    ManifestUnknown,
    NameInvalid,
    NameUnknown,
    SizeInvalid,
    Unauthorized,
    Denied,
    Unsupported,
    #[serde(rename = "TOOMANYREQUESTS")]
    TooManyRequests,
    /// The specification has no code for a server's own failure; clients know this one from the
    /// reference registry.
    Unavailable,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid {what} {text:?}: {why}")]
pub struct Invalid {
    what: &'static str,
    text: String,
    why: &'static str,
}

impl Invalid {
    pub fn new(what: &'static str, text: &str, why: &'static str) -> Self {
        Self { what, text: excerpt(text), why }
    }
}

/// As much of outside text as belongs in a message, on one line.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 300;
    let mut chars = text.trim().chars().map(|c| if c.is_control() { ' ' } else { c });
    let mut start: String = chars.by_ref().take(MAX_CHARS).collect();
    if chars.next().is_some() {
        start.push('…');
    }
    start
}
