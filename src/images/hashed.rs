//! A writer that hashes what it passes on.

use std::io::{self, Write};

use crate::oci::Hasher;

pub struct Hashed<W>(pub W, pub Hasher);

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
