//! Private keys in PEM, as OpenSSL and cosign write them. No error quotes one.

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_ASN1_SIGNING, ECDSA_P384_SHA384_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use salsa20::XSalsa20;
use salsa20::cipher::{KeyIvInit, StreamCipher};
use serde_json::Value;

const PASSWORD_VARIABLE: &str = "COSIGN_PASSWORD";
/// 256 MiB of memory, which is twice cosign's strongest setting.
const MAX_SCRYPT_COST: u64 = 1 << 21;

pub enum SigningKey {
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
}

impl SigningKey {
    pub fn parse(text: &str) -> Result<Self> {
        // The PEM parser takes a blank line for the end of headers.
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let blocks = pem::parse_many(lines.join("\n")).unwrap_or_default();
        let block = blocks.iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
        let block = block.context("it is not a PRIVATE KEY in PEM; the public key is for --verify-key")?;
        match block.tag() {
            "ENCRYPTED SIGSTORE PRIVATE KEY" | "ENCRYPTED COSIGN PRIVATE KEY" => {
                let der = decrypt(block.contents(), &std::env::var(PASSWORD_VARIABLE).unwrap_or_default());
                Self::from_der(&der.context("it is damaged")?).with_context(|| {
                    format!("set {PASSWORD_VARIABLE} to its password; it must be an ECDSA or Ed25519 key")
                })
            }
            "ENCRYPTED PRIVATE KEY" => {
                bail!("it has a passphrase; give it as --sign-key <(openssl pkey -in FILE)")
            }
            _ => Self::from_der(block.contents()).context("it is not a P-256, P-384 or Ed25519 key"),
        }
    }

    fn from_der(der: &[u8]) -> Option<Self> {
        let curves = [&ECDSA_P256_SHA256_ASN1_SIGNING, &ECDSA_P384_SHA384_ASN1_SIGNING];
        let ecdsa = curves.into_iter().find_map(|curve| EcdsaKeyPair::from_private_key_der(curve, der).ok());
        ecdsa.map(Self::Ecdsa).or_else(|| Ed25519KeyPair::from_pkcs8(der).ok().map(Self::Ed25519))
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        let signature = match self {
            Self::Ecdsa(key) => key.sign(&SystemRandom::new(), message),
            Self::Ed25519(key) => key.try_sign(message),
        };
        Ok(signature.ok().context("cannot sign")?.as_ref().into())
    }
}

/// Opens cosign's envelope: NaCl's secretbox, with a key from scrypt. A wrong password gives bytes that are no key,
/// so the box's tag is not needed.
fn decrypt(envelope: &[u8], password: &str) -> Result<Vec<u8>> {
    const TAG_BYTES: usize = 16;
    const TAG_KEY_BYTES: usize = 32;
    let envelope: Value = serde_json::from_slice(envelope).ok().context("it is not JSON")?;
    let bytes = |path: &str| {
        envelope.pointer(path).and_then(|it| STANDARD.decode(it.as_str()?).ok()).context("a field is missing")
    };
    let [n, r, p] = ["N", "r", "p"].map(|name| envelope["kdf"]["params"][name].as_u64().unwrap_or(0));
    ensure!(
        n.is_power_of_two() && (1..=MAX_SCRYPT_COST).contains(&n.saturating_mul(r).saturating_mul(p)),
        "its cost is out of bounds"
    );
    let parameters =
        scrypt::Params::new(n.ilog2() as u8, r as u32, p as u32).ok().context("its cost is out of bounds")?;
    let mut key = [0; 32];
    scrypt::scrypt(password.as_bytes(), &bytes("/kdf/salt")?, &parameters, &mut key)
        .ok()
        .context("its salt is wrong")?;
    let mut cipher =
        XSalsa20::new_from_slices(&key, &bytes("/cipher/nonce")?).ok().context("its nonce is wrong")?;
    let mut plain =
        [&[0; TAG_KEY_BYTES], bytes("/ciphertext")?.get(TAG_BYTES..).unwrap_or_default()].concat();
    cipher.apply_keystream(&mut plain);
    Ok(plain.split_off(TAG_KEY_BYTES))
}
