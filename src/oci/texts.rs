//! Lists and maps of text from outside, in about the memory that their JSON takes. As `String`s in a
//! `BTreeMap`, a manifest's worth of short annotations would take ten times that.

use std::fmt;
use std::sync::Arc;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Texts {
    joined: String,
    ends: Vec<u32>,
}

impl Texts {
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    fn push<E: Error>(&mut self, text: &str) -> Result<(), E> {
        self.joined.push_str(text);
        self.ends.push(self.joined.len().try_into().map_err(E::custom)?);
        Ok(())
    }

    fn at(&self, place: usize) -> &str {
        let start = place.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.joined[start as usize..self.ends[place] as usize]
    }
}

impl Serialize for Texts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq((0..self.ends.len()).map(|place| self.at(place)))
    }
}

impl<'de> Deserialize<'de> for Texts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;
        impl<'de> Visitor<'de> for List {
            type Value = Texts;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of strings")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Texts, A::Error> {
                let mut texts = Texts::default();
                while let Some(text) = list.next_element::<String>()? {
                    texts.push(&text)?;
                }
                Ok(texts)
            }
        }
        deserializer.deserialize_seq(List)
    }
}

/// Keys and values in turn, sorted by key. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Annotations(Arc<Texts>);

impl Annotations {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.entries().find(|(candidate, _)| *candidate == key).map(|(_, value)| value)
    }

    fn entries(&self) -> impl Iterator<Item = (&str, &str)> {
        (0..self.0.ends.len()).step_by(2).map(|place| (self.0.at(place), self.0.at(place + 1)))
    }
}

impl Serialize for Annotations {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.entries())
    }
}

impl<'de> Deserialize<'de> for Annotations {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Map;
        impl<'de> Visitor<'de> for Map {
            type Value = Annotations;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map of strings")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Annotations, A::Error> {
                let (mut read, mut keys) = (Texts::default(), Vec::new());
                while let Some((key, value)) = map.next_entry::<String, String>()? {
                    keys.push(read.ends.len());
                    read.push(&key)?;
                    read.push(&value)?;
                }
                // Of a repeated key the last counts, as it does in Go.
                keys.sort_unstable_by_key(|&place| (read.at(place), std::cmp::Reverse(place)));
                keys.dedup_by_key(|place| read.at(*place));
                let mut sorted = Texts {
                    joined: String::with_capacity(read.joined.len()),
                    ends: Vec::with_capacity(2 * keys.len()),
                };
                for place in keys {
                    sorted.push(read.at(place))?;
                    sorted.push(read.at(place + 1))?;
                }
                Ok(Annotations(Arc::new(sorted)))
            }
        }
        deserializer.deserialize_map(Map)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn annotations_read_and_write_as_a_sorted_map_does() {
        for json in ["{}", r#"{"b":"1","":"","é\n":"\"","a":"x","b":"2"}"#] {
            let annotations: Annotations = serde_json::from_str(json).unwrap();
            let map: BTreeMap<String, String> = serde_json::from_str(json).unwrap();
            assert_eq!(serde_json::to_string(&annotations).unwrap(), serde_json::to_string(&map).unwrap());
            assert!(map.iter().all(|(key, value)| annotations.get(key) == Some(value)));
            assert_eq!(annotations.get("x"), None);
        }
        assert!(serde_json::from_str::<Annotations>(r#"{"a":1}"#).is_err());
    }
}
