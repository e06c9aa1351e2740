//! How the journal writes private names.
//!
//! Every replica must parse the whole journal, including those of a release without private images. So a private
//! name is written as one under `.localhost`, which such a replica takes for its own host and never serves.

use std::collections::HashMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::oci::{Host, ImageName, RemoteName};

const DOMAIN: &str = ".private.localhost";

fn encode(name: &RemoteName) -> Result<RemoteName, crate::oci::Invalid> {
    if !name.is_private {
        return Ok(name.clone());
    }
    let registry = format!("{}{DOMAIN}", hex::encode(name.registry.as_str()));
    Ok(RemoteName::new(registry.parse()?, name.repository.clone()))
}

fn decode(name: RemoteName) -> RemoteName {
    let registry = || -> Option<Host> {
        let bytes = hex::decode(name.registry.as_str().strip_suffix(DOMAIN)?).ok()?;
        String::from_utf8(bytes).ok()?.parse().ok()
    };
    registry().map_or_else(|| name.clone(), |it| RemoteName::new(it, name.repository.clone()).private())
}

pub mod repository {
    use super::*;

    pub fn serialize<S: Serializer>(name: &RemoteName, serializer: S) -> Result<S::Ok, S::Error> {
        encode(name).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RemoteName, D::Error> {
        RemoteName::deserialize(deserializer).map(decode)
    }
}

pub mod image {
    use super::*;

    pub fn serialize<S: Serializer>(image: &ImageName, serializer: S) -> Result<S::Ok, S::Error> {
        let name = encode(&image.name).map_err(serde::ser::Error::custom)?;
        ImageName { name, reference: image.reference.clone() }.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ImageName, D::Error> {
        ImageName::deserialize(deserializer).map(|image| ImageName { name: decode(image.name), ..image })
    }
}

pub mod by_image {
    use super::*;

    #[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
    #[serde(transparent)]
    struct Key(#[serde(with = "image")] ImageName);

    pub fn serialize<S: Serializer, V: Serialize>(
        map: &HashMap<ImageName, V>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_map(map.iter().map(|(name, value)| (Key(name.clone()), value)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, V: Deserialize<'de>>(
        deserializer: D,
    ) -> Result<HashMap<ImageName, V>, D::Error> {
        let map = HashMap::<Key, V>::deserialize(deserializer)?;
        Ok(map.into_iter().map(|(Key(name), value)| (name, value)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_private_name_comes_back_from_a_localhost_name_and_a_public_one_is_unchanged() {
        for text in ["docker.io/a/b", "[::1]:5000/a", "123456789012.dkr.ecr.eu-central-1.amazonaws.test/a"] {
            let name: RemoteName = text.parse().unwrap();
            assert_eq!(encode(&name).unwrap(), name);
            let written: RemoteName = encode(&name.private()).unwrap().to_string().parse().unwrap();
            assert!(written.registry.is_localhost_name() && !written.is_private);
            assert_eq!(decode(written), name.private());
        }
    }
}
