//! The S3 bucket that replicas share. `docs/bucket.md` gives its format, and the argument for its safety.
//!
//! What is pushed, imported or pinned is named by the journal, which changes only by conditional
//! writes. What is cached lies apart, in plain objects that may vanish at any time.

mod cache;
mod client;
mod collect;
mod commit;
mod conditions;
mod content;
mod examine;
mod format;
mod health;
mod http;
mod images;
mod journal;
mod layout;
mod moving;
mod pushed;
mod repository;
mod saved;
mod search;
mod secrets;
mod shared_parts;
mod state;
#[cfg(test)]
mod tests;
mod throttle;
mod tier;
mod transfer;
mod trial;
mod trim;
mod upkeep;
mod uploads;
mod write_behind;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use self::client::Client;
pub use self::content::own_name;
pub use self::examine::{check_settings, examine};
use self::journal::Journal;
pub use self::saved::{LastKnown, unused_bucket};
pub use self::secrets::Secret;
pub use self::state::Removal;
pub use self::tier::BucketTier;
pub use self::uploads::{Piece, Upload};
use crate::config::BucketFlags;
use crate::oci::Digest;
use crate::storage::StorageError;
use crate::storage::disk::Store;

const DEFAULT_BOUND: u64 = 100 << 30;
const COMMAND_TIME_LIMIT: Duration = Duration::from_secs(10);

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

type Result<T, E = BucketError> = std::result::Result<T, E>;

pub struct Bucket {
    client: Arc<Client>,
    store: Arc<Store>,
    journal: Arc<Journal>,
    health: health::Health,
    space: trim::Space,
    backlog: write_behind::Backlog,
    saving: tokio::sync::Mutex<()>,
    /// How long what nothing refers to is left.
    grace: Duration,
}

impl Bucket {
    /// Joins the bucket, if one is named. One that does not answer is no error, unless the data
    /// directory has content to move into it. `time_limit` is how long it may make no progress.
    pub async fn for_server(
        flags: &BucketFlags,
        store: &Arc<Store>,
        time_limit: Duration,
        grace: Duration,
    ) -> anyhow::Result<Option<Arc<Self>>> {
        let Some(address) = &flags.bucket else {
            unused_bucket(store.dir.path()).inspect(|warning| tracing::warn!("{warning}"));
            return Ok(None);
        };
        let bound = flags.bucket_size.map_or(DEFAULT_BOUND, |size| size.0);
        Self::join(Client::from_env(address, time_limit)?, store, bound, grace).await.map(Some)
    }

    /// The servers' bound is not known here, and a guess at it could evict what they would keep.
    pub async fn for_command(flags: &BucketFlags, store: &Arc<Store>) -> anyhow::Result<Option<Arc<Self>>> {
        let Some(address) = &flags.bucket else { return Ok(None) };
        anyhow::ensure!(
            store.repositories.names()?.is_empty() && store.pins.images().is_empty(),
            "{} has content of its own; `pullgate serve --bucket {address}` moves that into the bucket",
            store.dir.path().display()
        );
        let bound = flags.bucket_size.map_or(u64::MAX / 4, |size| size.0);
        let bucket =
            Self::join(Client::from_env(address, COMMAND_TIME_LIMIT)?, store, bound, Duration::ZERO).await?;
        bucket.start();
        Ok(Some(bucket))
    }

    async fn join(
        client: Client,
        store: &Arc<Store>,
        bound: u64,
        grace: Duration,
    ) -> anyhow::Result<Arc<Self>> {
        let client = Arc::new(client);
        let own_images = store.pins.images();
        store.pins.mark_remote();
        let bucket = Arc::new(Self {
            journal: Arc::new(Journal::new(client.clone(), store.clone())),
            health: Default::default(),
            space: trim::Space::new(bound),
            backlog: Default::default(),
            store: store.clone(),
            saving: Default::default(),
            client,
            grace,
        });
        bucket.restore_state().await;
        if let Err(error @ BucketError::Unusable(_)) = bucket.probe().await {
            anyhow::bail!("{}: {error}", bucket.client.address);
        }
        bucket.move_in(own_images).await?;
        Ok(bucket)
    }

    /// Whether its journal has ever been read here.
    pub fn is_known(&self) -> bool {
        self.journal.view().last.is_some()
    }

    /// Why the bucket is being passed over, if it is.
    pub fn outage(&self) -> Option<String> {
        self.health.outage()
    }
}

/// Milliseconds since 1970.
fn now() -> u64 {
    crate::util::clock::since_1970().as_millis() as u64
}
