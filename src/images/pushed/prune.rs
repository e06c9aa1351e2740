//! `prune --untagged`, and the policy's `retention`. Both spare pushes and pulls under way.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;

use super::Graph;
use crate::config::Size;
use crate::images::report::some_of;
use crate::images::{CommandContext, CommandReport};
use crate::oci::{Digest, Repository};
use crate::registry::transfers::{InUse, QUIET, RESOLVE_TIME};
use crate::storage::pushed::{Deletion, ManifestEntry, RepositoryContents, Use};
use crate::util::clock::milliseconds_now;

const MAX_PUSH_WINDOW: Duration = Duration::from_secs(3600);
const MAX_SHARING_INTERVAL: Duration = Duration::from_secs(600);
/// A replica takes a second to learn that a tag has moved, and another to say that its former image is being pulled.
const REPLICA_DELAY: Duration = Duration::from_secs(3);

/// For how long a push may pause, in milliseconds.
pub fn push_window(gc_grace: Duration) -> u64 {
    gc_grace.min(MAX_PUSH_WINDOW).as_millis() as u64
}

/// How old the time of a pull may be in shared storage, for an image with this lifetime.
pub fn sharing_interval(lifetime: Option<Duration>) -> Duration {
    lifetime.map_or(MAX_SHARING_INTERVAL, |it| MAX_SHARING_INTERVAL.min(it / 4))
}

/// What to spare besides what is tagged or being pulled. Times are in milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub now: u64,
    pub push_began: u64,
    /// Images that have been used since then stay.
    pub used_since: Option<u64>,
    /// Only so many images keep their tags.
    pub keep_last: Option<usize>,
    pub is_retention: bool,
}

impl Limits {
    fn spares(&self, graph: &Graph, in_use: &InUse, digest: &Digest, entry: &ManifestEntry) -> bool {
        let is_recent =
            entry.used.map_or(self.is_retention, |used| self.used_since.is_some_and(|it| used > it));
        is_recent
            || in_use.being_pulled.contains(digest)
            || in_use.resolved.contains(digest)
            || (self.is_retention && in_use.unrecorded.contains(digest))
            // That push may have asked about a blob before this image's push did.
            || (in_use.is_being_pushed_to && entry.pushed > self.push_began)
            || entry.leased_until > self.now
            || graph.awaits_index(digest, entry, self.push_began)
    }

    pub fn decide(&self, contents: &RepositoryContents, in_use: &InUse) -> Deletion {
        if contents.is_damaged() {
            return Deletion::default();
        }
        let graph = Graph::of(contents);
        let surplus = graph.tagged().into_iter().skip(self.keep_last.unwrap_or(usize::MAX));
        let surplus = surplus.map(|(digest, _)| digest).collect();
        let unused = graph.unused(&surplus, |digest, entry| self.spares(&graph, in_use, digest, entry));
        graph.deleting(&unused, self.push_began)
    }
}

/// The images without a tag, whether or not they are in use.
fn untagged(contents: &RepositoryContents) -> HashSet<&Digest> {
    Graph::of(contents).unused(&HashSet::new(), |_, _| false)
}

impl CommandContext<'_> {
    fn limits(&self, lifetime: Option<Duration>) -> Limits {
        let now = milliseconds_now();
        // Other replicas' pulls are known late.
        let delay = self
            .reader
            .hosted
            .has_replicas()
            .then(|| REPLICA_DELAY + lifetime.map_or(Duration::ZERO, |it| sharing_interval(Some(it))));
        let spared = lifetime.into_iter().chain(delay).reduce(|one, other| one + other);
        Limits {
            now,
            push_began: now.saturating_sub(push_window(self.gc_grace)),
            used_since: spared.map(|it| now.saturating_sub(it.as_millis() as u64)),
            keep_last: None,
            is_retention: lifetime.is_some(),
        }
    }

    fn warn_of_damage(&self, repository: &Repository, contents: &RepositoryContents) {
        if contents.is_damaged() {
            self.warn(format_args!(
                "{repository} has a damaged tag or manifest, so nothing of it is removed; `pullgate verify` names it"
            ));
        }
    }

    /// Waits once, if that shows whether an image whose tag has just moved is being pulled.
    fn await_pulls(&self, repositories: &[Repository]) -> Result<()> {
        let used_since = self.limits(None).used_since;
        for repository in repositories {
            let resolved = self.reader.transfers.in_use(repository).resolved;
            if resolved.is_empty() && used_since.is_none() {
                continue;
            }
            let contents = self.contents(repository)?;
            let is_unsure = |digest: &Digest| {
                resolved.contains(digest)
                    || (used_since.is_some() && contents.manifests[digest].used > used_since)
            };
            if untagged(&contents).into_iter().any(is_unsure) {
                std::thread::sleep(if used_since.is_some() { REPLICA_DELAY } else { RESOLVE_TIME });
                return Ok(self.runtime.block_on(self.reader.hosted.refresh())?);
            }
        }
        Ok(())
    }

    pub fn prune_untagged(&self, dry_run: bool) -> Result<CommandReport> {
        let repositories = self.pushed_repositories()?;
        self.await_pulls(&repositories)?;
        let (mut report, mut spared) = (CommandReport::default(), Vec::new());
        let (mut released, mut needed) = (HashSet::new(), self.store.pins.content());
        let mut awaited = 0;
        for repository in &repositories {
            let (contents, limits) = (self.contents(repository)?, self.limits(None));
            self.warn_of_damage(repository, &contents);
            let mut deletion = limits.decide(&contents, &self.reader.transfers.in_use(repository));
            if !(dry_run || deletion.is_empty()) {
                deletion =
                    self.delete(repository, contents.clone(), move |it, in_use| limits.decide(it, in_use))?;
            }
            let (graph, gone) = (Graph::of(&contents), deletion.content().collect::<HashSet<_>>());
            let name = |digest| format!("{repository}@{digest}");
            for digest in deletion.manifests.iter().filter(|it| graph.is_image(it)) {
                report.add(name(digest), Ok(Some(digest.clone())));
            }
            let left = untagged(&contents).into_iter().filter(|it| graph.is_image(it) && !gone.contains(it));
            spared.extend(left.filter(|_| !contents.is_damaged()).map(name));
            let named = graph.content(contents.manifests.keys().filter(|it| !gone.contains(it)));
            let loose = contents.blobs.keys().filter(|it| !named.contains(it) && !gone.contains(it));
            awaited += loose
                .filter(|_| !contents.is_damaged())
                .filter_map(|it| self.reader.hosted.size(it))
                .sum::<u64>();
            let content = contents.manifests.keys().chain(contents.blobs.keys());
            needed.extend(content.filter(|it| dry_run && !gone.contains(it)).cloned());
            released.extend(gone.into_iter().cloned());
        }
        if !spared.is_empty() {
            self.warn(format_args!(
                "these are spared, since a pull may be under way (for {} after its last request), or a push may \
                 rely on them (for {} after a push by digest, and during an upload): {}",
                humantime::format_duration(QUIET),
                humantime::format_duration(Duration::from_millis(push_window(self.gc_grace))),
                some_of(spared)
            ));
        }
        if awaited > 0 {
            self.warn(format_args!(
                "{} of blobs are left, since a push may rely on them (for {} after a client last asked about them)",
                Size(awaited),
                humantime::format_duration(Duration::from_millis(push_window(self.gc_grace))),
            ));
        }
        report.freed = Some(match dry_run {
            true => released.difference(&needed).filter_map(|it| self.reader.hosted.size(it)).sum(),
            false => self.free(released)?,
        });
        Ok(report)
    }

    /// One pass. A repository that fails is logged, and does not stop the others.
    pub fn apply_retention(&self) -> Result<()> {
        self.runtime.block_on(self.reader.hosted.refresh())?;
        let (policy, mut released) = (self.reader.admission.policy.snapshot(), HashSet::new());
        for repository in self.pushed_repositories()? {
            let Some(rule) = policy.retention_for(&repository) else { continue };
            let Some(lifetime) = rule.lifetime(self.gc_grace) else { continue };
            let limits = Limits { keep_last: rule.keep_last, ..self.limits(Some(lifetime)) };
            match self.expire(&repository, limits) {
                Ok(deletion) => {
                    for digest in &deletion.manifests {
                        tracing::info!(%repository, %digest, rule = rule.line, "retention removed a manifest");
                    }
                    for tag in &deletion.tags {
                        tracing::info!(%repository, %tag, rule = rule.line, "retention removed a tag");
                    }
                    released.extend(deletion.content().cloned());
                }
                Err(error) => self.warn(format_args!("cannot apply it to {repository}: {error:#}")),
            }
        }
        if !released.is_empty() {
            let freed = Size(self.free(released)?);
            tracing::info!(%freed, "applied retention");
        }
        Ok(())
    }

    fn expire(&self, repository: &Repository, limits: Limits) -> Result<Deletion> {
        let contents = self.contents(repository)?;
        self.warn_of_damage(repository, &contents);
        let unknown = contents.manifests.iter().filter(|(_, entry)| entry.used.is_none());
        let unknown = unknown.map(|(digest, _)| (digest.clone(), Use::Unknown)).collect();
        self.runtime.block_on(self.reader.hosted.note_uses(repository, unknown))?;
        // Blobs alone are garbage collection's business.
        match limits.decide(&contents, &self.reader.transfers.in_use(repository)).manifests.is_empty() {
            true => Ok(Deletion::default()),
            false => self.delete(repository, contents, move |it, in_use| limits.decide(it, in_use)),
        }
    }
}
