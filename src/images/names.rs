//! What the images in an archive are called. Each tool has its own way to say.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};

use super::archive::Contents;
use crate::oci::{Descriptor, Digest, ImageName, Index, Reference, excerpt};

pub const CONTAINERD_NAME: &str = "io.containerd.image.name";
/// A whole name to some tools, and only the tag to others.
pub const REF_NAME: &str = "org.opencontainers.image.ref.name";
pub const ATTACHMENT_NAME: &str = "pullgate.attachment.name";
pub const ATTACHMENT_SUBJECT: &str = "pullgate.attachment.subject";
/// Older Zarf packages have the name nowhere else.
const ZARF_NAME: &str = "org.opencontainers.image.base.name";
pub const ZARF_INDEX: &str = "images/index.json";

/// An image as the archive lists it.
pub struct Entry {
    /// In the archive's words. Empty for no name, and `:TAG` for only a tag.
    pub label: String,
    pub digest: Result<Digest>,
    pub media_type: Option<String>,
    /// What it is attached to, for when its own manifest is lost.
    pub subject: Option<Digest>,
    /// Left behind in a registry by a tag that moved or was deleted, so nobody will miss it.
    pub is_leftover: bool,
}

impl Entry {
    pub fn new(label: impl Into<String>, digest: Result<Digest>) -> Self {
        Self { label: label.into(), digest, media_type: None, subject: None, is_leftover: false }
    }
}

/// The name that an entry gets, and the digest that its label promised. `given` is `--name`.
pub fn name_for(label: &str, digest: &Digest, given: Option<&str>) -> Result<(ImageName, Option<Digest>)> {
    let text = match given {
        Some(given) if label.is_empty() || label.starts_with(':') => {
            let (name, tag, _) = ImageName::split(given)?;
            tag.map_or_else(|| format!("{name}{label}"), |tag| format!("{name}:{tag}"))
        }
        Some(given) if ImageName::split_registry(label).is_none() => format!("{given}/{label}"),
        None if label.is_empty() || label.starts_with(':') => {
            return Err(anyhow!("the archive does not name its repository; give one with --name"));
        }
        _ => label.into(),
    };
    let (name, tag, promised) = ImageName::split(&text)?;
    let reference = tag.map_or_else(|| Reference::Digest(digest.clone()), Reference::Tag);
    Ok((ImageName { name, reference }, promised))
}

pub fn in_registry(contents: &Contents) -> Vec<Entry> {
    let entry = |link: &super::archive::Link| {
        let digest = link.target.parse().context("its link is damaged");
        match &link.tag {
            Some(tag) => Entry::new(format!("{}:{tag}", link.repository), digest),
            None => Entry {
                is_leftover: true,
                ..Entry::new(format!("{}@{}", link.repository, link.target), digest)
            },
        }
    };
    contents.links.iter().map(entry).collect()
}

pub fn in_layout(contents: &Contents) -> Result<Vec<Entry>> {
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
        Entry { media_type, subject, ..Entry::new(label, Ok(descriptor.digest.clone())) }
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
