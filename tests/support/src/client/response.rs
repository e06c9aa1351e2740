//! A response, and the assertions that tests make about it.

use std::fmt;
use std::ops::Range;

use serde_json::Value;

use crate::Blob;
use crate::wire::Headers;

pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
    /// False if the connection ended before the body did.
    pub whole: bool,
}

impl Response {
    /// A header that must be there.
    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let Some(value) = self.headers.get(name) else { panic!("no {name} in {self:?}") };
        value
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        let Ok(document) = serde_json::from_slice(&self.body) else { panic!("not JSON: {self:?}") };
        document
    }

    /// The target of the `Link` header, if there is a next page.
    #[track_caller]
    pub fn next_page(&self) -> Option<String> {
        let (target, relation) = self.headers.get("link")?.split_once(">;").unwrap();
        assert_eq!(relation.trim(), r#"rel="next""#);
        Some(target.strip_prefix('<').unwrap().into())
    }

    /// Whether a client would take this for a success.
    pub fn is_clean_success(&self) -> bool {
        self.whole && (200..300).contains(&self.status)
    }

    #[track_caller]
    pub fn has_status(self, status: u16) -> Self {
        assert!(self.status == status && self.whole, "expected a whole {status}, got {self:?}");
        self
    }

    #[track_caller]
    pub fn has_header(self, name: &str, value: impl ToString) -> Self {
        assert_eq!(self.header(name), value.to_string(), "{name} of {self:?}");
        self
    }

    /// `detail` is what follows the cache's name in `Cache-Status`.
    #[track_caller]
    pub fn has_cache_status(self, detail: &str) -> Self {
        self.has_header("cache-status", format!("pullgate; {detail}"))
    }

    /// A 200 with exactly these bytes.
    #[track_caller]
    pub fn delivers(self, blob: &Blob) -> Self {
        assert!(
            self.status == 200 && self.whole && self.body == blob.bytes,
            "expected {blob:?}, got {self:?}"
        );
        self.has_header("docker-content-digest", &blob.digest)
    }

    /// A 206 with exactly this part.
    #[track_caller]
    pub fn delivers_range(self, blob: &Blob, range: Range<usize>) -> Self {
        let content_range = format!("bytes {}-{}/{}", range.start, range.end - 1, blob.size());
        let response = self.has_status(206).has_header("content-range", content_range);
        assert!(response.body == blob.bytes[range], "wrong bytes in {response:?}");
        response
    }

    /// A 200 that gives the size and digest, as a HEAD does.
    #[track_caller]
    pub fn describes(self, blob: &Blob) -> Self {
        self.has_status(200)
            .has_header("content-length", blob.size())
            .has_header("docker-content-digest", &blob.digest)
    }

    /// An error in the format of the distribution specification.
    #[track_caller]
    pub fn is_error(self, status: u16) -> Self {
        let response = self.has_status(status).has_header("content-type", "application/json");
        let error = &response.json()["errors"][0];
        let code = error["code"].as_str().unwrap_or_default();
        let is_code = !code.is_empty() && code.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
        assert!(is_code && error["message"].is_string(), "not an OCI error: {response:?}");
        response
    }

    #[track_caller]
    pub fn has_error(self, status: u16, code: &str) -> Self {
        let response = self.is_error(status);
        assert_eq!(response.json()["errors"][0]["code"], code, "{response:?}");
        response
    }

    /// The body contains each of `words`, in any letter case.
    #[track_caller]
    pub fn mentions(self, words: &[&str]) -> Self {
        assert_mentions(&String::from_utf8_lossy(&self.body), words);
        self
    }
}

/// Asserts that `text` contains each of `words`, in any letter case.
#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.to_lowercase().contains(&word.to_lowercase()), "{word:?} is missing from: {text}");
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ending = if self.whole { "" } else { ", unfinished" };
        write!(f, "{} {:?} ({} bytes{ending})", self.status, self.headers.0, self.body.len())?;
        match str::from_utf8(&self.body) {
            Ok(text) => write!(f, " {text:.1500}"),
            Err(_) => Ok(()),
        }
    }
}
