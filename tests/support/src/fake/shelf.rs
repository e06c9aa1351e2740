//! The fake registry's content, and its replies when no script interferes.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::{Reply, Request};
use crate::{Blob, Index};

/// What a registry does with a `Range` header.
#[derive(Clone, Copy, Debug, Default)]
pub enum Ranges {
    #[default]
    Honoured,
    Ignored,
    /// With this status.
    Refused(u16),
}

#[derive(Default)]
pub(super) struct Shelf {
    /// By path, such as `/v2/team/app`.
    repositories: HashMap<String, Repository>,
    pub ranges: Ranges,
}

#[derive(Default)]
struct Repository {
    blobs: HashMap<String, Blob>,
    /// By digest and by tag.
    manifests: BTreeMap<String, Blob>,
}

impl Shelf {
    pub fn add_blob(&mut self, repository: &str, blob: &Blob) {
        self.repository(repository).blobs.insert(blob.digest.clone(), blob.clone());
    }

    pub fn add_manifest(&mut self, repository: &str, reference: &str, manifest: &Blob) {
        let entries = [reference, &manifest.digest].map(|key| (key.to_owned(), manifest.clone()));
        self.repository(repository).manifests.extend(entries);
    }

    fn repository(&mut self, name: &str) -> &mut Repository {
        let path = if name.starts_with('/') { name.into() } else { format!("/v2/{name}") };
        self.repositories.entry(path).or_default()
    }

    pub fn answer(&self, request: &Request) -> Reply {
        let Some((path, kind, reference)) = request.route() else {
            return match request.path() {
                path if path.ends_with("/token") => {
                    Reply::json(200, &json!({ "token": request.token(), "expires_in": 300 }))
                }
                path if path.ends_with('/') => Reply::json(200, &json!({})),
                _ => Reply::with_content(404, "text/plain", "no such page"),
            };
        };
        let Some(repository) = self.repositories.get(path) else { return Reply::error(404, "NAME_UNKNOWN") };
        match kind {
            "manifests" => match repository.manifests.get(reference) {
                Some(manifest) => whole(manifest),
                None => Reply::error(404, "MANIFEST_UNKNOWN"),
            },
            "blobs" => match repository.blobs.get(reference) {
                Some(blob) => self.blob(blob, request),
                None => Reply::error(404, "BLOB_UNKNOWN"),
            },
            "tags" => repository.tags(request),
            _ => repository.referrers(reference, request),
        }
    }

    fn blob(&self, blob: &Blob, request: &Request) -> Reply {
        let mut reply = whole(blob).header("content-type", "application/octet-stream");
        let size = blob.size();
        match (request.range(), self.ranges) {
            (None, _) | (_, Ranges::Ignored) => reply,
            (_, Ranges::Refused(status)) => {
                Reply::with_content(status, "application/xml", "<Error><Code>InvalidRange</Code></Error>")
            }
            (Some((first, _)), _) if first >= size => {
                Reply::status(416).header("content-range", format!("bytes */{size}"))
            }
            (Some((first, last)), Ranges::Honoured) => {
                let last = last.unwrap_or(size).min(size - 1);
                reply.status = 206;
                reply
                    .header("content-range", format!("bytes {first}-{last}/{size}"))
                    .body(blob.bytes.slice(first..=last))
            }
        }
    }
}

impl Repository {
    fn tags(&self, request: &Request) -> Reply {
        let last = request.parameter("last").unwrap_or_default();
        let limit = request.parameter("n").map_or(usize::MAX, |n| n.parse().unwrap());
        let mut rest = self.manifests.keys().filter(|key| !key.contains(':') && **key > last);
        let page: Vec<_> = rest.by_ref().take(limit).collect();
        let reply = Reply::json(200, &json!({ "name": request.repository(), "tags": page }));
        match rest.next().and(page.last()) {
            Some(last) => {
                reply.header("link", format!(r#"<{}?n={limit}&last={last}>; rel="next""#, request.path()))
            }
            None => reply,
        }
    }

    fn referrers(&self, subject: &str, request: &Request) -> Reply {
        let filter = request.parameter("artifactType");
        let describe = |(key, manifest): (&String, &Blob)| {
            let document: Value = serde_json::from_slice(&manifest.bytes).ok()?;
            let mut descriptor = manifest.descriptor();
            descriptor["artifactType"] = document["artifactType"].clone();
            let wanted = filter.as_ref().is_none_or(|filter| document["artifactType"] == *filter);
            (wanted && *key == manifest.digest && document["subject"]["digest"] == subject)
                .then_some(descriptor)
        };
        let index = Index::listing(self.manifests.iter().filter_map(describe).collect());
        let reply = Reply::with_content(200, &index.media_type, index.bytes);
        if filter.is_some() { reply.header("oci-filters-applied", "artifactType") } else { reply }
    }
}

fn whole(blob: &Blob) -> Reply {
    Reply::with_content(200, &blob.media_type, blob.bytes.clone())
        .header("docker-content-digest", &blob.digest)
}
