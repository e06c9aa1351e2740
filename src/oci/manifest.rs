//! Manifests: exact bytes, and the little that is read from them.

use std::sync::OnceLock;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::texts::{Annotations, Texts};
use super::{Digest, excerpt};

/// No real blob is larger, and sizes up to this can be added together.
pub const MAX_BLOB_BYTES: u64 = 1 << 60;
/// containerd's limit, the highest among common clients.
pub const MAX_MANIFEST_BYTES: usize = 4_393_216;

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const IMAGE: &str = "application/vnd.oci.image.manifest.v1+json";
const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
const DOCKER_IMAGE: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const MANIFEST_TYPES: [&str; 4] = [INDEX, IMAGE, DOCKER_LIST, DOCKER_IMAGE];

pub const IMAGE_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";

/// The fields are sorted, since a cached list of referrers is known by its exact bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotations: Option<Annotations>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact_type: Option<String>,
    pub digest: Digest,
    #[serde(default)]
    pub media_type: String,
    #[serde(default)]
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub urls: Option<Box<Texts>>,
}

impl Descriptor {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key)
    }
}

/// A list of referrers.
#[derive(Debug, Default, Deserialize)]
pub struct Index {
    #[serde(deserialize_with = "null_as_empty")]
    pub manifests: Vec<Descriptor>,
}

impl Index {
    pub fn to_bytes(&self) -> Bytes {
        let mut bytes = br#"{"manifests":"#.to_vec();
        serde_json::to_writer(&mut bytes, &self.manifests).expect("descriptors are plain data");
        bytes.extend(format!(r#","mediaType":"{INDEX}","schemaVersion":2}}"#).bytes());
        bytes.into_boxed_slice().into()
    }
}

/// Go writes an empty list as `null`.
fn null_as_empty<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Descriptor>, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// A blob or child manifest that a manifest names.
#[derive(Clone, Debug)]
pub struct Part {
    pub digest: Digest,
    pub size: u64,
    /// Distributed by its publisher rather than by registries, as Windows base layers were.
    pub foreign: bool,
    /// Has the media type of a manifest. Not every child does: BuildKit's cache lists blobs.
    pub is_manifest: bool,
}

impl From<Descriptor> for Part {
    fn from(descriptor: Descriptor) -> Self {
        let foreign = descriptor.media_type.contains(".foreign.")
            || descriptor.media_type.contains(".nondistributable.")
            || descriptor.urls.is_some_and(|urls| !urls.is_empty());
        Self {
            digest: descriptor.digest,
            size: descriptor.size,
            foreign,
            is_manifest: MANIFEST_TYPES.contains(&&*descriptor.media_type),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error(
        "the manifest uses Docker's schema 1, which pullgate does not serve; push the image again with a current client"
    )]
    SchemaOne,
    #[error("not a manifest: {0}")]
    Malformed(String),
    #[error("the manifest gives the size of {digest} as {stated} bytes, but it has {actual}")]
    WrongSize { digest: Digest, stated: u64, actual: u64 },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    schema_version: Option<u64>,
    media_type: Option<String>,
    artifact_type: Option<String>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
    /// The layers of an artifact manifest, a format from the drafts of OCI 1.1.
    blobs: Option<Vec<Descriptor>>,
    manifests: Option<Vec<Descriptor>>,
    subject: Option<Descriptor>,
}

#[derive(Debug)]
pub struct Manifest {
    pub bytes: Bytes,
    pub digest: Digest,
    /// Always safe in a header.
    pub media_type: String,
    /// The manifest's own word, or else its config's media type.
    pub artifact_type: Option<String>,
    pub config: Option<Part>,
    pub layers: Vec<Part>,
    pub children: Vec<Part>,
    pub subject: Option<Digest>,
    /// Built for the first client, and copied for the rest.
    pub reply_headers: OnceLock<http::HeaderMap>,
}

impl Manifest {
    /// Reads `bytes`, whose `digest` the caller has computed. `content_type` is what they came with.
    pub fn parse(bytes: Bytes, digest: Digest, content_type: Option<&str>) -> Result<Self, ManifestError> {
        let malformed = |why: &str| ManifestError::Malformed(excerpt(why));
        // serde would also read a struct from a JSON array.
        if bytes.trim_ascii_start().first() != Some(&b'{') {
            return Err(malformed("the body is not a JSON object"));
        }
        let fields: Fields = serde_json::from_slice(&bytes).map_err(|error| malformed(&error.to_string()))?;
        let layers = fields.layers.or(fields.blobs);
        match fields.schema_version {
            Some(1) => return Err(ManifestError::SchemaOne),
            Some(2) => {}
            None if fields.media_type.as_deref().is_some_and(is_specific_type) => {}
            _ => return Err(malformed("schemaVersion must be 2")),
        }
        let config_type = fields.config.as_ref().map(|config| config.media_type.clone());
        let inferred = match (config_type.as_deref(), &fields.manifests) {
            (Some(DOCKER_CONFIG), _) => Some(DOCKER_IMAGE),
            (Some(_), _) => Some(IMAGE),
            (None, Some(_)) => Some(INDEX),
            (None, None) => None,
        };
        // Clients refuse a reply whose type contradicts the body, so the body's word goes first.
        let stated = content_type.and_then(|text| text.split(';').next()).map(str::trim);
        let media_type = [fields.media_type.as_deref(), stated, inferred]
            .into_iter()
            .flatten()
            .find(|candidate| is_specific_type(candidate))
            .ok_or_else(|| malformed("it has no media type, config or manifests"))?
            .to_owned();
        if matches!(&*media_type, IMAGE | DOCKER_IMAGE) && fields.config.is_none() {
            return Err(malformed("an image manifest needs a config"));
        }
        let parts = |list: Option<Vec<Descriptor>>| list.into_iter().flatten().map(Part::from).collect();
        Ok(Self {
            bytes,
            digest,
            media_type,
            artifact_type: [fields.artifact_type, config_type].into_iter().flatten().find(|t| !t.is_empty()),
            config: fields.config.map(Part::from),
            layers: parts(layers),
            children: parts(fields.manifests),
            subject: fields.subject.map(|subject| subject.digest),
            reply_headers: OnceLock::new(),
        })
    }

    /// The config and the layers.
    pub fn blobs(&self) -> impl Iterator<Item = &Part> {
        self.config.iter().chain(&self.layers)
    }

    /// All that it names, once, and whether as a child. Only a child counts as a manifest.
    pub fn distinct_parts(&self) -> impl Iterator<Item = (Part, bool)> {
        let parts =
            self.blobs().map(|part| (part, false)).chain(self.children.iter().map(|part| (part, true)));
        let mut seen = std::collections::HashSet::new();
        parts.filter(move |(part, is_child)| seen.insert((&part.digest, *is_child))).map(
            |(part, is_child)| (Part { is_manifest: is_child && part.is_manifest, ..part.clone() }, is_child),
        )
    }

    /// Whether a client that wants one layer will want the rest. Not so for other artifacts.
    pub fn is_container_image(&self) -> bool {
        matches!(self.artifact_type.as_deref(), Some(IMAGE_CONFIG | DOCKER_CONFIG))
    }

    /// How a list of referrers describes this manifest.
    pub fn descriptor(&self) -> Descriptor {
        #[derive(Deserialize)]
        struct Annotated {
            annotations: Option<Annotations>,
        }
        Descriptor {
            media_type: self.media_type.clone(),
            digest: self.digest.clone(),
            size: self.bytes.len() as u64,
            artifact_type: self.artifact_type.clone(),
            annotations: serde_json::from_slice::<Annotated>(&self.bytes).ok().and_then(|m| m.annotations),
            urls: None,
        }
    }
}

/// Old Artifactory types manifests `application/json`, and other servers do worse. Requiring the
/// `vnd.` tree also keeps a browser from ever rendering a manifest.
fn is_specific_type(text: &str) -> bool {
    text.len() <= 255
        && text.strip_prefix("application/vnd.").is_some_and(|subtype| {
            !subtype.ends_with("+xml")
                && subtype.bytes().all(|b| b.is_ascii_alphanumeric() || b".+-_".contains(&b))
        })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::oci::Algorithm;

    fn parse(body: &Value, content_type: &str) -> Result<Manifest, ManifestError> {
        let bytes = Bytes::from(body.to_string());
        Manifest::parse(bytes.clone(), Digest::of(Algorithm::Sha256, &bytes), Some(content_type))
    }

    fn descriptor(media_type: &str) -> Value {
        json!({"mediaType": media_type, "digest": Digest::of(Algorithm::Sha256, b""), "size": 0})
    }

    #[test]
    fn a_generic_content_type_gives_way_to_the_body() {
        for (body, expected) in [
            (json!({"schemaVersion": 2, "mediaType": DOCKER_LIST, "manifests": null}), DOCKER_LIST),
            (json!({"schemaVersion": 2, "manifests": []}), INDEX),
            (json!({"schemaVersion": 2, "config": descriptor(IMAGE_CONFIG)}), IMAGE),
            (json!({"schemaVersion": 2, "config": descriptor(DOCKER_CONFIG)}), DOCKER_IMAGE),
            (json!({"schemaVersion": 2, "mediaType": "text/html", "manifests": []}), INDEX),
        ] {
            assert_eq!(parse(&body, "application/json; charset=utf-8").unwrap().media_type, expected);
        }
    }

    #[test]
    fn other_json_is_not_a_manifest() {
        for body in [json!({"errors": []}), json!([2]), json!({"schemaVersion": 2}), json!("login")] {
            assert!(matches!(parse(&body, IMAGE), Err(ManifestError::Malformed(_))), "{body}");
        }
        assert!(matches!(parse(&json!({"schemaVersion": 1}), IMAGE), Err(ManifestError::SchemaOne)));
    }

    #[test]
    fn a_referrer_without_an_artifact_type_takes_its_configs() {
        let body = json!({"schemaVersion": 2, "config": descriptor("x/sbom"), "annotations": {"a": "b"}});
        let described = parse(&body, IMAGE).unwrap().descriptor();
        assert_eq!(described.artifact_type.as_deref(), Some("x/sbom"));
        assert_eq!(described.annotation("a"), Some("b"));
    }

    #[test]
    fn a_list_of_referrers_is_written_with_all_its_keys_sorted() {
        let digest = Digest::of(Algorithm::Sha256, b"");
        let entry = json!({
            "size": 1, "urls": ["", "u"], "mediaType": IMAGE, "digest": digest, "artifactType": "x",
            "annotations": {"b": "1", "a": "2"},
        });
        let index = json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]}).to_string();
        assert_eq!(serde_json::from_str::<Index>(&index).unwrap().to_bytes(), index);
    }
}
