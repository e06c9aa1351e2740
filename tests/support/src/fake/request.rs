//! What the fake registry was asked.

use crate::Blob;
use crate::wire::Headers;

#[derive(Clone, Debug)]
pub struct Request {
    /// Counts the requests to one server, from 0.
    pub serial: usize,
    pub method: String,
    /// As sent: with the query, and with scheme and host if the server is used as a proxy.
    pub target: String,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    pub fn path(&self) -> &str {
        let path = self.target.split('?').next().unwrap();
        match path.strip_prefix("http://") {
            Some(host_and_path) => &host_and_path[host_and_path.find('/').unwrap()..],
            None => path,
        }
    }

    /// Every value of a parameter, from the query and from a form in the body.
    pub fn parameters(&self, name: &str) -> Vec<String> {
        let query = self.target.split_once('?').map_or("", |(_, query)| query);
        let pairs = form_urlencoded::parse(query.as_bytes()).chain(form_urlencoded::parse(&self.body));
        pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into()).collect()
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        self.parameters(name).pop()
    }

    /// The path in three parts: the repository's, then such as `manifests`, then the reference.
    pub(super) fn route(&self) -> Option<(&str, &str, &str)> {
        let (rest, reference) = self.path().rsplit_once('/')?;
        let (repository, kind) = rest.rsplit_once('/')?;
        ["manifests", "blobs", "tags", "referrers"].contains(&kind).then_some((repository, kind, reference))
    }

    pub fn repository(&self) -> Option<&str> {
        Some(self.route()?.0.split_once("/v2/")?.1)
    }

    /// The first byte, and the last if there is one, of a `Range` header.
    pub fn range(&self) -> Option<(usize, Option<usize>)> {
        let (first, last) = self.header("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().ok()))
    }

    /// The token that answers this request to a token service. It spells out its own scope.
    pub fn token(&self) -> String {
        format!("granted{}~{}", self.serial, self.parameters("scope").join("~"))
    }

    /// The scope of the token that this request carries.
    pub fn token_scope(&self) -> Option<&str> {
        Some(self.header("authorization")?.strip_prefix("Bearer granted")?.split_once('~')?.1)
    }
}

/// Words that must all occur in `METHOD target`. The empty pattern matches every request.
#[derive(Clone, Debug)]
pub struct Pattern(String);

impl Pattern {
    pub(super) fn matches(&self, request: &Request) -> bool {
        self.0.split_whitespace().all(|word| word == request.method || request.target.contains(word))
    }
}

impl From<&str> for Pattern {
    fn from(words: &str) -> Self {
        Self(words.into())
    }
}

impl From<String> for Pattern {
    fn from(words: String) -> Self {
        Self(words)
    }
}

impl From<&Blob> for Pattern {
    fn from(blob: &Blob) -> Self {
        Self(format!("GET {}", blob.digest))
    }
}
