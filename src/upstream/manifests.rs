//! Fetching manifests and checking tags.

use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};

use super::endpoint_client::EndpointClient;
use super::failure::{Cause, Failure};
use super::incidents::Kind;
use super::reply;
use crate::oci::{
    Algorithm, Digest, MANIFEST_TYPES, MAX_MANIFEST_BYTES, Manifest, ManifestError, Reference, Tag,
};
use crate::util::buffer::Buffer;

/// Always our own full list: a client's narrower one could flatten an index for everyone.
pub(super) fn accept() -> HeaderMap {
    let list = HeaderValue::try_from(format!("{}, */*", MANIFEST_TYPES.join(", ")));
    list.into_iter().map(|list| (ACCEPT, list)).collect()
}

/// Nexus has answered HEAD with 404 and 405, and CentOS's registry with 403.
pub(super) fn says_nothing_of_get(head: &Failure) -> bool {
    head.status.is_some_and(|status| matches!(status.as_u16(), 400 | 403..=405 | 501))
}

fn claimed_digest(headers: &HeaderMap) -> Option<Digest> {
    reply::header(headers, "docker-content-digest")?.parse().ok()
}

impl EndpointClient {
    /// Where a tag points, by a HEAD, which costs no quota. `None` means that only a GET can tell.
    pub async fn tag_digest(&self, tag: &Tag) -> Result<Option<Digest>, Failure> {
        match self.ask(Kind::ManifestHead, &format!("manifests/{tag}"), accept()).await {
            Ok(response) => Ok(claimed_digest(response.headers())),
            Err(failure) if says_nothing_of_get(&failure) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    pub async fn manifest(&self, reference: &Reference) -> Result<Manifest, Failure> {
        let mut response = self.ask(Kind::ManifestGet, &format!("manifests/{reference}"), accept()).await?;
        let mut buffer = Buffer::new(MAX_MANIFEST_BYTES);
        self.read_document(&mut response, &mut buffer).await?;
        let bytes = buffer.to_bytes();
        self.fetched_bytes().inc_by(bytes.len() as u64);
        let (url, headers) = (response.url(), response.headers());
        let expected = match reference {
            Reference::Digest(digest) => Some(digest.clone()),
            Reference::Tag(_) => claimed_digest(headers),
        };
        let digest = Digest::of(expected.as_ref().map_or(Algorithm::Sha256, Digest::algorithm), &bytes);
        let is_proven = expected.as_ref() == Some(&digest);
        match (Manifest::parse(bytes, digest, reply::header(headers, CONTENT_TYPE)), expected) {
            // A signed schema 1 manifest never hashes to its digest.
            (Err(error @ ManifestError::SchemaOne), _) => Err(Failure::at(url, Cause::Unsupported, error)),
            // A client may look for a blob's digest here first.
            (Err(error), _) if is_proven => Err(Failure::at(url, Cause::NotFound, error)),
            (Err(_), _) if reply::is_html(headers) => Err(Failure::at(
                url,
                Cause::Nonsense,
                "a web page (text/html), perhaps a login, instead of a manifest",
            )),
            (Err(error), _) => Err(Failure::at(url, Cause::Nonsense, error)),
            (Ok(manifest), Some(expected)) if !is_proven => Err(Failure::at(
                url,
                Cause::Nonsense,
                format!("the manifest has digest {}, not {expected}", manifest.digest),
            )),
            (Ok(manifest), _) => Ok(manifest),
        }
    }
}
