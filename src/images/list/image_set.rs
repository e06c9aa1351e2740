//! Reads an `ImageSet`. `docs/image-sets.md` specifies it.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use anyhow::{anyhow, ensure};

use super::entry::{Chart, ChartOrigin, Entry, File, Location, Rendering, Source};
use super::image_name;
use super::versions::TagFilter;
use crate::config::Glob;
use crate::config::fields::{Fields, Keys, scalar};
use crate::config::yaml::{Node, Remark, Value};
use crate::images::{NamedImage, Platforms};
use crate::oci::{ImageName, Tag};

pub const API_GROUP: &str = "pullgate/";

const fn keys(names: &'static [&'static str], place: &'static str) -> Keys {
    Keys { names, place, may_be_empty: &["metadata", "images", "exclude", "charts", "files"], all }
}

fn all() -> &'static [Keys] {
    &[SET, IMAGE, CHART, FILE]
}

const SET: Keys = keys(
    &["apiVersion", "kind", "metadata", "platforms", "images", "exclude", "charts", "files"],
    "at the start of a line",
);
const IMAGE: Keys =
    keys(&["name", "repository", "tags", "semver", "latest", "platforms"], "in an entry of images");
const CHART: Keys =
    keys(&["chart", "repo", "version", "name", "values", "kubeVersion", "render"], "in an entry of charts");
const FILE: Keys = keys(&["name", "path", "url"], "in an entry of files");

pub fn parse(document: &Node, directory: &Path) -> Result<Vec<Entry>, Remark> {
    let set = Fields::of(document, &SET, "an ImageSet")?;
    for (name, expected) in [("apiVersion", "pullgate/v1"), ("kind", "ImageSet")] {
        set.required(name, |text| {
            text.eq_ignore_ascii_case(expected).then_some(()).ok_or(format!("write {expected}"))
        })?;
    }
    let (default, exclude) = (platforms(&set)?, Arc::<[_]>::from(set.list("exclude", str::parse)?));
    let images = set.items("images").iter().map(image);
    let charts = set.items("charts").iter().map(|node| Ok(Source::Chart(chart(node, directory)?).into()));
    let files = set.items("files").iter().map(|node| Ok(Source::File(file(node, directory)?).into()));
    let complete = |entry: Entry| Entry {
        platforms: entry.platforms.or(default.clone()),
        exclude: exclude.clone(),
        ..entry
    };
    images.chain(charts).chain(files).map(|entry| entry.map(complete)).collect()
}

fn platforms(fields: &Fields) -> Result<Option<Platforms>, Remark> {
    Ok(fields.list("platforms", str::parse)?.into_iter().reduce(Platforms::and))
}

fn repository(text: &str) -> anyhow::Result<NamedImage> {
    let is_bare = matches!(ImageName::split_reference(text), (_, None, None));
    ensure!(is_bare, "it cannot have a tag or a digest here");
    image_name(text)
}

fn image(node: &Node) -> Result<Entry, Remark> {
    if !matches!(node.value, Value::Map(_)) {
        return Ok(Source::Image(scalar(node, node.line, "images", image_name)?).into());
    }
    let fields = Fields::of(node, &IMAGE, "an entry of images")?;
    let glob = |text: &str| match text.replace('*', "x").parse::<Tag>() {
        Ok(_) => Ok(Glob(text.into())),
        Err(_) => Err("write a tag, in which * stands for any text"),
    };
    let count = |text: &str| text.parse().map(NonZero::get).map_err(|_| "write how many, such as 2");
    let filter = TagFilter {
        globs: fields.list("tags", glob)?,
        range: fields.value("semver", str::parse)?,
        latest: fields.value("latest", count)?,
    };
    let chooses = ["tags", "semver", "latest"].iter().any(|name| fields.get(name).is_some());
    let source = match (fields.value("name", image_name)?, fields.value("repository", repository)?) {
        (Some(image), None) if !chooses => Source::Image(image),
        // A slip must not fetch every tag.
        (None, Some(repository)) if !filter.globs.is_empty() || (chooses && fields.get("tags").is_none()) => {
            Source::Tags(repository, filter)
        }
        _ => {
            let message = "this entry needs either name, or repository with tags, semver or latest; tags: \"*\" takes all";
            return Err(Remark::new(fields.line, message));
        }
    };
    Ok(Entry { platforms: platforms(&fields)?, ..source.into() })
}

fn chart(node: &Node, directory: &Path) -> Result<Chart, Remark> {
    let fields = Fields::of(node, &CHART, "an entry of charts")?;
    let text = |text: &str| anyhow::Ok(text.to_owned());
    let repo = fields.value("repo", text)?;
    let mut chart =
        fields.required("chart", |chart| Chart::new(chart, repo.as_deref(), "charts", directory))?;
    let rename = |text: &str| match chart.origin {
        ChartOrigin::Registry => Err(anyhow!("a chart from a registry keeps its name")),
        _ => repository(text),
    };
    chart.image = fields.value("name", rename)?.unwrap_or(chart.image);
    chart.version = fields.value("version", str::parse)?.or(chart.version);
    let values = fields.list("values", |path| anyhow::Ok(directory.join(path)))?;
    let rendering = Rendering { values, kube_version: fields.value("kubeVersion", text)? };
    chart.rendering = (!fields.choice("render", ["true", "false"])?).then_some(rendering);
    Ok(chart)
}

fn file(node: &Node, directory: &Path) -> Result<File, Remark> {
    let fields = Fields::of(node, &FILE, "an entry of files")?;
    let image = fields.required("name", image_name)?;
    let [path, url] = ["path", "url"].map(|name| fields.value(name, |text| Location::new(text, directory)));
    let ((Some(location), None) | (None, Some(location))) = (path?, url?) else {
        return Err(Remark::new(fields.line, "this entry needs either path or url"));
    };
    let title = location
        .file_name()
        .or(image.name.name.repository.as_str().rsplit('/').next())
        .unwrap_or_default()
        .into();
    Ok(File { image, title, location })
}
