//! Finds image names in a list, or in Kubernetes YAML or JSON.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::oci::ImageName;

const CONTAINER_LISTS: [&str; 3] = ["containers", "initContainers", "ephemeralContainers"];

/// The lines that say something, with their numbers and without comments.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    // Joining files that Windows saved leaves byte-order marks in the middle.
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}');
    let bare =
        text.lines().map(move |line| line.split('#').next().unwrap_or_default().trim_matches(is_blank));
    (1..).zip(bare).filter(|(_, line)| !line.is_empty())
}

pub fn parse_list(text: &str) -> Result<Vec<ImageName>> {
    let is_yaml = |line: &str| {
        line.starts_with("---")
            || line.starts_with('{')
            || line.starts_with("kind:")
            || line.contains("image: ")
    };
    if lines(text).any(|(_, line)| is_yaml(line)) {
        return parse_yaml(text);
    }
    let name = |(number, line): (usize, &str)| {
        let line = line.trim_matches(['"', '\'']);
        let line = ["docker://", "oci://"].iter().find_map(|it| line.strip_prefix(it)).unwrap_or(line);
        line.parse().with_context(|| format!("line {number}"))
    };
    lines(text).map(name).collect()
}

fn parse_yaml(text: &str) -> Result<Vec<ImageName>> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // Charts that carry their custom resource definitions are large.
        budget: serde_saphyr::budget! { max_nodes: 4_000_000, max_events: 8_000_000, max_documents: 100_000, max_depth: 64, enforce_alias_anchor_ratio: false },
        // Charts repeat keys, and Kubernetes lets them.
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::PassThrough,
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| explain(&error, text))?;
    let mut images = Vec::new();
    documents.iter().try_for_each(|document| find_images(document, false, &mut images))?;
    Ok(images)
}

/// The parser's own message could quote a Secret.
fn explain(error: &serde_saphyr::Error, text: &str) -> anyhow::Error {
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
    anyhow!("line {number}: {cause}")
}

/// Outside a container, as in an operator's resources, `image` counts only if it looks like a full name.
fn find_images(value: &Value, is_container: bool, images: &mut Vec<ImageName>) -> Result<()> {
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| find_images(item, is_container, images)),
        Value::Object(fields) => {
            match value["image"].as_str().or(value["image"]["reference"].as_str()).map(str::trim) {
                // Istio fills in `auto` when the pod is made.
                None | Some("auto") => {}
                Some(image) if is_container => images.push(image.parse().context("a container's image")?),
                Some(image) => images.extend(image.parse().ok().filter(|_| image.contains([':', '@']))),
            }
            // A status repeats the images in the runtime's spelling, and a schema only has examples.
            let mut fields =
                fields.iter().filter(|(key, _)| !matches!(&key[..], "status" | "openAPIV3Schema"));
            fields
                .try_for_each(|(key, field)| find_images(field, CONTAINER_LISTS.contains(&&key[..]), images))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Vec<String> {
        let mut names: Vec<_> = parse_list(text).unwrap().iter().map(ToString::to_string).collect();
        names.sort();
        names
    }

    #[test]
    fn a_list_may_have_comments_blanks_and_quotes() {
        let list = "# image: list\n\n  a.io/x:1  # why\n\u{feff}\"a.io/y:2\"\noci://a.io/z:3";
        assert_eq!(names(list), ["a.io/x:1", "a.io/y:2", "a.io/z:3"]);
        assert!(format!("{:#}", parse_list("a\n\nb c\n").unwrap_err()).starts_with("line 3"));
    }

    #[test]
    fn images_are_found_wherever_kubernetes_puts_them() {
        let expected = ["a.io/init:1", "a.io/operand:3", "a.io/volume:2", "docker.io/library/nginx:latest"];
        assert_eq!(names(include_str!("../../fuzz/seeds/list/chart")), expected);
        assert_eq!(names(r#"{"items": [{"spec": {"containers": [{"image": "a.io/x:1"}]}}]}"#), ["a.io/x:1"]);
        assert!(parse_list("kind: Pod\ncontainers:\n- image: 'a.io/x:'\n").is_err());
        assert!(parse_list("kind: Pod\nspec:\n\timage: a\n").unwrap_err().to_string().contains("tab"));
    }
}
