//! Archives as files: whole, or cut into `NAME.001`, `NAME.002` and so on, which `cat` joins.

mod collect;
mod damage;
mod output;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use self::collect::Collected;
pub use self::output::Output;

const CHECKSUMS: (&str, &str) = ("SHA256SUMS-", ".txt");

/// `NAME.001`, or Zarf's `NAME.part001`.
fn split_numbered(path: &Path) -> Option<(&str, u32)> {
    let (name, suffix) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let digits = suffix.strip_prefix("part").unwrap_or(suffix);
    (digits.len() >= 3 && digits.bytes().all(|b| b.is_ascii_digit())).then_some((name, digits.parse().ok()?))
}

/// Hauler 2.0's `NAME_0.tar.zst`, `NAME_1.tar.zst`, unless those are archives of their own.
fn split_chunk(path: &Path) -> Option<(String, u32)> {
    let (name, number) = path.file_name()?.to_str()?.strip_suffix(".tar.zst")?.rsplit_once('_')?;
    let number = number.parse().ok()?;
    let is_whole = |number: u32| {
        let mut start = [0; 4];
        File::open(path.with_file_name(format!("{name}_{number}.tar.zst")))
            .and_then(|mut it| it.read_exact(&mut start))
            .ok()?;
        Some(start == [0x28, 0xb5, 0x2f, 0xfd])
    };
    (is_whole(u32::max(number, 1)) == Some(false)).then(|| (format!("{name}.tar.zst"), number))
}

fn split_name(path: &Path) -> Option<(String, u32)> {
    split_numbered(path).map(|(name, number)| (name.into(), number)).or_else(|| split_chunk(path))
}

/// For `sha256sum --check`. No wildcard for the parts matches it, so `cat NAME.*` still joins them.
fn checksum_path(whole: &Path) -> PathBuf {
    whole.with_file_name(format!(
        "{}{}{}",
        CHECKSUMS.0,
        whole.file_name().unwrap_or_default().display(),
        CHECKSUMS.1
    ))
}

fn part_path(whole: &Path, number: usize) -> PathBuf {
    whole.with_added_extension(format!("{number:03}"))
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[derive(Clone, PartialEq, Eq)]
pub struct Parts {
    name: String,
    files: BTreeMap<u32, PathBuf>,
}

impl Parts {
    /// The archive that `path` is a part of, or names. Its parts are among `given` or beside those.
    pub fn find(path: &Path, given: &[PathBuf]) -> Option<Self> {
        let name = if path.exists() { split_name(path)?.0 } else { path.file_name()?.to_str()?.into() };
        let number = |path: &Path| split_name(path).filter(|(other, _)| *other == name).map(|(_, it)| it);
        let ours = || given.iter().filter(|it| *it == path || number(it).is_some());
        let beside = ours().filter_map(|it| fs::read_dir(directory_of(it)).ok()).flatten().flatten();
        let paths = beside.map(|entry| entry.path()).chain(ours().cloned());
        let mut files: BTreeMap<_, _> = paths.filter_map(|path| Some((number(&path)?, path))).collect();
        // Zarf's part 0 only describes the others. That of `split -d` is data.
        files.retain(|_, path| path.extension().is_none_or(|it| it != "part000"));
        // A lone `images.2024` is no part of anything.
        let is_dated = path.exists() && files.len() == 1 && files.keys().all(|&number| number > 999);
        (!files.is_empty() && !is_dated).then(|| Self { name: name.clone(), files })
    }

    pub fn is_checksum_file(path: &Path) -> bool {
        path.file_name()
            .and_then(|it| it.to_str())
            .is_some_and(|it| it.starts_with(CHECKSUMS.0) && it.ends_with(CHECKSUMS.1))
    }

    /// The first that lies beside a part.
    fn checksum_file(&self) -> Option<PathBuf> {
        self.files
            .values()
            .map(|part| checksum_path(&part.with_file_name(&self.name)))
            .find(|it| it.is_file())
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
