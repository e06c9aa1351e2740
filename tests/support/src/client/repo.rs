//! Pulling from and pushing to one repository.

use super::{Call, Client, Response};
use crate::media_type::{DOCKER_LIST, DOCKER_MANIFEST, OCI_INDEX, OCI_MANIFEST};
use crate::{Blob, Image, Index};

#[derive(Clone)]
pub struct Repo {
    client: Client,
    name: String,
    ns: Option<String>,
}

impl Repo {
    pub(super) fn new(client: Client, name: &str) -> Self {
        Self { client, name: name.into(), ns: None }
    }

    /// Adds `?ns=` to every request, as containerd does.
    pub fn ns(self, registry: impl ToString) -> Self {
        Self { ns: Some(form_urlencoded::byte_serialize(registry.to_string().as_bytes()).collect()), ..self }
    }

    /// `path` is what follows `/v2/<name>/`.
    pub fn call(&self, method: &str, path: &str) -> Call {
        let target = format!("/v2/{}/{path}", self.name);
        match &self.ns {
            Some(ns) => self.client.call(method, &with_parameter(&target, "ns", ns)),
            None => self.client.call(method, &target),
        }
    }

    pub fn manifest_call(&self, method: &str, reference: &str) -> Call {
        let accept = [DOCKER_MANIFEST, DOCKER_LIST, OCI_MANIFEST, OCI_INDEX, "*/*"].join(", ");
        self.call(method, &format!("manifests/{reference}")).header("accept", accept)
    }

    pub fn blob_call(&self, method: &str, blob: &Blob) -> Call {
        self.call(method, &format!("blobs/{}", blob.digest))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        self.call("GET", path).send()
    }

    #[track_caller]
    pub fn manifest(&self, reference: &str) -> Response {
        self.manifest_call("GET", reference).send()
    }

    #[track_caller]
    pub fn head_manifest(&self, reference: &str) -> Response {
        self.manifest_call("HEAD", reference).send()
    }

    #[track_caller]
    pub fn delete_manifest(&self, reference: &str) -> Response {
        self.manifest_call("DELETE", reference).send()
    }

    #[track_caller]
    pub fn blob(&self, blob: &Blob) -> Response {
        self.blob_call("GET", blob).send()
    }

    #[track_caller]
    pub fn head_blob(&self, blob: &Blob) -> Response {
        self.blob_call("HEAD", blob).send()
    }

    #[track_caller]
    pub fn referrers(&self, subject: &Blob) -> Response {
        self.get(&format!("referrers/{}", subject.digest))
    }

    /// Asserts that the blob arrives unchanged.
    #[track_caller]
    pub fn pull_blob(&self, blob: &Blob) -> Response {
        self.blob(blob).delivers(blob)
    }

    /// Asserts that `reference` gives exactly this manifest.
    #[track_caller]
    pub fn pull_manifest(&self, reference: &str, manifest: &Blob) -> Response {
        self.manifest(reference).delivers(manifest).has_header("content-type", &manifest.media_type)
    }

    /// Asserts that the manifest and every blob arrive unchanged.
    #[track_caller]
    pub fn pull(&self, reference: &str, image: &Image) {
        self.pull_manifest(reference, &image.manifest);
        for blob in image.blobs() {
            self.pull_blob(blob);
        }
    }

    #[track_caller]
    pub fn pull_index(&self, reference: &str, index: &Index) {
        self.pull_manifest(reference, &index.manifest);
        for image in &index.images {
            self.pull(&image.manifest.digest, image);
        }
    }

    /// Opens an upload session and returns its location.
    #[track_caller]
    pub fn start_upload(&self) -> String {
        self.call("POST", "blobs/uploads/").body("").send().has_status(202).header("location").into()
    }

    /// The PUT that closes the session at `location`, as yet without a body.
    pub fn closing_call(&self, location: &str, blob: &Blob) -> Call {
        self.client.call("PUT", &with_parameter(location, "digest", &blob.digest.replace(':', "%3A")))
    }

    /// POST, then PUT.
    #[track_caller]
    pub fn upload(&self, blob: &Blob) -> Response {
        self.closing_call(&self.start_upload(), blob).body(blob.bytes.clone()).send()
    }

    /// The upload in a single POST.
    pub fn post_call(&self, blob: &Blob) -> Call {
        self.call("POST", &format!("blobs/uploads/?digest={}", blob.digest)).body(blob.bytes.clone())
    }

    #[track_caller]
    pub fn mount(&self, blob: &Blob, from: &str) -> Response {
        self.call("POST", &format!("blobs/uploads/?mount={}&from={from}", blob.digest)).body("").send()
    }

    pub fn put_manifest_call(&self, reference: &str, manifest: &Blob) -> Call {
        let call = self.call("PUT", &format!("manifests/{reference}"));
        call.header("content-type", &manifest.media_type).body(manifest.bytes.clone())
    }

    #[track_caller]
    pub fn put_manifest(&self, reference: &str, manifest: &Blob) -> Response {
        self.put_manifest_call(reference, manifest).send()
    }

    #[track_caller]
    pub fn push_blobs(&self, image: &Image) {
        for blob in image.blobs() {
            self.upload(blob).has_status(201);
        }
    }

    /// Uploads every blob, then the manifest, and asserts that all are accepted.
    #[track_caller]
    pub fn push(&self, reference: &str, image: &Image) -> Response {
        self.push_blobs(image);
        self.put_manifest(reference, &image.manifest).has_status(201)
    }

    #[track_caller]
    pub fn push_by_digest(&self, image: &Image) -> Response {
        self.push(&image.manifest.digest, image)
    }
}

fn with_parameter(target: &str, name: &str, value: &str) -> String {
    format!("{target}{}{name}={value}", if target.contains('?') { '&' } else { '?' })
}
