//! Whether the bucket is answering, and how long a pull waits for it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::timeout;

use super::{BucketError, Result};
use crate::telemetry::metrics::METRICS;

/// How long a pull that has other places to go waits for the bucket.
pub const PULL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Health {
    /// It is failing, or too slow for pulls to wait for.
    is_bypassed: AtomicBool,
    outage: Mutex<Option<Outage>>,
}

pub(super) struct Outage {
    pub cause: String,
    /// It still answers, though too slowly or with damaged data.
    pub answers: bool,
}

impl Outage {
    pub fn too_slow() -> Self {
        Self { cause: format!("no answer in {PULL_TIMEOUT:?}"), answers: true }
    }
}

impl Health {
    pub fn is_good(&self) -> bool {
        !self.is_bypassed.load(SeqCst)
    }

    pub fn answers(&self) -> bool {
        self.outage.lock().as_ref().is_none_or(|outage| outage.answers)
    }

    /// Why pulls bypass the bucket, if they do.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().as_ref().map(|outage| outage.cause.clone())
    }

    pub(super) fn set(&self, now: Option<Outage>) {
        let mut outage = self.outage.lock();
        match (&*outage, &now) {
            (None, Some(Outage { cause: error, .. })) => {
                tracing::warn!(error, "pulls go on without the bucket")
            }
            (Some(_), None) => tracing::info!("the bucket is back"),
            _ => {}
        }
        METRICS.bucket_up.get_or_create(&[]).set(now.is_none().into());
        self.is_bypassed.store(now.is_some(), SeqCst);
        *outage = now;
    }

    /// Runs `read` for a pull that has other places to go. One that fails spares the next its wait.
    pub async fn if_prompt<T>(&self, read: impl Future<Output = Result<T>>) -> Option<T> {
        if self.is_good() { self.timed(read).await } else { None }
    }

    /// Runs `read`, and records an outage if it fails or is slow.
    pub(super) async fn timed<T>(&self, read: impl Future<Output = Result<T, BucketError>>) -> Option<T> {
        self.set(Some(match timeout(PULL_TIMEOUT, read).await {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => Outage { cause: error.cause(), answers: false },
            Err(_) => Outage::too_slow(),
        }));
        None
    }
}
