//! `import --collect`: gathers an archive's parts in one directory, from media that are mounted one at a time.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use super::damage::has_digest;
use super::{Parts, checksum_path};

/// The copies, and what is wrong with them.
pub struct Collected {
    pub parts: Parts,
    /// The parts just given that were damaged, and so not kept.
    pub damaged: Vec<String>,
    /// The names of the parts that are known to be lacking.
    pub awaited: Vec<String>,
    pub directory: PathBuf,
}

fn stage_in(directory: &Path, path: &Path) -> io::Result<TempPath> {
    let mut file =
        tempfile::Builder::new().prefix("pullgate-").suffix(".unfinished").tempfile_in(directory)?;
    io::copy(&mut File::open(path)?, &mut file)?;
    file.as_file().sync_all().map(|()| file.into_temp_path())
}

/// Under the name of its `original`.
fn keep(staged: TempPath, original: &Path) -> io::Result<PathBuf> {
    let copy = staged.with_file_name(original.file_name().unwrap_or_default());
    Ok(staged.persist(&copy).map(|()| copy)?)
}

impl Parts {
    pub fn collect_in(&self, directory: &Path) -> Result<Collected> {
        // Its own, since it deletes what is in it.
        let directory = &directory.join(format!("pullgate-{}.parts", self.name));
        fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
        // The copies are deleted in the end, and the originals must not be.
        let is_original =
            |path: &PathBuf| super::directory_of(path).canonicalize().ok() == directory.canonicalize().ok();
        ensure!(
            !self.files.values().any(is_original),
            "--collect needs another directory than the parts are in"
        );
        let copy = |path: &Path| stage_in(directory, path).and_then(|staged| keep(staged, path));
        let whole = directory.join(&self.name);
        let is_news = |path: &PathBuf| fs::read(path).ok() != fs::read(checksum_path(&whole)).ok();
        let has_new_checksums =
            self.checksum_file().filter(is_news).map(|path| copy(&path)).transpose()?.is_some();
        let earlier =
            Self::find(&whole, std::slice::from_ref(&whole)).map(|parts| parts.files).unwrap_or_default();
        let known = Self { name: self.name.clone(), files: [(0, whole.clone())].into() };
        let checksums = known.checksums().unwrap_or_default();
        let is_sound = |number: u32, path: &Path| {
            checksums.is_empty() || checksums.get(&number).is_some_and(|it| has_digest(path, it))
        };

        let (mut parts, mut damaged) = (Self { name: self.name.clone(), files: earlier }, Vec::new());
        for (_, path) in
            parts.files.extract_if(.., |&number, path| has_new_checksums && !is_sound(number, path))
        {
            fs::remove_file(path)?;
        }
        for (&number, path) in &self.files {
            // The copy is what counts, since a failing medium may read differently each time.
            let staged =
                stage_in(directory, path).with_context(|| format!("cannot copy {}", path.display()))?;
            match is_sound(number, &staged) {
                true => drop(parts.files.insert(number, keep(staged, path)?)),
                false => damaged.push(self.part_name(number)),
            }
        }
        let last = checksums.keys().chain(parts.files.keys()).copied().max().unwrap_or(1);
        let mut awaited: Vec<_> =
            (1..=last).filter(|it| !parts.files.contains_key(it)).map(|it| parts.part_name(it)).collect();
        if checksums.is_empty() && awaited.is_empty() && parts.is_bundle() && !parts.ends_as_a_tar() {
            awaited.push(parts.part_name(last + 1));
        }
        Ok(Collected { parts, damaged, awaited, directory: directory.clone() })
    }

    fn ends_as_a_tar(&self) -> bool {
        let read_end = |path: &PathBuf| {
            let (file, mut end) = (File::open(path).ok()?, vec![0; 1024]);
            let size = file.metadata().ok()?.len();
            end.truncate(size as usize);
            file.read_exact_at(&mut end, size.saturating_sub(1024)).ok().map(|()| end)
        };
        self.size().is_multiple_of(512)
            && self.files.values().last().and_then(read_end).is_some_and(|end| end.iter().all(|&it| it == 0))
    }
}

impl Collected {
    pub fn remove(self) -> io::Result<()> {
        fs::remove_dir_all(self.directory)
    }
}
