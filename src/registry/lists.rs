//! Lists of tags and referrers. A manifest without referrers has an empty list, never a 404.

use std::sync::Arc;

use super::Reader;
use super::private::Read;
use crate::oci::MutableRef;
use crate::oci::{Digest, Index, Manifest, NamesQuery, Reference, ReferrersQuery, Tag};
use crate::proxy::{Outcome, PullError, RequestContext, merged};
use crate::routing::{ChosenBy, Permit, Remote, Target, Unroutable};
use crate::upstream::Readable;

struct TagsRead(NamesQuery);

impl Read for TagsRead {
    type Output = Arc<[Tag]>;

    fn readable(&self) -> Readable {
        Readable::TagList
    }

    fn run(
        &self,
        reader: &Reader,
        request: &mut RequestContext,
        target: Target,
    ) -> impl Future<Output = Result<Self::Output, PullError>> + Send {
        reader.read_tags(request, target, self.0.clone())
    }
}

struct ReferrersRead<'a>(&'a Digest, &'a ReferrersQuery);

impl Read for ReferrersRead<'_> {
    type Output = Index;

    fn readable(&self) -> Readable {
        Readable::Manifest(self.0.clone())
    }

    fn run(
        &self,
        reader: &Reader,
        request: &mut RequestContext,
        target: Target,
    ) -> impl Future<Output = Result<Self::Output, PullError>> + Send {
        reader.read_referrers(request, target, self.0, self.1)
    }
}

impl Reader {
    /// Sorted, and at least those that `query` asks for.
    pub async fn tags(
        &self,
        request: &mut RequestContext,
        query: NamesQuery,
    ) -> Result<Arc<[Tag]>, PullError> {
        self.read(request, TagsRead(query)).await
    }

    async fn read_tags(
        &self,
        request: &mut RequestContext,
        target: Target,
        query: NamesQuery,
    ) -> Result<Arc<[Tag]>, PullError> {
        let name = match target {
            Target::Remote(remote) => remote.name,
            Target::Local(repository) => {
                if !self.hosted.has_repository(&repository) {
                    self.hosted.confirm_absence().await?;
                }
                if !self.hosted.has_repository(&repository) {
                    return Err(PullError::UnknownRepository(repository));
                }
                request.trace.outcome = Some(Outcome::Local);
                return Ok(self.hosted.tags(&repository, query).await?.into());
            }
        };
        let permit = self.router.permit(request.caller, &name)?;
        let mut hosted = self.store.pins.tags(&permit);
        match self.router.require_listed(&permit) {
            Err(_) if !hosted.is_empty() => return Ok(merged(&[], &hosted).into()),
            admitted => admitted?,
        }
        if self.router.is_offline {
            for repository in self.router.pushed_equivalents(&permit) {
                hosted.extend(self.hosted.tags(&repository, NamesQuery::ALL).await?);
            }
        }
        request.start_header_clock();
        self.proxy.tag_lists.list(request, &permit, query.last.is_some(), &hosted).await
    }

    pub async fn referrers(
        &self,
        request: &mut RequestContext,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Index, PullError> {
        self.read(request, ReferrersRead(subject, query)).await
    }

    pub(super) async fn read_referrers(
        &self,
        request: &mut RequestContext,
        target: Target,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Index, PullError> {
        request.start_header_clock();
        let remote = match target {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                request.trace.outcome = Some(Outcome::Local);
                return Ok(Index { manifests: self.hosted.referrers(&repository, subject, query).await? });
            }
        };
        let name = &self.router.permit(request.caller, &remote.name)?;
        let by_default = remote.chosen_by == ChosenBy::Default;
        let pinned = self.store.pins.referrers(name, subject);
        if !pinned.is_empty() {
            request.trace.outcome = Some(Outcome::Hit);
            return Ok(Index { manifests: pinned });
        }
        let list = match self.router.require_listed(name) {
            Ok(()) => {
                self.proxy.tags.current(request, name, MutableRef::Referrers(subject.clone()), false).await
            }
            Err(refusal) => Err(refusal.into()),
        };
        let index = match list {
            Ok(list) => parse(&list)?,
            Err(PullError::Offline(_)) => {
                return self.offline_referrers(request, &remote, name, subject, query).await;
            }
            // Clients try this API on a name before they push to it, and take a 404 to mean that it is missing.
            Err(PullError::Unroutable(Unroutable::Unlisted(_))) if by_default => Index::default(),
            Err(PullError::Upstream(failures)) if failures.means_not_found(by_default) => {
                request.trace.note_refusal(&failures);
                Index::default()
            }
            Err(PullError::Unroutable(_)) if self.is_pinned(name, subject) => Index::default(),
            Err(error) => return Err(error),
        };
        match index.manifests.is_empty() {
            true => self
                .pinned_manifest(name, &fallback_tag(subject))
                .await
                .map_or(Ok(index), |list| parse(&list)),
            false => Ok(index),
        }
    }

    /// Clients look at the fallback tag only after a 404, so it is looked at for them.
    async fn offline_referrers(
        &self,
        request: &mut RequestContext,
        remote: &Remote,
        permit: &Permit,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Index, PullError> {
        for repository in self.router.pushed_equivalents(permit) {
            let manifests = self.hosted.referrers(&repository, subject, query).await?;
            if !manifests.is_empty() {
                request.trace.outcome = Some(Outcome::Local);
                return Ok(Index { manifests });
            }
        }
        match self.upstream_manifest(request, remote, permit, &fallback_tag(subject), false).await {
            Ok(list) => parse(&list),
            Err(PullError::Offline(_)) => Ok(Index::default()),
            Err(error) => Err(error),
        }
    }
}

fn fallback_tag(subject: &Digest) -> Reference {
    Reference::Tag(Tag::for_referrers_of(subject))
}

/// The fallback tag may name any manifest, and only an index lists referrers.
fn parse(list: &Manifest) -> Result<Index, PullError> {
    match list.children.is_empty() {
        true => Ok(Index::default()),
        false => Ok(serde_json::from_slice(&list.bytes).map_err(std::io::Error::other)?),
    }
}
