//! Writes a bundle, whole or in parts.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tempfile::TempPath;

use super::{checksum_path, directory_of, part_path};
use crate::oci::{Algorithm, Hasher};
use crate::util::os::write_behind;

/// Where a bundle is written. Files get their names only once all of it is on the disk.
pub struct Output {
    path: PathBuf,
    part_size: Option<u64>,
    staged: Arc<Mutex<Vec<TempPath>>>,
    /// One for each part, if it is in parts.
    hashers: Vec<Hasher>,
    /// With the room that is left in it.
    current: Option<(File, u64)>,
}

impl Output {
    pub fn create(path: &Path, part_size: Option<u64>) -> Result<Self> {
        let is_special = fs::metadata(path).is_ok_and(|metadata| !metadata.is_file());
        ensure!(!is_special, "{} is not a file; to write to a pipe or a device, use -o -", path.display());
        let mut output =
            Self { path: path.into(), part_size, staged: Arc::default(), hashers: Vec::new(), current: None };
        output.begin_part().with_context(|| format!("cannot write in {}", directory_of(path).display()))?;
        Ok(output)
    }

    /// What removes the unfinished files, for a process that is about to exit.
    pub fn discarder(&self) -> impl FnOnce() + Send + use<> {
        let staged = self.staged.clone();
        // It stays locked, so that no further part is begun.
        move || parking_lot::MutexGuard::leak(staged.lock()).clear()
    }

    fn begin_part(&mut self) -> io::Result<()> {
        self.end_part()?;
        let (mut staged, mut builder) = (self.staged.lock(), tempfile::Builder::new());
        // In plain sight, since an export that is killed leaves it behind.
        builder.prefix("pullgate-").suffix(".unfinished").permissions(Permissions::from_mode(0o666));
        let (file, path) = builder.tempfile_in(directory_of(&self.path))?.into_parts();
        staged.push(path);
        self.hashers.extend(self.part_size.map(|_| Hasher::new(Algorithm::Sha256)));
        self.current = Some((file, self.part_size.unwrap_or(u64::MAX)));
        Ok(())
    }

    fn end_part(&mut self) -> io::Result<()> {
        self.current.take().map_or(Ok(()), |(file, _)| file.sync_all())
    }

    /// Returns the files written.
    pub fn finish(mut self) -> Result<Vec<PathBuf>> {
        self.end_part()?;
        let name = |number| self.part_size.map_or(self.path.clone(), |_| part_path(&self.path, number));
        let mut staged = self.staged.lock();
        let mut paths: Vec<PathBuf> = (1..=staged.len()).map(name).collect();
        for (staged, path) in staged.drain(..).zip(&paths) {
            staged.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        // The further parts of a longer bundle of this name would be read as this one's.
        if self.part_size.is_some() {
            let _ = (paths.len() + 1..).try_for_each(|it| fs::remove_file(part_path(&self.path, it)));
            let line = |(path, hasher): (&PathBuf, &Hasher)| {
                format!("{}  {}\n", hasher.digest().hex(), path.file_name().unwrap_or_default().display())
            };
            let (path, text) =
                (checksum_path(&self.path), paths.iter().zip(&self.hashers).map(line).collect::<String>());
            let write = |mut file: File| file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
            File::create(&path)
                .and_then(write)
                .with_context(|| format!("cannot write {}", path.display()))?;
            paths.push(path);
        }
        // Not every removable medium's file system can sync a directory.
        let _ = File::open(directory_of(&self.path)).and_then(|directory| directory.sync_all());
        Ok(paths)
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some((file, room @ 1..)) = &mut self.current else {
            return self.begin_part().and_then(|()| self.write(bytes));
        };
        let count = file.write(&bytes[..(bytes.len() as u64).min(*room) as usize])?;
        write_behind(file, count);
        self.hashers.last_mut().into_iter().for_each(|hasher| hasher.update(&bytes[..count]));
        *room -= count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
