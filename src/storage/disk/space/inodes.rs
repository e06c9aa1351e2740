//! Keeps some of the file system's inodes free, since without them free bytes are of no use.

use std::io;
use std::path::Path;

use super::Space;
use super::eviction::Candidates;

/// What one write can take: its file, its record, and the directories above them.
const FOR_ONE_WRITE: u64 = 8;

#[derive(Clone, Copy, Debug)]
pub struct Inodes {
    pub free: u64,
    pub total: u64,
}

impl Inodes {
    /// `None` where inodes are made on demand, as on btrfs.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        Ok(Self::in_statistics(&rustix::fs::statvfs(path)?))
    }

    pub(super) fn in_statistics(disk: &rustix::fs::StatVfs) -> Option<Self> {
        (disk.f_files > 0).then_some(Self { free: disk.f_favail, total: disk.f_files })
    }

    /// How many the cache leaves free, for the writes that are under way at once.
    pub fn floor(self) -> u64 {
        2 * FOR_ONE_WRITE + (self.total / 1000).min(1024)
    }
}

impl Space {
    /// Evicts until the floor of inodes holds, or else until one write fits. If neither is in reach,
    /// nothing is evicted, and the write finds out for itself.
    pub(super) fn free_inodes(&self, candidates: &mut Candidates, inodes: Option<Inodes>) {
        let Some(inodes) =
            inodes.filter(|it| it.free < self.limits.inode_floor(*it) && !self.dir.is_read_only())
        else {
            return;
        };
        // Some network file systems report none free whatever they have.
        if inodes.free == 0 && tempfile::tempfile_in(self.dir.layout.root()).is_ok() {
            return;
        }
        let lacking = [self.limits.inode_floor(inodes), inodes.floor(), FOR_ONE_WRITE]
            .map(|wanted| wanted.saturating_sub(inodes.free));
        if let Some(lacking) = lacking.into_iter().find(|&count| self.usage_index.has_idle_files(count)) {
            self.evict(candidates, 0, 0, lacking);
        }
    }
}
