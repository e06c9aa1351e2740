//! The vocabulary of the OCI specifications. A value of these types is valid, so it is safe in a
//! file path, a URL and a header.

mod digest;
mod error;
mod host;
mod image;
mod manifest;
mod name;
mod pages;
mod platform;
mod texts;

pub use digest::{Algorithm, Digest, Hasher};
pub use error::{Code, Invalid, excerpt};
pub use host::Host;
pub use image::ImageName;
pub use manifest::{
    Descriptor, IMAGE, IMAGE_CONFIG, INDEX, Index, MANIFEST_TYPES, MAX_BLOB_BYTES, MAX_MANIFEST_BYTES,
    Manifest, ManifestError, Part,
};
pub use name::{MutableRef, Name, Reference, RemoteName, Repository, Tag};
pub use pages::{NamesQuery, ReferrersQuery};
pub use platform::{Platform, PlatformFields};

/// Stores a type as the text that its `Display` writes and its `FromStr` checks.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
use serde_as_text;
