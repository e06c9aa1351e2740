//! Reads a tar archive of images, of any format, in one pass.
//!
//! A path in the archive only says what an entry is. Content is stored under its own digest.

use std::cell::Cell;
use std::io::{self, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tar::EntryType;

use super::bundle::{self, HEADER_FILE, parse_header};
use super::contents::{Contents, RegistryLink, Role, normalise};
use super::{docker_save, oci_layout, registry_storage};
use crate::oci::{Algorithm, Digest, excerpt};
use crate::util::tap::Tap;

/// An index of some fifty thousand images.
const MAX_DOCUMENT_BYTES: u64 = 16 << 20;
/// For one entry's headers, which the tar reader holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// For all that is remembered of the entries. It allows about a million.
const MAX_REMEMBERED_BYTES: usize = 256 << 20;

/// A header that says nothing of who wrote the archive, or when.
pub fn file_header(size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(EntryType::Regular);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(size);
    header
}

/// `None` for a file that no format needs.
pub fn role_of(path: &str) -> Option<Role> {
    let path: Vec<&str> = path.split('/').collect();
    let formats = [bundle::role_of, oci_layout::role_of, registry_storage::role_of, docker_save::role_of];
    formats.iter().find_map(|role_of| role_of(&path))
}

/// Stores content that is claimed to have a digest, and returns the digest that it has.
pub type Receive<'a> = dyn FnMut(&mut dyn Read, Option<&Digest>) -> io::Result<Digest> + 'a;

pub fn read(mut input: impl Read, receive: &mut Receive<'_>) -> Contents {
    let mut contents = Contents::default();
    let (allowance, ended) = (Cell::new(0_u64), Cell::new(false));
    let watch = |bytes: &[u8]| {
        ended.set(bytes.is_empty());
        let left = allowance.get().checked_sub(bytes.len() as u64);
        // The tar reader would take an end between two entries for the proper one.
        let left = left.filter(|_| !bytes.is_empty());
        left.map(|left| allowance.set(left)).ok_or_else(|| io::Error::other("an entry's header is too long"))
    };
    let read = contents.read_entries(Tap(&mut input, watch), &allowance, receive);
    contents.error = match read {
        Err(_) if ended.get() => Some(anyhow!("the archive is cut short, or its last part is missing")),
        Err(error) => Some(error),
        Ok(()) => read_padding(input).err(),
    };
    contents
}

/// A compressed archive's checksum comes after this, and a header that was zeroed looks like the end.
pub fn read_padding(input: impl Read) -> Result<()> {
    let only_zeros = |bytes: &[u8]| match bytes.iter().all(|&byte| byte == 0) {
        true => Ok(()),
        false => Err(io::Error::other("there is data after the end of the archive")),
    };
    Ok(io::copy(&mut Tap(input, only_zeros), &mut io::sink()).map(drop)?)
}

impl Contents {
    fn read_entries(
        &mut self,
        input: impl Read,
        allowance: &Cell<u64>,
        receive: &mut Receive<'_>,
    ) -> Result<()> {
        let mut archive = tar::Archive::new(input);
        let (mut entries, mut remembered) = (archive.entries()?, 0);
        loop {
            allowance.set(MAX_HEADER_BYTES);
            let Some(entry) = entries.next() else { return Ok(()) };
            let mut entry =
                entry.map_err(|error| match error.get_ref().and_then(|it| it.downcast_ref()) {
                    Some(crate::images::InputError(message)) => anyhow!("{message}"),
                    None if remembered == 0 => anyhow!("it is not a tar archive, plain or with gzip or zstd"),
                    None => anyhow!("the archive is damaged: {}", excerpt(&error.to_string())),
                })?;
            allowance.set(u64::MAX);
            let path = normalise(&String::from_utf8_lossy(&entry.path_bytes()));
            let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned();
            remembered += path.len() + target.len() + 128;
            ensure!(remembered <= MAX_REMEMBERED_BYTES, "the archive has too many entries");
            let modified = entry.header().mtime().unwrap_or(0);
            match (entry.header().entry_type(), role_of(&path)) {
                // A few bytes could stand for any amount.
                (EntryType::GNUSparse, _) => {
                    bail!("{} is a sparse file; pack it without tar -S", excerpt(&path))
                }
                (EntryType::Symlink, _) => {
                    self.symlinks.insert(path.clone(), normalise(&format!("{path}/../{target}")));
                }
                (EntryType::Link, _) => drop(self.symlinks.insert(path, normalise(&target))),
                (EntryType::Regular | EntryType::Continuous, Some(role)) => {
                    self.take(&path, role, modified, &mut entry, receive).with_context(|| excerpt(&path))?;
                }
                _ => {}
            }
            io::copy(&mut entry, &mut io::sink())?;
        }
    }

    fn take(
        &mut self,
        path: &str,
        role: Role,
        modified: u64,
        entry: &mut dyn Read,
        receive: &mut Receive<'_>,
    ) -> Result<()> {
        let document = |entry: &mut dyn Read, limit: u64| {
            let mut bytes = Vec::new();
            entry.take(limit + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= limit, "it is larger than the limit of {limit} bytes");
            Ok(bytes)
        };
        match role {
            Role::Content(claimed) => {
                let found = receive(entry, claimed.as_ref())?;
                self.files.insert(path.into(), claimed.clone().unwrap_or(found.clone()));
                self.damaged.extend(claimed.filter(|claimed| *claimed != found));
            }
            Role::Signature => self.has_signature = true,
            Role::Delta(layer) => self.deltas.push((layer, receive(entry, None)?)),
            Role::BundleHeader => {
                self.bundle_header = Some(parse_header(&document(entry, MAX_DOCUMENT_BYTES)?)?)
            }
            Role::Index if self.index.as_ref().is_some_and(|(other, _)| other.len() < path.len()) => {}
            Role::Index => self.index = Some((path.into(), document(entry, MAX_DOCUMENT_BYTES)?)),
            Role::DockerList => self.docker_list = Some(document(entry, MAX_DOCUMENT_BYTES)?),
            Role::DockerRepositories => self.has_docker_repositories = true,
            Role::Link { repository, tag } => {
                let target = String::from_utf8_lossy(&document(entry, 256)?).trim().into();
                self.links.push(RegistryLink { repository, tag, target, modified });
            }
        }
        if let (Some(bundle_header), Some((index_path, index))) = (&self.bundle_header, &self.index)
            && (path == index_path || path.ends_with(HEADER_FILE))
            && bundle_header.index != Digest::of(Algorithm::Sha256, index)
        {
            bail!("the bundle's list of images has been altered");
        }
        Ok(())
    }
}
