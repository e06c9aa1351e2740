//! The policy file, and signatures.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use crate::config::{Glob, Severity, decode_text};
use crate::oci::{Algorithm, Descriptor, Digest};
use crate::policy::signatures::{Signature, Signer, TrustedRoot, verify};
use crate::policy::{Surroundings, review};

/// Each finding has a place in the file, and the way that its lines end changes none.
pub fn file(bytes: &[u8]) {
    let Ok(text) = decode_text(bytes) else { return };
    // A path in the input would have the fuzzer read this machine's files. Relative ones lead nowhere.
    if text.contains('\\')
        || text.match_indices('/').any(|(at, _)| !text[..at].ends_with(char::is_alphanumeric))
    {
        return;
    }
    let read = |text: &str| review(text, Path::new("/dev/null/policy.yaml"), &Surroundings::default()).1;
    let findings = read(&text);
    let lines = text.split(['\n', '\r']).count() as u64;
    assert!(findings.iter().all(|it| it.place.as_ref().is_some_and(|place| place.line <= lines + 1)));
    let is_valid = |text: &str| read(text).iter().all(|it| it.severity != Severity::Error);
    assert!(text.contains('\r') || is_valid(&text) == is_valid(&text.replace('\n', "\r\n")));
}

/// The seeds are signatures of the empty content, by this key or from this root. The private keys are gone.
static SIGNERS: LazyLock<[Signer; 2]> = LazyLock::new(|| {
    let root = Arc::new(TrustedRoot::parse(include_str!("policy/trusted_root.json")).unwrap());
    let anyone = || Glob("*".into());
    [
        Signer::key("key", include_str!("policy/cosign.pub")).unwrap(),
        Signer::identity(anyone(), anyone(), &root),
    ]
});

/// The first line is a layer's annotations, which a bundle has none of, and the rest its content.
fn is_accepted(bytes: &[u8], image: &[u8]) -> bool {
    let (annotations, content) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |end| end + 1));
    let annotations = serde_json::from_slice::<Value>(annotations).ok();
    let media_type = match annotations {
        Some(_) => "application/vnd.dev.cosign.simplesigning.v1+json",
        None => "application/vnd.dev.sigstore.bundle.v0.3+json",
    };
    let digest = Digest::of(Algorithm::Sha256, content);
    let layer = json!({"mediaType": media_type, "digest": digest, "annotations": annotations});
    let Ok(layer) = serde_json::from_str::<Descriptor>(&layer.to_string()) else { return false };
    let Ok(signature) = Signature::parse(&layer, content) else { return false };
    let result = verify(&*SIGNERS, &signature, &Digest::of(Algorithm::Sha256, image));
    result.inspect_err(|why| assert!(!why.is_empty() && !why.contains(char::is_control), "{why:?}")).is_ok()
}

/// No edit makes a signature count for an image that was never signed.
pub fn signature(bytes: &[u8]) {
    is_accepted(bytes, b"");
    let [signed, unsigned] = [&b""[..], b"unsigned"].map(|it| Digest::of(Algorithm::Sha256, it).hex());
    assert!(!is_accepted(bytes, b"unsigned"));
    assert!(!is_accepted(String::from_utf8_lossy(bytes).replace(&signed, &unsigned).as_bytes(), b"unsigned"));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeds(target: &str) -> Vec<Vec<u8>> {
        let seeds = std::fs::read_dir(format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        seeds.map(|seed| std::fs::read(seed.unwrap().path()).unwrap()).collect()
    }

    /// Otherwise their edits would not get far.
    #[test]
    fn the_seeds_are_valid() {
        assert_eq!(seeds("signature").iter().filter(|seed| is_accepted(seed, b"")).count(), 4);
        let (policy, findings) =
            review(&decode_text(&seeds("policy")[0]).unwrap(), Path::new("f"), &Surroundings::default());
        assert!(findings.is_empty() && policy.refuses_pulls());
    }
}
