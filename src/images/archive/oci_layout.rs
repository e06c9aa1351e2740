//! The OCI image layout, as containerd, Docker 25, skopeo, Hauler and Zarf write it. Each names images its own way.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};

use super::bundle::{ATTACHMENT_NAME, ATTACHMENT_SUBJECT};
use super::contents::{Contents, Role};
use super::entry::ArchiveEntry;
use crate::oci::{Descriptor, ImageName, Index, excerpt};

pub const CONTAINERD_NAME: &str = "io.containerd.image.name";
/// A whole name to some tools, and only the tag to others.
pub const REF_NAME: &str = "org.opencontainers.image.ref.name";
/// Older Zarf packages have the name nowhere else.
const ZARF_NAME: &str = "org.opencontainers.image.base.name";
pub const ZARF_INDEX: &str = "images/index.json";

pub fn role_of(path: &[&str]) -> Option<Role> {
    match path {
        [.., "blobs", algorithm, hex] => Role::content(algorithm, hex),
        ["index.json"] | [_, "index.json"] => Some(Role::Index),
        _ => None,
    }
}

pub fn entries(contents: &Contents) -> Result<Vec<ArchiveEntry>> {
    let Some((path, bytes)) = &contents.index else { return Ok(Vec::new()) };
    let index: Index = serde_json::from_slice(bytes)
        .map_err(|error| anyhow!("index.json is damaged: {}", excerpt(&error.to_string())))?;
    let label = |descriptor: &Descriptor| label_of(descriptor, path == ZARF_INDEX);
    let is_image =
        |descriptor: &&Descriptor| hauler_kind(descriptor).is_none_or(|it| it.starts_with("image"));
    let images: BTreeMap<_, _> =
        index.manifests.iter().filter(is_image).map(|it| (label(it), &it.digest)).collect();

    let entry = |descriptor: &Descriptor| {
        let mut label = label(descriptor);
        // Hauler lists a signature under the name of its image.
        if !is_image(&descriptor)
            && let Ok((name, ..)) = ImageName::split(&label)
        {
            let suffix = match hauler_kind(descriptor) {
                Some("sigs") => Some("sig"),
                Some("atts") => Some("att"),
                Some("sboms") => Some("sbom"),
                _ => None,
            };
            label = match suffix.zip(images.get(&label)) {
                Some((suffix, subject)) => format!("{name}:{}.{suffix}", subject.dashed()),
                None => format!("{name}@{}", descriptor.digest),
            };
        }
        let media_type = Some(descriptor.media_type.clone());
        let subject = annotation(descriptor, ATTACHMENT_SUBJECT).and_then(|digest| digest.parse().ok());
        ArchiveEntry { media_type, subject, ..ArchiveEntry::new(label, Ok(descriptor.digest.clone())) }
    };
    Ok(index.manifests.iter().map(entry).collect())
}

fn annotation<'a>(descriptor: &'a Descriptor, key: &str) -> Option<&'a str> {
    descriptor.annotation(key).filter(|value| !value.is_empty())
}

fn hauler_kind(descriptor: &Descriptor) -> Option<&str> {
    let kind = annotation(descriptor, "kind")?;
    ["dev.hauler/", "dev.cosignproject.cosign/"].iter().find_map(|prefix| kind.strip_prefix(prefix))
}

fn label_of(descriptor: &Descriptor, is_zarf: bool) -> String {
    let keys = [ATTACHMENT_NAME, CONTAINERD_NAME].into_iter().chain(is_zarf.then_some(ZARF_NAME));
    let name = keys.filter_map(|key| annotation(descriptor, key)).next();
    match (name, annotation(descriptor, REF_NAME)) {
        (None, Some(tag)) if !tag.contains([':', '/', '@']) => format!(":{tag}"),
        (name, other) => name.or(other).unwrap_or_default().into(),
    }
}
