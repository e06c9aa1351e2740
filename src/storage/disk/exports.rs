//! The layers of the images that have been exported. An inventory has only prefixes of digests, so this is how a
//! later export knows what a site's layers are, and where to fetch them, once they have left the cache.

use std::collections::HashSet;
use std::io;

use serde::{Deserialize, Serialize};

use super::data_dir::DataDir;
use crate::oci::{Digest, ImageName, Platform};
use crate::util::files::{self, Durability};

/// About 10 MiB, or 10,000 ordinary images.
const MAX_LAYERS: usize = 100_000;

/// One platform of an image.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerList {
    #[serde(with = "stored_name")]
    pub image: ImageName,
    pub manifest: Digest,
    pub platform: Option<Platform>,
    /// With their sizes.
    pub layers: Vec<(Digest, u64)>,
}

/// Unlike a name that is typed, this may be private.
mod stored_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use crate::oci::ImageName;

    pub fn serialize<S: Serializer>(name: &ImageName, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(name)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ImageName, D::Error> {
        ImageName::from_stored(&String::deserialize(deserializer)?).map_err(Error::custom)
    }
}

impl DataDir {
    /// The latest first. A damaged file counts as empty.
    pub fn exports(&self) -> io::Result<Vec<LayerList>> {
        Ok(files::read_json(&self.layout.exports())?.unwrap_or_default())
    }

    /// The oldest give way.
    pub fn note_exports(&self, mut lists: Vec<LayerList>) -> io::Result<()> {
        let path = self.layout.exports();
        let _lock = self.lock_path(&path);
        lists.extend(self.exports()?);
        let (mut seen, mut layers) = (HashSet::new(), 0);
        lists.retain(|list| {
            let is_new = seen.insert((list.image.name.clone(), list.manifest.clone()));
            layers += if is_new { list.layers.len() } else { 0 };
            is_new && layers <= MAX_LAYERS
        });
        self.write_file(&path, &files::to_json(&lists)?, Durability::Cache)
    }
}
