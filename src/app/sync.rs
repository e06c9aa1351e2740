//! `serve --sync`: keeps a set of images warm.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::api::{Api, SyncStatus};
use crate::config::{Loaded, Watched, read_text};
use crate::images::{
    CommandContext, CommandReport, ImageList, ImageRequest, Lookup, Notice, Resolved, parse_list,
};

/// After a pass with failures, unless the interval is shorter.
const RETRY_INTERVAL: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub fn load(path: &Path) -> Loaded<ImageList> {
    let list = parse_list(&read_text(path)?, path.parent().unwrap_or(path))
        .with_context(|| path.display().to_string())?;
    let empty = list.is_empty().then(|| "it names no image".to_owned());
    let warnings =
        list.warnings.iter().chain(&empty).map(|warning| format!("{}: {warning}", path.display())).collect();
    Ok((list, warnings))
}

pub struct Syncer {
    pub set: Arc<Watched<ImageList>>,
    pub status: Arc<SyncStatus>,
    pub interval: Duration,
}

impl Syncer {
    /// On a thread of its own, as a command is. A change to the file starts a pass at once.
    pub fn start(self, api: Arc<Api>, stopping: CancellationToken) -> io::Result<()> {
        let runtime = Handle::current();
        let run = move || {
            while !stopping.is_cancelled() {
                let set = self.set.snapshot();
                self.status.begin_pass();
                let report = pass(&set, &api, &runtime, &stopping);
                if stopping.is_cancelled() {
                    break;
                }
                let is_complete = self.status.end_pass(report);
                let due = Instant::now()
                    + if is_complete { self.interval } else { self.interval.min(RETRY_INTERVAL) };
                while Instant::now() < due && Arc::ptr_eq(&set, &self.set.get()) && !stopping.is_cancelled() {
                    std::thread::sleep(POLL_INTERVAL);
                }
            }
        };
        std::thread::Builder::new().name("sync".into()).spawn(run).map(drop)
    }
}

fn pass(set: &ImageList, api: &Api, runtime: &Handle, stopping: &CancellationToken) -> Result<CommandReport> {
    let notify = |notice| {
        if let Notice::Warning(warning) = notice {
            tracing::warn!(warning, "sync");
        }
        if stopping.is_cancelled() { Err(io::Error::other("shutting down")) } else { Ok(()) }
    };
    let context =
        CommandContext::new(&api.store, &api.reader, runtime, api.store.space.cache_size(), &notify);
    let Resolved { images, failures, .. } = Resolved::of(&[set], &context, Lookup::Cacheable)?;
    Ok(context.keep_warm(&ImageRequest { images, platforms: None }).with_failures(failures))
}
