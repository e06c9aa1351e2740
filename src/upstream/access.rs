//! Asks a registry whether a login may read something, without reading it.

use http::header::RANGE;
use http::{HeaderMap, HeaderValue};
use serde::{Deserialize, Serialize};

use super::endpoint_client::EndpointClient;
use super::failure::{Cause, Failure};
use super::incidents::{Kind, Subject};
use super::manifests::{accept, says_nothing_of_get};
use super::reply;
use crate::oci::{Digest, Reference, Tag};

/// Something in a repository to which access can be checked.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Readable {
    Tag(Tag),
    Manifest(Digest),
    Blob(Digest),
    TagList,
}

impl From<&Reference> for Readable {
    fn from(reference: &Reference) -> Self {
        match reference {
            Reference::Tag(tag) => Self::Tag(tag.clone()),
            Reference::Digest(digest) => Self::Manifest(digest.clone()),
        }
    }
}

impl Readable {
    pub fn subject(&self) -> Subject {
        match self {
            Self::Tag(tag) => Subject::manifest(tag),
            Self::Manifest(digest) => Subject::manifest(digest),
            Self::Blob(digest) => Subject::blob_size(digest),
            Self::TagList => Subject::tags(),
        }
    }
}

impl EndpointClient {
    pub async fn check_access(&self, readable: &Readable) -> Result<(), Failure> {
        let first_byte = || HeaderMap::from_iter([(RANGE, HeaderValue::from_static("bytes=0-0"))]);
        let manifest = |path| (path, Some((Kind::ManifestHead, accept())), (Kind::ManifestGet, accept()));
        let (path, head, (get, get_headers)) = match readable {
            Readable::Tag(tag) => manifest(format!("manifests/{tag}")),
            Readable::Manifest(digest) => manifest(format!("manifests/{digest}")),
            Readable::Blob(digest) => (
                format!("blobs/{digest}"),
                Some((Kind::BlobHead, HeaderMap::new())),
                (Kind::BlobGet, first_byte()),
            ),
            Readable::TagList => ("tags/list?n=1".into(), None, (Kind::List, HeaderMap::new())),
        };
        let by_head = match head {
            Some((kind, headers)) => Some(self.ask(kind, &path, headers).await),
            None => None,
        };
        let mut response = match by_head.filter(|result| !result.as_ref().is_err_and(says_nothing_of_get)) {
            Some(result) => result?,
            None => self.ask(get, &path, get_headers).await?,
        };
        reply::drain(&mut response).await;
        // A gateway may send a wrong password to a login page, which is also a 200.
        match reply::is_html(response.headers()) {
            true => {
                Err(Failure::at(response.url(), Cause::Nonsense, "a web page (text/html), perhaps a login"))
            }
            false => Ok(()),
        }
    }
}
