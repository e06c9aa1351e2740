//! `pullgate chart`: what the Helm chart's pods would use a shell for. The chart alone calls these.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use crate::config::duration;
use crate::net::outbound::Dns;
use crate::node::cache_dir::{claim, hand_over_store, remove_cache};

const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Step {
    /// Mark an empty directory as a release's cache, and hand it to the server's user, which Kubernetes does not do
    OwnCache { directory: PathBuf, user: u32, owner: String },
    /// Empty a release's cache, once its server has stopped
    RemoveCache { directory: PathBuf, owner: String },
    /// Wait for a time, which starts again whenever the name gains an address
    Wait {
        #[arg(value_parser = duration)]
        time: Duration,
        name: Option<String>,
    },
}

pub fn run(step: &Step) -> Result<()> {
    match step {
        Step::OwnCache { directory, user, owner } => {
            claim(directory, owner)
                .with_context(|| format!("cannot use {} as the cache", directory.display()))?;
            hand_over_store(directory, *user)
                .with_context(|| format!("cannot give {} to {user}", directory.display()))
        }
        Step::RemoveCache { directory, owner } => remove_cache(directory, owner, |line| println!("{line}"))
            .with_context(|| format!("cannot empty {}", directory.display())),
        Step::Wait { time, name } => wait(*time, name.as_deref()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn wait(time: Duration, name: Option<&str>) -> Result<()> {
    // The first process of a container ignores the signals that it has no handler for.
    let mut terminate = signal(SignalKind::terminate())?;
    let waiting = async {
        match name {
            Some(name) => println!("{name} has had {} addresses", settled_addresses(name, time).await),
            None => sleep(time).await,
        }
    };
    tokio::select! { () = waiting => {}, _ = terminate.recv() => {} }
    Ok(())
}

/// How many addresses `name` has had, once it has gained none for `quiet`. Without DNS, that is a plain wait.
async fn settled_addresses(name: &str, quiet: Duration) -> usize {
    let (dns, mut seen, mut last_gain) = (Dns::new(2 * LOOKUP_INTERVAL), BTreeSet::new(), Instant::now());
    while last_gain.elapsed() < quiet {
        for address in dns.lookup(name).await.unwrap_or_default() {
            if seen.insert(address) {
                last_gain = Instant::now();
            }
        }
        sleep(LOOKUP_INTERVAL).await;
    }
    seen.len()
}
