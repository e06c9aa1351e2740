//! What the store has to give a bucket. Nothing here counts as a use.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use super::layout::{Area, Layout, each_digest, each_name, mutable_ref_from_file};
use super::repositories::read_tag;
use super::usage_index::{Item, Moment};
use super::{Store, StoredBlob, TagRecord, cache_cost};
use crate::oci::{Digest, Manifest, MutableRef, Reference, RemoteName, Repository, Tag};
use crate::util::clock::seconds_now;
use crate::util::files::{self, Durability};

/// Something in the cache.
pub enum Used {
    Content { digest: Digest, names: Vec<RemoteName>, media_type: Option<String>, supplier: Option<String> },
    Tag { name: RemoteName, mutable_ref: MutableRef, record: TagRecord },
}

impl StoredBlob {
    fn as_used(&self, digest: Digest) -> Used {
        let names = self.record.repositories.iter().flat_map(|name| name.parse()).collect();
        let media_type = self.record.media_type.clone();
        Used::Content { digest, names, media_type, supplier: self.first_supplier() }
    }
}

/// A pushed repository.
#[derive(Default)]
pub struct PushedContent {
    pub blobs: Vec<Digest>,
    pub manifests: Vec<Manifest>,
    pub tags: Vec<(Tag, Digest)>,
    /// The digests and tags that are damaged or missing.
    pub lost: Vec<String>,
}

impl Store {
    /// What has been used since a time after 1970: the latest that fit in `room` bytes, oldest first.
    pub fn used_since(&self, since: Duration, mut room: u64) -> io::Result<Vec<Used>> {
        let (mut used, mut tags) = (Vec::new(), HashSet::new());
        for (item, bytes) in self.space.usage_index.used_since((UNIX_EPOCH + since).into()) {
            match item {
                Item::Blob(digest) if bytes <= room => {
                    let found = self.blobs.open(&digest)?.map(|(blob, _)| blob.as_used(digest));
                    room -= if found.is_some() { bytes } else { 0 };
                    used.extend(found);
                }
                Item::Tag(path) => drop(tags.insert(path)),
                _ => {}
            }
        }
        used.reverse();
        each_name(&self.dir.layout.cached_tags(), |name, file, entry| {
            let path = entry.path();
            if let Some(mutable_ref) = mutable_ref_from_file(file).filter(|_| tags.contains(&*path))
                && let Some(record) = files::read_json(&path)?
            {
                used.push(Used::Tag { name: name.clone(), mutable_ref, record });
            }
            Ok(())
        })?;
        Ok(used)
    }

    pub fn pushed_content(&self, repository: &Repository) -> io::Result<PushedContent> {
        fn note<T>(
            found: io::Result<Option<T>>,
            what: impl ToString,
            lost: &mut Vec<String>,
        ) -> io::Result<Option<T>> {
            match found {
                Err(error) if error.kind() == ErrorKind::InvalidData => lost.push(what.to_string()),
                found => return found,
            }
            Ok(None)
        }
        let (layout, mut own) = (self.dir.layout.repository(repository), PushedContent::default());
        for digest in files::list(&layout.blobs(), Digest::from_dashed)? {
            own.blobs.extend(
                note(self.repositories.blob(repository, &digest), &digest, &mut own.lost)?.map(|_| digest),
            );
        }
        for digest in files::list(&layout.manifests(), Digest::from_dashed)? {
            let manifest = self.repositories.manifest(repository, &Reference::Digest(digest.clone()));
            own.manifests.extend(note(manifest, digest, &mut own.lost)?);
        }
        let sound: HashSet<_> = own.manifests.iter().map(|it| &it.digest).collect();
        for tag in self.repositories.tags(repository)? {
            let target = note(read_tag(&layout, &tag), &tag, &mut own.lost)?;
            own.tags.extend(target.filter(|it| sound.contains(it)).map(|target| (tag, target)));
        }
        Ok(own)
    }

    /// Takes the durable area out of use, whole, and says where it now is. Its blobs stay in the cache as
    /// hard links, first in line for eviction.
    pub fn set_durable_aside(&self) -> io::Result<PathBuf> {
        let aside = self.dir.layout.root().join(format!("moved-{}", seconds_now()));
        each_digest(&self.dir.layout.blobs(Area::Durable), |digest, entry| {
            let link = |place: fn(&Layout, Area, &Digest) -> PathBuf| {
                let (durable, cached) = (
                    place(&self.dir.layout, Area::Durable, &digest),
                    place(&self.dir.layout, Area::Cache, &digest),
                );
                files::in_parent(&cached, Durability::Cache, || fs::hard_link(&durable, &cached))
            };
            if link(Layout::record).and_then(|()| link(Layout::blob)).is_ok() {
                self.space.usage_index.set(
                    Item::Blob(digest),
                    cache_cost(entry.metadata()?.len()),
                    Moment::default(),
                );
            }
            Ok(())
        })?;
        files::rename(&self.dir.layout.root().join("kept"), &aside, Durability::Promised)?;
        self.repositories.clear();
        self.uploads.clear();
        let _ = self.space.enforce_limits();
        Ok(aside)
    }
}
