//! `pullgate chart`: what the Helm chart's pods would use a shell for. The chart alone calls these.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::node::list;
use crate::config::duration;
use crate::store::Store;
use crate::upstream::Dns;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub enum Step {
    /// Hand a data directory to the server's user, which Kubernetes does not do for a hostPath volume
    OwnCache { directory: PathBuf, user: u32 },
    /// Delete a data directory, once its server has stopped
    RemoveCache { directory: PathBuf },
    /// Wait for a time, which starts again whenever the name gains an address
    Wait {
        #[arg(value_parser = duration)]
        time: Duration,
        name: Option<String>,
    },
}

pub fn run(step: &Step) -> Result<()> {
    match step {
        Step::OwnCache { directory, user } => {
            ensure_dedicated(directory)?;
            // Private images end up here.
            let closed = || fs::set_permissions(directory, Permissions::from_mode(0o750));
            closed()
                .and_then(|()| hand_over(directory, *user))
                .with_context(|| format!("cannot give {} to {user}", directory.display()))
        }
        Step::RemoveCache { directory } => {
            remove_cache(directory).with_context(|| format!("cannot remove {}", directory.display()))
        }
        Step::Wait { time, name } => wait(*time, name.as_deref()),
    }
}

/// These steps run as root on a path from the chart's values, where a slip must not cost the node its files.
fn ensure_dedicated(directory: &Path) -> Result<()> {
    // A server that was stopped in its first moments leaves only the last two.
    let is_harmless =
        |entry: &PathBuf| ["lost+found", "lock", "staging"].iter().any(|name| entry.ends_with(name));
    let has_store = fs::read(directory.join("format")).is_ok_and(|format| format.starts_with(b"pullgate "));
    ensure!(
        has_store || (!Store::exists(directory) && list(directory)?.iter().all(is_harmless)),
        "{} holds files that are not pullgate's: give the cache a directory of its own",
        directory.display()
    );
    Ok(())
}

/// A directory changes hands after its contents, so one that is the user's already needs no visit.
fn hand_over(path: &Path, user: u32) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path)?;
    if metadata.uid() == user {
        return Ok(());
    }
    if metadata.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| hand_over(&entry?.path(), user))?;
    }
    lchown(path, Some(user), None)
}

fn remove_cache(directory: &Path) -> Result<()> {
    if !directory.exists() {
        return Ok(());
    }
    ensure_dedicated(directory)?;
    let lock = File::options().create(true).append(true).open(directory.join("lock"))?;
    if lock.try_lock().is_err() {
        println!("waiting for the server to stop");
        lock.lock()?;
    }
    let mut entries = list(directory)?;
    entries.retain(|entry| !entry.ends_with("lost+found"));
    // If this is cut short, the next run must still know the directory.
    entries.sort_by_key(|entry| entry.ends_with("format"));
    for entry in entries {
        if fs::symlink_metadata(&entry)?.is_dir() {
            fs::remove_dir_all(entry)?
        } else {
            fs::remove_file(entry)?
        }
    }
    match fs::remove_dir(directory) {
        // It is a disk of its own, or a link to one.
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ResourceBusy | ErrorKind::DirectoryNotEmpty | ErrorKind::NotADirectory
            ) =>
        {
            Ok(())
        }
        removed => Ok(removed?),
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
