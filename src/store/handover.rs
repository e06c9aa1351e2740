//! What the store has to give a bucket. Nothing here counts as a use.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use super::layout::{Area, Layout, each_digest, each_name, mutable_ref_from_file};
use super::pushed::read_tag;
use super::usage_index::{Item, Moment};
use super::{MutableRef, Store, TagRecord, cache_cost};
use crate::oci::{Digest, Manifest, Reference, RemoteName, Repository, Tag};
use crate::util::clock::seconds_now;
use crate::util::files::{self, Durability};

/// Something in the cache.
pub enum Used {
    Content { digest: Digest, names: Vec<RemoteName>, media_type: Option<String>, supplier: Option<String> },
    Tag { name: RemoteName, mutable_ref: MutableRef, record: TagRecord },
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
    /// A blob's file and size, if it is unchanged since it was verified.
    pub fn glance(&self, digest: &Digest) -> Option<(Arc<File>, u64)> {
        let (blob, is_unchanged) = self.open_blob(digest).ok()??;
        is_unchanged.then_some((blob.file, blob.size))
    }

    /// What has been used since a time after 1970: the latest that fit in `room` bytes, oldest first.
    pub fn used_since(&self, since: Duration, mut room: u64) -> io::Result<Vec<Used>> {
        let (mut used, mut tags) = (Vec::new(), HashSet::new());
        for (item, bytes) in self.usage_index.used_since((UNIX_EPOCH + since).into()) {
            match item {
                Item::Blob(digest) if bytes <= room => {
                    let found = self.open_blob(&digest)?.map(|(blob, _)| blob.as_used(digest));
                    room -= if found.is_some() { bytes } else { 0 };
                    used.extend(found);
                }
                Item::Tag(path) => drop(tags.insert(path)),
                _ => {}
            }
        }
        used.reverse();
        each_name(&self.layout.held_tags(), |name, file, entry| {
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
        let (layout, mut own) = (self.layout.repository(repository), PushedContent::default());
        for digest in files::list(&layout.blobs(), Digest::from_dashed)? {
            own.blobs
                .extend(note(self.pushed_blob(repository, &digest), &digest, &mut own.lost)?.map(|_| digest));
        }
        for digest in files::list(&layout.manifests(), Digest::from_dashed)? {
            let manifest = self.pushed_manifest(repository, &Reference::Digest(digest.clone()));
            own.manifests.extend(note(manifest, digest, &mut own.lost)?);
        }
        let sound: HashSet<_> = own.manifests.iter().map(|it| &it.digest).collect();
        for tag in self.pushed_tags(repository)? {
            let target = note(read_tag(&layout, &tag), &tag, &mut own.lost)?;
            own.tags.extend(target.filter(|it| sound.contains(it)).map(|target| (tag, target)));
        }
        Ok(own)
    }

    /// Takes the kept area out of use, whole, and says where it now is. Its blobs stay in the cache as
    /// hard links, first in line for eviction.
    pub fn set_kept_aside(&self) -> io::Result<PathBuf> {
        let aside = self.layout.root().join(format!("moved-{}", seconds_now()));
        each_digest(&self.layout.blobs(Area::Kept), |digest, entry| {
            let link = |place: fn(&Layout, Area, &Digest) -> PathBuf| {
                let (kept, cached) =
                    (place(&self.layout, Area::Kept, &digest), place(&self.layout, Area::Cache, &digest));
                files::in_parent(&cached, Durability::Cache, || fs::hard_link(&kept, &cached))
            };
            if link(Layout::record).and_then(|()| link(Layout::blob)).is_ok() {
                self.usage_index.set(
                    Item::Blob(digest),
                    cache_cost(entry.metadata()?.len()),
                    Moment::default(),
                );
            }
            Ok(())
        })?;
        files::rename(&self.layout.root().join("kept"), &aside, Durability::Promised)?;
        self.pushed.clear();
        self.listings.clear();
        self.uploads.clear();
        let _ = self.enforce_limits();
        Ok(aside)
    }
}
