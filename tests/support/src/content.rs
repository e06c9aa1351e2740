//! Reproducible registry content: blobs, image manifests and indexes.

use std::fmt;

use aws_lc_rs::cipher::{AES_256, EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::digest::{SHA256, SHA512, digest};
use bytes::Bytes;
use serde_json::{Value, json};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub mod media_type {
    pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
    pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
    pub const OCI_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
    pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    pub const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
}

/// The digest of `bytes`, as `sha256:<hex>`.
pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}

/// Incompressible bytes that depend only on `seed`. A cipher's key stream is quick even in a debug build.
pub fn seeded_bytes(seed: &str, size: usize) -> Vec<u8> {
    let key = UnboundCipherKey::new(&AES_256, digest(&SHA256, seed.as_bytes()).as_ref()).unwrap();
    let mut bytes = vec![0; size];
    let counter = EncryptionContext::Iv128([0; 16].into());
    EncryptingKey::ctr(key).unwrap().less_safe_encrypt(&mut bytes, counter).unwrap();
    bytes
}

/// The names and contents of `count` files that compress as source code does, at some 10 KiB each. Each `version` but 0
/// has a line of its own in every twentieth. The fixtures of bundle format 2 are made from these, so they never change.
pub fn source_files(count: usize, version: usize) -> Vec<(String, Vec<u8>)> {
    let letters = seeded_bytes("words", 16 * 512);
    let word =
        |chunk: &[u8]| chunk[..2 + usize::from(chunk[15] % 11)].iter().map(|it| b'a' + it % 26).collect();
    let words: Vec<Vec<u8>> = letters.chunks(16).map(word).collect();
    let file = |number: usize| {
        let name = format!("src/{number:04}.txt");
        let mut lines: Vec<Vec<u8>> = Vec::new();
        for choice in seeded_bytes(&name, 8 * (200 + number * 37 % 400)).chunks(8) {
            // A line often begins as an earlier one does, and a few words are far commoner than the rest.
            let earlier = lines.get(usize::from(choice[0])).map_or(&b"\t"[..], |it| &it[..it.len() / 2]);
            let mut line = earlier.to_vec();
            for pair in choice[1..].windows(2).take(usize::from(choice[1] % 7)) {
                line.extend([&words[usize::from(pair[0]) * usize::from(pair[1]) / 128][..], b" "].concat());
            }
            lines.push([&line[..], b"\n"].concat());
        }
        if version > 0 && number.is_multiple_of(20) {
            lines.insert(100, format!("// Changed in version {version} of file {number}.\n").into());
        }
        (name, lines.concat())
    };
    (0..count).map(file).collect()
}

/// Anything that a registry stores by digest: a layer, a config or a manifest. Cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Blob {
    pub media_type: String,
    pub digest: String,
    pub bytes: Bytes,
}

impl Blob {
    pub fn new(media_type: &str, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { media_type: media_type.into(), digest: sha256(&bytes), bytes }
    }

    /// A layer of noise. It is not a tar archive, so it can be copied but not unpacked.
    pub fn seeded(seed: &str, size: usize) -> Self {
        Self::new(media_type::OCI_LAYER, seeded_bytes(seed, size))
    }

    pub fn json(media_type: &str, document: &Value) -> Self {
        Self::new(media_type, document.to_string())
    }

    /// The same bytes, named by their SHA-512.
    pub fn by_sha512(self) -> Self {
        Self { digest: format!("sha512:{}", hex::encode(digest(&SHA512, &self.bytes))), ..self }
    }

    /// The same document after `edit`, with its new digest.
    pub fn edited(&self, edit: impl FnOnce(&mut Value)) -> Self {
        let mut document = serde_json::from_slice(&self.bytes).unwrap();
        edit(&mut document);
        Self::json(&self.media_type, &document)
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn descriptor(&self) -> Value {
        json!({ "mediaType": self.media_type, "digest": self.digest, "size": self.size() })
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} bytes of {})", self.digest, self.size(), self.media_type)
    }
}

/// An OCI image manifest and the blobs that it names.
#[derive(Clone, Debug)]
pub struct Image {
    pub manifest: Blob,
    pub config: Blob,
    pub layers: Vec<Blob>,
}

impl Image {
    pub fn new(config: Blob, layers: Vec<Blob>) -> Self {
        let document = json!({
            "schemaVersion": 2,
            "mediaType": media_type::OCI_MANIFEST,
            "config": config.descriptor(),
            "layers": layers.iter().map(Blob::descriptor).collect::<Vec<_>>(),
        });
        Self { manifest: Blob::json(media_type::OCI_MANIFEST, &document), config, layers }
    }

    /// An image of the given layers, whose config differs for each `seed`.
    pub fn of_layers(seed: &str, layers: Vec<Blob>) -> Self {
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.digest).collect();
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": { "Labels": { "seed": seed } },
            "rootfs": { "type": "layers", "diff_ids": diff_ids },
        });
        Self::new(Blob::json(media_type::OCI_CONFIG, &config), layers)
    }

    /// An image with one layer of noise for each size.
    pub fn seeded(seed: &str, layer_sizes: &[usize]) -> Self {
        let layer = |(number, &size)| Blob::seeded(&format!("{seed}/{number}"), size);
        Self::of_layers(seed, layer_sizes.iter().enumerate().map(layer).collect())
    }

    /// An image of two little layers, for when size does not matter.
    pub fn small(seed: &str) -> Self {
        Self::seeded(seed, &[3 * KIB, 40 * KIB])
    }

    /// The same blobs under a manifest changed by `edit`.
    pub fn edited(self, edit: impl FnOnce(&mut Value)) -> Self {
        Self { manifest: self.manifest.edited(edit), ..self }
    }

    /// An artifact, such as a signature, whose subject is `subject`.
    pub fn referring_to(subject: &Blob, artifact_type: &str) -> Self {
        Self::seeded(&format!("{}/{artifact_type}", subject.digest), &[KIB]).edited(|manifest| {
            manifest["artifactType"] = artifact_type.into();
            manifest["subject"] = subject.descriptor();
        })
    }

    /// The config, then the layers.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        std::iter::once(&self.config).chain(&self.layers)
    }
}

/// An OCI index and the images that it names.
#[derive(Clone, Debug)]
pub struct Index {
    pub manifest: Blob,
    pub images: Vec<Image>,
}

impl Index {
    /// An index of Linux images, each given with its architecture.
    pub fn new<'a>(platforms: impl IntoIterator<Item = (&'a str, Image)>) -> Self {
        let (descriptors, images): (Vec<_>, _) = platforms
            .into_iter()
            .map(|(architecture, image)| {
                let mut descriptor = image.manifest.descriptor();
                descriptor["platform"] = json!({ "architecture": architecture, "os": "linux" });
                (descriptor, image)
            })
            .unzip();
        Self { manifest: Self::listing(descriptors), images }
    }

    /// An index with one small image for each architecture.
    pub fn seeded(seed: &str, architectures: &[&str]) -> Self {
        Self::new(architectures.iter().map(|&name| (name, Image::small(&format!("{seed}/{name}")))))
    }

    /// A bare index document that lists `descriptors`.
    pub fn listing(descriptors: Vec<Value>) -> Blob {
        let document =
            json!({ "schemaVersion": 2, "mediaType": media_type::OCI_INDEX, "manifests": descriptors });
        Blob::json(media_type::OCI_INDEX, &document)
    }
}
