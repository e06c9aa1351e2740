//! Chooses where hosted content lives, and which cache tiers there are. Nothing else does.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config::BucketFlags;
use crate::hosted::{DiskStore, HostedStore, S3Store};
use crate::storage::disk::Store;
use crate::storage::s3::{Bucket, Client, unused_bucket};
use crate::tiers::peer::Peers;
use crate::tiers::s3::BucketTier;
use crate::tiers::{CacheTier, SharedCache, Tiers};
use crate::util::task::Tasks;

const DEFAULT_BUCKET_SIZE: u64 = 100 << 30;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Backends {
    pub hosted: Arc<dyn HostedStore>,
    pub tiers: Tiers,
}

impl Backends {
    pub fn new(store: &Arc<Store>, peers: Option<Arc<Peers>>, s3: Option<&S3Backend>) -> Self {
        let hosted: Arc<dyn HostedStore> = match s3 {
            Some(s3) => Arc::new(S3Store::new(s3.bucket.clone(), store.clone())),
            None => Arc::new(DiskStore::new(store.clone())),
        };
        let tiers: [Option<Arc<dyn CacheTier>>; _] =
            [peers.map(|it| it as _), s3.map(|it| it.tier.clone() as _)];
        Self { hosted, tiers: Tiers::new(tiers.into_iter().flatten()) }
    }
}

/// A bucket that this process follows and writes to.
#[derive(Clone)]
pub struct S3Backend {
    pub bucket: Arc<Bucket>,
    pub tier: Arc<BucketTier>,
}

impl S3Backend {
    /// `None` if no bucket is named. `timeout` is how long it may make no progress.
    pub async fn for_server(
        flags: &BucketFlags,
        store: &Arc<Store>,
        timeout: Duration,
        gc_grace: Duration,
        tasks: &Tasks,
    ) -> Result<Option<Self>> {
        let Some(address) = &flags.bucket else {
            unused_bucket(store.dir.path()).inspect(|warning| tracing::warn!("{warning}"));
            return Ok(None);
        };
        let bucket = Bucket::join(Client::from_env(address, timeout, tasks)?, store, gc_grace).await?;
        Ok(Some(Self::start(
            bucket,
            store,
            flags.bucket_size.map_or(DEFAULT_BUCKET_SIZE, |size| size.0),
            tasks,
        )))
    }

    /// The servers' bound is not known here, and a guess at it could evict what they would keep.
    pub async fn for_command(flags: &BucketFlags, store: &Arc<Store>, tasks: &Tasks) -> Result<Option<Self>> {
        let Some(address) = &flags.bucket else { return Ok(None) };
        ensure!(
            store.repositories.names()?.is_empty() && store.pins.images().is_empty(),
            "{} has content of its own; `pullgate serve --bucket {address}` moves that into the bucket",
            store.dir.path().display()
        );
        let bucket =
            Bucket::join(Client::from_env(address, COMMAND_TIMEOUT, tasks)?, store, Duration::ZERO).await?;
        Ok(Some(Self::start(bucket, store, flags.bucket_size.map_or(u64::MAX / 4, |size| size.0), tasks)))
    }

    fn start(bucket: Arc<Bucket>, store: &Arc<Store>, bound: u64, tasks: &Tasks) -> Self {
        let tier = Arc::new(BucketTier::new(bucket.clone(), store.clone(), bound));
        tasks.spawn("journal follower", bucket.follower.clone().run());
        tasks.spawn("bucket cache writer", tier.writer.clone().run());
        Self { bucket, tier }
    }

    /// Before a server exits.
    pub async fn flush(&self) {
        // The next start may find the bucket down, and must know of the last pushes.
        self.bucket.saved.save_state().await;
        // The disk may go with this process.
        self.tier.flush().await;
    }
}
