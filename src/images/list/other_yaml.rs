//! Finds images in Kubernetes objects, Compose files and Helm values. Whatever looks like one is taken or mentioned.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result};
use serde_json::Value;

use super::entry::{Entry, Source};
use crate::config::yaml::Remark;
use crate::images::NamedImage;
use crate::oci::{ImageName, excerpt};

const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];

pub fn parse(text: &str) -> Result<Vec<Value>, Remark> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // Charts that carry their custom resource definitions are large.
        budget: serde_saphyr::budget! { max_nodes: 4_000_000, max_events: 8_000_000, max_documents: 100_000, max_depth: 64, enforce_alias_anchor_ratio: false },
        // Charts repeat keys, and Kubernetes lets them.
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| explain(&error, text))
}

/// The parser's own message could quote a Secret.
fn explain(error: &serde_saphyr::Error, text: &str) -> Remark {
    let number = error.location().map_or(1, |it| it.line()).max(1);
    let line = text.lines().nth(number as usize - 1).unwrap_or_default();
    let cause = if error.budget_breach().is_some() {
        "the YAML is too large, or nested too deeply"
    } else if line.contains(['\t', '\u{a0}']) {
        "this has a tab or a no-break space where YAML takes only spaces"
    } else if line.starts_with("```") {
        "remove this Markdown fence"
    } else {
        "this is not valid YAML"
    };
    Remark::new(number, cause)
}

/// What may be an image, and was not taken.
#[derive(Default)]
pub struct Mentions(BTreeSet<String>);

impl Mentions {
    pub fn warnings<'a>(self, taken: impl Iterator<Item = &'a NamedImage>) -> Vec<String> {
        let taken: HashSet<_> = taken.map(NamedImage::exact).collect();
        let others =
            self.0.into_iter().filter(|text| !text.parse::<ImageName>().is_ok_and(|it| taken.contains(&it)));
        others
            .map(|text| {
                format!("{} may be an image, and is not taken; if it is one, name it", excerpt(&text))
            })
            .collect()
    }
}

pub fn entries(document: &Value, mentions: &mut Mentions) -> Result<Vec<Entry>> {
    let (mut search, mut filled) = (Search { entries: Vec::new(), mentions }, HashSet::new());
    for service in document["services"].as_object().into_iter().flat_map(|services| services.values()) {
        // The name of an image that Compose builds may be another's in a registry.
        let Some(image) = service["image"].as_str().filter(|_| service["build"].is_null()) else { continue };
        search.take_new(&interpolate(image).unwrap_or(image.into()));
        filled.extend(interpolate(image).filter(|it| it != image).map(|_| image));
    }
    search.visit(document, "")?;
    search.mentions.0.retain(|text| !filled.contains(&**text));
    Ok(search.entries)
}

/// Fills in `${NAME}` and `${NAME:-default}` as Compose does. `None` if a variable has no value.
fn interpolate(mut text: &str) -> Option<String> {
    let mut filled = String::new();
    while let Some((before, after)) = text.split_once('$') {
        let is_end = |c: char| !c.is_ascii_alphanumeric() && c != '_';
        let (variable, rest) = match after.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => after.split_at(after.find(is_end).unwrap_or(after.len())),
        };
        let (name, modifier) = variable.split_at(variable.find(is_end).unwrap_or(variable.len()));
        let value = std::env::var(name).ok().filter(|value| !value.is_empty() || !modifier.starts_with(':'));
        filled.extend([before, value.as_deref().or(modifier.trim_start_matches(':').strip_prefix('-'))?]);
        text = rest;
    }
    Some(filled + text)
}

fn has_version(text: &str) -> bool {
    !matches!(ImageName::split_reference(text), (_, None, None))
}

struct Search<'a> {
    entries: Vec<Entry>,
    mentions: &'a mut Mentions,
}

impl Search<'_> {
    fn take_new(&mut self, text: &str) {
        match text.parse() {
            Ok(image) => self.entries.push(Entry { is_new_form: true, ..Source::Image(image).into() }),
            Err(_) => drop(self.mentions.0.insert(text.into())),
        }
    }

    /// `key` is that of the field, or of the list, that has this value.
    fn visit(&mut self, value: &Value, key: &str) -> Result<()> {
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.visit(item, key))?,
            Value::String(text) => self.visit_text(text.trim(), key),
            Value::Object(_) if value["kind"] == "Secret" => {}
            Value::Object(fields) => {
                self.visit_image_field(value, key)?;
                // A status repeats the images in the runtime's spelling, and a schema only has examples.
                for (key, field) in
                    fields.iter().filter(|(key, _)| !matches!(&key[..], "status" | "openAPIV3Schema"))
                {
                    // An operator gets its operands' images in variables.
                    let variable =
                        value["name"].as_str().filter(|name| key == "value" && name.contains("IMAGE"));
                    self.visit(field, if variable.is_some() { "images" } else { key })?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Outside a container, as in an operator's resources, `image` counts only if it looks like a full name.
    fn visit_image_field(&mut self, object: &Value, key: &str) -> Result<()> {
        match object["image"].as_str().or(object["image"]["reference"].as_str()).map(str::trim) {
            // Istio fills in `auto` when the pod is made.
            None | Some("auto") => {}
            Some(image) if CONTAINER_LISTS.contains(&key) => {
                self.entries.push(Source::Image(image.parse().context("a container's image")?).into());
            }
            Some(image) => {
                let image = image.parse().ok().filter(|_| image.contains([':', '@']));
                self.entries.extend(image.map(|image| Source::Image(image).into()));
            }
        }
        // Helm values, and many operators, give it in parts.
        let part = |name: &str| object[name].as_str().filter(|text| !text.is_empty());
        if let Some(repository) = part("repository").filter(|_| key.to_ascii_lowercase().ends_with("image")) {
            let name =
                part("registry").map_or(repository.into(), |registry| format!("{registry}/{repository}"));
            let version = part("tag")
                .map(|tag| format!(":{tag}"))
                .into_iter()
                .chain(part("digest").map(|it| format!("@{it}")));
            let name: String = [name].into_iter().chain(version).collect();
            if has_version(&name) { self.take_new(&name) } else { self.mentions.0.extend([name]) }
        }
        Ok(())
    }

    fn visit_text(&mut self, text: &str, key: &str) {
        let key = key.to_ascii_lowercase().replace(['_', '-'], "");
        let is_image_key =
            ["image", "imagename", "imageref", "images"].iter().any(|word| key.ends_with(word));
        let is_name = |text: &str| text.parse::<ImageName>().is_ok();
        if is_image_key && has_version(text) && is_name(text) {
            // A plain `image` has been taken already.
            if key != "image" {
                self.take_new(text);
            }
        } else if is_image_key && text != "auto" && (is_name(text) || text.contains(['$', '{'])) {
            self.mentions.0.insert(text.into());
        } else {
            // Such as an argument, or a file in a ConfigMap. Only with a registry, which a password hardly has.
            let words = text.split(|c: char| c.is_whitespace() || "=,\"'".contains(c));
            let names = words.filter(|word| {
                ImageName::split_registry(word).is_some() && has_version(word) && is_name(word)
            });
            self.mentions.0.extend(names.map(String::from));
        }
    }
}
