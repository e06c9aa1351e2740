//! Looks into a data directory without locking or changing it, whether or not a server is using it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;

use super::data_dir::DataDir;
use super::pin_index::PinIndex;
use super::repositories::read_tag;
use super::{Limits, PolicyRecord, Store};
use crate::oci::{
    Digest, ImageName, MAX_MANIFEST_BYTES, Manifest, MutableRef, Reference, RemoteName, Repository,
};
use crate::util::files::present;

/// Calls only what reads. Finding a blob in the usual way could repair or remove it.
pub struct Inspection(Store);

/// A manifest that is stored, and how much of what it names.
#[derive(Debug)]
pub struct StoredImage {
    pub digest: Digest,
    /// Unknown for pushed content.
    pub source: Option<String>,
    pub since: SystemTime,
    /// For an upstream's tag, what the rewrite rules made of the name at the time.
    pub rewritten: Option<Repository>,
    /// The manifests that an index lists.
    pub manifests: Share,
    /// The blobs of the manifests that are stored.
    pub blobs: Share,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Share {
    pub held: usize,
    pub of: usize,
}

impl Share {
    fn count(&mut self, is_stored: bool) {
        (self.held, self.of) = (self.held + usize::from(is_stored), self.of + 1);
    }
}

impl Inspection {
    /// `None` if the directory has never been a store.
    pub fn open(directory: &Path) -> io::Result<Option<Self>> {
        let Some(format) = present(File::open(directory.join("format")))? else { return Ok(None) };
        let store = Store::unindexed(DataDir::unchecked(directory.to_owned(), format), Limits::NONE);
        store.repositories.load()?;
        store.pin_files.load()?;
        Ok(Some(Self(store)))
    }

    pub fn is_pushed(&self, repository: &Repository) -> bool {
        self.0.repositories.is_pushed(repository)
    }

    /// The imported and pinned images, which for a replica are the bucket's.
    pub fn pins(&self) -> &PinIndex {
        &self.0.pins
    }

    pub fn policy_record(&self) -> io::Result<&PolicyRecord> {
        self.0.policy_record.load(&self.0.dir).map(|()| &self.0.policy_record)
    }

    /// The upstream repositories that have cached tags, or imported or pinned images.
    pub fn upstream_names(&self) -> io::Result<Vec<RemoteName>> {
        let pinned = self.0.pins.images().into_iter().map(|(image, _)| image.name);
        Ok(self.0.tags.list_all()?.into_keys().chain(pinned).collect())
    }

    /// What this disk has of a manifest that was pushed to the bucket.
    pub fn cached(&self, digest: Digest) -> io::Result<Option<StoredImage>> {
        self.holding(digest.clone(), self.stored_at(&digest)?, |part| {
            matches!(self.0.blobs.open(part), Ok(Some(_)))
        })
    }

    fn stored_at(&self, digest: &Digest) -> io::Result<SystemTime> {
        self.0.blobs.open(digest)?.map_or(Ok(UNIX_EPOCH), |(blob, _)| blob.file.metadata()?.modified())
    }

    /// Whether the image is imported or pinned, so that no upstream is asked about it.
    pub fn is_kept(&self, name: &RemoteName, reference: &Reference) -> bool {
        self.0.pins.resolve(name, reference).is_some()
    }

    pub fn pushed(&self, repository: &Repository, reference: &Reference) -> io::Result<Option<StoredImage>> {
        let layout = self.0.dir.layout.repository(repository);
        let (digest, link) = match reference {
            Reference::Tag(tag) => (read_tag(&layout, tag)?, layout.tag(tag)),
            Reference::Digest(digest) => (Some(digest.clone()), layout.manifest(digest)),
        };
        let Some((digest, link)) = digest.zip(present(fs::metadata(link))?) else { return Ok(None) };
        self.holding(digest, link.modified()?, |part| matches!(self.0.blobs.open(part), Ok(Some(_))))
    }

    pub fn upstream(&self, name: &RemoteName, reference: &Reference) -> io::Result<Option<StoredImage>> {
        if let Some(digest) = self.0.pins.resolve(name, reference) {
            let image = ImageName { name: name.clone(), reference: reference.clone() };
            let image = self.0.pins.image(&image).or_else(|| self.0.pins.image_with(name, &digest));
            let since = self.stored_at(&digest)?;
            let source = image.map(|it| format!("{} ({})", it.source, it.reason.as_str()));
            let holding = self.holding(digest, since, |part| self.0.blobs.contains(name, part))?;
            return Ok(holding.map(|holding| StoredImage { source, ..holding }));
        }
        let (digest, source, since, rewritten) = match reference {
            Reference::Tag(tag) => {
                let Some(tag) = self.0.tags.get(name, &MutableRef::Tag(tag.clone()))? else {
                    return Ok(None);
                };
                let since = UNIX_EPOCH + Duration::from_secs(tag.since.min(u32::MAX.into()));
                (tag.digest, Some(tag.source), since, Some(tag.rewritten))
            }
            Reference::Digest(digest) => {
                let Some((blob, _)) = self.0.blobs.open(digest)? else { return Ok(None) };
                (digest.clone(), blob.first_supplier(), blob.file.metadata()?.modified()?, None)
            }
        };
        let holding = self.holding(digest, since, |part| self.0.blobs.contains(name, part))?;
        Ok(holding.map(|holding| StoredImage { source, rewritten, ..holding }))
    }

    fn holding(
        &self,
        digest: Digest,
        since: SystemTime,
        is_stored: impl Fn(&Digest) -> bool,
    ) -> io::Result<Option<StoredImage>> {
        let read = |digest: &Digest| if is_stored(digest) { self.manifest(digest) } else { Ok(None) };
        let Some(top) = read(&digest)? else { return Ok(None) };
        let (mut manifests, mut blobs, mut seen) = (Share::default(), Share::default(), HashSet::new());
        let mut queue = vec![top];
        while let Some(manifest) = queue.pop() {
            for blob in manifest.blobs().filter(|it| !it.foreign && seen.insert(it.digest.clone())) {
                blobs.count(is_stored(&blob.digest));
            }
            for child in manifest.children.iter().filter(|it| seen.insert(it.digest.clone())) {
                manifests.count(is_stored(&child.digest));
                queue.extend(read(&child.digest)?);
            }
        }
        Ok(Some(StoredImage { digest, source: None, since, rewritten: None, manifests, blobs }))
    }

    fn manifest(&self, digest: &Digest) -> io::Result<Option<Manifest>> {
        let Some((blob, _)) = self.0.blobs.open(digest)? else { return Ok(None) };
        let mut bytes = Vec::new();
        (&*blob.file).take(MAX_MANIFEST_BYTES as u64).read_to_end(&mut bytes)?;
        let intact = Some(bytes).filter(|bytes| digest.matches(bytes));
        Ok(intact.and_then(|bytes| Manifest::parse(bytes.into(), digest.clone(), None).ok()))
    }
}
