//! What `import` is given: files, parts, directories or standard input, each as one plain tar stream.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::archive::{decompress, file_header, role_of};
use super::parts::Parts;
use super::signing::copy_verified;
use crate::policy::signatures::Signer;
use crate::util::tap::Tap;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone)]
pub enum ImportSource {
    StandardInput,
    File(PathBuf),
    Parts(Parts),
    Directory(PathBuf),
}

impl ImportSource {
    /// The parts of one archive make one source.
    pub fn group(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let mut sources = Vec::new();
        for path in paths {
            if Parts::is_checksum_file(path) && paths.len() > 1 {
                // A wildcard takes it along with the parts.
            } else if path == Path::new("-") {
                sources.push(Self::StandardInput);
            } else if path.is_dir() {
                // A registry's volume may be pullgate's data directory too.
                let storage = Some(path.join("docker/registry/v2")).filter(|it| it.is_dir());
                sources.push(Self::Directory(storage.unwrap_or(path.clone())));
            } else if let Some(parts) = Parts::find(path, paths) {
                if !sources.iter().any(|source| matches!(source, Self::Parts(other) if *other == parts)) {
                    sources.push(Self::Parts(parts));
                }
            } else {
                fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
                sources.push(Self::File(path.clone()));
            }
        }
        Ok(sources)
    }

    pub fn name(&self) -> String {
        match self {
            Self::StandardInput => "standard input".into(),
            Self::File(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
            Self::Parts(parts) => parts.name().into(),
            Self::Directory(path) => path.display().to_string(),
        }
    }

    /// Which of its parts are damaged or missing, if any.
    pub fn diagnose(&self) -> Option<String> {
        if let Self::Parts(parts) = self { parts.diagnose() } else { None }
    }

    /// Of the bytes that `send` counts, if that is known.
    pub fn size(&self) -> Option<u64> {
        match self {
            Self::File(path) => Some(fs::metadata(path).ok()?.len()).filter(|&size| size > 0),
            Self::Parts(parts) => Some(parts.size()),
            Self::StandardInput | Self::Directory(_) => None,
        }
    }

    /// With `keys`, it fails at its end unless one of them has signed it.
    pub fn send(self, output: impl Write, keys: &[Signer], count: impl Fn(u64)) -> Result<()> {
        let is_directory = matches!(self, Self::Directory(_));
        ensure!(keys.is_empty() || !is_directory, "a directory is not signed, and --verify-key is set");
        let count = |bytes: &[u8]| {
            count(bytes.len() as u64);
            Ok(())
        };
        let mut output = io::BufWriter::with_capacity(BUFFER_BYTES, output);
        let input: Box<dyn Read> = match self {
            Self::StandardInput => Box::new(io::stdin().lock()),
            Self::File(path) => Box::new(File::open(path).context("cannot read it")?),
            Self::Parts(parts) => Box::new(parts.open()),
            Self::Directory(root) => {
                let mut archive = tar::Builder::new(output);
                pack(&root, Path::new(""), &mut archive, &count)?;
                return Ok(archive.into_inner()?.flush()?);
            }
        };
        let mut input = decompress(Tap(input, count)).context("cannot read it")?.1;
        let copied = match keys {
            [] => io::copy(&mut input, &mut output).map(drop).context("cannot read it"),
            keys => copy_verified(input, &mut output, keys),
        };
        // What was read before an error lets the import name what is lost.
        output.flush()?;
        copied
    }
}

/// Adds those files under `root/inner` that mean something to an import.
fn pack(
    root: &Path,
    inner: &Path,
    archive: &mut tar::Builder<impl Write>,
    count: &impl Fn(&[u8]) -> io::Result<()>,
) -> Result<()> {
    let cannot_read = |path: &Path| format!("cannot read {}", root.join(path).display());
    for entry in fs::read_dir(root.join(inner)).with_context(|| cannot_read(inner))? {
        let entry = entry?;
        let path = inner.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            pack(root, &path, archive, count)?;
        } else if role_of(&path.to_string_lossy()).is_some() && entry.path().is_file() {
            let file = File::open(entry.path()).with_context(|| cannot_read(&path))?;
            let metadata = file.metadata()?;
            let mut header = file_header(metadata.len());
            header.set_mtime(metadata.mtime().try_into().unwrap_or(0));
            archive.append_data(&mut header, &path, Tap(file.take(metadata.len()), count))?;
        }
    }
    Ok(())
}
