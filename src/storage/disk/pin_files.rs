//! Imported and pinned images on disk. An image is one file that lists all its content, so it appears
//! whole or not at all.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::blobs::Blobs;
use super::data_dir::DataDir;
use super::in_use::InUse;
use super::layout::{Area, each_name, reference_from_file};
use super::pin_index::{PinIndex, PinnedImage};
use super::record::Provenance;
use super::repositories::PutError;
use super::staged_content::StagedContent;
use crate::oci::{Digest, ImageName};
use crate::util::files::{self, Durability::Promised};

pub struct PinFiles {
    dir: Arc<DataDir>,
    blobs: Arc<Blobs>,
    in_use: Arc<InUse>,
    pins: Arc<PinIndex>,
    /// Files that could not be read when the store was opened.
    unreadable: Mutex<Vec<PathBuf>>,
    /// Held while an image's file changes.
    changing: Mutex<()>,
}

fn read_image(path: &Path) -> io::Result<Option<PinnedImage>> {
    files::read_json(path)
}

impl PinFiles {
    pub(super) fn new(blobs: &Arc<Blobs>) -> Self {
        Self {
            dir: blobs.dir.clone(),
            blobs: blobs.clone(),
            in_use: blobs.in_use.clone(),
            pins: blobs.pins.clone(),
            unreadable: Mutex::default(),
            changing: Mutex::default(),
        }
    }

    pub(super) fn load(&self) -> io::Result<()> {
        each_name(&self.dir.layout.pinned_images(), |name, file, entry| {
            let Some(reference) = reference_from_file(file) else { return Ok(()) };
            match read_image(&entry.path())? {
                Some(image) => {
                    self.pins.set(&ImageName { name: name.clone(), reference }, Some(image.into()))
                }
                None => self.unreadable.lock().push(entry.path()),
            }
            Ok(())
        })
    }

    /// Publishes an image whose content is in `staged` or in the store. Returns once it is on stable storage.
    pub fn add(&self, name: &ImageName, image: &PinnedImage, staged: &StagedContent) -> Result<(), PutError> {
        let _changing = self.changing.lock();
        let _using = self.in_use.using(image.content());
        for digest in image.content() {
            if !staged.make_durable(digest)? {
                return Err(PutError::Missing(digest.clone()));
            }
        }
        for (name, image) in image.entries(name, |name| self.pins.image(name)) {
            self.dir.write_file(&self.dir.layout.pinned_image(&name), &files::to_json(&image)?, Promised)?;
            self.pins.set(&name, Some(Arc::new(image)));
        }
        Ok(())
    }

    /// Unpublishes an image. Its content stays until it is released or collected.
    pub fn remove(&self, name: &ImageName) -> io::Result<()> {
        let _changing = self.changing.lock();
        let path = self.dir.layout.pinned_image(name);
        files::remove_durably(&path)?;
        let _ = path.ancestors().skip(1).take(2).try_for_each(std::fs::remove_dir);
        self.pins.set(name, None);
        Ok(())
    }

    /// Links those of a pinned image's manifests and blobs that are `needed` to its repository, as if they had
    /// been downloaded for it. While the image is pinned they are served without a link.
    pub fn link_content(&self, name: &ImageName, needed: impl Fn(&Digest) -> bool) -> io::Result<()> {
        let Some(image) = self.pins.image(name) else { return Ok(()) };
        image.content().filter(|digest| needed(digest)).try_for_each(|digest| {
            let media_type = image.manifests.get(digest).cloned();
            self.blobs.link(digest, &Provenance { name: name.name.clone(), supplier: None, media_type })
        })
    }

    /// Fails if an image's file is damaged, since any blob might then be one of its.
    pub(super) fn content(&self) -> io::Result<HashSet<Digest>> {
        if let Some(path) = self.unreadable_images().first() {
            let message = format!("{path} is damaged; import or pin that image again, or delete the file");
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        Ok(self.pins.content())
    }

    pub fn unreadable_images(&self) -> Vec<String> {
        let mut paths = self.unreadable.lock();
        paths.retain(|path| path.exists() && !matches!(read_image(path), Ok(Some(_))));
        paths.iter().map(|path| path.display().to_string()).collect()
    }

    /// The images that lack something, sorted.
    pub(super) fn broken_images(&self) -> io::Result<Vec<String>> {
        if self.pins.content_is_remote() {
            return Ok(Vec::new());
        }
        let mut broken = self.unreadable_images();
        for (name, image) in self.pins.images() {
            for digest in image.content() {
                let is_lost = if self.dir.is_read_only() {
                    self.blobs.open(digest)?.is_none()
                } else if self.dir.layout.blob(Area::Durable, digest).try_exists()? {
                    false
                } else {
                    // A pull may have fetched a lost blob again, into the cache.
                    let _using = self.in_use.using([digest]);
                    self.pins.image_with(&name.name, digest).is_some() && !self.blobs.make_durable(digest)?
                };
                if is_lost {
                    broken.push(name.to_string());
                    break;
                }
            }
        }
        broken.sort();
        Ok(broken)
    }
}
