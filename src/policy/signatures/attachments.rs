//! Tells signatures, attestations and SBOMs, which the policy exempts, from images that pose as one.

use serde_json::Value;

use super::formats::{BUNDLE, IN_TOTO, SIMPLE_SIGNING, layers_of};
use crate::oci::{Manifest, Part};

/// How the media types of signatures, attestations and SBOMs begin.
const ATTACHMENT_TYPES: [&str; 10] = [
    SIMPLE_SIGNING,
    BUNDLE,
    IN_TOTO,
    "application/vnd.dsse.envelope.v1+json",
    "application/jose+json",
    "application/cose",
    "application/spdx+json",
    "text/spdx",
    "application/vnd.cyclonedx",
    "application/vnd.syft+json",
];
/// No runtime takes an OCI manifest with one of these configs for an image.
const ARTIFACT_CONFIGS: [&str; 2] =
    ["application/vnd.oci.empty.v1+json", "application/vnd.cncf.notary.signature"];
const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const MANIFEST_FIELDS: [&str; 8] =
    ["schemaVersion", "mediaType", "artifactType", "config", "layers", "manifests", "subject", "annotations"];
const DESCRIPTOR_FIELDS: [&str; 7] =
    ["mediaType", "digest", "size", "artifactType", "annotations", "platform", "data"];
/// Bounds on what is read to find out. cosign itself takes no more layers.
const MAX_LAYERS: usize = 1000;
const MAX_BYTES: u64 = 256 << 20;

/// Whether its manifest is that of an attachment, whatever its tag or subject. See [`layers_to_inspect`] too.
pub fn is_attachment(manifest: &Manifest) -> bool {
    let is_listed = |media_type: &str| ATTACHMENT_TYPES.iter().any(|it| media_type.starts_with(it));
    let layers = layers_of(manifest);
    manifest.children.is_empty()
        && (1..=MAX_LAYERS).contains(&layers.len())
        && layers.iter().all(|layer| is_listed(&layer.media_type))
        && is_unambiguous(manifest)
}

/// Go ignores the case of field names, so runtimes would read a later `Layers` in place of `layers`.
pub fn is_unambiguous(manifest: &Manifest) -> bool {
    let has_only = |value: &Value, known: &[&str]| {
        value.as_object().into_iter().flatten().all(|(name, _)| known.contains(&name.as_str()))
    };
    serde_json::from_slice::<Value>(&manifest.bytes).is_ok_and(|document| {
        let listed =
            ["layers", "manifests"].into_iter().filter_map(|name| document[name].as_array()).flatten();
        has_only(&document, &MANIFEST_FIELDS)
            && listed.chain([&document["config"]]).all(|it| has_only(it, &DESCRIPTOR_FIELDS))
    })
}

/// Those that must pass [`is_text`], or `None` if they are too large. cosign's old form has an image's config, and
/// with that Podman unpacks and runs layers of any media type.
pub fn layers_to_inspect(manifest: &Manifest) -> Option<&[Part]> {
    let document: Value = serde_json::from_slice(&manifest.bytes).ok()?;
    let is_artifact = manifest.media_type == OCI_MANIFEST
        && ARTIFACT_CONFIGS.iter().any(|it| document["config"]["mediaType"] == *it);
    let layers = if is_artifact { &[][..] } else { &manifest.layers };
    (layers.iter().fold(0, |sum: u64, it| sum.saturating_add(it.size)) <= MAX_BYTES).then_some(layers)
}

/// For any piece of a layer. Neither an executable nor a compressed stream can do without the other bytes.
pub fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| matches!(byte, b'\t' | b'\n' | b'\r' | b' '..=0xf4))
}
