//! Takes into a pushed repository what the client did not upload: what it mounts, and what it
//! skipped because a HEAD found it upstream.

use std::sync::Arc;

use super::{PushError, Pusher};
use crate::oci::{Digest, Manifest, ManifestError, Name, RemoteName, Repository};
use crate::pull::{Call, Intent};
use crate::resolve::{Asked, Remote, Target};
use crate::store::Store;

/// Real indexes nest once or twice.
const MAX_INDEX_DEPTH: usize = 8;
/// They are held in memory until all are found.
const MAX_CHILDREN: usize = 256;

impl Pusher {
    /// Links a blob that is held for the repository `from`. False means that it must be uploaded.
    pub async fn mount(
        &self,
        call: &Call,
        repository: &Repository,
        digest: &Digest,
        from: Name,
    ) -> Result<bool, PushError> {
        let mut source = Call {
            asked: Asked { name: from, ..call.asked.clone() },
            via: call.via.clone(),
            trace: Default::default(),
        };
        let local = match self.puller.resolve(&mut source) {
            Ok(Target::Local(repository)) => Some(repository),
            Ok(Target::Remote(remote)) => remote.local,
            Err(_) => None,
        };
        let upstream = self.puller.remote_behind(&source.asked).map(|remote| remote.name);
        self.adopt_held_blob(repository, digest, local, upstream).await
    }

    async fn adopt_held_blob(
        &self,
        repository: &Repository,
        digest: &Digest,
        local: Option<Repository>,
        upstream: Option<RemoteName>,
    ) -> Result<bool, PushError> {
        if let Some(bucket) = self.puller.bucket() {
            bucket.refresh().await?;
            let key = digest.clone();
            let is_held = move |store: &Arc<Store>| {
                upstream.is_some_and(|name| {
                    store.holds(&name, &key) || store.kept().holder(&name, &key).is_some()
                })
            };
            let is_readable =
                local.is_some_and(|it| bucket.has_blob(&it, digest)) || self.store.run(is_held).await;
            return Ok(is_readable && bucket.adopt_blob(repository, digest).await?);
        }
        let (repository, digest) = (repository.clone(), digest.clone());
        let adopt = move |store: &Arc<Store>| {
            let is_readable = upstream.is_some_and(|name| store.holds(&name, &digest))
                || local.is_some_and(|source| matches!(store.pushed_blob(&source, &digest), Ok(Some(_))));
            Ok(is_readable && store.adopt_blob(&repository, &digest)?)
        };
        self.store.run(adopt).await
    }

    /// Gets the repository everything that `manifest` names.
    pub(super) async fn adopt_parts(
        &self,
        call: &mut Call,
        upstream: Option<&Remote>,
        repository: &Repository,
        manifest: &Arc<Manifest>,
    ) -> Result<(), PushError> {
        // Any manifest makes the repository local, so none is stored until nothing is missing.
        let mut children = Vec::new();
        if let Some(upstream) = upstream {
            self.gather(call, upstream, repository, manifest, &mut children, 0).await?;
        }
        for child in &children {
            self.store_manifest(repository, child, None).await?;
        }
        Ok(())
    }

    /// Adopts blobs, and lists the child manifests to store, each after its own children.
    async fn gather(
        &self,
        call: &mut Call,
        upstream: &Remote,
        repository: &Repository,
        manifest: &Arc<Manifest>,
        children: &mut Vec<Arc<Manifest>>,
        depth: usize,
    ) -> Result<(), PushError> {
        if depth > MAX_INDEX_DEPTH || children.len() > MAX_CHILDREN {
            let why = format!(
                "indexes are nested more than {MAX_INDEX_DEPTH} deep, or hold over {MAX_CHILDREN} manifests"
            );
            return Err(ManifestError::Malformed(why).into());
        }
        let (key, whole) = (repository.clone(), manifest.clone());
        let lacking = match self.puller.bucket() {
            Some(bucket) => bucket.refresh().await.map(|()| bucket.lacking(repository, manifest))?,
            None => self.store.run(move |store| store.lacking(&key, &whole)).await?,
        };
        for (index, part) in lacking.iter().enumerate() {
            let adopted = if !part.is_manifest {
                self.adopt_blob(call, upstream, repository, &part.digest).await
            } else if children.iter().any(|child| child.digest == part.digest) {
                Ok(())
            } else if let Some(child) = self.puller.held_manifest(&upstream.name, &part.digest).await {
                let gathered =
                    Box::pin(self.gather(call, upstream, repository, &child, children, depth + 1)).await;
                gathered.map(|()| children.push(child))
            } else {
                Err(PushError::Missing(part.digest.clone()))
            };
            match adopted {
                Err(PushError::Missing(_)) if part.foreign => {}
                Err(PushError::Missing(_)) => {
                    // The rest would likely fail too, and should not cost the client a retry each.
                    lacking[index..]
                        .iter()
                        .for_each(|part| self.puller.withdraw(&upstream.name, &part.digest));
                    return Err(PushError::Missing(part.digest.clone()));
                }
                adopted => adopted?,
            }
        }
        Ok(())
    }

    async fn adopt_blob(
        &self,
        call: &mut Call,
        upstream: &Remote,
        repository: &Repository,
        digest: &Digest,
    ) -> Result<(), PushError> {
        let name = &upstream.name;
        if self.adopt_held_blob(repository, digest, None, Some(name.clone())).await? {
            return Ok(());
        }
        let missing = || PushError::Missing(digest.clone());
        // Where no HEAD can have found it, the client has simply left it out.
        if !self.puller.may_have_vouched_for(upstream, digest) {
            return Err(missing());
        }
        let intent = Intent { is_partial: true, ..Intent::WHOLE };
        let blob = self.puller.fetch_blob(call, name, digest, intent).await.map_err(|error| {
            tracing::warn!(%repository, %digest, %error, "cannot fetch a blob that a push left out");
            missing()
        })?;
        let whole = blob.whole();
        match self.put_blob(repository, digest, blob.read(whole)).await {
            Err(PushError::Body(_)) => Err(missing()),
            result => result,
        }
    }
}
