//! Which manifest a tag is answered with.

use std::collections::HashMap;
use std::sync::Arc;

use super::histories::count_unrecorded;
use super::inquiry::Inquiry;
use super::{Attached, Consequence, refuse, require_none};
use crate::oci::{Digest, ImageName, Manifest, MutableRef, Reference, Tag};
use crate::policy::signatures::is_attachment;
use crate::policy::{ImageRule, Objection, Seconds, Sighting, TagHistory, decide};
use crate::proxy::{Outcome, PullError, RequestContext};
use crate::util::clock::Reading;

/// What is known of a tag before the upstream is asked.
pub struct KnownTag {
    tag: Tag,
    history: TagHistory,
    /// What other nodes or replicas have, if they were asked.
    shared: Option<TagHistory>,
}

/// How the manifest that a tag now names was come by.
#[derive(Clone, Copy)]
enum Evidence {
    /// From the upstream, or from an archive, just now.
    Fresh,
    /// From a cache, with the time at which the upstream last confirmed it.
    Copy(Option<Seconds>),
}

/// The last acceptable sighting with its manifest, and what is wrong with the current one.
type Choice = (Option<(Sighting, Arc<Manifest>)>, Option<Objection>);

impl Inquiry<'_> {
    fn has_rule(&self) -> bool {
        self.rule.is_some_and(ImageRule::has_conditions)
    }

    pub(super) async fn look_up(&self, tag: &Tag) -> KnownTag {
        let (record, image) = (&self.admission.record, self.tagged(tag));
        record.begin().await;
        let mut known =
            KnownTag { tag: tag.clone(), history: record.known(self.permit, tag).await, shared: None };
        let matters = self.has_rule()
            || self.policy.denied_in(self.permit).next().is_some()
            || record.is_in_doubt(&image);
        if matters && image.attached_to().is_none() && record.is_due(&image) {
            self.ask_others(&mut known).await;
        }
        known
    }

    async fn ask_others(&self, known: &mut KnownTag) {
        if known.shared.is_none() {
            let shared = self.admission.record.ask_others(&self.permit.public(), &known.tag).await;
            known.history.merge(&shared);
            known.shared = Some(shared);
        }
    }

    /// The manifest to serve, and whether it would be served again without another look.
    pub(super) async fn resolve(
        &self,
        request: &mut RequestContext,
        known: KnownTag,
        found: Arc<Manifest>,
    ) -> Result<(Arc<Manifest>, bool), PullError> {
        let (image, tag) = (self.tagged(&known.tag), MutableRef::Tag(known.tag.clone()));
        if self.is_exempt(&known, &found).await {
            return self.require_acceptable(request, &image, &found).await.map(|()| (found, true));
        }
        let is_pinned =
            self.reader.store.pins.resolve(self.permit, &image.reference).as_ref() == Some(&found.digest);
        if is_pinned || request.trace.outcome == Some(Outcome::Local) {
            // The operator chose it, so it is not held back for its age, and is no move of the upstream's tag.
            let mut history = known.history;
            history.observe_served(&found.digest, Reading::now().seconds);
            let choice = self.choose_under_mode(request, &known.tag, history.sightings(), &found).await;
            return self.conclude(request, &image, &found, choice).map(|served| (served, true));
        }
        let evidence = match request.trace.outcome {
            Some(Outcome::Miss | Outcome::Collapsed | Outcome::Revalidated) => Evidence::Fresh,
            _ => {
                let cached = self.reader.proxy.tags.cached(self.permit, &tag, None).await;
                let ago =
                    cached.filter(|it| it.manifest.digest == found.digest).and_then(|it| it.confirmed_ago);
                Evidence::Copy(ago.map(|ago| Reading::now().seconds - ago.as_secs() as Seconds))
            }
        };
        let (choice, is_recorded) = self.record_and_choose(request, known, &found, evidence).await;
        let served = self.conclude(request, &image, &found, choice)?;
        Ok((served, is_recorded && !self.admission.record.is_in_doubt(&image)))
    }

    /// Fails unless clients would get `manifest` under this name once it is imported. An import counts as a sighting.
    pub async fn admit_import(
        &self,
        request: &mut RequestContext,
        image: &ImageName,
        manifest: &Arc<Manifest>,
        attached: Vec<Attached>,
    ) -> Result<(), PullError> {
        require_none(image, self.policy.denial_of_name(self.permit, &image.reference))?;
        // Its reason is the better one, unless the image has another signature here already.
        if let Some(objection) = self.verify_attached(&manifest.digest, attached).await
            && !self.only_warns()
            && self.lack_of_signature(&manifest.digest).await.is_some()
        {
            return Err(refuse(image, objection).into());
        }
        let Reference::Tag(tag) = &image.reference else {
            return self.require_acceptable(request, image, manifest).await;
        };
        let mut known = self.look_up(tag).await;
        if let Some(pinned) =
            self.reader.store.pins.image(image).filter(|it| known.history.up_to(&it.digest).is_empty())
        {
            known.history.observe_served(&pinned.digest, Reading::now().seconds - 1);
        }
        if self.is_exempt(&known, manifest).await {
            return self.require_acceptable(request, image, manifest).await;
        }
        let ((_, objection), _) = self.record_and_choose(request, known, manifest, Evidence::Fresh).await;
        require_none(format!("{image}@{}", manifest.digest), objection)
    }

    /// Signatures and the like are served whatever their age, unless one has taken the place of an image.
    async fn is_exempt(&self, known: &KnownTag, found: &Manifest) -> bool {
        let first = known.history.sightings().first().filter(|it| it.digest != found.digest);
        let may_replace = async || match first.filter(|_| self.tagged(&known.tag).attached_to().is_none()) {
            Some(first) => self
                .reader
                .stored_manifest(self.permit, &first.digest)
                .await
                .is_some_and(|it| is_attachment(&it)),
            None => true,
        };
        self.is_attachment(found).await && may_replace().await
    }

    /// With whether there was room to record the tag.
    async fn record_and_choose(
        &self,
        request: &mut RequestContext,
        mut known: KnownTag,
        found: &Arc<Manifest>,
        evidence: Evidence,
    ) -> (Choice, bool) {
        let (record, image, has_rule) = (&self.admission.record, self.tagged(&known.tag), self.has_rule());
        let min_age = self.policy.tag_rule(self.rule, self.permit, &known.tag).min_age;
        // Another node may have seen this digest earlier, or seen the tag leave it and come back.
        let is_turning_point = known.history.current().is_none_or(|current| {
            let is_due = !current.accepted && current.since.saturating_add(min_age) <= Reading::now().seconds;
            current.digest != found.digest || (is_due && current.age() < min_age)
        });
        if (has_rule && is_turning_point) || (record.is_due(&image) && self.denial_of(found).await.is_some())
        {
            self.ask_others(&mut known).await;
        }
        let (before, now) = (self.reader.store.policy_record.history(&image), Reading::now().seconds);
        let (history, is_recorded) = record.change(&image, has_rule, |history| {
            history.merge(&known.history);
            match evidence {
                Evidence::Fresh => history.observe(&found.digest, now),
                Evidence::Copy(confirmed) => history.observe_copy(&found.digest, confirmed, now),
            }
        });
        let sightings = history.up_to(&found.digest);
        let under_rule = self.choose(self.rule, &known.tag, sightings, found).await;
        if is_recorded {
            let accept =
                |history: &mut TagHistory| under_rule.0.iter().for_each(|(served, _)| history.accept(served));
            let (history, _) = record.change(&image, has_rule, accept);
            if history.differs_from(known.shared.as_ref().unwrap_or(&before)) {
                record.tell_others(&image.name, &known.tag, &history, has_rule).await;
            }
            if history.differs_from(&before) {
                record.save().await;
            }
        } else {
            count_unrecorded();
        }
        if under_rule.1.is_some() && history.differs_from(&before) {
            self.admission.stand_ins.wake();
        }
        (self.apply_mode(request, under_rule, &known.tag, sightings, found).await, is_recorded)
    }

    async fn choose_under_mode(
        &self,
        request: &mut RequestContext,
        tag: &Tag,
        sightings: &[Sighting],
        found: &Arc<Manifest>,
    ) -> Choice {
        let under_rule = self.choose(self.rule, tag, sightings, found).await;
        self.apply_mode(request, under_rule, tag, sightings, found).await
    }

    /// Under `mode: warn` the rule's objection is only reported, and `deny` alone decides.
    async fn apply_mode(
        &self,
        request: &mut RequestContext,
        under_rule: Choice,
        tag: &Tag,
        sightings: &[Sighting],
        found: &Arc<Manifest>,
    ) -> Choice {
        let Some(objection) = under_rule.1.as_ref().filter(|_| self.only_warns()) else { return under_rule };
        let choice = self.choose(None, tag, sightings, found).await;
        if choice.1.is_none() {
            self.warn(request, &found.digest, objection);
        }
        choice
    }

    /// Looks only at those digests that the decision comes to, since each may cost requests.
    async fn choose(
        &self,
        rule: Option<&ImageRule>,
        tag: &Tag,
        sightings: &[Sighting],
        found: &Arc<Manifest>,
    ) -> Choice {
        let tag_rule = self.policy.tag_rule(rule, self.permit, tag);
        let mut examined: HashMap<&Digest, Result<Arc<Manifest>, Objection>> = HashMap::new();
        examined.insert(&found.digest, self.examine(found.clone(), rule).await);
        loop {
            let decision = decide(&tag_rule, sightings, |digest| examined.get(digest)?.clone().err());
            let Some(served) = decision.served else { return (None, decision.objection) };
            if let Some(Ok(manifest)) = examined.get(&served.digest) {
                return (Some((served.clone(), manifest.clone())), decision.objection);
            }
            let result = match self.policy.denial_of_digest(&served.digest) {
                Some(denial) => Err(denial),
                None => match self.load(&served.digest).await {
                    Ok(manifest) => self.examine(manifest, rule).await,
                    Err(error) => {
                        tracing::warn!(image = %self.tagged(tag), digest = %served.digest, %error, "cannot get a tag's former manifest");
                        Err(Objection::Unchecked("its manifest could not be fetched".into()))
                    }
                },
            };
            examined.insert(&served.digest, result);
        }
    }

    async fn examine(
        &self,
        manifest: Arc<Manifest>,
        rule: Option<&ImageRule>,
    ) -> Result<Arc<Manifest>, Objection> {
        let objection = match self.denial_of(&manifest).await {
            None if rule.is_some() => self.lack_of_signature(&manifest.digest).await,
            denial => denial,
        };
        objection.map_or(Ok(manifest), Err)
    }

    fn conclude(
        &self,
        request: &mut RequestContext,
        image: &ImageName,
        found: &Arc<Manifest>,
        choice: Choice,
    ) -> Result<Arc<Manifest>, PullError> {
        match choice {
            (_, None) => Ok(found.clone()),
            (None, Some(objection)) => Err(refuse(format!("{image}@{}", found.digest), objection).into()),
            (Some((_, former)), Some(objection)) => {
                Consequence::HeldBack.count(objection.label());
                let note = format!(
                    "served {}, since the tag's new digest {} {objection}",
                    former.digest, found.digest
                );
                request.trace.policy_note = Some(note.into());
                Ok(former)
            }
        }
    }
}
