//! Applies the policy file to an archive's images, with the signatures that came in the archive.

use std::collections::{HashMap, HashSet};

use super::{Candidate, Importer};
use crate::images::CommandContext;
use crate::images::tree::Image;
use crate::oci::{Descriptor, ImageName};
use crate::policy::signatures::{MAX_SIGNATURES, is_attachment, signature_layers};
use crate::proxy::PullError;

impl Importer<'_> {
    /// Fails the images that the policy would not serve, and drops the attachments that only those have.
    pub(super) fn apply_policy(&self, candidates: &mut Vec<Candidate>) {
        let mut signatures: HashMap<ImageName, Vec<Descriptor>> = HashMap::new();
        for it in candidates.iter().filter(|it| it.is_attachment && it.error.is_none()) {
            let layers = it.image.iter().flat_map(|image| signature_layers(image.tree.root()));
            it.ties.first().inspect(|&subject| signatures.entry(subject.clone()).or_default().extend(layers));
        }
        for candidate in candidates.iter_mut().filter(|it| it.error.is_none()) {
            let Some(Image { name, tree }) = &candidate.image else { continue };
            let layers = signatures.get(&ImageName::by_digest(&name.name, &tree.root().digest));
            let with_content =
                |layer: &Descriptor| Some((layer.clone(), self.staged.document(&layer.digest)?));
            let attached =
                layers.into_iter().flatten().take(MAX_SIGNATURES).filter_map(with_content).collect();
            let CommandContext { runtime, reader, .. } = self.context;
            // A signature, or a list of them, cannot be told from an image until it is stored. Clients' reads check it.
            if candidate.is_attachment && tree.manifests.iter().any(|it| is_attachment(it)) {
                continue;
            }
            match runtime.block_on(reader.admit_import(name, &tree.manifests[0], attached)) {
                Ok(warnings) => warnings.iter().for_each(|it| self.context.warn(format_args!("{name} {it}"))),
                Err(error) => candidate.error = Some(error.into()),
            }
        }
        let images = |have_failed: bool| {
            let images =
                candidates.iter().filter(|it| !it.is_attachment && it.error.is_some() == have_failed);
            images.flat_map(|it| it.ties.clone()).collect::<HashSet<_>>()
        };
        let orphaned = &images(true) - &images(false);
        candidates.retain(|it| {
            !it.is_attachment || it.error.is_some() || !it.ties.iter().any(|tie| orphaned.contains(tie))
        });
        // A referrer of another kind needs a signature of its own, and its image does not need it.
        let is_refused = |it: &Candidate| it.error.as_ref().is_some_and(|error| error.is::<PullError>());
        for Candidate { label, error, .. } in
            candidates.extract_if(.., |it| it.is_attachment && is_refused(it))
        {
            error.inspect(|error| {
                self.context.warn(format_args!("the referrer {label} is left out: {error}"))
            });
        }
    }
}
