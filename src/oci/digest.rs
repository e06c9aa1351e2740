//! Content digests, and hashing that produces them.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use sha2::Digest as _;

use super::Invalid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Sha256,
    Sha512,
}

impl Algorithm {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Sha256 => "sha256",
            Self::Sha512 => "sha512",
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Digest {
    Sha256([u8; 32]),
    /// Boxed because it is rare, and the store's index holds a digest for every blob.
    Sha512(Box<[u8; 64]>),
}

impl Digest {
    /// Hashes something small that is already in memory.
    pub fn of(algorithm: Algorithm, bytes: &[u8]) -> Self {
        match algorithm {
            Algorithm::Sha256 => Self::Sha256(sha2::Sha256::digest(bytes).into()),
            Algorithm::Sha512 => Self::Sha512(Box::new(sha2::Sha512::digest(bytes).into())),
        }
    }

    pub fn from_hex(algorithm: Algorithm, hex: &str) -> Option<Self> {
        fn decode<const N: usize>(hex: &str) -> Option<[u8; N]> {
            let mut bytes = [0; N];
            // The library would also take capitals and a leading `0x`.
            let is_plain =
                hex.len() == 2 * N && hex.bytes().fold(true, |all, b| all & !b.is_ascii_uppercase());
            (is_plain && hex::decode_to_slice(hex, &mut bytes).is_ok()).then_some(bytes)
        }
        match algorithm {
            Algorithm::Sha256 => decode(hex).map(Self::Sha256),
            Algorithm::Sha512 => decode(hex).map(|bytes| Self::Sha512(Box::new(bytes))),
        }
    }

    pub fn algorithm(&self) -> Algorithm {
        match self {
            Self::Sha256(_) => Algorithm::Sha256,
            Self::Sha512(_) => Algorithm::Sha512,
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Sha256(bytes) => bytes,
            Self::Sha512(bytes) => &bytes[..],
        }
    }

    pub fn hex(&self) -> String {
        hex::encode(self.as_bytes())
    }

    /// `sha256-<hex>`, for file names.
    pub fn dashed(&self) -> String {
        format!("{}-{}", self.algorithm().as_str(), self.hex())
    }

    pub fn from_dashed(text: &str) -> Option<Self> {
        text.replacen('-', ":", 1).parse().ok()
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        *self == Self::of(self.algorithm(), bytes)
    }
}

impl FromStr for Digest {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (algorithm, hex, why) = match text.split_at_checked("sha256:".len()) {
            Some(("sha256:", hex)) => (Algorithm::Sha256, hex, "expected 64 lower-case hex digits"),
            Some(("sha512:", hex)) => (Algorithm::Sha512, hex, "expected 128 lower-case hex digits"),
            _ => return Err(Invalid::new("digest", text, "expected sha256:<hex> or sha512:<hex>")),
        };
        Self::from_hex(algorithm, hex).ok_or_else(|| Invalid::new("digest", text, why))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sha256(bytes) => {
                f.write_str("sha256:").and(f.write_str(hex::Buffer::<32>::new().format(bytes)))
            }
            Self::Sha512(_) => write!(f, "sha512:{}", self.hex()),
        }
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

super::serde_as_text!(Digest);

/// Hashes a stream. aws-lc uses the CPU's SHA instructions where they exist, and without them its
/// assembly is about twice as fast as `sha2`.
#[derive(Clone)]
pub struct Hasher {
    algorithm: Algorithm,
    context: aws_lc_rs::digest::Context,
}

impl crate::util::task::Sink for Hasher {
    fn write(&mut self, chunks: &[bytes::Bytes]) -> std::io::Result<()> {
        chunks.iter().for_each(|chunk| self.update(chunk));
        Ok(())
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Hasher {
    pub fn new(algorithm: Algorithm) -> Self {
        let context = aws_lc_rs::digest::Context::new(match algorithm {
            Algorithm::Sha256 => &aws_lc_rs::digest::SHA256,
            Algorithm::Sha512 => &aws_lc_rs::digest::SHA512,
        });
        Self { algorithm, context }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.context.update(bytes);
    }

    /// Hashes what `reader` yields, and returns how much that was.
    pub fn update_from(&mut self, mut reader: impl Read) -> io::Result<u64> {
        let mut buffer = vec![0; 128 << 10];
        let mut total = 0;
        loop {
            match reader.read(&mut buffer) {
                Ok(0) => return Ok(total),
                Ok(count) => {
                    self.update(&buffer[..count]);
                    total += count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// The digest of everything so far.
    pub fn digest(&self) -> Digest {
        fn array<const N: usize>(sum: &[u8]) -> [u8; N] {
            std::array::from_fn(|index| sum[index])
        }
        let sum = self.context.clone().finish();
        match self.algorithm {
            Algorithm::Sha256 => Digest::Sha256(array(sum.as_ref())),
            Algorithm::Sha512 => Digest::Sha512(Box::new(array(sum.as_ref()))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABC: &str = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn both_implementations_give_the_published_digest() {
        assert_eq!(Digest::of(Algorithm::Sha256, b"abc").to_string(), ABC);
        for algorithm in Algorithm::ALL {
            let mut hasher = Hasher::new(algorithm);
            hasher.update(b"a");
            assert_eq!(hasher.update_from(&b"bc"[..]).unwrap(), 2);
            assert_eq!(hasher.digest(), Digest::of(algorithm, b"abc"));
        }
    }

    #[test]
    fn malformed_digests_are_refused() {
        let upper = format!("sha256:{}", ABC[7..].to_uppercase());
        let wrong_length = ABC.replace("sha256", "sha512");
        let prefixed = ABC.replace(':', ":0x");
        for text in [
            &prefixed,
            &prefixed[..71],
            "",
            "sha256:",
            &ABC[..70],
            &upper,
            &wrong_length,
            "md5:00",
            "sha256:../../etc",
        ] {
            assert!(text.parse::<Digest>().is_err(), "{text}");
        }
    }
}
