//! A temporary file in the data directory, within `--min-free`.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::blobs::Blobs;
use super::space::{Charge, Space};
use crate::util::scratch::ReadAt;

/// It has no name, so its room is freed even after a crash.
pub struct ScratchFile {
    space: Arc<Space>,
    file: File,
    incomplete: Charge,
    size: u64,
}

impl ScratchFile {
    pub fn new(blobs: &Blobs) -> io::Result<Self> {
        blobs.space.make_room_for_files();
        let (file, incomplete) = (blobs.dir.stage(b"")?.into_file(), blobs.space.incomplete.charge());
        Ok(Self { space: blobs.space.clone(), file, incomplete, size: 0 })
    }
}

impl Write for ScratchFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.space.grow_outside_cap(&self.incomplete, bytes.len() as u64)?;
        self.file.write_all_at(bytes, self.size)?;
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl ReadAt for ScratchFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}
