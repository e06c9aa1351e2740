//! Records the use of pushed images, and applies the policy's `retention`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::time::sleep;

use crate::images::{CommandContext, Notice, sharing_interval};
use crate::registry::Reader;
use crate::storage::disk::{Store, collection_interval};
use crate::storage::pushed::Use;
use crate::util::task::{Tasks, blocking};

const TICK: Duration = Duration::from_secs(1);

pub fn start(store: &Arc<Store>, reader: &Arc<Reader>, gc_grace: Duration, tasks: &Tasks) {
    let recorder = reader.clone();
    tasks.spawn("record of pushed pulls", async move {
        loop {
            sleep(TICK).await;
            record_uses(&recorder, gc_grace).await;
        }
    });
    if !store.dir.is_read_only() {
        tasks.spawn("retention", apply_periodically(store.clone(), reader.clone(), gc_grace));
    }
}

/// What cannot be recorded is tried again, and until then counts as in use here.
pub async fn record_uses(reader: &Reader, gc_grace: Duration) {
    let policy = reader.admission.policy.snapshot();
    for (repository, pulls) in
        reader.transfers.tidy().into_iter().filter(|_| reader.hosted.outage().is_none())
    {
        let interval =
            sharing_interval(policy.retention_for(&repository).and_then(|it| it.lifetime(gc_grace)));
        let pulled = pulls.iter().map(|(digest, time)| (digest.clone(), Use::Pulled(*time, interval)));
        let being_pulled = reader.transfers.in_use(&repository).being_pulled;
        let uses = pulled.chain(being_pulled.into_iter().map(|it| (it, Use::BeingPulled))).collect();
        if reader.hosted.note_uses(&repository, uses).await.is_ok() {
            reader.transfers.note_recorded(&repository, &pulls);
        }
    }
}

async fn apply_periodically(store: Arc<Store>, reader: Arc<Reader>, gc_grace: Duration) {
    let mut last: Option<(Instant, u64)> = None;
    loop {
        sleep(TICK).await;
        let policy = reader.admission.policy.snapshot();
        let Some(shortest) = policy.retention().iter().filter_map(|it| it.lifetime(gc_grace)).min() else {
            continue;
        };
        // A restart or a new policy does not put it off.
        let interval = collection_interval(shortest.min(gc_grace));
        if last.is_some_and(|(at, generation)| at.elapsed() < interval && generation == policy.generation) {
            continue;
        }
        let (store, reader, runtime) = (store.clone(), reader.clone(), Handle::current());
        let pass = blocking(move || {
            let notify = |notice| {
                if let Notice::Warning(warning) = notice {
                    tracing::warn!(warning, "retention");
                }
                Ok(())
            };
            CommandContext::new(&store, &reader, &runtime, 0, &notify)
                .with_gc_grace(gc_grace)
                .apply_retention()
        });
        if let Err(error) = pass.await {
            tracing::warn!(error = format!("{error:#}"), "cannot apply retention");
        }
        last = Some((Instant::now(), policy.generation));
    }
}
