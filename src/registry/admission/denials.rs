//! What is denied along with a listed manifest: its children and their blobs, unless a served manifest names them too.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::inquiry::{Inquiry, MAX_CHILDREN, MAX_DEPTH};
use crate::oci::{Digest, ImageName, Manifest, Reference};
use crate::policy::{Objection, Standing};
use crate::proxy::PullError;
use crate::upstream::Cause;

/// How long a pull waits for listed manifests that are not stored here.
const FETCH_WAIT: Duration = Duration::from_secs(2);
const FETCHES_AT_ONCE: usize = 8;
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// Of one manifest.
const MAX_PARTS: usize = 1024;

/// Of one repository, under one reading of the policy.
pub struct DeniedParts {
    generation: u64,
    /// Each with the listed manifest that it is part of.
    listed_by: HashMap<Digest, Digest>,
    may_list_layers: bool,
    /// Set if some listed manifests have yet to be fetched: when to go on, and how long a pull may wait for that.
    retry: Option<(Instant, Duration)>,
}

fn parts_of(manifest: &Manifest) -> impl Iterator<Item = &Digest> {
    manifest.children.iter().chain(manifest.blobs()).map(|part| &part.digest).take(MAX_PARTS)
}

impl Inquiry<'_> {
    pub(super) async fn denial_of(&self, manifest: &Manifest) -> Option<Objection> {
        let denial = match self.policy.denial_of_manifest(manifest) {
            None => match self.denial_of_part(&manifest.digest).await {
                None => Box::pin(self.denial_of_children(manifest)).await,
                denial => denial,
            },
            denial => denial,
        };
        match &denial {
            Some(Objection::Denied { through: None, .. }) => {
                if self.change_record(&manifest.digest, |it| it.parts = parts_of(manifest).cloned().collect())
                {
                    self.admission.denied_parts.remove(self.permit.name());
                    self.admission.passes.clear();
                }
            }
            Some(Objection::Denied { through, .. }) => {
                // An index that names it may have passed.
                if self.change_record(&manifest.digest, |it| it.denied_with = through.clone()) {
                    self.admission.passes.clear();
                }
            }
            _ => drop(self.change_record(&manifest.digest, |it| it.denied_with = None)),
        }
        denial
    }

    /// For an index with a platform that has a listed layer. The platforms are fetched only if this repository lists
    /// something that is no manifest.
    async fn denial_of_children(&self, index: &Manifest) -> Option<Objection> {
        let children = index.children.iter().take(if self.policy.has_denials() { MAX_CHILDREN } else { 0 });
        let mut may_fetch =
            children.len() > 0 && self.denied_parts().await.is_some_and(|it| it.may_list_layers);
        for child in children.filter(|child| child.is_manifest) {
            let mut found = self.reader.stored_manifest(self.permit, &child.digest).await;
            if found.is_none() && may_fetch {
                found = timeout(FETCH_WAIT, self.load(&child.digest)).await.ok().and_then(Result::ok);
                may_fetch = found.is_some();
            }
            let mut blobs = found.iter().flat_map(|child| child.blobs());
            if let denial @ Some(_) = blobs.find_map(|blob| self.policy.denial_through(&blob.digest)) {
                return denial;
            }
        }
        None
    }

    /// For a manifest or a blob.
    pub async fn denial_of_part(&self, digest: &Digest) -> Option<Objection> {
        let denied = self.denied_parts().await?;
        let listed = denied.listed_by.get(digest)?;
        if self.is_vouched_for(&denied, digest, 0).await { None } else { self.policy.denial_through(listed) }
    }

    async fn is_vouched_for(&self, denied: &DeniedParts, part: &Digest, depth: usize) -> bool {
        for from_others in [false, true] {
            for parent in self.parents_of(part, from_others).await {
                let is_clean = match denied.listed_by.contains_key(&parent) {
                    true => {
                        depth < MAX_DEPTH && Box::pin(self.is_vouched_for(denied, &parent, depth + 1)).await
                    }
                    false => true,
                };
                if is_clean && self.policy.denial_of_digest(&parent).is_none() {
                    return true;
                }
            }
        }
        false
    }

    /// The denied parts that `manifest` names.
    pub(super) async fn vouch_for_denied_parts(&self, manifest: &Manifest) -> Vec<Digest> {
        match self.denied_parts().await {
            Some(denied) => self.vouch(&denied, manifest, 0).await,
            None => Vec::new(),
        }
    }

    /// A client that has a child manifest already asks only for its blobs, so stored children vouch too.
    async fn vouch(&self, denied: &DeniedParts, manifest: &Manifest, depth: usize) -> Vec<Digest> {
        let parts: Vec<_> =
            parts_of(manifest).filter(|it| denied.listed_by.contains_key(it)).cloned().collect();
        for part in &parts {
            self.change_record(part, |it| it.add_parent(&manifest.digest));
        }
        for child in manifest.children.iter().take(if depth < 2 { MAX_CHILDREN } else { 0 }) {
            let stored = self.reader.stored_manifest(self.permit, &child.digest).await;
            if let Some(child) = stored.filter(|it| self.policy.denial_of_manifest(it).is_none()) {
                Box::pin(self.vouch(denied, &child, depth + 1)).await;
            }
        }
        parts
    }

    /// `None` if no digest is listed under this repository's name.
    async fn denied_parts(&self) -> Option<Arc<DeniedParts>> {
        self.policy.denied_in(self.permit).next()?;
        let known = self
            .admission
            .denied_parts
            .get(self.permit.name())
            .filter(|it| it.generation == self.policy.generation);
        let wait = match known.as_ref().map(|it| it.retry) {
            None => FETCH_WAIT,
            Some(Some((at, wait))) if at <= Instant::now() => wait,
            Some(_) => return known,
        };
        let denied = Arc::new(Box::pin(self.find_denied_parts(wait)).await);
        self.admission.denied_parts.insert(self.permit.name().clone(), denied.clone());
        Some(denied)
    }

    /// Records what a listed manifest names. False if that should be tried again.
    async fn learn_parts(&self, digest: Digest) -> bool {
        let loaded = self.load(&digest).await;
        self.change_record(&digest, |record| match &loaded {
            Ok(manifest) => record.parts = parts_of(manifest).cloned().collect(),
            Err(PullError::Upstream(failures)) => {
                record.absent = failures.0.iter().all(|it| it.cause == Cause::NotFound)
            }
            Err(_) => {}
        });
        loaded.err().is_none_or(|error| error.is_absence())
    }

    async fn find_denied_parts(&self, wait: Duration) -> DeniedParts {
        let listed: Vec<Digest> = self.policy.denied_in(self.permit).cloned().collect();
        let is_unknown = |digest: &&Digest| {
            let record = self.record_of(digest);
            record.parts.is_empty() && !record.absent
        };
        // New entries are usually added at the end.
        let unknown: Vec<Digest> = listed.iter().rev().filter(is_unknown).cloned().collect();
        let fetches =
            stream::iter(unknown.clone()).map(|it| self.learn_parts(it)).buffer_unordered(FETCHES_AT_ONCE);
        let settled = fetches.take_until(sleep(wait)).filter(|&it| std::future::ready(it)).count().await;
        let (pause, wait) =
            if settled > 0 { (Duration::from_secs(1), FETCH_WAIT / 8) } else { (RETRY_INTERVAL, FETCH_WAIT) };
        let mut denied = DeniedParts {
            generation: self.policy.generation,
            listed_by: HashMap::new(),
            may_list_layers: listed.iter().any(|it| self.record_of(it).absent),
            retry: (settled < unknown.len()).then(|| (Instant::now() + pause, wait)),
        };
        for root in listed {
            let mut parts = self.record_of(&root).parts;
            while let Some(part) = parts.pop() {
                if denied.listed_by.insert(part.clone(), root.clone()).is_none()
                    && let Some(child) = self.reader.stored_manifest(self.permit, &part).await
                {
                    parts.extend(parts_of(&child).cloned());
                }
            }
        }
        for digest in self.accepted_digests() {
            let stored = self.reader.stored_manifest(self.permit, &digest).await;
            if let Some(manifest) = stored.filter(|it| self.policy.denial_of_manifest(it).is_none()) {
                self.vouch(&denied, &manifest, 0).await;
            }
        }
        self.admission.record.save().await;
        denied
    }

    /// What this repository's tags are answered with, and its imported and pinned images.
    fn accepted_digests(&self) -> Vec<Digest> {
        let (store, name) = (&self.reader.store, self.permit.public());
        let standing = Standing {
            policy: self.policy,
            records: &|name, digest| store.policy_record.digest(name, digest),
        };
        let served = |image: ImageName| {
            let (Reference::Tag(tag), history) = (&image.reference, store.policy_record.history(&image))
            else {
                return None;
            };
            match standing.of(self.rule, &name, tag, &history).filter(|waiting| !waiting.only_warns) {
                Some(waiting) => waiting.former,
                None => history.current().map(|it| it.digest.clone()),
            }
        };
        let pinned = store.pins.images_of(self.permit).into_iter().map(|(_, image)| image.digest.clone());
        store.policy_record.tags_of(&name).into_iter().filter_map(served).chain(pinned).collect()
    }
}
