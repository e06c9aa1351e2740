//! A bundle's signature. It is the tar's last entry, and covers every byte before its own content.
//!
//! Both ends work on the stream in the command's own process, so the key never reaches a server.

mod keys;

use std::cell::RefCell;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub use self::keys::SigningKey;
use super::archive::bundle::SIGNATURE_FILE;
use super::archive::{file_header, read_padding};
use crate::images::hashed::Hashed;
use crate::oci::{Algorithm, Digest, Hasher};
use crate::policy::signatures::Signer;
use crate::util::tap::{HoldBack, Tap};

/// The entry's size is fixed, since its header is signed too.
const SIGNATURE_BYTES: usize = 512;
/// The two empty blocks that end a tar.
const END: [u8; 1024] = [0; _];

fn message(digest: &Digest) -> String {
    format!("pullgate bundle {digest}\n")
}

pub fn verifying_key(pem: &str) -> Result<Signer> {
    Signer::key("", pem)
}

/// Passes a bundle on, and signs it if there is a key.
pub enum Signing<'a, W> {
    Unsigned(W),
    Signed(&'a SigningKey, Box<HoldBack<Hashed<W>>>),
}

impl<'a, W: Write> Signing<'a, W> {
    pub fn new(output: W, key: Option<&'a SigningKey>) -> Self {
        match key {
            Some(key) => Self::Signed(
                key,
                HoldBack::new(Hashed(output, Hasher::new(Algorithm::Sha256)), END.len()).into(),
            ),
            None => Self::Unsigned(output),
        }
    }

    pub fn finish(self) -> Result<()> {
        let Self::Signed(key, output) = self else { return Ok(()) };
        ensure!(output.held == END, "the bundle does not end as a tar does");
        let (mut output, mut header) = (output.inner, file_header(SIGNATURE_BYTES as u64));
        header.set_path(SIGNATURE_FILE)?;
        header.set_cksum();
        output.write_all(header.as_bytes())?;
        let signature = STANDARD.encode(key.sign(message(&output.1.digest()).as_bytes())?);
        write!(output, "{signature:\n<SIGNATURE_BYTES$}")?;
        Ok(output.write_all(&END).and_then(|()| output.flush())?)
    }
}

impl<W: Write> Write for Signing<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Unsigned(output) => output.write(bytes),
            Self::Signed(_, output) => output.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Unsigned(output) => output.flush(),
            Self::Signed(_, output) => output.flush(),
        }
    }
}

/// Copies a tar, and then fails unless one of `keys` has signed it. So its reader must act only once this has returned.
pub fn copy_verified(input: impl Read, output: impl Write, keys: &[Signer]) -> Result<()> {
    let output = RefCell::new(Hashed(output, Hasher::new(Algorithm::Sha256)));
    let mut archive = tar::Archive::new(Tap(input, |bytes: &[u8]| output.borrow_mut().write_all(bytes)));
    let mut entries = archive.entries()?.raw(true);
    let (digest, text) = loop {
        let Some(entry) = entries.next() else { bail!("it is not signed, and --verify-key is set") };
        let mut entry = entry.map_err(|error| match error.kind() {
            // The tar reader's own messages quote the bytes.
            io::ErrorKind::Other if !error.to_string().starts_with("part ") => {
                anyhow::anyhow!("it is damaged, cut short or not a bundle")
            }
            _ => error.into(),
        })?;
        if *entry.path_bytes() == *SIGNATURE_FILE.as_bytes() && entry.size() == SIGNATURE_BYTES as u64 {
            let (digest, mut text) = (output.borrow().1.digest(), Vec::new());
            entry.read_to_end(&mut text)?;
            break (digest, text);
        }
        io::copy(&mut entry, &mut io::sink())?;
    };
    read_padding(archive.into_inner())?;
    let line_ends = text.iter().rev().take_while(|&&byte| byte == b'\n').count();
    let signature =
        STANDARD.decode(&text[..text.len() - line_ends]).ok().context("its signature is damaged")?;
    let is_signed = keys.iter().any(|key| key.has_signed(message(&digest).as_bytes(), &signature));
    ensure!(
        is_signed,
        "its signature does not hold: it has been altered or damaged, or was signed by another key"
    );
    Ok(())
}
