//! Hashes everything stored, to find damage that left no other trace.

use std::io::{self, ErrorKind, Read};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Store;
use super::layout::{Area, each_digest};
use super::repositories::read_tag;
use crate::oci::{Digest, Hasher};
use crate::util::files;

/// Between two pauses.
const STEP_BYTES: u64 = 1 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Verification {
    pub blobs: u64,
    pub bytes: u64,
    /// Damaged cached blobs. They have been removed, and the next pull fetches them again.
    pub removed: Vec<Digest>,
    /// Pushed content that is damaged or missing, as `repository@digest` or `repository:tag`.
    pub lost: Vec<String>,
    /// Imported and pinned images that have lost something.
    pub broken: Vec<String>,
    /// Nothing could be removed or set aside.
    #[serde(default, rename = "readOnly", skip_serializing_if = "std::ops::Not::not")]
    pub is_read_only: bool,
}

impl Store {
    /// `pace` is told of each stretch of bytes read. It may sleep, and stops the check by failing.
    pub fn verify(&self, mut pace: impl FnMut(u64) -> io::Result<()>) -> io::Result<Verification> {
        let mut report = Verification { is_read_only: self.dir.is_read_only(), ..Default::default() };
        for area in [Area::Durable, Area::Cache] {
            each_digest(&self.dir.layout.blobs(area), |digest, _| {
                let Some((blob, _)) = self.blobs.open(&digest)? else { return Ok(()) };
                // Slowly and without a lock. Only a blob that fails is hashed again under one.
                let mut hasher = Hasher::new(digest.algorithm());
                while let Ok(count @ 1..) = hasher.update_from((&*blob.file).take(STEP_BYTES)) {
                    pace(count)?;
                }
                report.blobs += 1;
                report.bytes += blob.size;
                if hasher.digest() != digest
                    && self.blobs.recheck(&digest, true)?.is_none()
                    && area == Area::Cache
                {
                    report.removed.push(digest);
                }
                Ok(())
            })?;
        }
        report.lost = self.lost_content()?;
        report.broken = self.pin_files.broken_images()?;
        if self.dir.is_read_only() {
            return Ok(report);
        }
        // Without the stamp the next scrub only comes early.
        let _ = std::fs::write(
            self.dir.layout.scrub_stamp(),
            b"The time of this file is that of the last full check.\n",
        );
        Ok(report)
    }

    fn lost_content(&self) -> io::Result<Vec<String>> {
        let mut lost = Vec::new();
        for repository in self.repositories.names()? {
            let layout = self.dir.layout.repository(&repository);
            for links in [layout.manifests(), layout.blobs()] {
                for digest in files::list(&links, Digest::from_dashed)? {
                    // Collection may have just removed both.
                    if self.blobs.open(&digest)?.is_none() && links.join(digest.dashed()).try_exists()? {
                        lost.push(format!("{repository}@{digest}"));
                    }
                }
            }
            for tag in self.repositories.tags(&repository)? {
                let is_lost = match read_tag(&layout, &tag) {
                    Ok(target) => target.is_some_and(|digest| !layout.manifest(&digest).exists()),
                    Err(error) if error.kind() == ErrorKind::InvalidData => true,
                    Err(error) => return Err(error),
                };
                lost.extend(is_lost.then(|| format!("{repository}:{tag}")));
            }
        }
        lost.sort();
        Ok(lost)
    }

    /// The time since everything was last checked, or since the store was made.
    pub fn time_since_verified(&self) -> Duration {
        let stamp = std::fs::metadata(self.dir.layout.scrub_stamp())
            .or_else(|_| std::fs::metadata(self.dir.layout.root().join("format")));
        stamp.map_or(Duration::MAX, |metadata| files::age(&metadata))
    }
}
