//! Copies an image that was built or loaded in a Docker engine into the cache.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use quick_cache::sync::Cache;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::archive::{self, Contents, oci_layout::CONTAINERD_NAME};
use super::tree::Tree;
use crate::oci::{Digest, ImageName, Index, Manifest, RemoteName};
use crate::proxy::PullError;
use crate::registry::builds::{Build, Engine};
use crate::storage::StorageError;
use crate::storage::disk::{Provenance, StagedContent, Store};
use crate::upstream::docker::{DockerClient, Inspection, Refusal};
use crate::util::memo::Memo;
use crate::util::task::blocking;

const MAX_IMAGES: usize = 1024;
/// So that an engine which hangs does not delay every pull.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
enum Export {
    #[default]
    Untried,
    Pulled,
    Cached(Arc<Build>),
}

pub struct DockerEngine {
    client: Arc<DockerClient>,
    store: Arc<Store>,
    /// By the image's id. Locked while it is exported.
    exports: Cache<(RemoteName, Digest), Arc<Mutex<Export>>>,
    /// When the engine last failed, unless it has answered since.
    failed: parking_lot::Mutex<Option<Instant>>,
}

impl DockerEngine {
    pub fn new(client: Arc<DockerClient>, store: &Arc<Store>) -> Self {
        Self { client, store: store.clone(), exports: Cache::new(MAX_IMAGES), failed: Default::default() }
    }

    async fn inspect(&self, image: &ImageName) -> Option<Inspection> {
        if self.failed.lock().is_some_and(|at| at.elapsed() < PAUSE_AFTER_FAILURE) {
            return None;
        }
        let answer = self.client.inspect(image).await;
        // An engine that answers may have trouble with this image alone.
        if let Some(error) = answer.as_ref().err().and_then(|it| it.downcast_ref::<Refusal>()) {
            tracing::warn!(%image, %error, "cannot take an image from Docker");
            return None;
        }
        let former = std::mem::replace(&mut *self.failed.lock(), answer.is_err().then(Instant::now));
        match (&answer, former) {
            (Err(error), None) => {
                tracing::warn!(error = format!("{error:#}"), "Docker's images are not served")
            }
            (Ok(_), Some(_)) => tracing::info!("Docker's images are served again"),
            _ => {}
        }
        answer.ok()?
    }
}

#[async_trait]
impl Engine for DockerEngine {
    async fn has(&self, image: &ImageName) -> bool {
        self.inspect(image).await.is_some()
    }

    async fn export(&self, image: &ImageName) -> Result<Option<Arc<Build>>, PullError> {
        let Some(inspection) = self.inspect(image).await else { return Ok(None) };
        let was_pulled = was_pulled(&inspection, &image.name);
        if was_pulled == Some(true) {
            return Ok(None);
        }
        let key = (image.name.clone(), inspection.id);
        let mut state = self.exports.get_or_make(&key, Arc::default).lock_owned().await;
        let (client, store, runtime) = (self.client.clone(), self.store.clone(), Handle::current());
        // It goes on if the client leaves, so that the kubelet's next try finds the image.
        let exported = blocking(move || {
            let (name, id) = &key;
            match &*state {
                Export::Pulled if was_pulled.is_none() => {}
                Export::Cached(build) if is_cached(&store, build) => {}
                _ => {
                    let archive = StreamReader::new(runtime.block_on(client.save(id))?);
                    let archive = SyncIoBridge::new_with_handle(archive, runtime);
                    *state = cache(&store, name, id, was_pulled.is_none(), archive)?;
                }
            }
            anyhow::Ok(state.clone())
        });
        match exported.await {
            Ok(Export::Cached(build)) => Ok(Some(build)),
            Ok(_) => Ok(None),
            // It was exported only to see where it came from.
            Err(error) if was_pulled.is_none() => {
                tracing::warn!(%image, error = format!("{error:#}"), "cannot take an image from Docker");
                Ok(None)
            }
            Err(error) => {
                Err(StorageError::Unavailable(format!("cannot take {image} from Docker: {error:#}")).into())
            }
        }
    }
}

/// Whether the engine got the image from this repository, or pushed it there. `None` if only its archive can tell.
fn was_pulled(inspection: &Inspection, name: &RemoteName) -> Option<bool> {
    let is_this = |text: &str| ImageName::split(text).is_ok_and(|(it, ..)| it == *name);
    let Inspection { repo_digests, descriptor, identity, graph_driver, .. } = inspection;
    if !repo_digests.iter().flatten().any(|it| is_this(it)) {
        return Some(false);
    }
    // containerd's store lists a digest for every name, wherever the image came from.
    if descriptor.is_none() && graph_driver.as_ref().is_some_and(|it| it.data.is_some()) {
        return Some(true);
    }
    let annotations = descriptor.as_ref().and_then(|it| it.annotations.as_ref());
    if annotations.is_some_and(|it| it.contains_key(CONTAINERD_NAME)) {
        return Some(false);
    }
    identity.as_ref().map(|it| it.pull.iter().flatten().any(|it| is_source(&it.repository, name)))
}

/// containerd records a source without its port.
fn is_source(source: &str, name: &RemoteName) -> bool {
    ImageName::split(source)
        .is_ok_and(|(it, ..)| it.registry.name() == name.registry.name() && it.repository == name.repository)
}

/// An archive of the classic store has no such record, and is here only if its digests say that it was pulled.
fn names_source(contents: &Contents, name: &RemoteName) -> bool {
    let index = contents.index.as_ref().and_then(|(_, bytes)| serde_json::from_slice::<Index>(bytes).ok());
    let key = format!("containerd.io/distribution.source.{}", name.registry.name());
    let lists = |repositories: &str| repositories.split(',').any(|it| it == name.repository.as_str());
    contents.has_docker_repositories
        || index.is_none_or(|index| index.manifests.iter().filter_map(|it| it.annotation(&key)).any(lists))
}

/// Counts as a use, so that the blobs outlast the pull.
fn is_cached(store: &Store, build: &Build) -> bool {
    build.blobs.iter().all(|digest| matches!(store.blobs.find(digest), Ok(Some(_))))
}

fn cache(
    store: &Store,
    name: &RemoteName,
    id: &Digest,
    may_be_pulled: bool,
    input: impl Read,
) -> Result<Export> {
    let staged = StagedContent::new(&store.blobs, Box::new(|_| None));
    let mut contents = archive::read(input, &mut |content, claimed| match claimed {
        // Most layers of a rebuild are here already, and were verified when they came.
        Some(digest) if staged.size_of(digest).is_some() => {
            io::copy(content, &mut io::sink()).map(|_| digest.clone())
        }
        _ => staged.receive(content, claimed),
    });
    contents.error.take().map_or(Ok(()), Err)?;
    if may_be_pulled && names_source(&contents, name) {
        return Ok(Export::Pulled);
    }
    let mut entries = archive::entries(&contents, &staged, |_| {})?;
    // The image's referrers may be listed too.
    let entry =
        entries.swap_remove(entries.iter().position(|it| it.digest.as_ref().ok() == Some(id)).unwrap_or(0));
    let load = |digest: &Digest, media_type: Option<&str>| {
        let parse = |bytes| Manifest::parse(bytes, digest.clone(), media_type).map(Arc::new);
        staged.document(digest).map(parse).transpose()
    };
    let root = load(&entry.digest?, entry.media_type.as_deref())?.context("its manifest is missing")?;
    let is_whole =
        |it: &Arc<Manifest>| it.blobs().all(|part| part.foreign || staged.size_of(&part.digest).is_some());
    let tree =
        Tree::walk(root.clone(), &mut |it| Ok(load(&it.digest, Some(&it.media_type))?.filter(is_whole)))?;
    ensure!(!tree.is_hollow(), "Docker has none of its platforms");

    let provenance = |media_type| Provenance { name: name.clone(), supplier: None, media_type };
    for digest in tree.blobs().into_keys() {
        staged.add_to_cache(digest, &provenance(None))?;
    }
    for manifest in &tree.manifests {
        staged.add_to_cache(&manifest.digest, &provenance(Some(manifest.media_type.clone())))?;
    }
    Ok(Export::Cached(Arc::new(Build {
        root,
        manifests: tree.manifests.iter().map(|it| (it.digest.clone(), it.clone())).collect(),
        blobs: tree.blobs().into_keys().cloned().collect(),
    })))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::oci::Algorithm;

    /// The tests with real engines end at Docker 28.
    #[test]
    fn docker_29_says_where_an_image_was_pulled_from_without_an_export() {
        let id = Digest::of(Algorithm::Sha256, b"");
        let judge = |identity| {
            let answer = json!({
                "Id": id, "RepoDigests": [format!("r.test:5000/app@{id}")], "Descriptor": {}, "Identity": identity
            });
            was_pulled(&serde_json::from_value(answer).unwrap(), &"r.test:5000/app".parse().unwrap())
        };
        assert_eq!(judge(json!({"Pull": [{"Repository": "r.test/app"}]})), Some(true));
        assert_eq!(judge(json!({"Pull": [{"Repository": "r.test/other"}]})), Some(false));
        assert_eq!(judge(json!({"Build": [{"Ref": "x"}]})), Some(false));
        assert_eq!(judge(json!(null)), None);
    }
}
