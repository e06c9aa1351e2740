//! Finds an image's signatures and other referrers. One that may exist and cannot be had fails the image.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::{Family, Gatherer};
use crate::images::patience::{is_absent_from_mirror, may_pass};
use crate::images::selection::Place;
use crate::images::tree::{Image, Tree};
use crate::oci::{Descriptor, Digest, ImageName, Manifest, ReferrersQuery};
use crate::proxy::PullError;
use crate::registry::Answer;

const MAX_ATTACHMENTS: usize = 1000;

impl Gatherer<'_> {
    /// A signature can be on an index, on each of its images, and on another attachment.
    pub(super) fn add_attachments(&self, family: &mut Family) -> Result<()> {
        let repository = &self.wanted.name.name;
        if let Some(locked) = &self.wanted.attachments {
            for attachment in locked {
                let name =
                    ImageName { name: repository.clone(), reference: attachment.name.reference.clone() };
                let root = self.manifest(&ImageName { name: repository.clone(), ..attachment.exact() }, None);
                let tree = root.map_err(Into::into).and_then(|root| self.tree(root, |_| true));
                family.push(Image { tree: tree.with_context(|| name.clone())?, name });
            }
            return Ok(());
        }
        let digests = |tree: &Tree| tree.manifests.iter().map(|it| it.digest.clone()).collect::<Vec<_>>();
        let mut subjects = digests(&family[0].tree);
        while let Some(subject) = subjects.pop().filter(|_| self.wanted.place != Place::Supplied) {
            for (attachment, root) in self.attachments(&subject)? {
                if family.iter().all(|image| image.name != attachment) {
                    ensure!(family.len() <= MAX_ATTACHMENTS, "it has over {MAX_ATTACHMENTS} referrers");
                    let tree = self.tree(root, |_| true).with_context(|| attachment.clone())?;
                    if attachment.attached_to().is_none() {
                        subjects.extend(digests(&tree));
                    }
                    family.push(Image { name: attachment, tree });
                }
            }
        }
        Ok(())
    }

    fn may_dial(&self) -> bool {
        self.wanted.place != Place::Upstream || !self.unreachable.contains(&self.wanted.name.name.registry)
    }

    fn referrers(&self, subject: &Digest) -> Result<Vec<Descriptor>> {
        let (context, name) = (self.context, &self.wanted.name.name);
        if let Place::Pushed(repository) = &self.wanted.place {
            return Ok(context.runtime.block_on(context.reader.hosted.referrers(
                repository,
                subject,
                &ReferrersQuery::default(),
            ))?);
        }
        let listed = context.read_patiently(&name.registry, || {
            context.reader.image_referrers(name, subject, self.may_dial())
        });
        Ok([context.store.pins.referrers(name, subject), self.if_any(listed)?.unwrap_or_default()].concat())
    }

    fn attachments(&self, subject: &Digest) -> Result<Vec<(ImageName, Arc<Manifest>)>> {
        let (name, mut found) = (&self.wanted.name.name, Vec::new());
        for referrer in self.referrers(subject)?.iter().map(|it| ImageName::by_digest(name, &it.digest)) {
            match self.manifest(&referrer, None) {
                Ok(manifest) => found.push((referrer, manifest)),
                // Lists of referrers outlive what they list.
                Err(error @ (PullError::Upstream(_) | PullError::Policy(_))) if error.is_absence() => {
                    self.context.warn(format_args!("the referrer {referrer} is left out: {error}"));
                }
                Err(error) => return Err(error).context(referrer),
            }
        }
        for tag in ImageName::attachments_of(name, subject) {
            let manifest = match self.may_dial() {
                true => self.if_any(self.read(&tag, None))?,
                false => self.context.stored(&tag).map(|stored| stored.image.tree.manifests[0].clone()),
            };
            found.extend(manifest.map(|manifest| (tag, manifest)));
        }
        Ok(found)
    }

    /// In an outage of the whole registry, a command goes by what is stored, and says so.
    fn if_any<T>(&self, answer: Result<Answer<T>, PullError>) -> Result<Option<T>> {
        let (name, registry) = (&self.wanted.name, &self.wanted.name.name.registry);
        let (value, failures) = match answer {
            Ok(Answer { value, outage: None, .. }) => return Ok(Some(value)),
            Ok(Answer { value, outage: Some(failures), .. }) => (Some(value), *failures),
            Err(error) if error.is_absence() => return Ok(None),
            Err(PullError::Upstream(failures)) => (None, failures),
            Err(error) => return Err(error).context("cannot look for its signatures"),
        };
        if is_absent_from_mirror(&failures) {
            return Ok(value);
        } else if !may_pass(&failures) {
            self.context.warn(format_args!("signatures of {name} may be left out: {failures}"));
        } else if self.context.patience.has_answered(registry) {
            bail!("cannot look for its signatures: {failures}");
        } else if self.unreachable.insert(registry.clone()) {
            self.context
                .warn(format_args!("signatures from {registry} are left out unless held: {failures}"));
        }
        Ok(value)
    }
}
