//! Stand-ins for the calls in `linux.rs`. Each of those is a short cut, so a caller has a way without it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

pub const HAS_SENDFILE: bool = false;

pub fn sendfile(_: impl AsFd, _: &File, _: u64, _: usize) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn read_if_in_memory(_: &File, _: &mut [u8], _: u64) -> Option<usize> {
    None
}

pub fn write_behind(_: &File, _: usize) {}

/// Elsewhere a priority belongs to the whole process.
pub fn lower_thread_priority() {}

pub fn short_path(_: &File) -> Option<PathBuf> {
    None
}

pub fn about_process(_: &str) -> Option<String> {
    None
}
