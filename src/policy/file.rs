//! Reads the policy file, and the keys and the trusted root that it names.

mod keys;

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::signatures::{Signer, TrustedRoot};
use super::{ImageList, ImageRule, Listed, PolicyFile, RetentionRule, Role};
use crate::config::fields::{Fields, scalar};
use crate::config::yaml::{self, Node, Remark, Value};
use crate::config::{Glob, ImagePattern, duration, read_text};
use crate::oci::{ImageName, Reference, Tag};

/// Of `images`, `users` and `retention`. Each is tried in turn, and has patterns to compile.
const MAX_ENTRIES: usize = 1000;

/// As much as could be read, and the errors. The policy is of use only if there are none.
pub fn parse(source: &str, path: &Path) -> (PolicyFile, Vec<Remark>) {
    static GENERATION: AtomicU64 = AtomicU64::new(1);
    let policy = PolicyFile {
        path: Some(path.into()),
        generation: GENERATION.fetch_add(1, Relaxed),
        ..Default::default()
    };
    let directory = path.parent().unwrap_or(Path::new(""));
    let mut reader = FileReader { directory, policy, trusted_root: OnceCell::new(), errors: Vec::new() };
    let result = reader.read(source);
    reader.attempt(result);
    (reader.policy, reader.errors)
}

struct FileReader<'a> {
    /// What paths in the file are relative to.
    directory: &'a Path,
    policy: PolicyFile,
    trusted_root: OnceCell<Arc<TrustedRoot>>,
    errors: Vec<Remark>,
}

impl FileReader<'_> {
    /// Records a failure, so that reading can go on to the next mistake.
    fn attempt<T>(&mut self, result: Result<T, Remark>) -> Option<T> {
        result.map_err(|error| self.errors.push(error)).ok()
    }

    fn read(&mut self, source: &str) -> Result<(), Remark> {
        let (document, second) = yaml::first_document(source);
        if let Some(line) = second {
            return Err(Remark::new(
                line,
                "a second YAML document begins here; remove the --- and join the two",
            ));
        }
        let top = yaml::parse(document)?;
        if matches!(top.value, Value::Null) {
            // A failed write or template leaves such a file, and what it let through would stay accepted.
            return Err(Remark::new(1, "the policy is empty; for one without rules, write images: []"));
        }
        let file;
        (file, self.errors) = Fields::known(&top, &keys::FILE, "the policy")?;
        let root = file.value("trustedRoot", |name| self.read_file(name, TrustedRoot::parse));
        self.trusted_root = self.attempt(root).flatten().map_or_else(OnceCell::new, |it| Arc::new(it).into());
        for node in limited(&file, "images")? {
            let rule = self.rule(node);
            let rule = self.attempt(rule);
            self.policy.images.extend(rule);
        }
        self.policy.deny = self.image_list(&file, "deny", denied);
        self.policy.approve = self.image_list(&file, "approve", approved);
        if file.get("users").is_some() {
            let roles = limited(&file, "users")?.iter().filter_map(|node| self.attempt(role(node)));
            self.policy.users = Some(roles.map(Arc::new).collect());
        }
        let rules = limited(&file, "retention")?.iter().filter_map(|node| self.attempt(retention(node)));
        self.policy.retention = rules.collect();
        Ok(())
    }

    fn read_file<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        let path = self.directory.join(name);
        parse(&read_text(&path)?).with_context(|| format!("cannot use {}", path.display()))
    }

    fn image_list(
        &mut self,
        file: &Fields,
        name: &str,
        parse: impl Fn(&str) -> Result<(ImageName, Option<Tag>)> + Copy,
    ) -> ImageList {
        let mut list = ImageList::default();
        for node in file.items(name) {
            if let Some((image, tag)) = self.attempt(scalar(node, node.line, name, parse)) {
                list.add(Listed { image, tag, line: node.line });
            }
        }
        list
    }

    fn rule(&self, node: &Node) -> Result<ImageRule, Remark> {
        let fields = Fields::of(node, &keys::RULE, "an entry of images")?;
        if let Some(entry) = fields.get("signedBy").filter(|_| fields.items("signedBy").is_empty()) {
            return Err(Remark::new(
                entry.line,
                "signedBy has no entries; add a key or an identity, or remove it",
            ));
        }
        let rule = ImageRule {
            line: fields.line,
            pattern: fields.required("match", image_pattern)?,
            min_age: fields.value("minAge", age)?.unwrap_or_default(),
            new_tags_wait: fields.choice("newTags", ["serve", "wait"])?,
            frozen_tags: fields.list("frozenTags", tag_glob)?,
            signers: fields
                .items("signedBy")
                .iter()
                .map(|node| self.signer(node))
                .collect::<Result<_, _>>()?,
            only_warns: fields.choice("mode", ["enforce", "warn"])?,
        };
        match fields.get("newTags").filter(|_| rule.new_tags_wait && rule.min_age.is_zero()) {
            Some(entry) => {
                Err(Remark::new(entry.line, "newTags: wait needs minAge, which says for how long"))
            }
            None => Ok(rule),
        }
    }

    fn signer(&self, node: &Node) -> Result<Signer, Remark> {
        let fields = Fields::of(node, &keys::SIGNER, "an entry of signedBy")?;
        let key = fields.value("key", |text| match text.contains("-----BEGIN") {
            true => Signer::key(&format!("the key on line {}", fields.line), text),
            false if text.contains("://") => bail!("it must be a file; write one with `cosign public-key`"),
            false => self.read_file(text, |pem| Signer::key(text, pem)),
        })?;
        let text = |name| fields.value(name, str::parse::<String>);
        match (key, text("issuer")?, text("subject")?) {
            (Some(key), None, None) => Ok(key),
            (None, Some(issuer), Some(subject)) => {
                let root = match self.trusted_root.get() {
                    Some(root) => root.clone(),
                    None => Arc::new(TrustedRoot::public().map_err(|error| Remark::new(fields.line, error))?),
                };
                Ok(Signer::identity(Glob(issuer), Glob(subject), self.trusted_root.get_or_init(|| root)))
            }
            _ => Err(Remark::new(
                fields.line,
                "an entry of signedBy has either key, or both issuer and subject",
            )),
        }
    }
}

fn limited<'a>(file: &Fields<'a>, name: &str) -> Result<&'a [Node], Remark> {
    match file.items(name).get(MAX_ENTRIES) {
        Some(extra) => {
            Err(Remark::new(extra.line, format!("{name} has more than the limit of {MAX_ENTRIES} entries")))
        }
        None => Ok(file.items(name)),
    }
}

fn role(node: &Node) -> Result<Role, Remark> {
    let fields = Fields::of(node, &keys::USER, "an entry of users")?;
    Ok(Role {
        line: fields.line,
        name: Glob(fields.required("name", str::parse)?),
        pull: fields.list("pull", |text| image_pattern(text).map(|it| (it, text.parse().ok())))?,
        push: fields.list("push", str::parse)?,
        delete: fields.list("delete", str::parse)?,
    })
}

fn retention(node: &Node) -> Result<RetentionRule, Remark> {
    let fields = Fields::of(node, &keys::RETENTION, "an entry of retention")?;
    let count =
        |text: &str| text.parse().ok().filter(|&count| count > 0).context("write a whole number from 1");
    Ok(RetentionRule {
        line: fields.line,
        pattern: fields.required("match", str::parse)?,
        text: fields.required("match", str::parse)?,
        untagged: fields.value("untagged", age)?,
        keep_last: fields.value("keepLast", count)?,
    })
}

fn age(text: &str) -> Result<Duration> {
    let has_bare_m = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
    ensure!(!has_bare_m, "M could be minutes or months; write min, or a number of days");
    duration(&text.to_lowercase()).map_err(anyhow::Error::msg)
}

/// Refuses what `--allow` would take, but not in the way that it was meant.
fn image_pattern(text: &str) -> Result<ImagePattern> {
    ensure!(!text.contains("**"), "one * covers slashes too; write * for everything");
    let is_tagged =
        !text.contains('/') && text.split_once(':').is_some_and(|(name, _)| !name.contains(['.', '[']));
    ensure!(!is_tagged, "a pattern has no tag; for a registry with a port, write {text}/*");
    let (first, rest) = text.split_at(text.find('/').unwrap_or(text.len()));
    format!("{}{rest}", first.strip_suffix(":443").unwrap_or(first)).parse().map_err(anyhow::Error::msg)
}

fn tag_glob(text: &str) -> Result<Glob> {
    let means_all = ["true", "yes", "all"].iter().any(|word| word.eq_ignore_ascii_case(text));
    ensure!(!means_all, "it takes patterns; write [\"*\"] for all tags");
    let is_tag = text.replace('*', "x").parse::<Tag>().is_ok();
    ensure!(
        is_tag,
        "{text:?} matches no tag; write a list of patterns in which * is any text, like [\"v*\", \"*.*.*\"]"
    );
    Ok(Glob(text.into()))
}

/// A tag or a digest must be named, since `:latest` is seldom what was meant.
fn denied(text: &str) -> Result<(ImageName, Option<Tag>)> {
    ensure!(!text.contains('*'), "it takes no patterns; to refuse whole repositories, use --deny");
    ensure!(
        !["sha256:", "sha512:"].iter().any(|start| text.to_ascii_lowercase().starts_with(start)),
        "write the repository before the digest, like docker.io/team/app@sha256:…"
    );
    let text = text
        .split_once('@')
        .map_or(text.into(), |(name, digest)| format!("{name}@{}", digest.to_lowercase()));
    let (name, tag, digest) = ImageName::split(&text)?;
    let reference = digest.map(Reference::Digest).or(tag.clone().map(Reference::Tag));
    let reference = reference.with_context(|| format!("{name} needs a tag or a digest"))?;
    Ok((ImageName { name: name.in_policy(), reference }, tag))
}

fn approved(text: &str) -> Result<(ImageName, Option<Tag>)> {
    let (image, tag) = denied(text)?;
    ensure!(image.reference.digest().is_some(), "{image} needs a digest, since its tag can move again");
    Ok((image, tag))
}
