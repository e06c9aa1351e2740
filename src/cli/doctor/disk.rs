//! Whether the data directory can be written to, and has room.

use std::io;
use std::path::Path;

use rustix::fs::Access;

use crate::config::Size;
use crate::storage::disk::{Inodes, Limits, advice_on_directory, disk_space};
use crate::telemetry::diagnosis::Check;

pub fn examine(directory: &Path, limits: Limits, is_offline: bool) -> Vec<Check> {
    // `serve` would create what is missing, under the nearest directory that exists.
    let existing = directory.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    let writable = match existing.is_dir() {
        true => rustix::fs::access(existing, Access::WRITE_OK).map_err(io::Error::from),
        false => Err(io::ErrorKind::NotADirectory.into()),
    };
    let access = match writable {
        Ok(()) => Check::ok("access", format!("this user can write to {}", existing.display())),
        Err(error) if is_offline && crate::storage::disk::is_data_dir(directory) => {
            let detail = format!("cannot write to {}: {error}", existing.display());
            return vec![Check::warning(
                "access",
                detail,
                "serve it with --read-only; nothing can be imported",
            )];
        }
        Err(error) => {
            let detail = format!("cannot write to {}: {error}", existing.display());
            Check::failed("access", detail, advice_on_directory(directory, &error))
        }
    };
    let space = match disk_space(existing) {
        Ok((_, 0)) => Check::skipped("space", "the file system reports no size"),
        Ok((free, size)) => space(free, size, Inodes::of(existing).unwrap_or_default(), limits),
        Err(error) => Check::failed("space", error, "check that the volume is mounted"),
    };
    vec![access, space]
}

fn space(free: u64, size: u64, inodes: Option<Inodes>, limits: Limits) -> Check {
    let [free, size, floor, cap] = [free, size, limits.floor(size), limits.cache_size].map(Size);
    if free.0 <= floor.0 {
        let detail = format!("{free} is free, and the cache leaves {floor} alone");
        Check::failed("space", detail, "free some space, lower --min-free, or pass another --data-dir")
    } else if let Some(Inodes { free: left, total }) = inodes.filter(|it| it.free <= 2 * it.floor()) {
        let detail = format!("{free} is free, but only {left} of {total} inodes, so the cache cannot grow");
        let advice = "delete files that other programs left there, or use a file system with more inodes";
        if left == 0 {
            Check::failed("space", detail, advice)
        } else {
            Check::warning("space", detail, advice)
        }
    } else if cap.0 > size.0.saturating_sub(floor.0) {
        let detail = format!("the cache may take {cap}, but the file system has {size} in all");
        Check::warning("space", detail, "lower --cache-size, or use a larger volume")
    } else {
        Check::ok("space", format!("{free} is free of {size}, for a cache of at most {cap}"))
    }
}
