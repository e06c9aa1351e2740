//! Reads made for the operator's commands. They take the clients' routes, and leave no record of a pull.

use std::sync::Arc;

use super::{Blob, Call, Intent, PullError, Puller};
use crate::hosted::{Forget, Lookup};
use crate::oci::{Descriptor, Digest, Host, ImageName, Index, Manifest, Name, Reference, RemoteName};
use crate::resolve::Asked;
use crate::store::Pointer;

/// While this lives, some registries count as listed.
pub struct Naming<'a>(&'a Puller, Vec<Host>);

impl Drop for Naming<'_> {
    fn drop(&mut self) {
        let mut named = self.0.named.lock();
        for host in &self.1 {
            named.iter().position(|it| it == host).map(|place| named.swap_remove(place));
        }
    }
}

impl PullError {
    /// Whether the answer is that there is no such thing to be had, as opposed to there being no answer.
    pub fn is_absence(&self) -> bool {
        match self {
            Self::Upstream(failures) => !failures.is_outage(),
            Self::Busy | Self::Storage(_) => false,
            _ => true,
        }
    }
}

impl Puller {
    /// A registry that the operator names may be anywhere, like one that `registries.yaml` names.
    pub fn name_registries<'a>(&self, images: impl IntoIterator<Item = &'a ImageName>) -> Naming<'_> {
        let mut hosts: Vec<Host> = images.into_iter().map(|it| it.name.registry.clone()).collect();
        hosts.sort();
        hosts.dedup();
        self.named.lock().extend(hosts.iter().cloned());
        Naming(self, hosts)
    }

    pub(super) fn own_call(&self, name: &RemoteName) -> Call {
        let asked = Asked {
            name: Name::Plain(name.repository.clone()),
            namespace: Some(name.registry.clone()),
            host: None,
        };
        Call::new(asked, self.upstreams.loops.own_via())
    }

    /// With the reason, if it is a held copy that the upstream did not confirm.
    pub async fn image_manifest(
        self: &Arc<Self>,
        ImageName { name, reference }: &ImageName,
    ) -> Result<(Arc<Manifest>, Option<String>), PullError> {
        if let Some(manifest) = self.kept_manifest(name, reference).await {
            return Ok((manifest, None));
        }
        if let Some(digest) = self.kept_digest(name, reference)
            && let Some(manifest) = self.hosted.image_manifest(name, &digest, Lookup::Required).await?
        {
            return Ok((manifest, None));
        }
        let mut call = self.own_call(name);
        let manifest = match reference {
            Reference::Digest(digest) => self.by_digest(&mut call, name, digest, false).await?,
            Reference::Tag(tag) => self.by_pointer(&mut call, name, Pointer::Tag(tag.clone()), false).await?,
        };
        Ok((manifest, call.trace.trouble))
    }

    /// Those that are not kept. Unless it `may_dial`, as they were last seen.
    pub async fn image_referrers(
        self: &Arc<Self>,
        name: &RemoteName,
        subject: &Digest,
        may_dial: bool,
    ) -> Result<Vec<Descriptor>, PullError> {
        let pointer = Pointer::Referrers(subject.clone());
        let list = match may_dial {
            true => Some(self.by_pointer(&mut self.own_call(name), name, pointer, false).await?),
            false => self.held.tag(name, &pointer).await.map(|(_, list)| list),
        };
        let index = list.and_then(|list| serde_json::from_slice::<Index>(&list.bytes).ok());
        Ok(index.unwrap_or_default().manifests)
    }

    pub async fn image_blob(self: &Arc<Self>, name: &RemoteName, digest: &Digest) -> Result<Blob, PullError> {
        if let Some(blob) = self.blob_on_disk(name, digest).await {
            return Ok(blob.into());
        }
        // The command decides what to fetch, so nothing is prefetched.
        let (call, intent) = (&mut self.own_call(name), Intent { is_partial: true, ..Intent::WHOLE });
        match self.store.kept().holder(name, digest).and(self.hosted.remote_size(digest)) {
            Some(_) => self.download_stored(call, name, digest, intent).await,
            None => self.fetch_blob(call, name, digest, intent).await,
        }
    }

    /// Waits until a blob that has been read to its end is in the cache, or is known not to fit.
    pub async fn blob_filed(&self, name: &RemoteName, digest: &Digest) {
        if let Some(fill) = self.fills.running_for(name, digest) {
            fill.retired().await;
        }
    }

    pub async fn forget(&self, image: &ImageName) {
        self.held.forget(image).await;
    }
}
