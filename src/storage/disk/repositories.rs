//! Repositories of this registry. A call that changes one returns only when the change is on stable storage.

mod listings;
mod pruning;

use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashSet;
use serde::{Deserialize, Serialize};

use self::listings::Listings;
use super::blobs::{Blobs, StoredBlob};
use super::data_dir::DataDir;
use super::in_use::InUse;
use super::layout::{RepositoryLayout, repository_from_file};
use super::space::Space;
use super::staged_content::StagedContent;
use crate::oci::{Descriptor, Digest, Manifest, Part, Reference, ReferrersQuery, Repository, Tag};
use crate::util::clock::milliseconds_now;
use crate::util::files::{self, Durability::Promised, present};

#[derive(Debug, thiserror::Error)]
pub enum PutError {
    #[error("{0} is not in the repository")]
    Missing(Digest),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

/// Says that a manifest belongs to a repository.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ManifestLink {
    media_type: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    subject: Option<Digest>,
    /// In milliseconds since 1970. Where this is present, the file's time is that of the manifest's last use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pushed: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    was_tagged: bool,
}

/// The error for content that a repository names and the store has lost.
fn damaged(digest: &Digest) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the stored copy of {digest} is damaged or missing; push it again"),
    )
}

pub struct Repositories {
    dir: Arc<DataDir>,
    space: Arc<Space>,
    blobs: Arc<Blobs>,
    in_use: Arc<InUse>,
    /// Those that have had a manifest pushed.
    pushed: DashSet<Repository, ahash::RandomState>,
    listings: Listings,
}

impl Repositories {
    pub(super) fn new(blobs: &Arc<Blobs>) -> Self {
        Self {
            dir: blobs.dir.clone(),
            space: blobs.space.clone(),
            blobs: blobs.clone(),
            in_use: blobs.in_use.clone(),
            pushed: DashSet::default(),
            listings: Listings::default(),
        }
    }

    /// Forgets all of them, and leaves their files.
    pub(super) fn clear(&self) {
        self.pushed.clear();
        self.listings.clear();
    }

    /// Does not wait for the disk.
    pub fn is_pushed(&self, repository: &Repository) -> bool {
        self.pushed.contains(repository)
    }

    pub(super) fn load(&self) -> io::Result<()> {
        for repository in self.names()? {
            if self.dir.layout.repository(&repository).manifests().try_exists()? {
                self.pushed.insert(repository);
            }
        }
        Ok(())
    }

    pub fn names(&self) -> io::Result<Vec<Repository>> {
        files::list(&self.dir.layout.repositories(), repository_from_file)
    }

    /// Fails with `InvalidData` if the repository has the blob but its bytes are damaged.
    pub fn blob(&self, repository: &Repository, digest: &Digest) -> io::Result<Option<StoredBlob>> {
        if !self.dir.layout.repository(repository).blob(digest).try_exists()? {
            return Ok(None);
        }
        self.blobs.find(digest)?.map(Some).ok_or_else(|| damaged(digest))
    }

    /// Starts a blob's grace period again, for a client that is about to rely on it.
    pub fn renew_blob(&self, repository: &Repository, digest: &Digest) {
        let _using = self.in_use.using([digest]);
        let _ = files::touch(&self.dir.layout.repository(repository).blob(digest));
    }

    /// Adds a blob that the store has, in either area, to a repository. False if it is not stored.
    pub fn adopt_blob(&self, repository: &Repository, digest: &Digest) -> io::Result<bool> {
        let _using = self.in_use.using([digest]);
        let _in_use = self.blobs.find(digest)?;
        self.space.make_room_for_files();
        Ok(self.blobs.make_durable(digest)? && self.link_blob(repository, digest).map(|()| true)?)
    }

    /// Adds blobs that are in `staged` or in the store to a repository.
    pub fn add_blobs<'a>(
        &self,
        repository: &Repository,
        digests: impl IntoIterator<Item = &'a Digest>,
        staged: &StagedContent,
    ) -> Result<(), PutError> {
        digests.into_iter().try_for_each(|digest| {
            let _using = self.in_use.using([digest]);
            match staged.make_durable(digest)? {
                true => Ok(self.link_blob(repository, digest)?),
                false => Err(PutError::Missing(digest.clone())),
            }
        })
    }

    pub(super) fn link_blob(&self, repository: &Repository, digest: &Digest) -> io::Result<()> {
        let link = self.dir.layout.repository(repository).blob(digest);
        files::in_parent(&link, Promised, || File::create(&link))?;
        files::sync_parent(&link)
    }

    pub fn delete_blob(&self, repository: &Repository, digest: &Digest) -> io::Result<bool> {
        files::remove_durably(&self.dir.layout.repository(repository).blob(digest))
    }

    /// The size of a blob or manifest that the repository has.
    pub fn size(&self, repository: &Repository, digest: &Digest) -> io::Result<Option<u64>> {
        let layout = self.dir.layout.repository(repository);
        if !(layout.blob(digest).try_exists()? || layout.manifest(digest).try_exists()?) {
            return Ok(None);
        }
        Ok(self.blobs.find(digest)?.map(|blob| blob.size))
    }

    /// What `manifest` names and the repository lacks. What it has is made safe from eviction.
    pub fn missing_parts(&self, repository: &Repository, manifest: &Manifest) -> io::Result<Vec<Part>> {
        let layout = self.dir.layout.repository(repository);
        let mut lacking = Vec::new();
        for (part, is_child) in manifest.distinct_parts() {
            let is_linked = (is_child && layout.manifest(&part.digest).try_exists()?)
                || (!part.is_manifest && layout.blob(&part.digest).try_exists()?);
            if !(is_linked && self.blobs.make_durable(&part.digest)?) {
                lacking.push(part);
            }
        }
        Ok(lacking)
    }

    pub fn put_manifest(
        &self,
        repository: &Repository,
        manifest: &Manifest,
        tag: Option<&Tag>,
    ) -> Result<(), PutError> {
        self.space.make_room_outside_cap(manifest.bytes.len() as u64)?;
        let digest = &manifest.digest;
        let _using = self
            .in_use
            .using(manifest.blobs().chain(&manifest.children).map(|part| &part.digest).chain([digest]));
        if let Some(missing) =
            self.missing_parts(repository, manifest)?.into_iter().find(|part| !part.foreign)
        {
            return Err(PutError::Missing(missing.digest));
        }
        self.blobs.add_durable(self.dir.stage(&manifest.bytes)?.path(), digest)?;

        // Each file is written after what it points to.
        let layout = self.dir.layout.repository(repository);
        let link = ManifestLink {
            media_type: Some(manifest.media_type.clone()),
            subject: manifest.subject.clone(),
            pushed: Some(milliseconds_now()),
            was_tagged: tag.is_some(),
        };
        self.dir.write_file(&layout.manifest(digest), &files::to_json(&link)?, Promised)?;
        self.pushed.insert(repository.clone());
        self.listings.note_repository(repository, true);
        if let Some(subject) = &manifest.subject {
            self.dir.write_file(
                &layout.referrers(subject).join(digest.dashed()),
                &files::to_json(&manifest.descriptor())?,
                Promised,
            )?;
        }
        if let Some(tag) = tag {
            self.change_tag(repository, tag, Some(digest))?;
        }
        Ok(())
    }

    /// Fails with `InvalidData` if the repository has the manifest but its bytes are damaged.
    pub fn manifest(&self, repository: &Repository, reference: &Reference) -> io::Result<Option<Manifest>> {
        let layout = self.dir.layout.repository(repository);
        let digest = match reference {
            Reference::Digest(digest) => Some(digest.clone()),
            Reference::Tag(tag) => read_tag(&layout, tag)?,
        };
        let Some(digest) = digest else { return Ok(None) };
        let Some(link) = read_link(&layout, &digest)? else { return Ok(None) };
        let blob = self.blobs.find(&digest)?.ok_or_else(|| damaged(&digest))?;
        self.blobs
            .read_manifest(&blob, &digest, link.media_type.as_deref())?
            .map(Some)
            .ok_or_else(|| damaged(&digest))
    }

    /// Deleting by digest removes the manifest's tags too. Its blobs are left to collection.
    pub fn delete_manifest(&self, repository: &Repository, reference: &Reference) -> io::Result<bool> {
        let layout = self.dir.layout.repository(repository);
        if let Reference::Digest(digest) = reference
            && layout.manifest(digest).try_exists()?
        {
            // The first time this reads every tag, which should not hold up all pushes.
            self.likely_tags_of(repository, digest)?;
        }
        // Alone, so that a tag moved by a push at this moment is not deleted for its old target.
        let _alone = self.in_use.exclude_pushes();
        let digest = match reference {
            Reference::Tag(tag) => return self.change_tag(repository, tag, None),
            Reference::Digest(digest) => digest,
        };
        let Some(link) = read_link(&layout, digest)? else { return Ok(false) };
        for tag in self.likely_tags_of(repository, digest)? {
            if read_tag(&layout, &tag).is_ok_and(|target| target.as_ref() == Some(digest)) {
                self.change_tag(repository, &tag, None)?;
            }
        }
        self.listings.forget_target(repository, digest);
        if let Some(subject) = &link.subject {
            files::remove_durably(&layout.referrers(subject).join(digest.dashed()))?;
            let _ = fs::remove_dir(layout.referrers(subject));
        }
        let removed = files::remove_durably(&layout.manifest(digest));
        self.listings.note_repository(repository, self.has_manifests(repository)?);
        removed
    }

    /// The name then means the upstream's repository again.
    pub(super) fn remove_if_empty(&self, repository: &Repository, grace: Duration) -> io::Result<()> {
        let _alone = self.in_use.exclude_pushes();
        let layout = self.dir.layout.repository(repository);
        let is_empty = |directory: &std::path::Path| {
            files::list(directory, Digest::from_dashed).map(|links| links.is_empty())
        };
        let recently_changed =
            present(fs::metadata(layout.manifests()))?.is_some_and(|it| files::age(&it) < grace);
        if !recently_changed && is_empty(&layout.manifests())? && is_empty(&layout.blobs())? {
            present(fs::remove_dir_all(&layout.0))?;
            self.pushed.remove(repository);
            self.listings.forget_tags(repository);
        }
        Ok(())
    }

    /// Writes a tag, or removes it. False if there was none to remove.
    fn change_tag(&self, repository: &Repository, tag: &Tag, target: Option<&Digest>) -> io::Result<bool> {
        let layout = self.dir.layout.repository(repository);
        if let Some(former) = read_tag(&layout, tag).ok().flatten().filter(|it| Some(it) != target) {
            self.mark_used(&layout, &former);
        }
        let path = layout.tag(tag);
        let changed = match target {
            Some(digest) => {
                self.dir.write_file(&path, format!("{digest}\n").as_bytes(), Promised).map(|()| true)
            }
            None => files::remove_durably(&path),
        };
        match changed {
            Ok(_) => self.listings.note_tag(repository, tag, target),
            Err(_) => self.listings.forget_tags(repository),
        }
        changed
    }

    /// Those on the page, and the one after them.
    pub fn referrers(
        &self,
        repository: &Repository,
        subject: &Digest,
        query: &ReferrersQuery,
    ) -> io::Result<Vec<Descriptor>> {
        let directory = self.dir.layout.repository(repository).referrers(subject);
        query.load(files::list(&directory, Digest::from_dashed)?, |digest| {
            match files::read_json(&directory.join(digest.dashed()))? {
                Some(descriptor) => Ok(Some(descriptor)),
                None => Ok(self.manifest(repository, &Reference::Digest(digest))?.map(|it| it.descriptor())),
            }
        })
    }
}

pub(super) fn read_tag(layout: &RepositoryLayout, tag: &Tag) -> io::Result<Option<Digest>> {
    let Some(bytes) = present(fs::read(layout.tag(tag)))? else { return Ok(None) };
    let digest = String::from_utf8_lossy(&bytes).trim().parse();
    digest.map(Some).map_err(|_| {
        io::Error::new(io::ErrorKind::InvalidData, format!("the tag {tag} is damaged; push it again"))
    })
}

/// A link that cannot be parsed still links: the manifest itself says what it is.
fn read_link(layout: &RepositoryLayout, digest: &Digest) -> io::Result<Option<ManifestLink>> {
    Ok(present(fs::read(layout.manifest(digest)))?
        .map(|bytes| serde_json::from_slice(&bytes).unwrap_or_default()))
}
