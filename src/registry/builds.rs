//! `--docker-socket`: images that were built or loaded in a Docker engine come before those of any registry.
//!
//! Their bytes are in the cache, but their tags are not. So each pull asks the engine, and a name that the engine
//! no longer has means the registry's image again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::Reader;
use super::admission::require_none;
use super::transfers::QUIET;
use crate::oci::{Digest, Host, ImageName, Manifest, Reference, RemoteName, Tag};
use crate::proxy::{Blob, Intent, Outcome, PullError, RequestContext};
use crate::routing::{Caller, Target};

/// Older ones are still served by digest, as any cached image is.
const MAX_BUILDS: usize = 256;

#[async_trait]
pub trait Engine: Send + Sync {
    /// Whether it has any image of this name.
    async fn has(&self, image: &ImageName) -> bool;

    /// Puts the image in the cache. `None` if the engine has none, has pulled it, or does not answer.
    async fn export(&self, image: &ImageName) -> Result<Option<Arc<Build>>, PullError>;
}

pub struct Build {
    pub root: Arc<Manifest>,
    pub manifests: HashMap<Digest, Arc<Manifest>>,
    pub blobs: HashSet<Digest>,
}

pub struct Builds {
    engine: Box<dyn Engine>,
    /// Latest first.
    served: Mutex<VecDeque<Served>>,
}

struct Served {
    image: ImageName,
    build: Arc<Build>,
    last_request: Instant,
}

impl Builds {
    pub fn new(engine: impl Engine + 'static) -> Self {
        Self { engine: Box::new(engine), served: Mutex::default() }
    }

    /// What each tag stood for when it was last served.
    pub fn tags(&self) -> HashMap<ImageName, Digest> {
        self.served.lock().iter().rev().map(|it| (it.image.clone(), it.build.root.digest.clone())).collect()
    }

    /// The manifests and blobs of the builds whose pulls may be under way.
    pub fn in_use(&self, is_being_read: impl Fn(&Digest) -> bool) -> HashSet<Digest> {
        let served = self.served.lock();
        let in_use = served
            .iter()
            .filter(|it| it.last_request.elapsed() < QUIET || it.build.blobs.iter().any(&is_being_read));
        in_use.flat_map(|it| it.build.manifests.keys().chain(&it.build.blobs)).cloned().collect()
    }

    fn find<T>(&self, names: &[RemoteName], look: impl Fn(&Build) -> Option<T>) -> Option<T> {
        let mut served = self.served.lock();
        let mut named = served.iter_mut().filter(|it| names.contains(&it.image.name));
        named.find_map(|it| look(&it.build).inspect(|_| it.last_request = Instant::now()))
    }

    async fn tagged(&self, names: &[RemoteName], tag: &Tag) -> Result<Option<Arc<Manifest>>, PullError> {
        for image in names.iter().map(|name| ImageName::tagged(name, tag.clone())) {
            if let Some(build) = self.engine.export(&image).await? {
                let mut served = self.served.lock();
                served.retain(|it| it.image != image || it.build.root.digest != build.root.digest);
                served.truncate(MAX_BUILDS - 1);
                served.push_front(Served { image, build: build.clone(), last_request: Instant::now() });
                return Ok(Some(build.root.clone()));
            }
        }
        Ok(None)
    }
}

/// The name as the client's user wrote it, if that began with one of this server's own.
fn own_name(request: &RequestContext, host: Option<&Host>) -> Option<RemoteName> {
    Some(RemoteName::new(host?.clone().canonical(), request.requested.name.whole()?.clone()))
}

/// A client leaves out of a push whatever a HEAD finds.
fn may_be_pushing(request: &RequestContext, target: &Target, is_head: bool) -> bool {
    is_head && request.requested.namespace.is_none() && target.pushed_as().is_some()
}

impl Reader {
    /// What the engine may call the repository. Its images have no signatures.
    fn engine_names(&self, request: &RequestContext, target: &Target) -> Vec<RemoteName> {
        let own =
            own_name(request, request.requested.namespace.as_ref()).filter(|_| target.pushed_as().is_some());
        let policy = self.admission.policy.get();
        let is_allowed = |name: &&RemoteName| {
            !name.is_private
                && self.router.permit(request.caller, name).is_ok()
                && policy.rule_for(name).is_none_or(|rule| rule.signers.is_empty() || rule.only_warns)
        };
        let upstream = match target {
            Target::Remote(remote) => Some(&remote.name).filter(is_allowed).cloned(),
            Target::Local(_) => None,
        };
        own.into_iter().chain(upstream).filter(|_| request.caller == Caller::Client).collect()
    }

    pub(super) async fn built_manifest(
        &self,
        builds: &Builds,
        request: &mut RequestContext,
        target: &Target,
        reference: &Reference,
        is_head: bool,
    ) -> Result<Option<Arc<Manifest>>, PullError> {
        let (names, may_be_pushing) =
            (self.engine_names(request, target), may_be_pushing(request, target, is_head));
        let found = match reference {
            Reference::Digest(_) if may_be_pushing => None,
            Reference::Digest(digest) => builds.find(&names, |build| build.manifests.get(digest).cloned()),
            Reference::Tag(tag) => match own_name(request, request.requested.host.as_ref()) {
                Some(own)
                    if may_be_pushing && builds.engine.has(&ImageName::tagged(&own, tag.clone())).await =>
                {
                    None
                }
                _ => builds.tagged(&names, tag).await?,
            },
        };
        let Some(manifest) = found else { return Ok(None) };
        let policy = self.admission.policy.get();
        let by_name = names.iter().find_map(|name| policy.denial_of_name(name, reference));
        require_none(&manifest.digest, by_name.or_else(|| policy.denial_of_manifest(&manifest)))?;
        (request.trace.outcome, request.trace.is_built) = (Some(Outcome::Local), true);
        Ok(Some(manifest))
    }

    pub(super) async fn built_blob(
        &self,
        builds: &Builds,
        request: &mut RequestContext,
        target: &Target,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Option<Blob>, PullError> {
        let names = self.engine_names(request, target);
        if may_be_pushing(request, target, intent.is_head)
            || builds.find(&names, |build| build.blobs.get(digest).map(drop)).is_none()
        {
            return Ok(None);
        }
        let digest = digest.clone();
        let stored = self.store.run(move |store| store.blobs.find(&digest)).await?;
        Ok(stored.inspect(|_| request.trace.outcome = Some(Outcome::Local)).map(Blob::from))
    }
}
