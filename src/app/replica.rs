//! What a server does to be one of several over a bucket: it takes on their keys, and keeps in step.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::api::Api;
use crate::config::Reload;
use crate::net::Authority;
use crate::storage::s3::{Bucket, SharedKey};
use crate::util::task::{Tasks, blocking};

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// The file that has the key while the bucket is down.
const TOKEN_KEY: &str = "token-key";

pub struct Replica {
    pub bucket: Arc<Bucket>,
    pub api: Arc<Api>,
    /// The directory of our own CA, if there is one, and what must be loaded again when it changes.
    pub authority: Option<(PathBuf, Arc<dyn Reload>)>,
}

impl Replica {
    /// Returns once clients can be served. A bucket that is down does not delay that.
    pub async fn start(self, tasks: &Tasks) {
        let saved: Option<String> = self.bucket.saved.load(TOKEN_KEY).await;
        saved.inspect(|key| self.api.tokens.use_key(key));
        let has_keys = self.bucket.health.outage().is_none() && self.share_keys().await.is_ok();
        tasks.spawn("bucket maintenance", self.bucket.clone().maintain());
        tasks.spawn(
            "replication",
            async move { tokio::join!(self.follow_removals(), self.await_keys(has_keys)) },
        );
    }

    async fn await_keys(&self, mut has_keys: bool) {
        let mut has_warned = false;
        while !has_keys {
            tokio::time::sleep(RETRY_PAUSE).await;
            if self.bucket.health.outage().is_none() {
                let shared = self.share_keys().await;
                has_keys = shared.is_ok();
                if let (Err(error), false) = (shared, std::mem::replace(&mut has_warned, true)) {
                    tracing::warn!(%error, "this replica has a CA and a key for tokens of its own");
                }
            }
        }
    }

    async fn share_keys(&self) -> Result<()> {
        if self.api.access.is_some() || self.api.forwards_credentials {
            let key = self.bucket.client.agree_on(SharedKey::TokenKey, &self.api.tokens.key_text()).await?;
            self.api.tokens.use_key(&key);
            self.bucket.saved.save(TOKEN_KEY, &key).await;
        }
        let Some((directory, tls)) = self.authority.clone() else { return Ok(()) };
        let place = directory.clone();
        let own = blocking(move || Authority::export(&place)).await?;
        let shared = self.bucket.client.agree_on(SharedKey::Authority, &own).await?;
        if shared != own {
            blocking(move || Authority::replace(&directory, &shared).map(|()| tls.reload(true))).await?;
        }
        Ok(())
    }

    async fn follow_removals(&self) {
        let mut changes = self.bucket.follower.changes();
        loop {
            self.api.reader.catch_up().await;
            let _ = changes.changed().await;
        }
    }
}
