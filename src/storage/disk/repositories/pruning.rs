//! Reads a whole repository, and deletes many things from it while pushes wait.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use super::{ManifestLink, Repositories, read_link, read_tag};
use crate::oci::{Digest, Reference, Repository};
use crate::storage::disk::layout::RepositoryLayout;
use crate::storage::pushed::{Decide, Deletion, ManifestEntry, RepositoryContents};
use crate::util::files::{self, Durability};

fn modified(metadata: &Metadata) -> io::Result<u64> {
    Ok(metadata.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
}

/// The files are of one directory.
fn remove_durably(paths: impl Iterator<Item = PathBuf>) -> io::Result<()> {
    let mut last = None;
    for path in paths {
        last = files::remove(&path)?.then_some(path).or(last);
    }
    last.map_or(Ok(()), |path| files::sync_parent(&path))
}

impl Repositories {
    /// The manifests that `known` has are not read again.
    pub fn contents(
        &self,
        repository: &Repository,
        known: &RepositoryContents,
    ) -> io::Result<RepositoryContents> {
        let (layout, mut contents) = (self.dir.layout.repository(repository), RepositoryContents::default());
        for tag in self.tags(repository)? {
            match read_tag(&layout, &tag) {
                Ok(target) => contents.tags.extend(target.map(|target| (tag, target))),
                Err(error) if error.kind() == ErrorKind::InvalidData => contents.damaged_tags.push(tag),
                Err(error) => return Err(error),
            }
        }
        files::each_entry(&layout.manifests(), |name, file| {
            let Some(digest) = Digest::from_dashed(name) else { return Ok(()) };
            let Some(link) = read_link(&layout, &digest)? else { return Ok(()) };
            let (parts, subject) = match known.manifests.get(&digest).filter(|it| it.parts.is_some()) {
                Some(known) => (known.parts.clone(), known.subject.clone()),
                None => match self.manifest(repository, &Reference::Digest(digest.clone())) {
                    Ok(None) => return Ok(()),
                    Ok(Some(it)) => (Some(it.distinct_parts().map(|it| it.0.digest).collect()), it.subject),
                    Err(error) if error.kind() == ErrorKind::InvalidData => (None, link.subject),
                    Err(error) => return Err(error),
                },
            };
            let written = modified(&file.metadata()?)?;
            let entry = ManifestEntry {
                parts,
                subject,
                pushed: link.pushed.unwrap_or(written),
                was_tagged: link.was_tagged,
                used: link.pushed.map(|pushed| pushed.max(written)),
                ..Default::default()
            };
            contents.manifests.insert(digest, entry);
            Ok(())
        })?;
        files::each_entry(&layout.blobs(), |name, file| {
            contents.blobs.extend(Digest::from_dashed(name).zip(Some(modified(&file.metadata()?)?)));
            Ok(())
        })?;
        Ok(contents)
    }

    /// The bytes are left to [`Collector::release`](crate::storage::disk::collect::Collector::release).
    pub fn prune(
        &self,
        repository: &Repository,
        known: &RepositoryContents,
        decide: &Decide,
    ) -> io::Result<Deletion> {
        let alone = self.in_use.exclude_pushes();
        let contents = self.contents(repository, known)?;
        let deletion = decide(&contents);
        let deleted = self.delete_all(&self.dir.layout.repository(repository), &contents, &deletion);
        self.listings.forget_tags(repository);
        self.listings.note_repository(repository, self.has_manifests(repository)?);
        drop(alone);
        if deletion.ends_repository {
            self.remove_if_empty(repository, Duration::ZERO)?;
        }
        deleted.map(|()| deletion)
    }

    /// Each file goes before what it points to, so a crash leaves every tag whole.
    fn delete_all(
        &self,
        layout: &RepositoryLayout,
        contents: &RepositoryContents,
        Deletion { tags, manifests, blobs, .. }: &Deletion,
    ) -> io::Result<()> {
        tags.iter().filter_map(|tag| contents.tags.get(tag)).for_each(|it| self.mark_used(layout, it));
        remove_durably(tags.iter().map(|tag| layout.tag(tag)))?;
        for digest in manifests {
            if let Some(subject) = contents.manifests.get(digest).and_then(|it| it.subject.as_ref()) {
                files::remove_durably(&layout.referrers(subject).join(digest.dashed()))?;
                let _ = fs::remove_dir(layout.referrers(subject));
            }
        }
        remove_durably(manifests.iter().map(|digest| layout.manifest(digest)))?;
        remove_durably(blobs.iter().map(|digest| layout.blob(digest)))
    }

    /// Starts the manifests' time of retention again.
    pub fn note_uses<'a>(&self, repository: &Repository, manifests: impl IntoIterator<Item = &'a Digest>) {
        let (_using, layout) = (self.in_use.using([]), self.dir.layout.repository(repository));
        manifests.into_iter().filter(|_| !self.dir.is_read_only()).for_each(|it| self.mark_used(&layout, it));
    }

    /// The caller keeps deletions out. A failure, as on a full disk, must not stop a tag from being deleted.
    pub(super) fn mark_used(&self, layout: &RepositoryLayout, manifest: &Digest) {
        let path = layout.manifest(manifest);
        let mark = || match read_link(layout, manifest)? {
            None => Ok(()),
            Some(ManifestLink { pushed: Some(_), .. }) => files::touch(&path),
            Some(link) => {
                let link = ManifestLink { pushed: Some(modified(&fs::metadata(&path)?)?), ..link };
                self.dir.write_file(&path, &files::to_json(&link)?, Durability::Promised)
            }
        };
        if let Err(error) = mark() {
            tracing::warn!(%manifest, %error, "cannot record the use of a pushed image");
        }
    }
}
