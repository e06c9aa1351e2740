//! What a list can ask for.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use url::Url;

use super::versions::{TagFilter, VersionRange};
use crate::config::{Glob, ImagePattern};
use crate::images::{NamedImage, Platforms};
use crate::oci::{ImageName, Reference};

pub struct Entry {
    pub source: Source,
    pub platforms: Option<Platforms>,
    pub exclude: Arc<[Exclusion]>,
    /// Earlier releases passed over this form, so a command that removes only mentions it.
    pub is_new_form: bool,
}

impl From<Source> for Entry {
    fn from(source: Source) -> Self {
        Self { source, platforms: None, exclude: Arc::default(), is_new_form: false }
    }
}

pub enum Source {
    Image(NamedImage),
    /// Of this image's repository.
    Tags(NamedImage, TagFilter),
    Chart(Chart),
    File(File),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Image(image) | Self::File(File { image, .. }) => write!(f, "{}", image.name),
            Self::Tags(image, _) | Self::Chart(Chart { image, .. }) => write!(f, "{}", image.name.name),
        }
    }
}

pub struct Chart {
    /// Its repository here. From a lock file, also its tag and digest.
    pub image: NamedImage,
    pub origin: ChartOrigin,
    /// `None` for the latest.
    pub version: Option<VersionRange>,
    /// `None` if its images are not wanted.
    pub rendering: Option<Rendering>,
}

pub enum ChartOrigin {
    /// The registry that `image` names.
    Registry,
    /// One with an `index.yaml`, and the chart's name in that.
    Repository(Url, String),
    Archive(Location),
}

#[derive(Default)]
pub struct Rendering {
    pub values: Vec<PathBuf>,
    pub kube_version: Option<String>,
}

impl Chart {
    /// `chart` is an `oci://` URL, an archive, or a name in `repo`. One that no registry has is named under `prefix`.
    pub fn new(chart: &str, repo: Option<&str>, prefix: &str, directory: &Path) -> Result<Self> {
        let joined =
            repo.map_or_else(|| chart.into(), |repo| format!("{}/{chart}", repo.trim_end_matches('/')));
        let under_prefix =
            |name: &str| format!("{prefix}/{}", name.to_ascii_lowercase()).parse::<NamedImage>();
        let mut version = None;
        let (image, origin) = if let Some(name) =
            [chart, &joined].into_iter().find_map(|it| it.strip_prefix("oci://"))
        {
            let is_bare = matches!(ImageName::split_reference(name), (_, None, None));
            ensure!(is_bare, "give its version under version, and not in its name");
            (name.parse()?, ChartOrigin::Registry)
        } else if chart.ends_with(".tgz") {
            let location = Location::new(&joined, directory)?;
            // `helm package` names an archive NAME-VERSION.tgz.
            let file = location.file_name().unwrap_or_default().trim_end_matches(".tgz").to_owned();
            let is_version =
                |(at, _): &(usize, _)| semver::Version::parse(file[at + 1..].trim_start_matches('v')).is_ok();
            let dash = file.match_indices('-').find(is_version).map(|(at, _)| at);
            version = dash.map(|at| file[at + 1..].parse()).transpose()?;
            let name = &file[..dash.unwrap_or(file.len())];
            (under_prefix(name)?, ChartOrigin::Archive(location))
        } else {
            let repo = repo.context("write an oci:// URL or a .tgz file, or add repo")?;
            let Location::Url(url) = Location::new(&format!("{}/", repo.trim_end_matches('/')), directory)?
            else {
                anyhow::bail!("a repository's URL starts with https://, http:// or oci://");
            };
            (under_prefix(chart)?, ChartOrigin::Repository(url, chart.into()))
        };
        Ok(Self { image, origin, version, rendering: None })
    }
}

pub struct File {
    pub image: NamedImage,
    /// What `extract` calls it.
    pub title: String,
    pub location: Location,
}

#[derive(Clone)]
pub enum Location {
    Path(PathBuf),
    Url(Url),
}

impl Location {
    pub fn new(text: &str, directory: &Path) -> Result<Self> {
        if !text.contains("://") {
            return Ok(Self::Path(directory.join(text)));
        }
        let url: Url = text.parse().context("it is not a URL")?;
        ensure!(matches!(url.scheme(), "http" | "https"), "a URL starts with https:// or http://");
        let has_login = !url.username().is_empty() || url.password().is_some();
        ensure!(!has_login, "a URL cannot hold a login; put it under configs.<host>.auth in registries.yaml");
        Ok(Self::Url(url))
    }

    pub fn file_name(&self) -> Option<&str> {
        match self {
            Self::Path(path) => path.file_name()?.to_str(),
            Self::Url(url) => url.path().rsplit('/').next().filter(|name| !name.is_empty()),
        }
    }
}

/// A pattern as for `--deny`, and perhaps one for the tag.
pub struct Exclusion {
    repositories: ImagePattern,
    tags: Option<Glob>,
    /// Without a tag, a `*` may reach into one: `rancher/*-windows*` covers `rancher/runtime:v1-windows-amd64`.
    whole_names: Option<Glob>,
}

impl FromStr for Exclusion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, tag, None) = ImageName::split_reference(text) else {
            return Err("it cannot have a digest".into());
        };
        let has_registry = ImageName::split_registry(name).is_some() || name.starts_with('*');
        let whole = if has_registry { name.into() } else { format!("docker.io/{name}") };
        let whole_names = tag.is_none().then_some(Glob(whole));
        // `*-debug` is about any registry.
        let name = if name.starts_with('*') && !name.contains('/') { &format!("*/{name}") } else { name };
        Ok(Self { repositories: name.parse()?, tags: tag.map(|it| Glob(it.into())), whole_names })
    }
}

impl Exclusion {
    pub fn covers(&self, image: &ImageName) -> bool {
        let has_tag =
            |glob: &Glob| matches!(&image.reference, Reference::Tag(tag) if glob.matches(tag.as_str()));
        (self.repositories.matches(&image.name) && self.tags.as_ref().is_none_or(has_tag))
            || self.whole_names.as_ref().is_some_and(|glob| glob.matches(&image.to_string()))
    }
}
