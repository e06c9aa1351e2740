//! Finds out which parts of an archive are damaged, so that only those are carried again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{Parts, split_name};
use crate::config::read_text;
use crate::images::archive::bundle::HEADER_FILE;
use crate::images::inspect::damaged_ranges;
use crate::images::report::some_of;
use crate::oci::{Algorithm, Digest, Hasher};

pub(super) fn has_digest(path: &Path, digest: &Digest) -> bool {
    let mut hasher = Hasher::new(digest.algorithm());
    File::open(path).and_then(|file| hasher.update_from(file)).is_ok_and(|_| hasher.digest() == *digest)
}

impl Parts {
    pub(super) fn part_name(&self, number: u32) -> String {
        let own = self.files.get(&number).and_then(|path| path.file_name());
        own.map_or_else(|| format!("{}.{number:03}", self.name), |name| name.display().to_string())
    }

    /// By the number of the part. `None` if there is no usable file of them.
    pub(super) fn checksums(&self) -> Option<BTreeMap<u32, Digest>> {
        let text = read_text(&self.checksum_file()?).ok()?;
        let parse = |(_, line): (usize, &str)| {
            let (hex, name) = line.split_once(char::is_whitespace)?;
            Some((
                split_name(Path::new(name.trim()))?.1,
                Digest::from_hex(Algorithm::Sha256, &hex.to_ascii_lowercase())?,
            ))
        };
        crate::images::list::lines(&text)
            .map(parse)
            .collect::<Option<BTreeMap<_, _>>>()
            .filter(|it| !it.is_empty())
    }

    pub(super) fn is_bundle(&self) -> bool {
        let mut start = [0; HEADER_FILE.len()];
        self.clone().open().read_exact(&mut start).is_ok() && start == HEADER_FILE.as_bytes()
    }

    /// What to carry again, if anything is wrong with the parts. It reads all of them.
    pub fn diagnose(&self) -> Option<String> {
        let Some(checksums) = self.checksums() else { return self.diagnose_from_content() };
        let (mut damaged, mut missing) = (Vec::new(), Vec::new());
        for (&number, digest) in &checksums {
            match self.files.get(&number) {
                Some(path) if has_digest(path, digest) => {}
                Some(_) => damaged.push(self.part_name(number)),
                None => missing.push(self.part_name(number)),
            }
        }
        let faults =
            [("damaged", damaged), ("missing", missing)].into_iter().filter(|(_, names)| !names.is_empty());
        let faults: Vec<_> = faults.map(|(fault, names)| format!("{fault}: {}", names.join(", "))).collect();
        (!faults.is_empty()).then(|| format!("carry these parts again; {}", faults.join("; ")))
    }

    /// A layer's digest tells only that one of the parts which hold it is damaged.
    fn diagnose_from_content(&self) -> Option<String> {
        let size = |(&number, path): (_, &std::path::PathBuf)| Some((number, path.metadata().ok()?.len()));
        let sizes: Vec<(u32, u64)> = self.files.iter().map(size).collect::<Option<_>>()?;
        let (usual, but_last) = (sizes.iter().map(|it| it.1).max()?, sizes.split_last()?.1);
        let short: Vec<_> =
            but_last.iter().filter(|(_, size)| *size < usual).map(|it| self.part_name(it.0)).collect();
        if !self.is_bundle() || sizes.last()?.0 as usize > sizes.len() {
            return None;
        } else if !short.is_empty() {
            return Some(format!("carry these parts again; cut short: {}", some_of(short)));
        }
        let name = |offset: u64| self.part_name(sizes[((offset / usual) as usize).min(sizes.len() - 1)].0);
        let mut places: Vec<_> = damaged_ranges(self.clone().open())
            .into_iter()
            .map(|it| [it.start, it.end - 1].map(name))
            .collect();
        places.dedup();
        let describe = |[first, last]: &[String; 2]| {
            if first == last { first.clone() } else { format!("one of {first} to {last}") }
        };
        let checksums = super::checksum_path(Path::new(&self.name));
        let advice = places
            .iter()
            .any(|[first, last]| first != last)
            .then(|| format!("; with {} beside them, the very part is named", checksums.display()));
        (!places.is_empty()).then(|| {
            format!(
                "carry these parts again; damaged: {}{}",
                some_of(places.iter().map(describe)),
                advice.unwrap_or_default()
            )
        })
    }
}
