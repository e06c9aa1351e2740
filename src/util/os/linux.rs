//! Linux's own calls. Each has a stand-in in `portable.rs`.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

pub const HAS_SENDFILE: bool = true;

/// Sends what the socket will take of `length` bytes at `offset`.
pub fn sendfile(socket: impl AsFd, file: &File, mut offset: u64, length: usize) -> io::Result<usize> {
    Ok(rustix::fs::sendfile(socket, file, Some(&mut offset), length)?)
}

/// Reads at least one byte, or nothing if that would mean waiting for the disk.
pub fn read_if_in_memory(file: &File, buffer: &mut [u8], offset: u64) -> Option<usize> {
    let flags = rustix::io::ReadWriteFlags::NOWAIT;
    rustix::io::preadv2(file, &mut [IoSliceMut::new(buffer)], offset, flags).ok().filter(|&count| count > 0)
}

/// Starts the disk on the last `length` bytes written, so that the final sync finds little to do.
pub fn write_behind(file: &File, length: usize) {
    if let Ok(end) = rustix::fs::tell(file) {
        let (start, length) = (end.saturating_sub(length as u64), NonZero::new(length as u64));
        let _ = rustix::fs::fadvise(file, start, length, rustix::fs::Advice::DontNeed);
    }
}

pub fn lower_thread_priority() {
    let _ = rustix::process::nice(10);
}

/// A short name for `directory`, which holds while it is open.
pub fn short_path(directory: &File) -> Option<PathBuf> {
    Some(format!("/proc/self/fd/{}", directory.as_raw_fd()).into())
}

/// One of the kernel's files about this process, such as `mountinfo`.
pub fn about_process(file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/self/{file}")).ok()?).into_owned())
}
