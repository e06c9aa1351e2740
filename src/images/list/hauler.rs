//! Reads Hauler's `Images`, `Charts` and `Files`. Each field that is not honoured gets a warning.

use std::path::Path;

use anyhow::Context;

use super::entry::{Chart, Entry, File, Location, Rendering, Source};
use super::image_name;
use crate::config::fields::scalar;
use crate::config::yaml::{self, Node, Remark, Value};
use crate::images::Platforms;
use crate::oci::{ImageName, excerpt};

pub const API_GROUP: &str = "hauler.cattle.io/";
/// Where Hauler's own registry serves charts and files.
const PREFIX: &str = "hauler";

/// A mapping from which the fields that are honoured are taken one by one.
struct Unread<'a>(u64, Vec<&'a yaml::Entry>);

impl<'a> Unread<'a> {
    fn of(node: Option<&'a Node>, what: &str) -> Result<Self, Remark> {
        let entries = node.map(|node| node.entries(what)).transpose()?.unwrap_or_default();
        Ok(Self(
            node.map_or(1, |node| node.line),
            entries.iter().filter(|it| !matches!(it.node.value, Value::Null)).collect(),
        ))
    }

    fn take(&mut self, key: &str) -> Option<&'a Node> {
        self.1.iter().position(|entry| entry.key.eq_ignore_ascii_case(key)).map(|at| &self.1.remove(at).node)
    }

    fn value<T>(
        &mut self,
        key: &str,
        parse: impl Fn(&str) -> anyhow::Result<T>,
    ) -> Result<Option<T>, Remark> {
        let node = self.take(key).filter(|node| !matches!(&node.value, Value::Text(text) if text.is_empty()));
        node.map(|node| scalar(node, node.line, key, parse)).transpose()
    }

    fn required<T>(&mut self, key: &str, parse: impl Fn(&str) -> anyhow::Result<T>) -> Result<T, Remark> {
        self.value(key, parse)?.ok_or_else(|| Remark::new(self.0, format!("this entry needs {key}")))
    }

    fn warn(self, warnings: &mut Vec<Remark>) {
        for yaml::Entry { key, line, .. } in self.1 {
            let lower = key.trim_start_matches("hauler.dev/").to_ascii_lowercase();
            let has_any = |words: &[&str]| words.iter().any(|word| lower.contains(word));
            let advice = if lower == "key" || has_any(&["certificate-", "tlog"]) {
                "; no signature is verified, unless the policy file has signedBy"
            } else if has_any(&["env", "file", "insecure", "http", "credentials"]) {
                "; logins and TLS are set in registries.yaml"
            } else {
                ""
            };
            warnings.push(Remark::new(*line, format!("{} is not honoured{advice}", excerpt(key))));
        }
    }
}

fn text(text: &str) -> anyhow::Result<String> {
    Ok(text.into())
}

pub fn parse(document: &Node, directory: &Path, warnings: &mut Vec<Remark>) -> Result<Vec<Entry>, Remark> {
    let mut top = Unread::of(Some(document), "a manifest")?;
    let kind = top.required("kind", text)?.to_ascii_lowercase();
    if !["images", "charts", "files"].contains(&&*kind) {
        return Err(Remark::new(document.line, "of Hauler's kinds, only Images, Charts and Files are read"));
    }
    top.take("apiVersion");
    let mut annotations =
        Unread::of(Unread::of(top.take("metadata"), "metadata")?.take("annotations"), "annotations")?;
    annotations.1.retain(|entry| entry.key.starts_with("hauler.dev/"));
    let platform = |text: &str| Ok(text.parse::<Platforms>()?);
    let default = annotations.value("hauler.dev/platform", platform)?.unwrap_or(Platforms::All);
    let registry = annotations.value("hauler.dev/registry", text)?;
    let mut spec = Unread::of(top.take("spec"), "spec")?;
    let items = spec.take(&kind).map_or(&[][..], Node::items);
    [top, annotations, spec].into_iter().for_each(|unread| unread.warn(warnings));

    let mut entries = Vec::new();
    for node in items {
        let mut fields = Unread::of(Some(node), "an entry")?;
        let source = match &*kind {
            "images" => Source::Image(fields.required("name", |name| match &registry {
                Some(registry) if ImageName::split_registry(name).is_none() => {
                    image_name(&format!("{registry}/{name}"))
                }
                _ => image_name(name),
            })?),
            "charts" => Source::Chart(chart(&mut fields, directory)?),
            _ => Source::File(file(&mut fields, directory)?),
        };
        let platforms = Some(fields.value("platform", platform)?.unwrap_or(default.clone()));
        entries.push(Entry { platforms, is_new_form: true, ..source.into() });
        fields.warn(warnings);
    }
    Ok(entries)
}

fn chart(fields: &mut Unread<'_>, directory: &Path) -> Result<Chart, Remark> {
    let repo = fields.value("repoURL", text)?;
    let mut chart = fields.required("name", |name| Chart::new(name, repo.as_deref(), PREFIX, directory))?;
    chart.version = fields.value("version", str::parse)?.or(chart.version);
    let files = fields.take("valuesFiles").map_or(&[][..], Node::items).iter();
    let values =
        files.map(|node| scalar(node, node.line, "valuesFiles", |path| anyhow::Ok(directory.join(path))));
    let rendering = Rendering { values: values.collect::<Result<_, _>>()?, kube_version: None };
    let wants_images = fields.value("add-images", |text| Ok(text.to_ascii_lowercase().parse::<bool>()?))?;
    chart.rendering = (wants_images == Some(true)).then_some(rendering);
    Ok(chart)
}

fn file(fields: &mut Unread<'_>, directory: &Path) -> Result<File, Remark> {
    let name = fields.value("name", text)?;
    fields.required("path", |path| {
        let location = Location::new(path, directory)?;
        let title = name.as_deref().or(location.file_name()).context("this file needs a name")?.to_owned();
        let plain = title
            .to_ascii_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "-");
        Ok(File { image: image_name(&format!("{PREFIX}/{plain}"))?, title, location })
    })
}
