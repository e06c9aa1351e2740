//! What a command says while it runs, and when it is done.

use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{CommandContext, NamedImage};
use crate::oci::Digest;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// The most things that one message lists.
const MAX_NAMED: usize = 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    Warning(String),
    /// What is being looked at.
    Status(String),
    /// In bytes. The piece of work is over when all are done.
    Progress {
        label: String,
        done: u64,
        total: u64,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CommandReport {
    pub images: Vec<ImageOutcome>,
    /// What went wrong with the command as a whole.
    pub error: Option<String>,
    /// For `export --lock`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lock: Vec<NamedImage>,
    /// From `copy`: a `registries.yaml` that points nodes at the copies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub registries: Option<String>,
    /// From `prune`: the bytes that only the removed images had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub freed: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ImageOutcome {
    pub name: String,
    pub digest: Option<Digest>,
    pub error: Option<String>,
    /// Only from `export --delta`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delta: Option<Savings>,
}

/// What became of the layers of an image that the site lacks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Savings {
    /// In bytes.
    pub saved: u64,
    pub layers: Vec<SentLayer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SentLayer {
    pub digest: Digest,
    pub size: u64,
    /// Its size in the bundle.
    pub sent: u64,
    /// Why it went whole, if it did.
    pub whole: Option<String>,
}

impl CommandReport {
    pub fn add(&mut self, name: impl Display, result: anyhow::Result<Option<Digest>>) {
        let error = result.as_ref().err().map(|error| format!("{error:#}"));
        let digest = result.unwrap_or_default();
        self.images.push(ImageOutcome { name: name.to_string(), digest, error, delta: None });
    }

    pub fn with_failures(mut self, failures: Vec<(String, anyhow::Error)>) -> Self {
        failures.into_iter().for_each(|(name, error)| self.add(name, Err(error)));
        self
    }

    pub fn failures(&self) -> usize {
        self.images.iter().filter(|image| image.error.is_some()).count()
    }
}

/// Lists a few things, and counts the rest.
pub fn some_of(things: impl IntoIterator<Item = impl Display>) -> String {
    let mut things = things.into_iter();
    let named = things.by_ref().take(MAX_NAMED).map(|it| it.to_string()).collect::<Vec<_>>().join(", ");
    match things.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

/// Tells of the progress of one piece of work.
pub struct Meter<'a> {
    context: &'a CommandContext<'a>,
    label: String,
    total: u64,
    done: AtomicU64,
    told: Mutex<Instant>,
}

impl<'a> Meter<'a> {
    pub fn new(context: &'a CommandContext<'a>, label: impl Display, total: u64) -> Self {
        Self { context, label: label.to_string(), total, done: 0.into(), told: Instant::now().into() }
    }

    /// Fails once the command has been abandoned.
    pub fn add(&self, bytes: u64) -> io::Result<()> {
        let done = self.done.fetch_add(bytes, Relaxed) + bytes;
        let mut told = self.told.lock();
        if told.elapsed() >= PROGRESS_INTERVAL {
            self.tell(done)?;
            *told = Instant::now();
        }
        Ok(())
    }

    fn tell(&self, done: u64) -> io::Result<()> {
        (self.context.notify)(Notice::Progress { label: self.label.clone(), done, total: self.total })
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        let _ = self.tell(self.total);
    }
}
