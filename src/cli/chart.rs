//! `pullgate chart`: what the Helm chart's pods would use a shell for. The chart alone calls these.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::node::list;
use crate::config::duration;
use crate::net::outbound::Dns;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

/// Holds the release's `namespace/name`. These steps run as root on a path from the chart's values, where a slip
/// must not cost the node its files, so they touch only a directory that was empty when it got this file.
const OWNER_FILE: &str = ".chart-owner";
/// What a server makes in its data directory.
const STORE_NAMES: [&str; 10] =
    ["admin.sock", "bucket", "cache", "format", "history.json", "kept", "scrubbed", "staging", "tls", "lock"];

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
        Step::RemoveCache { directory, owner } => {
            remove_cache(directory, owner).with_context(|| format!("cannot empty {}", directory.display()))
        }
        Step::Wait { time, name } => wait(*time, name.as_deref()),
    }
}

fn owner_of(directory: &Path) -> io::Result<Option<String>> {
    match fs::read_to_string(directory.join(OWNER_FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        // A claim that was cut short leaves the file empty.
        text => Ok(text?.lines().next().map(String::from)),
    }
}

fn claim(directory: &Path, owner: &str) -> Result<()> {
    if let Some(found) = owner_of(directory)? {
        ensure!(
            found == owner,
            "it is the cache of the release {found:?}: give {owner} another node.cacheDir"
        );
        return Ok(());
    }
    let is_harmless = |entry: &PathBuf| entry.ends_with("lost+found") || entry.ends_with(OWNER_FILE);
    ensure!(
        list(directory)?.iter().all(is_harmless),
        "it holds files that are not this release's: set node.cacheDir to an empty or new directory"
    );
    let path = directory.join(OWNER_FILE);
    remove(&path)?;
    let mut file = File::create_new(path)?;
    file.write_all(format!("{owner}\n").as_bytes())?;
    Ok(file.sync_all()?)
}

fn hand_over_store(directory: &Path, user: u32) -> io::Result<()> {
    // Private images end up here.
    fs::set_permissions(directory, Permissions::from_mode(0o750))?;
    for name in STORE_NAMES {
        match hand_over(&directory.join(name), user) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            handed_over => handed_over?,
        }
    }
    chown(directory, Some(user), None)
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

/// The directory itself stays: in the pod it is a mount point.
fn remove_cache(directory: &Path, owner: &str) -> Result<()> {
    if owner_of(directory)?.as_deref() != Some(owner) {
        println!("{} is not the cache of {owner}, and is left alone", directory.display());
        return Ok(());
    }
    let lock = File::options().create(true).append(true).open(directory.join("lock"))?;
    if lock.try_lock().is_err() {
        println!("waiting for the server to stop");
        lock.lock()?;
    }
    // The mark goes last: if this is cut short, the next run must still know the directory.
    for name in STORE_NAMES.into_iter().chain([OWNER_FILE]) {
        remove(&directory.join(name))?;
    }
    for entry in list(directory)? {
        println!("{} is not pullgate's, and is left alone", entry.display());
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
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
