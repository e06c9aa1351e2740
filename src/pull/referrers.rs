//! Lists of referrers. A manifest without any has an empty list, never a 404.

use std::sync::Arc;

use super::{Call, Outcome, PullError, Puller};
use crate::oci::{Algorithm, Digest, INDEX, Index, Manifest, Reference, ReferrersQuery, RemoteName, Tag};
use crate::resolve::{ChosenBy, Route, Target, Unroutable};
use crate::store::Pointer;
use crate::upstream::{Cause, Failure, Failures, Need, Plan, Subject, Visit};

impl Puller {
    pub async fn referrers(
        self: &Arc<Self>,
        call: &mut Call,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Index, PullError> {
        call.start_header_clock();
        let remote = match self.resolve(call)? {
            Target::Remote(remote) => remote,
            Target::Local(repository) => {
                call.trace.outcome = Some(Outcome::Local);
                return Ok(Index { manifests: self.hosted.referrers(&repository, subject, query).await? });
            }
        };
        let (name, by_default) = (&remote.name, remote.chosen_by == ChosenBy::Default);
        let kept = self.store.kept().referrers(name, subject);
        if !kept.is_empty() && self.permits(name) {
            call.trace.outcome = Some(Outcome::Hit);
            return Ok(Index { manifests: kept });
        }
        let list = match self.admit(name) {
            Ok(()) => self.by_pointer(call, name, Pointer::Referrers(subject.clone()), false).await,
            Err(refusal) => Err(refusal.into()),
        };
        let index = match list {
            Ok(list) => parse(&list)?,
            Err(PullError::Offline(name)) => return self.offline_referrers(call, name, subject, query).await,
            // Clients try this API on a name before they push to it, and take a 404 to mean that it is missing.
            Err(PullError::Unroutable(Unroutable::Unlisted(_))) if by_default => Index::default(),
            Err(PullError::Upstream(failures)) if failures.means_not_found(by_default) => Index::default(),
            Err(PullError::Unroutable(_)) if self.is_kept(name, subject) => Index::default(),
            Err(error) => return Err(error),
        };
        match index.manifests.is_empty() {
            true => {
                self.kept_manifest(name, &fallback_tag(subject)).await.map_or(Ok(index), |list| parse(&list))
            }
            false => Ok(index),
        }
    }

    /// Clients look at the fallback tag only after a 404, so it is looked at for them.
    async fn offline_referrers(
        self: &Arc<Self>,
        call: &mut Call,
        name: RemoteName,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> Result<Index, PullError> {
        for repository in self.pushed_stand_ins(&name) {
            let manifests = self.hosted.referrers(&repository, subject, query).await?;
            if !manifests.is_empty() {
                call.trace.outcome = Some(Outcome::Local);
                return Ok(Index { manifests });
            }
        }
        match self.manifest(call, &fallback_tag(subject), false).await {
            Ok(list) => parse(&list),
            Err(PullError::Offline(_)) => Ok(Index::default()),
            Err(error) => Err(error),
        }
    }

    /// The upstream's list, which is itself an index, and so is cached as any other.
    pub(super) async fn fetch_referrers(
        &self,
        plan: &Plan,
        name: &RemoteName,
        subject: &Digest,
        cached: Option<&Digest>,
    ) -> Result<(Manifest, Route), Failures> {
        let need = if cached.is_some() { Need::Check } else { Need::Miss };
        let had_referrers = cached.is_some_and(|digest| !digest.matches(&Index::default().to_bytes()));
        let ask = |visit: Visit| async move { visit.referrers(subject).await };
        let found = self.upstreams.list(plan, need, &Subject::referrers(subject), ask).await;
        let (mut manifests, route) = match (found, plan.routes.first()) {
            (Ok(found), _) if had_referrers && found.entries.is_empty() && found.failures.is_outage() => {
                return Err(found.failures);
            }
            (Ok(found), _) => (found.entries, found.route),
            // Recorded so that it is known in an outage too, but not for every digest that a client makes up.
            (Err(failures), Some(first))
                if failures.means_not_found(false)
                    && !had_referrers
                    && self.held.manifest(name, subject).await.is_some() =>
            {
                (Vec::new(), first.clone())
            }
            (Err(failures), _) => return Err(failures),
        };
        let mut seen = std::collections::HashSet::new();
        manifests.retain(|referrer| seen.insert(referrer.digest.clone()));
        let bytes = Index { manifests }.to_bytes();
        let digest = Digest::of(Algorithm::Sha256, &bytes);
        match Manifest::parse(bytes, digest, Some(INDEX)) {
            Ok(index) => Ok((index, route)),
            Err(error) => Err(Failure::new(Cause::Nonsense, &route.endpoint, error).into()),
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
