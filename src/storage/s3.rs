//! The S3 bucket that replicas share. `docs/bucket.md` gives its format, and the argument for its safety.
//!
//! What is pushed, imported or pinned is named by the journal, which changes only by conditional
//! writes. What is cached lies apart, in plain objects that may vanish at any time.

mod client;
mod collect;
mod conditions;
mod examine;
mod follower;
mod format;
mod health;
mod http;
mod images;
mod journal;
mod journal_names;
pub mod layout;
mod maintenance;
mod moving;
mod objects;
mod pruning;
mod removals;
mod repositories;
mod repository_state;
mod saved;
mod secrets;
mod settings;
mod state;
#[cfg(test)]
mod tests;
mod throttle;
mod transfer;
mod uploads;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use self::client::{Client, Listed, Reading, Version, seal};
pub use self::examine::{check_settings, examine};
use self::follower::Follower;
use self::health::Health;
pub use self::health::PULL_TIMEOUT;
use self::images::Images;
use self::journal::Journal;
use self::objects::Objects;
use self::pruning::Pruning;
use self::removals::Removals;
use self::repositories::Repositories;
use self::saved::SavedFiles;
pub use self::saved::{LastKnown, unused_bucket};
pub use self::secrets::SharedKey;
pub use self::state::Removal;
use self::uploads::Uploads;
pub use self::uploads::{Piece, UploadSession};
use crate::oci::Digest;
use crate::storage::StorageError;
use crate::storage::disk::Store;
pub use crate::util::clock::milliseconds_now as now;

#[derive(Debug, thiserror::Error)]
pub enum BucketError {
    #[error("the bucket is unavailable: {0}")]
    Unavailable(String),
    #[error("the bucket's object {0} is damaged or missing")]
    Damaged(String),
    #[error("the bucket's copy of {0} is damaged or missing; push, import or pin it again")]
    Lost(Digest),
    /// Trying again will not help.
    #[error("the bucket cannot be used: {0}")]
    Unusable(String),
    #[error("the bucket does not have {0}")]
    Missing(Digest),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl BucketError {
    fn cause(&self) -> String {
        match self {
            Self::Unavailable(cause) => cause.clone(),
            other => other.to_string(),
        }
    }
}

impl From<BucketError> for StorageError {
    fn from(error: BucketError) -> Self {
        match error {
            BucketError::Lost(_) => Self::Lost(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

/// One failure can be the result of many requests.
impl Clone for BucketError {
    fn clone(&self) -> Self {
        match self {
            Self::Unavailable(cause) => Self::Unavailable(cause.clone()),
            Self::Damaged(key) => Self::Damaged(key.clone()),
            Self::Lost(digest) => Self::Lost(digest.clone()),
            Self::Unusable(cause) => Self::Unusable(cause.clone()),
            Self::Missing(digest) => Self::Missing(digest.clone()),
            Self::Disk(error) => Self::Disk(io::Error::new(error.kind(), error.to_string())),
        }
    }
}

pub type Result<T, E = BucketError> = std::result::Result<T, E>;

/// Puts the parts together. Each owns its state, and uses only those listed before it.
pub struct Bucket {
    pub client: Arc<Client>,
    store: Arc<Store>,
    journal: Arc<Journal>,
    pub health: Arc<Health>,
    pub follower: Arc<Follower>,
    pub saved: Arc<SavedFiles>,
    pub removals: Removals,
    pub objects: Arc<Objects>,
    pub repositories: Arc<Repositories>,
    pub uploads: Uploads,
    pub images: Images,
    pub pruning: Pruning,
}

impl Bucket {
    /// A bucket that does not answer is no error, unless the data directory has content to move into it.
    /// Collection leaves what nothing refers to for `grace`.
    pub async fn join(client: Client, store: &Arc<Store>, grace: Duration) -> anyhow::Result<Arc<Self>> {
        let own_images = store.pins.images();
        store.pins.mark_remote();
        let bucket = Self::restore(Arc::new(client), store.clone(), grace).await;
        if let Err(error @ BucketError::Unusable(_)) = bucket.follower.probe().await {
            anyhow::bail!("{}: {error}", bucket.client.address);
        }
        moving::move_in(&bucket, own_images).await?;
        Ok(Arc::new(bucket))
    }

    /// With the state that the data directory last saved.
    async fn restore(client: Arc<Client>, store: Arc<Store>, grace: Duration) -> Self {
        let journal = Arc::new(Journal::new(client.clone(), store.pins.clone()));
        let saved = Arc::new(SavedFiles::new(store.dir.path(), journal.clone()));
        saved.restore_state().await;
        let health = Arc::<Health>::default();
        let follower = Arc::new(Follower::new(journal.clone(), health.clone()));
        let objects = Arc::new(Objects {
            client: client.clone(),
            journal: journal.clone(),
            health: health.clone(),
            follower: follower.clone(),
            store: store.clone(),
        });
        let repositories = Arc::new(Repositories {
            client: client.clone(),
            journal: journal.clone(),
            health: health.clone(),
            follower: follower.clone(),
            objects: objects.clone(),
            store: store.clone(),
            grace,
        });
        let uploads = Uploads {
            client: client.clone(),
            journal: journal.clone(),
            repositories: repositories.clone(),
            store: store.clone(),
        };
        let images = Images {
            client: client.clone(),
            journal: journal.clone(),
            follower: follower.clone(),
            objects: objects.clone(),
            store: store.clone(),
        };
        let removals = Removals::load(journal.clone(), saved.clone()).await;
        Self {
            pruning: Pruning { journal: journal.clone() },
            client,
            store,
            journal,
            health,
            follower,
            saved,
            removals,
            objects,
            repositories,
            uploads,
            images,
        }
    }
}
