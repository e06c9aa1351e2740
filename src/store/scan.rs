//! Gets the size and time of a great many files quickly, even when none is in the page cache.

use std::fs::File;
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::panic::resume_unwind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, statat};

use super::files::{self, present};
use crate::oci::{Algorithm, Digest};

/// They mostly wait for the disk, so there may be more of them than cores.
const THREADS: usize = 8;
const MIN_FILES_PER_THREAD: usize = 1000;

/// Visits the files at `<directory>/<algorithm>/<hex>`, from several threads.
pub fn stat_all(
    directory: &Path,
    visit: impl Fn(&Digest, u64, SystemTime) -> io::Result<()> + Sync,
) -> io::Result<()> {
    for algorithm in Algorithm::ALL {
        let directory = directory.join(algorithm.as_str());
        let mut entries = Vec::new();
        files::each_entry(&directory, |name, entry| {
            entries.extend(Digest::from_hex(algorithm, name).map(|digest| (entry.ino(), digest)));
            Ok(())
        })?;
        // A directory lists its files in hash order. In inode order they lie together on the disk.
        entries.sort_unstable_by_key(|(inode, _)| *inode);
        let stat_each = |share: &[(u64, Digest)]| {
            let handle = File::open(&directory)?;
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
            let shares = entries.chunks(entries.len().div_ceil(THREADS).max(MIN_FILES_PER_THREAD));
            let threads: Vec<_> = shares.map(|share| scope.spawn(|| stat_each(share))).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })?;
    }
    Ok(())
}
