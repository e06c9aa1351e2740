//! The names of pushed repositories and their tags, in memory, so that a page or a delete does not
//! read them all.
//!
//! Each list is read from the disk when it is first needed. A change is made on the disk first, and
//! waits for a list that is being read, so none is missed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;
use quick_cache::sync::Cache;

use super::{Repositories, read_tag};
use crate::oci::{Digest, NamesQuery, Repository, Tag};
use crate::storage::disk::layout::tag_from_file;
use crate::util::files::{self, present};
use crate::util::memo::Memo;

const MAX_REPOSITORIES_WITH_TAGS: usize = 1024;

pub struct Listings {
    /// The repositories that have a manifest.
    catalog: Mutex<Option<BTreeMap<Repository, ()>>>,
    tags: Cache<Repository, Arc<Mutex<TagListing>>>,
}

#[derive(Default)]
struct TagListing {
    names: Option<BTreeMap<Tag, ()>>,
    /// The tags that have pointed to each manifest. Some may have moved since.
    by_target: Option<HashMap<Digest, HashSet<Tag>>>,
}

impl Default for Listings {
    fn default() -> Self {
        Self { catalog: Mutex::default(), tags: Cache::new(MAX_REPOSITORIES_WITH_TAGS) }
    }
}

impl Listings {
    pub fn note_repository(&self, repository: &Repository, has_manifests: bool) {
        if let Some(catalog) = &mut *self.catalog.lock() {
            match has_manifests {
                true => catalog.insert(repository.clone(), ()),
                false => catalog.remove(repository),
            };
        }
    }

    /// `None` for a tag that is gone.
    pub fn note_tag(&self, repository: &Repository, tag: &Tag, target: Option<&Digest>) {
        let Some(tags) = self.tags.peek(repository) else { return };
        let TagListing { names, by_target } = &mut *tags.lock();
        if let Some(names) = names {
            match target {
                Some(_) => names.insert(tag.clone(), ()),
                None => names.remove(tag),
            };
        }
        if let Some((by_target, target)) = by_target.as_mut().zip(target) {
            by_target.entry(target.clone()).or_default().insert(tag.clone());
        }
    }

    pub fn forget_target(&self, repository: &Repository, target: &Digest) {
        self.tags.peek(repository).map(|tags| tags.lock().by_target.as_mut().map(|it| it.remove(target)));
    }

    /// For when it is not known what the disk has.
    pub fn forget_tags(&self, repository: &Repository) {
        self.tags.remove(repository);
    }

    pub fn clear(&self) {
        *self.catalog.lock() = None;
        self.tags.clear();
    }
}

fn get_or_read<T>(slot: &mut Option<T>, read: impl FnOnce() -> io::Result<T>) -> io::Result<&T> {
    let value = slot.take().map_or_else(read, Ok)?;
    Ok(slot.insert(value))
}

impl Repositories {
    /// The repositories that have a manifest, sorted.
    pub fn catalog(&self) -> io::Result<Vec<Repository>> {
        self.catalog_page(&NamesQuery::ALL)
    }

    pub fn catalog_page(&self, query: &NamesQuery) -> io::Result<Vec<Repository>> {
        let read = || {
            let mut catalog = BTreeMap::new();
            for repository in self.names()? {
                catalog.extend(self.has_manifests(&repository)?.then_some((repository, ())));
            }
            Ok(catalog)
        };
        Ok(query.repositories(get_or_read(&mut self.listings.catalog.lock(), read)?, |()| true))
    }

    pub(super) fn has_manifests(&self, repository: &Repository) -> io::Result<bool> {
        let manifests = present(std::fs::read_dir(self.dir.layout.repository(repository).manifests()))?;
        Ok(manifests.is_some_and(|mut entries| entries.next().is_some()))
    }

    /// Sorted, and read from the disk.
    pub fn tags(&self, repository: &Repository) -> io::Result<Vec<Tag>> {
        let mut tags = files::list(&self.dir.layout.repository(repository).tags(), tag_from_file)?;
        tags.sort();
        Ok(tags)
    }

    pub fn tags_page(&self, repository: &Repository, query: &NamesQuery) -> io::Result<Vec<Tag>> {
        let tags = self.listings.tags.get_or_make(repository, Arc::default);
        let read = || Ok(self.tags(repository)?.into_iter().map(|tag| (tag, ())).collect());
        Ok(query.tags(get_or_read(&mut tags.lock().names, read)?))
    }

    /// Every tag that points to `target`, and perhaps some that no longer do.
    pub(super) fn likely_tags_of(&self, repository: &Repository, target: &Digest) -> io::Result<Vec<Tag>> {
        let (tags, layout) = (
            self.listings.tags.get_or_make(repository, Arc::default),
            self.dir.layout.repository(repository),
        );
        let read = || {
            let mut by_target = HashMap::<_, HashSet<_>>::new();
            for tag in self.tags(repository)? {
                match read_tag(&layout, &tag) {
                    Ok(Some(target)) => _ = by_target.entry(target).or_default().insert(tag),
                    Err(error) if error.kind() != ErrorKind::InvalidData => return Err(error),
                    _ => {}
                }
            }
            Ok(by_target)
        };
        Ok(get_or_read(&mut tags.lock().by_target, read)?
            .get(target)
            .into_iter()
            .flatten()
            .cloned()
            .collect())
    }
}
