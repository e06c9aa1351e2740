//! Archives of images. Each format has a file, which says which paths it needs (`role_of`) and finds the
//! images among them (`entries`).

pub mod bundle;
mod compression;
mod contents;
mod docker_save;
mod entry;
pub mod oci_layout;
pub mod registry_storage;
mod tar_stream;

use anyhow::{Result, ensure};

pub use self::compression::decompress;
pub use self::contents::Contents;
pub use self::entry::{ArchiveEntry, full_label, name_for};
pub use self::tar_stream::{file_header, read, read_padding, role_of};
use crate::storage::disk::StagedContent;

/// The images in an archive of any format.
pub fn entries(
    contents: &Contents,
    staged: &StagedContent,
    warn: impl Fn(&str),
) -> Result<Vec<ArchiveEntry>> {
    let mut entries = oci_layout::entries(contents)?;
    entries.extend(registry_storage::entries(contents));
    let has_new_digests =
        entries.is_empty() || (contents.has_docker_repositories && contents.docker_list.is_some());
    if entries.is_empty() {
        entries = docker_save::entries(contents, staged)?;
    }
    ensure!(!entries.is_empty(), "it has no images in an OCI layout, `docker save` or registry format");
    if has_new_digests {
        warn(
            "`docker save` archives do not keep the original digests: these images can be pulled by tag, \
                 but not by the digests that their registries gave them, and their signatures will not verify",
        );
    } else if contents.index.as_ref().is_some_and(|(path, _)| path == oci_layout::ZARF_INDEX)
        // It keeps an index that it was given by digest.
        && entries.iter().any(|entry| !entry.label.is_empty() && !entry.label.contains('@'))
    {
        warn("Zarf keeps one platform's manifest, so a multi-platform image loses its original digest");
    }
    Ok(entries)
}
