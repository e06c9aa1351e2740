//! Chooses where hosted content lives, and which cache tiers there are. Nothing else does.

use std::sync::Arc;

use crate::hosted::{DiskStore, HostedStore, S3Store};
use crate::storage::disk::Store;
use crate::storage::s3::{Bucket, BucketTier};
use crate::tiers::peer::Peers;
use crate::tiers::{CacheTier, Tiers};

pub struct Backends {
    pub hosted: Arc<dyn HostedStore>,
    pub tiers: Tiers,
}

impl Backends {
    pub fn new(store: &Arc<Store>, peers: Option<Arc<Peers>>, bucket: Option<Arc<Bucket>>) -> Self {
        let hosted: Arc<dyn HostedStore> = match bucket.clone() {
            Some(bucket) => Arc::new(S3Store::new(bucket, store.clone())),
            None => Arc::new(DiskStore::new(store.clone())),
        };
        let tiers: [Option<Arc<dyn CacheTier>>; _] =
            [peers.map(|it| it as _), bucket.map(|it| Arc::new(BucketTier(it)) as _)];
        Self { hosted, tiers: Tiers::new(tiers.into_iter().flatten()) }
    }
}
