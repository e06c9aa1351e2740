//! Gets the size and time of a great many files quickly, even when none is in the page cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, statat};

use crate::oci::{Algorithm, Digest};
use crate::util::files::{self, present};

/// They mostly wait for the disk, so there may be more of them than cores.
const THREADS: usize = 8;
const MIN_FILES_PER_THREAD: usize = 1000;

/// The files at `<directory>/<algorithm>/<hex>`.
pub struct Listing(Vec<(PathBuf, Vec<(u64, Digest)>)>);

impl Listing {
    pub fn of(directory: &Path) -> io::Result<Self> {
        let list = |algorithm: Algorithm| {
            let (directory, mut entries) = (directory.join(algorithm.as_str()), Vec::new());
            files::each_entry(&directory, |name, entry| {
                entries.extend(Digest::from_hex(algorithm, name).map(|digest| (entry.ino(), digest)));
                Ok(())
            })?;
            // A directory lists its files in hash order. In inode order they lie together on the disk.
            entries.sort_unstable_by_key(|(inode, _)| *inode);
            Ok((directory, entries))
        };
        Algorithm::ALL.into_iter().map(list).collect::<io::Result<_>>().map(Self)
    }

    /// Visits each file with its size and time, from several threads.
    pub fn stat_all(
        self,
        visit: impl Fn(&Digest, u64, SystemTime) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let stat_each = |directory: &Path, share: &[(u64, Digest)]| {
            let handle = File::open(directory)?;
            share.iter().try_for_each(|(_, digest)| {
                let Some(stat) =
                    present(statat(&handle, digest.hex(), AtFlags::empty()).map_err(Into::into))?
                else {
                    return Ok(());
                };
                let since_1970 = Duration::new(stat.st_mtime.max(0) as u64, stat.st_mtime_nsec as u32);
                visit(digest, stat.st_size as u64, SystemTime::UNIX_EPOCH + since_1970)
            })
        };
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (directory, entries) in &self.0 {
                let shares = entries.chunks(entries.len().div_ceil(THREADS).max(MIN_FILES_PER_THREAD));
                threads.extend(shares.map(|share| scope.spawn(|| stat_each(directory, share))));
            }
            threads.into_iter().try_for_each(joined)
        })
    }
}

pub fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
