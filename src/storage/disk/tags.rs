//! The upstream's tags, as last seen.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::blobs::Blobs;
use super::data_dir::DataDir;
use super::layout::{each_name, tag_from_file};
use super::space::Space;
use super::usage_index::{BLOCK, Item, Moment};
use crate::oci::{Digest, ImageName, MutableRef, RemoteName, Repository, Tag};
use crate::util::files::{self, Durability};

/// The file, and a directory that it may be alone in.
const TAG_COST: u64 = 2 * BLOCK;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TagRecord {
    pub digest: Digest,
    /// What the rewrite rules made of the name at the time. Under other rules the tag is not stored.
    pub rewritten: Repository,
    /// The endpoint that answered, and the name that it was asked for.
    pub source: String,
    /// When the tag was first seen to point here, in seconds since 1970.
    pub since: u64,
}

pub struct Tags {
    dir: Arc<DataDir>,
    space: Arc<Space>,
    blobs: Arc<Blobs>,
}

impl Tags {
    pub(super) fn new(blobs: &Arc<Blobs>) -> Self {
        Self { dir: blobs.dir.clone(), space: blobs.space.clone(), blobs: blobs.clone() }
    }

    pub fn get(&self, name: &RemoteName, mutable_ref: &MutableRef) -> io::Result<Option<TagRecord>> {
        let path = self.dir.layout.cached_tag(name, mutable_ref);
        let record = files::read_json(&path)?;
        if record.is_none() && self.space.usage_index.bytes(&Item::Tag(path)).is_some() {
            self.remove(name, mutable_ref)?;
        }
        Ok(record)
    }

    /// Writes the tag, or only notes a use if it is there already.
    pub fn put(&self, name: &RemoteName, mutable_ref: &MutableRef, record: &TagRecord) -> io::Result<()> {
        let is_same = self.get(name, mutable_ref).is_ok_and(|cached| cached.as_ref() == Some(record));
        if is_same && self.space.usage_index.touch(&Item::Tag(self.dir.layout.cached_tag(name, mutable_ref)))
        {
            return Ok(());
        }
        let write = || {
            let _space = self.space.reserve(TAG_COST)?;
            let path = self.dir.layout.cached_tag(name, mutable_ref);
            let _lock = self.dir.lock_path(&path);
            self.dir.write_file(&path, &files::to_json(record)?, Durability::Cache)?;
            self.space.usage_index.set(Item::Tag(path), TAG_COST, Moment::now());
            Ok(())
        };
        // A tag known to have moved must not come back after a restart.
        write().inspect_err(|_| drop(self.remove(name, mutable_ref)))
    }

    pub fn remove(&self, name: &RemoteName, mutable_ref: &MutableRef) -> io::Result<()> {
        let path = self.dir.layout.cached_tag(name, mutable_ref);
        let _lock = self.dir.lock_path(&path);
        self.space.discard(&Item::Tag(path))
    }

    /// Does not wait for the disk.
    pub fn contains(&self, image: &ImageName) -> bool {
        self.dir
            .layout
            .cached_tag_of(image)
            .and_then(|it| self.space.usage_index.bytes(&Item::Tag(it)))
            .is_some()
    }

    pub fn has_any(&self, name: &RemoteName) -> bool {
        self.dir.layout.cached_tags_of(name).exists()
    }

    /// The tags that could be served, sorted.
    pub fn list(&self, name: &RemoteName, is_current: impl Fn(&TagRecord) -> bool) -> io::Result<Vec<Tag>> {
        let mut tags = files::list(&self.dir.layout.cached_tags_of(name), tag_from_file)?;
        tags.retain(|tag| {
            let record = self.get(name, &MutableRef::Tag(tag.clone())).ok().flatten();
            record.is_some_and(|record| is_current(&record) && self.blobs.contains(name, &record.digest))
        });
        tags.sort();
        Ok(tags)
    }

    /// Every upstream repository that has tags, with those sorted, from directory listings alone.
    pub fn list_all(&self) -> io::Result<HashMap<RemoteName, Vec<Tag>>> {
        let mut found = HashMap::<_, Vec<_>>::new();
        each_name(&self.dir.layout.cached_tags(), |name, file, _| {
            if let Some(tag) = tag_from_file(file) {
                found.entry(name.clone()).or_default().push(tag);
            }
            Ok(())
        })?;
        found.values_mut().for_each(|tags| tags.sort());
        Ok(found)
    }

    pub(super) fn load(&self) -> io::Result<()> {
        each_name(&self.dir.layout.cached_tags(), |_, _, entry| {
            self.space.usage_index.set(
                Item::Tag(entry.path().into()),
                TAG_COST,
                entry.metadata()?.modified()?.into(),
            );
            Ok(())
        })
    }
}
