//! Reads of pushed repositories.

use std::sync::Arc;

use super::{Blob, BlobSource, Call, Intent, Outcome, PullError, Puller};
use crate::hosted::{HostedBlob, Lookup, download_name};
use crate::oci::{Digest, NamesQuery, RemoteName, Repository, Tag};
use crate::resolve::Target;
use crate::upstream::Plan;

impl Puller {
    /// Takes in what other replicas have written and removed.
    pub async fn catch_up(&self) {
        self.hosted.catch_up(&self.held).await;
    }

    /// Part of what [`Self::tags`] gives, if the name is that of a pushed repository.
    pub async fn pushed_tags_page(
        &self,
        call: &mut Call,
        query: NamesQuery,
    ) -> Result<Option<Vec<Tag>>, PullError> {
        let repository = match self.resolve(call)? {
            Target::Local(repository) if self.hosted.has_repository(&repository) => repository,
            _ => return Ok(None),
        };
        call.trace.outcome = Some(Outcome::Local);
        Ok(Some(self.hosted.tags(&repository, query).await?))
    }

    pub(super) async fn pushed_blob(
        self: &Arc<Self>,
        call: &mut Call,
        repository: &Repository,
        digest: &Digest,
        intent: Intent,
        lookup: Lookup,
    ) -> Result<Option<Blob>, PullError> {
        let blob = match self.hosted.blob(repository, digest, intent.is_head, lookup).await? {
            None => return Ok(None),
            Some(HostedBlob::OnDisk(stored)) => stored.into(),
            Some(HostedBlob::Remote(size)) if intent.is_head => Blob { size, source: BlobSource::Elsewhere },
            Some(HostedBlob::Remote(_)) => {
                return self.download_stored(call, &download_name(), digest, intent).await.map(Some);
            }
        };
        call.trace.outcome = Some(Outcome::Local);
        Ok(Some(blob))
    }

    /// Downloads a blob that is in the shared storage. An upstream stands in, if the name has one.
    pub(super) async fn download_stored(
        self: &Arc<Self>,
        call: &mut Call,
        name: &RemoteName,
        digest: &Digest,
        intent: Intent,
    ) -> Result<Blob, PullError> {
        let no_upstream = Plan { routes: Vec::new(), via: call.via.clone() };
        let upstream = (*name != download_name()).then(|| self.plan(name, &call.via).ok()).flatten();
        let mut plans = [Some(no_upstream), upstream];
        if self.hosted.outage().is_some() {
            plans.reverse();
        }
        for plan in plans.into_iter().flatten() {
            match self.follow_fill(call, name, digest, plan, intent).await {
                Err(PullError::Upstream(_)) => {}
                result => return result,
            }
        }
        Err(self.hosted.download_error(digest).into())
    }

    /// Where an offline miss looks next.
    pub(super) fn pushed_stand_ins(&self, name: &RemoteName) -> Vec<Repository> {
        self.resolver.get().stand_ins(name).filter(|name| self.hosted.has_repository(name)).collect()
    }

    /// The error for what an offline miss did not find among them either.
    pub(super) async fn offline_miss(&self, name: RemoteName) -> PullError {
        let absence = match self.pushed_stand_ins(&name).is_empty() {
            true => self.hosted.confirm_absence().await,
            // For their sake the shared cache was not waited for, so it is not waited for now.
            false => self.hosted.check_outage(),
        };
        absence.map_or_else(PullError::from, |()| PullError::Offline(name))
    }
}
