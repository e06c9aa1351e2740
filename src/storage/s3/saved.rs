//! What a replica keeps on its disk about the bucket, so that it can start while the bucket is down.
//! All of it may be lost.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::{seal, unseal};
use super::journal::{Journal, View};
use super::state::State;
use crate::oci::{Digest, ImageName, Reference, Repository};
use crate::storage::disk::PinnedImage;
use crate::util::files::write_private;
use crate::util::task::blocking;

const DIRECTORY: &str = "bucket";
const ADDRESS: &str = "address";
const STATE: &str = "state";

/// A warning for one who opens a replica's data directory without `--bucket`.
pub fn unused_bucket(data_dir: &Path) -> Option<String> {
    let directory = data_dir.join(DIRECTORY);
    let address: String = unseal(&std::fs::read(directory.join(ADDRESS)).ok()?)?;
    Some(format!(
        "the data directory was a replica of {address}, whose content is neither seen nor changed without \
         --bucket; delete {} if that is meant",
        directory.display()
    ))
}

/// The state as a replica last saved it.
pub struct LastKnown(State);

impl LastKnown {
    pub fn read(data_dir: &Path) -> Option<Self> {
        unseal(&std::fs::read(data_dir.join(DIRECTORY).join(STATE)).ok()?).map(|view: View| Self(view.state))
    }

    pub fn is_pushed(&self, repository: &Repository) -> bool {
        self.0.is_pushed(repository)
    }

    pub fn pushed(&self, repository: &Repository, reference: &Reference) -> Option<Digest> {
        self.0.manifest(repository, reference).map(|(digest, _)| digest.clone())
    }

    pub fn images(&self) -> &HashMap<ImageName, Arc<PinnedImage>> {
        &self.0.images
    }
}

pub struct SavedFiles {
    directory: PathBuf,
    journal: Arc<Journal>,
    /// Held while the state is saved, or an older one could be written last.
    saving: tokio::sync::Mutex<()>,
}

impl SavedFiles {
    pub(super) fn new(data_dir: &Path, journal: Arc<Journal>) -> Self {
        Self { directory: data_dir.join(DIRECTORY), journal, saving: Default::default() }
    }

    pub async fn load<T: DeserializeOwned + Send + 'static>(&self, name: &str) -> Option<T> {
        let path = self.directory.join(name);
        blocking(move || unseal(&std::fs::read(path).ok()?)).await
    }

    pub fn save<T: Serialize>(&self, name: &str, value: &T) -> impl Future<Output = ()> + use<T> {
        let (path, bytes) = (self.directory.join(name), seal(value).map_err(io::Error::other));
        blocking(move || {
            if let Err(error) = bytes.and_then(|bytes| write_private(&path, &bytes)) {
                tracing::warn!(path = %path.display(), %error, "cannot save what is known of the bucket");
            }
        })
    }

    pub(super) async fn restore_state(&self) {
        let address = self.journal.client.address.to_string();
        if self.load::<String>(ADDRESS).await.as_ref() != Some(&address) {
            let directory = self.directory.clone();
            let _ = blocking(move || std::fs::remove_dir_all(directory)).await;
            self.save(ADDRESS, &address).await;
        }
        self.journal.install(self.load::<View>(STATE).await.unwrap_or_default());
    }

    pub async fn save_state(self: &Arc<Self>) {
        let _alone = self.saving.lock().await;
        let files = self.clone();
        blocking(move || files.save(STATE, &*files.journal.view())).await.await;
    }
}
