//! Pushed images in the commands, and their retention.

mod graph;
mod listing;
mod prune;
mod remove;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;

pub use self::graph::Graph;
pub use self::listing::PushedImage;
pub use self::prune::{push_window, sharing_interval};
pub use self::remove::PushedName;
use super::CommandContext;
use crate::config::Size;
use crate::oci::{Digest, NamesQuery, Repository};
use crate::registry::transfers::InUse;
use crate::storage::pushed::{Deletion, RepositoryContents};
use crate::util::clock::milliseconds_now;

impl CommandContext<'_> {
    pub(super) fn pushed_repositories(&self) -> Result<Vec<Repository>> {
        Ok(self.runtime.block_on(self.reader.hosted.catalog(NamesQuery::ALL))?)
    }

    pub(super) fn contents(&self, repository: &Repository) -> Result<RepositoryContents> {
        Ok(self.runtime.block_on(self.reader.hosted.contents(repository))?)
    }

    /// No pull begins and no push ends between the decision and the deletion.
    fn delete(
        &self,
        repository: &Repository,
        known: RepositoryContents,
        decide: impl Fn(&RepositoryContents, &InUse) -> Deletion + Send + Sync + 'static,
    ) -> Result<Deletion> {
        let (transfers, name) = (self.reader.transfers.clone(), repository.clone());
        let decide =
            Arc::new(move |contents: &RepositoryContents| decide(contents, &transfers.in_use(&name)));
        let deletion = self.runtime.block_on(async {
            let _no_pulls = self.reader.transfers.gate(repository).write().await;
            self.reader.hosted.prune(repository, known, decide).await
        })?;
        self.store.history.forget_pushed(repository, &deletion.manifests.iter().collect());
        Ok(deletion)
    }

    /// Deletes the bytes of those that nothing else needs, and says how many there were.
    fn free(&self, digests: HashSet<Digest>) -> Result<u64> {
        if digests.is_empty() {
            return Ok(0);
        }
        self.store.history.save(&self.store.dir, false);
        let active = milliseconds_now().saturating_sub(push_window(self.gc_grace));
        let freed = self.runtime.block_on(self.reader.hosted.free(digests, active))?;
        if freed.later > 0 {
            self.warn(format_args!(
                "an upload is under way, so {} more are left to garbage collection, after --gc-grace",
                Size(freed.later)
            ));
        }
        Ok(freed.now)
    }
}
