//! The recent past, kept in memory for the status page.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::fallbacks::Fallbacks;
use super::images::ImageList;
use crate::oci::{RemoteName, Repository};

const MAX_PULLS: usize = 25;
/// A pull is several requests. Those that follow within this time do not get a row each.
const PULL_TIME: Duration = Duration::from_secs(10);
pub const MINUTES: usize = 60;

/// A registry, empty for this one, and a repository. A hit has no need to join them.
pub type ShownName<'a> = (&'a str, &'a str);

#[derive(Clone, Debug)]
pub struct RecentPull {
    pub when: Instant,
    pub client: Arc<str>,
    pub name: String,
    /// Absent for a pushed repository.
    pub remote: Option<RemoteName>,
    /// With its `:` or `@`.
    pub reference: String,
    pub result: &'static str,
    pub endpoint: Option<String>,
    /// The name asked for at the endpoint, if it is another.
    pub rewritten: Option<String>,
    pub error: Option<String>,
    /// For a HEAD that found nothing, the repository that a push would follow it to.
    pub may_push_to: Option<Repository>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Bytes that no upstream had to send for that client.
    pub saved: u64,
    pub served: u64,
    pub hits: u64,
    pub requests: u64,
}

pub struct Traffic {
    pub uptime: Duration,
    pub total: Tally,
    /// The last hour, oldest first.
    pub minutes: Vec<Tally>,
}

#[derive(Default)]
struct RecentRequests {
    total: Tally,
    minutes: VecDeque<(u64, Tally)>,
}

pub struct Board {
    began: Instant,
    history: Mutex<RecentRequests>,
    pulls: Mutex<VecDeque<RecentPull>>,
    pub(super) images: ImageList,
    pub fallbacks: Fallbacks,
    /// Repositories that have needed a login. Rows from before that was known must not name them either.
    hidden: Cache<RemoteName, ()>,
}

impl Default for Board {
    fn default() -> Self {
        Self {
            began: Instant::now(),
            history: Mutex::default(),
            pulls: Mutex::default(),
            images: Default::default(),
            fallbacks: Fallbacks::default(),
            hidden: Cache::new(1024),
        }
    }
}

impl Board {
    /// Counts one manifest or blob that was served.
    pub fn count(&self, is_hit: bool, bytes: u64, now: Instant) {
        let minute = (now - self.began).as_secs() / 60;
        let history = &mut *self.history.lock();
        if history.minutes.back().is_none_or(|(last, _)| *last < minute) {
            history.minutes.retain(|(earlier, _)| earlier + MINUTES as u64 > minute);
            history.minutes.push_back((minute, Tally::default()));
        }
        for tally in
            history.minutes.back_mut().map(|(_, tally)| tally).into_iter().chain([&mut history.total])
        {
            tally.served += bytes;
            tally.saved += if is_hit { bytes } else { 0 };
            tally.requests += 1;
            tally.hits += u64::from(is_hit);
        }
    }

    /// `describe` is called only if the request is not part of a pull that is listed already.
    pub fn note_pull(
        &self,
        client: &str,
        (registry, repository): ShownName<'_>,
        reference: &str,
        is_routine: bool,
        now: Instant,
        describe: impl FnOnce() -> RecentPull,
    ) {
        let is_digest = reference.contains(':');
        let is_named = |pull: &RecentPull| match pull.name.strip_suffix(repository) {
            Some("") => registry.is_empty(),
            rest => rest.and_then(|rest| rest.strip_suffix('/')) == Some(registry),
        };
        let is_same = |pull: &RecentPull| {
            let same_reference = pull.reference.get(1..) == Some(reference);
            let is_covered =
                if is_routine { is_digest || same_reference } else { same_reference && pull.error.is_some() };
            is_covered && *pull.client == *client && is_named(pull) && now - pull.when < PULL_TIME
        };
        let mut pulls = self.pulls.lock();
        if !pulls.iter().any(is_same) {
            pulls.truncate(MAX_PULLS - 1);
            pulls.push_front(describe());
        }
    }

    /// A client asks what the repository has before it pushes, and that was no pull.
    pub fn note_push(&self, client: &str, repository: &Repository, now: Instant) {
        self.pulls.lock().retain(|pull| {
            *pull.client != *client
                || pull.may_push_to.as_ref() != Some(repository)
                || now - pull.when >= PULL_TIME
        });
    }

    pub fn hide(&self, name: &RemoteName) {
        if self.hidden.get(name).is_none() {
            self.hidden.insert(name.clone(), ());
        }
    }

    pub fn is_hidden(&self, name: &RemoteName) -> bool {
        self.hidden.contains_key(name)
    }

    pub fn pulls(&self) -> Vec<RecentPull> {
        self.pulls.lock().iter().cloned().collect()
    }

    pub fn traffic(&self) -> Traffic {
        let (history, uptime) = (self.history.lock(), self.began.elapsed());
        let mut minutes = vec![Tally::default(); MINUTES];
        for (minute, tally) in &history.minutes {
            let age = (uptime.as_secs() / 60).saturating_sub(*minute) as usize;
            MINUTES.checked_sub(age + 1).into_iter().for_each(|index| minutes[index] = *tally);
        }
        Traffic { uptime, total: history.total, minutes }
    }
}
