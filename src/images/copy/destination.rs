//! The registry that `copy` pushes to, and the names that images get there.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Write;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::config::Endpoint;
use crate::oci::{Host, RemoteName, Repository};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Destination {
    pub endpoint: Endpoint,
    /// Empty, or with a slash at its end.
    prefix: String,
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_end_matches('/');
        // As skopeo, Helm and Hauler spell it.
        let text = ["docker://", "oci://", "registry://"]
            .iter()
            .find_map(|it| text.strip_prefix(it))
            .unwrap_or(text);
        let host_start = text.find("://").map_or(0, |at| at + "://".len());
        let (origin, path) =
            text.split_at(text[host_start..].find('/').map_or(text.len(), |at| host_start + at));
        let endpoint = origin.parse()?;
        let prefix = match path
            .strip_prefix("/v2")
            .filter(|it| it.is_empty() || it.starts_with('/'))
            .unwrap_or(path)
        {
            "" => String::new(),
            path => format!("{}/", path[1..].parse::<Repository>().map_err(|error| error.to_string())?),
        };
        Ok(Self { endpoint, prefix })
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        format!("{}/{}", destination.endpoint, destination.prefix)
    }
}

impl Destination {
    /// What goes before the repositories of `registry`.
    fn prefix_for(&self, registry: &Host, keep_registry: bool) -> String {
        let segment = registry.as_str().replace(':', "-").replace(['[', ']'], "");
        if keep_registry {
            format!("{}{}/", self.prefix, segment.trim_matches('-'))
        } else {
            self.prefix.clone()
        }
    }

    /// Fails if two would land on one name.
    pub fn repositories(
        &self,
        sources: impl Iterator<Item = RemoteName>,
        keep_registry: bool,
    ) -> Result<HashMap<RemoteName, Repository>> {
        let mut by_target = HashMap::<Repository, RemoteName>::new();
        for source in sources {
            let target = format!("{}{}", self.prefix_for(&source.registry, keep_registry), source.repository);
            let other =
                by_target.entry(target.parse().with_context(|| source.clone())?).or_insert(source.clone());
            if *other != source {
                let advice = if keep_registry { "" } else { "; pass --keep-registry" };
                bail!("{other} and {source} would both be {target}, so nothing was copied{advice}");
            }
        }
        Ok(by_target.into_iter().map(|(target, source)| (source, target)).collect())
    }

    pub fn registries_yaml(&self, registries: BTreeSet<&Host>, keep_registry: bool) -> String {
        let (mut yaml, url) = (String::from("mirrors:\n"), self.endpoint.as_str().trim_end_matches("/v2"));
        for registry in registries {
            let _ = writeln!(yaml, "  \"{registry}\":\n    endpoint: [\"{url}\"]");
            let prefix = self.prefix_for(registry, keep_registry);
            if !prefix.is_empty() {
                let _ = writeln!(yaml, "    rewrite:\n      \"^(.*)$\": \"{prefix}$1\"");
            }
        }
        yaml
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_a_registry_and_a_prefix_however_it_is_spelled() {
        for (typed, meant) in [
            ("harbor.test", "https://harbor.test/v2/"),
            ("docker://harbor.test/site/", "https://harbor.test/v2/site/"),
            ("http://harbor.test:8080/v2/a/b", "http://harbor.test:8080/v2/a/b/"),
            ("harbor.test/v2x", "https://harbor.test/v2/v2x/"),
            ("localhost:5000/v2/v2", "http://localhost:5000/v2/v2/"),
        ] {
            let sent = String::from(typed.parse::<Destination>().unwrap());
            assert_eq!([&sent, &String::from(sent.parse::<Destination>().unwrap())], [meant; 2]);
        }
        for typed in ["", "harbor.test/Site", "ftp://harbor.test", "https://me:secret@harbor.test"] {
            assert!(!typed.parse::<Destination>().unwrap_err().contains("secret"));
        }
    }
}
