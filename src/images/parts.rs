//! Archives as files: whole, or cut into `NAME.001`, `NAME.002` and so on, which `cat` joins.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use crate::util::os::write_behind;

/// `NAME.001`, or Zarf's `NAME.part001`.
fn split_name(path: &Path) -> Option<(&str, u32)> {
    let (name, suffix) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let digits = suffix.strip_prefix("part").unwrap_or(suffix);
    (digits.len() >= 3 && digits.bytes().all(|b| b.is_ascii_digit())).then_some((name, digits.parse().ok()?))
}

fn part_path(whole: &Path, number: usize) -> PathBuf {
    whole.with_added_extension(format!("{number:03}"))
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[derive(PartialEq, Eq)]
pub struct Parts {
    name: String,
    files: BTreeMap<u32, PathBuf>,
}

impl Parts {
    /// The archive that `path` is a part of, or names. Its parts are among `given` or beside those.
    pub fn find(path: &Path, given: &[PathBuf]) -> Option<Self> {
        let name = if path.exists() { split_name(path)?.0 } else { path.file_name()?.to_str()? };
        let number = |path: &Path| split_name(path).filter(|(other, _)| *other == name).map(|(_, it)| it);
        let ours = || given.iter().filter(|it| *it == path || number(it).is_some());
        let beside = ours().filter_map(|it| fs::read_dir(directory_of(it)).ok()).flatten().flatten();
        let paths = beside.map(|entry| entry.path()).chain(ours().cloned());
        let mut files: BTreeMap<_, _> = paths.filter_map(|path| Some((number(&path)?, path))).collect();
        // Zarf's part 0 only describes the others. That of `split -d` is data.
        files.retain(|_, path| path.extension().is_none_or(|it| it != "part000"));
        // A lone `images.2024` is no part of anything.
        let is_dated = path.exists() && files.len() == 1 && files.keys().all(|&number| number > 999);
        (!files.is_empty() && !is_dated).then(|| Self { name: name.into(), files })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn size(&self) -> u64 {
        self.files.values().filter_map(|path| fs::metadata(path).ok()).map(|it| it.len()).sum()
    }

    /// Fails on reaching a gap in the numbers.
    pub fn open(self) -> impl Read {
        let next = u32::from(!self.files.contains_key(&0));
        Joined { parts: self, next, current: None }
    }
}

struct Joined {
    parts: Parts,
    next: u32,
    current: Option<File>,
}

impl Read for Joined {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(count @ 1..) = self.current.as_mut().map(|file| file.read(buffer)).transpose()? {
                return Ok(count);
            }
            match self.parts.files.pop_first() {
                None => return Ok(0),
                Some((number, path)) if number == self.next => self.current = Some(File::open(path)?),
                Some(_) => return Err(io::Error::other(format!("part {:03} is missing", self.next))),
            }
            self.next += 1;
        }
    }
}

/// Where a bundle is written. Files get their names only once all of it is on the disk.
pub struct Output {
    path: PathBuf,
    part_size: Option<u64>,
    staged: Vec<TempPath>,
    /// With the room that is left in it.
    current: Option<(File, u64)>,
}

impl Output {
    pub fn create(path: &Path, part_size: Option<u64>) -> Result<Self> {
        let is_special = fs::metadata(path).is_ok_and(|metadata| !metadata.is_file());
        ensure!(!is_special, "{} is not a file; to write to a pipe or a device, use -o -", path.display());
        let mut output = Self { path: path.into(), part_size, staged: Vec::new(), current: None };
        output.begin_part().with_context(|| format!("cannot write in {}", directory_of(path).display()))?;
        Ok(output)
    }

    fn begin_part(&mut self) -> io::Result<()> {
        self.end_part()?;
        let mut builder = tempfile::Builder::new();
        // In plain sight, since an export that is killed leaves it behind.
        builder.prefix("pullgate-").suffix(".unfinished").permissions(Permissions::from_mode(0o666));
        let (file, path) = builder.tempfile_in(directory_of(&self.path))?.into_parts();
        self.staged.push(path);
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
        let paths: Vec<PathBuf> = (1..=self.staged.len()).map(name).collect();
        for (staged, path) in self.staged.into_iter().zip(&paths) {
            staged.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        // The further parts of a longer bundle of this name would be read as this one's.
        if self.part_size.is_some() {
            let _ = (paths.len() + 1..).try_for_each(|it| fs::remove_file(part_path(&self.path, it)));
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
        *room -= count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
