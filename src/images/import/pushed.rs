//! `import --pushed`: an archive's images become pushed ones, under the names that the archive has.

use std::time::Duration;

use anyhow::{Result, bail};

use super::Importer;
use crate::images::PushedName;
use crate::images::archive::full_label;
use crate::images::tree::Image;
use crate::oci::{Digest, Host, ImageName, Reference, RemoteName};

/// The rest of an import needs a registry in every name, so this has one that means nothing.
pub fn repository_for(label: &str, given: Option<&str>) -> Result<RemoteName> {
    Ok(RemoteName::new(Host::unnameable(), full_label(label, given)?.parse::<PushedName>()?.repository))
}

pub fn name_of(image: &ImageName) -> PushedName {
    PushedName { repository: image.name.repository.clone(), reference: Some(image.reference.clone()) }
}

impl Importer<'_> {
    pub(super) fn publish_as_pushed(&self, Image { name, tree }: &Image) -> Result<Option<Digest>> {
        let (context, repository, root) = (self.context, &name.name.repository, &tree.manifests[0]);
        let policy = context.reader.admission.policy.snapshot();
        if let Some(denial) = tree.manifests.iter().find_map(|it| policy.denial_of_manifest(it)) {
            bail!("{denial}");
        }
        let mut listed = tree.manifests.iter().flat_map(|it| &it.children).filter(|it| it.is_manifest);
        if let Some(child) = listed.find(|it| !tree.contains(&it.digest)) {
            bail!(
                "its index lists {}, which the archive lacks; a pushed image needs all its platforms",
                child.digest
            );
        }
        let current = context.runtime.block_on(context.reader.hosted.manifest(repository, &name.reference));
        let tag = match (&name.reference, current.ok().flatten().filter(|it| it.digest != root.digest)) {
            (Reference::Tag(tag), None) => Some(tag),
            (Reference::Tag(_), Some(current)) => {
                context.warn(format_args!(
                    "{} stays at {}, which was pushed here; the archive's image has no tag",
                    name_of(name),
                    current.digest
                ));
                None
            }
            (Reference::Digest(_), _) => None,
        };
        let blobs =
            tree.parts().map(|part| part.digest.clone()).filter(|it| self.staged.size_of(it).is_some());
        context.reader.hosted.add_pushed_blobs(repository, blobs.collect(), self.staged)?;
        let mut children: Vec<_> = tree.manifests[1..].iter().rev().cloned().collect();
        children.sort_by_key(|it| !it.children.is_empty());
        context.runtime.block_on(context.reader.hosted.put_manifest(repository, &children, root, tag))?;
        // Times of push are in milliseconds, and must tell the order.
        std::thread::sleep(Duration::from_millis(1));
        Ok(Some(root.digest.clone()))
    }
}
