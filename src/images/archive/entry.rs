//! An image in an archive, and the name that it gets.

use anyhow::{Result, anyhow};

use crate::oci::{Digest, ImageName, Reference};

/// An image as the archive lists it.
pub struct ArchiveEntry {
    /// In the archive's words. Empty for no name, and `:TAG` for only a tag.
    pub label: String,
    pub digest: Result<Digest>,
    pub media_type: Option<String>,
    /// What it is attached to, for when its own manifest is lost.
    pub subject: Option<Digest>,
    /// Left behind in a registry by a tag that moved or was deleted, so nobody will miss it.
    pub is_leftover: bool,
}

impl ArchiveEntry {
    pub fn new(label: impl Into<String>, digest: Result<Digest>) -> Self {
        Self { label: label.into(), digest, media_type: None, subject: None, is_leftover: false }
    }
}

/// The label, completed by `--name`.
pub fn full_label(label: &str, given: Option<&str>) -> Result<String> {
    Ok(match given {
        Some(given) if label.is_empty() || label.starts_with(':') => {
            let (name, tag, _) = ImageName::split_reference(given);
            tag.map_or_else(|| format!("{name}{label}"), |tag| format!("{name}:{tag}"))
        }
        Some(given) if ImageName::split_registry(label).is_none() => format!("{given}/{label}"),
        None if label.is_empty() || label.starts_with(':') => {
            return Err(anyhow!("the archive does not name its repository; give one with --name"));
        }
        _ => label.into(),
    })
}

/// The name that an entry gets, and the digest that its label promised. `given` is `--name`.
pub fn name_for(label: &str, digest: &Digest, given: Option<&str>) -> Result<(ImageName, Option<Digest>)> {
    let (name, tag, promised) = ImageName::split(&full_label(label, given)?)?;
    let reference = tag.map_or_else(|| Reference::Digest(digest.clone()), Reference::Tag);
    Ok((ImageName { name, reference }, promised))
}
