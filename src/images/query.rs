//! What a command asks of the store while it reads its lists, or extracts files.

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};
use url::Url;

use super::gather::in_parallel;
use super::selection::Place;
use super::tree::Image;
use super::{CommandContext, Lookup, NamedImage, Platforms};
use crate::oci::{Descriptor, Digest, NamesQuery, Tag};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "query", rename_all = "kebab-case")]
pub enum Query {
    IsOffline,
    /// For each image's repository, its tags or why they cannot be had.
    Tags {
        repositories: Vec<NamedImage>,
        lookup: Lookup,
    },
    /// Gives an [`Artifact`].
    Artifact {
        image: NamedImage,
    },
    /// Writes the blob.
    Blob {
        image: NamedImage,
        digest: Digest,
    },
    /// Writes the file.
    Download {
        url: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Artifact {
    pub digest: Digest,
    pub layers: Vec<Descriptor>,
}

/// A store, in this process or behind its socket.
pub trait Queried {
    fn answer(&self, query: Query, output: &mut dyn Write) -> Result<Value>;

    fn warn(&self, message: String);
}

impl dyn Queried + '_ {
    pub fn ask<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        Ok(serde_json::from_value(self.answer(query, &mut io::sink())?)?)
    }
}

impl Queried for CommandContext<'_> {
    fn answer(&self, query: Query, output: &mut dyn Write) -> Result<Value> {
        let mut content = match query {
            Query::IsOffline => return Ok(self.reader.router.is_offline.into()),
            Query::Tags { repositories, lookup } => {
                let _naming = self.reader.router.name_registries(repositories.iter().map(|it| &it.name));
                let list = |it: &NamedImage| self.tags(it, lookup).map_err(|error| format!("{error:#}"));
                return Ok(to_value(in_parallel(&repositories, list))?);
            }
            Query::Artifact { image } => {
                #[derive(Deserialize)]
                struct Layers {
                    layers: Vec<Descriptor>,
                }
                let Image { tree, .. } = self.artifact(&image)?;
                let Layers { layers } =
                    serde_json::from_slice(&tree.root().bytes).context("it has no files")?;
                return Ok(to_value(Artifact { digest: tree.root().digest.clone(), layers })?);
            }
            Query::Blob { image, digest } => {
                let _naming = self.reader.router.name_registries([&image.name]);
                self.open_blob(&self.artifact(&image)?.name.name, &digest)?
            }
            Query::Download { url } => {
                ensure!(!self.reader.router.is_offline, "pullgate is offline");
                let url: Url = url.parse()?;
                let host = url[url::Position::BeforeHost..url::Position::AfterPort].parse()?;
                let download = || self.runtime.block_on(self.reader.upstreams.download(&url));
                self.read_stream(None, self.ask_patiently(&host, download)?)
            }
        };
        io::copy(&mut content, output)?;
        Ok(output.flush().map(|()| Value::Null)?)
    }

    fn warn(&self, message: String) {
        CommandContext::warn(self, message);
    }
}

impl CommandContext<'_> {
    fn tags(&self, repository: &NamedImage, lookup: Lookup) -> Result<Vec<String>> {
        let name = &repository.name.name;
        let tags: Vec<Tag> = match self.place_of(repository) {
            Place::Pushed(repository) => {
                self.runtime.block_on(self.reader.hosted.tags(&repository, NamesQuery::ALL))?
            }
            // A tag that is only cached may be incomplete, and must not displace an imported one.
            _ if lookup == Lookup::ToKeep && !self.store.pins.tags(name).is_empty() => {
                self.store.pins.tags(name)
            }
            _ if matches!(lookup, Lookup::ToKeep | Lookup::ToRemove) => {
                [self.store.pins.tags(name), self.store.tags.list(name, |_| true)?].concat()
            }
            _ => {
                let answer = self.read_patiently(&name.registry, || self.reader.image_tags(name))?;
                // The few cached tags would pass for all there are.
                if let Some(failures) = answer.outage {
                    bail!("cannot list its tags: {failures}");
                }
                answer
                    .warnings
                    .iter()
                    .for_each(|it| self.warn(format_args!("the list of tags of {name} {it}")));
                answer.value.to_vec()
            }
        };
        Ok(tags.iter().map(ToString::to_string).collect())
    }

    fn artifact(&self, image: &NamedImage) -> Result<Image> {
        let _naming = self.reader.router.name_registries([&image.name]);
        let mut wanted = self.wanted(image, None);
        (wanted.platforms, wanted.attachments) = (Some(Platforms::Only(Vec::new())), Some(Vec::new()));
        let family = self.gather(&[wanted]).pop().transpose()?.unwrap_or_default();
        family.into_iter().next().context("there is no such artifact")
    }
}
