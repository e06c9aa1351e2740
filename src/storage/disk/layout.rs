//! Where things are in the data directory. Only validated names become paths.

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::oci::{Algorithm, Digest, ImageName, MutableRef, Reference, RemoteName, Repository, Tag};
use crate::util::files::{self, each_entry};

/// No tag starts with `@`.
const REFERRERS_PREFIX: &str = "@referrers-";

/// Visits the files at `<directory>/<algorithm>/<hex>`.
pub fn each_digest(
    directory: &Path,
    mut visit: impl FnMut(Digest, &DirEntry) -> io::Result<()>,
) -> io::Result<()> {
    Algorithm::ALL.into_iter().try_for_each(|algorithm| {
        each_entry(&directory.join(algorithm.as_str()), |name, entry| {
            Digest::from_hex(algorithm, name).map_or(Ok(()), |digest| visit(digest, entry))
        })
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// Under the cap, and evictable.
    Cache,
    /// Outside the cap, for as long as something refers to it. Its directory is `kept/`.
    Durable,
}

pub struct Layout(pub PathBuf);

impl Layout {
    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn staging(&self) -> PathBuf {
        self.0.join("staging")
    }

    pub fn blobs(&self, area: Area) -> PathBuf {
        self.0.join(if area == Area::Cache { "cache/blobs" } else { "kept/blobs" })
    }

    pub fn blob(&self, area: Area, digest: &Digest) -> PathBuf {
        by_digest(self.blobs(area), digest)
    }

    pub fn records(&self, area: Area) -> PathBuf {
        self.0.join(if area == Area::Cache { "cache/records" } else { "kept/records" })
    }

    pub fn record(&self, area: Area, digest: &Digest) -> PathBuf {
        by_digest(self.records(area), digest)
    }

    pub fn partials(&self) -> PathBuf {
        self.0.join("cache/partial")
    }

    pub fn cached_tags(&self) -> PathBuf {
        self.0.join("cache/tags")
    }

    pub fn cached_tags_of(&self, name: &RemoteName) -> PathBuf {
        by_name(self.cached_tags(), name)
    }

    pub fn cached_tag(&self, name: &RemoteName, mutable_ref: &MutableRef) -> Arc<Path> {
        let file = match mutable_ref {
            MutableRef::Tag(tag) => tag_file(tag),
            MutableRef::Referrers(subject) => format!("{REFERRERS_PREFIX}{}", subject.dashed()),
        };
        self.cached_tags_of(name).join(file).into()
    }

    /// `None` for a name with a digest.
    pub fn cached_tag_of(&self, image: &ImageName) -> Option<Arc<Path>> {
        let Reference::Tag(tag) = &image.reference else { return None };
        Some(self.cached_tag(&image.name, &MutableRef::Tag(tag.clone())))
    }

    pub fn repositories(&self) -> PathBuf {
        self.0.join("kept/pushed")
    }

    pub fn repository(&self, repository: &Repository) -> RepositoryLayout {
        RepositoryLayout(self.repositories().join(repository_file(repository)))
    }

    pub fn pinned_images(&self) -> PathBuf {
        self.0.join("kept/images")
    }

    pub fn pinned_image(&self, ImageName { name, reference }: &ImageName) -> PathBuf {
        by_name(self.pinned_images(), name).join(match reference {
            Reference::Tag(tag) => tag_file(tag),
            Reference::Digest(digest) => format!("@{}", digest.dashed()),
        })
    }

    pub fn history(&self) -> PathBuf {
        self.0.join("history.json")
    }

    pub fn exports(&self) -> PathBuf {
        self.0.join("exports.json")
    }

    pub fn grants(&self) -> PathBuf {
        self.0.join("grants.json")
    }

    pub fn policy_record(&self) -> PathBuf {
        self.0.join("policy-record")
    }

    pub fn uploads(&self) -> PathBuf {
        self.0.join("kept/uploads")
    }

    pub fn damaged(&self, digest: &Digest) -> PathBuf {
        self.0.join("kept/damaged").join(digest.dashed())
    }

    pub fn scrub_stamp(&self) -> PathBuf {
        self.0.join("scrubbed")
    }
}

pub struct RepositoryLayout(pub PathBuf);

impl RepositoryLayout {
    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.blobs().join(digest.dashed())
    }

    pub fn manifests(&self) -> PathBuf {
        self.0.join("manifests")
    }

    pub fn manifest(&self, digest: &Digest) -> PathBuf {
        self.manifests().join(digest.dashed())
    }

    pub fn tags(&self) -> PathBuf {
        self.0.join("tags")
    }

    pub fn tag(&self, tag: &Tag) -> PathBuf {
        self.tags().join(tag_file(tag))
    }

    pub fn referrers(&self, subject: &Digest) -> PathBuf {
        self.0.join("referrers").join(subject.dashed())
    }
}

fn by_digest(mut directory: PathBuf, digest: &Digest) -> PathBuf {
    directory.extend([digest.algorithm().as_str(), &digest.hex()]);
    directory
}

fn by_name(directory: PathBuf, name: &RemoteName) -> PathBuf {
    directory.join(name.first_segment()).join(repository_file(&name.repository))
}

/// Visits the files at `<directory>/<registry>/<repository>/<file>`.
pub fn each_name(
    directory: &Path,
    mut visit: impl FnMut(&RemoteName, &str, &DirEntry) -> io::Result<()>,
) -> io::Result<()> {
    each_entry(directory, |registry, entry| {
        each_entry(&entry.path(), |repository, entry| {
            let name = repository_from_file(repository).map(|it| RemoteName::from_segments(registry, it));
            let Some(Ok(name)) = name else { return Ok(()) };
            each_entry(&entry.path(), |file, entry| visit(&name, file, entry))
        })
    })
}

pub fn mutable_ref_from_file(name: &str) -> Option<MutableRef> {
    match name.strip_prefix(REFERRERS_PREFIX) {
        Some(subject) => Digest::from_dashed(subject).map(MutableRef::Referrers),
        None => tag_from_file(name).map(MutableRef::Tag),
    }
}

pub fn reference_from_file(name: &str) -> Option<Reference> {
    match name.strip_prefix('@') {
        Some(digest) => Digest::from_dashed(digest).map(Reference::Digest),
        None => tag_from_file(name).map(Reference::Tag),
    }
}

/// One directory for a repository, so that no name lies inside another.
fn repository_file(repository: &Repository) -> String {
    repository.as_str().replace('/', "+")
}

pub fn repository_from_file(name: &str) -> Option<Repository> {
    name.replace('+', "/").parse().ok()
}

/// macOS, and volumes shared from it, do not tell `v1` from `V1`.
fn tag_file(tag: &Tag) -> String {
    if tag.as_str().bytes().any(|b| b.is_ascii_uppercase()) {
        format!("{tag}~{}", fingerprint(tag.as_str()))
    } else {
        tag.to_string()
    }
}

pub fn tag_from_file(name: &str) -> Option<Tag> {
    name.split('~').next()?.parse().ok()
}

/// Stands for text that is too long to be part of a file name.
pub fn fingerprint(text: &str) -> String {
    hex::encode(&Digest::of(Algorithm::Sha256, text.as_bytes()).as_bytes()[..16])
}

/// Present while an unfinished download has gaps: how many leading bytes are whole.
pub fn partial_marker(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".whole");
    name.into()
}

pub fn remove_partial(path: &Path) -> io::Result<()> {
    files::remove(path)?;
    files::remove(&partial_marker(path)).map(drop)
}

/// Whether `directory` has ever been a data directory.
pub fn is_data_dir(directory: &Path) -> bool {
    directory.join("format").exists()
}
