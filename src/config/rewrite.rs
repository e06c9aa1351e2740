//! Rules that rename a repository on its way to an endpoint.

mod characters;
mod go_syntax;
mod template;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use regex::{Regex, RegexBuilder};

use self::go_syntax::{Translated, translate};
use self::template::Template;

/// Real rules compile to a few kilobytes.
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// Rules in file order. The first that matches applies, and no other.
#[derive(Clone, Debug, Default)]
pub struct Rewrites(Vec<Rule>);

#[derive(Clone, Debug)]
pub struct Rule {
    pattern: String,
    regex: Regex,
    template: Template,
    pub replacement: String,
    /// Why Go refuses the pattern, if only the `regex` crate's own syntax allows it.
    pub go_error: Option<String>,
    /// Where it stands in `registries.yaml`.
    pub line: u64,
}

impl Rule {
    fn new(pattern: &str, replacement: &str, line: u64) -> Result<Self, String> {
        let unescaped = unescaped(pattern).and_then(|pattern| translate(&pattern).ok());
        let (regex, groups, go_error) = match unescaped.map_or_else(|| translate(pattern), Ok) {
            Ok(Translated { pattern, groups }) => {
                (compile(&pattern).ok_or("bad pattern: it is too large")?, groups, None)
            }
            // Files written for pullgate alone may use the crate's syntax.
            Err(why) => {
                let regex = compile(pattern).ok_or_else(|| format!("bad pattern: {why}"))?;
                let groups = regex.capture_names().skip(1).map(|name| name.map(String::from)).collect();
                (regex, groups, Some(why))
            }
        };
        let template = Template::parse(replacement, &groups)?;
        Ok(Self { pattern: pattern.into(), regex, template, replacement: replacement.into(), go_error, line })
    }

    /// As it was written.
    pub fn pattern(&self) -> &str {
        &self.pattern
    }

    /// In the syntax of the `regex` crate.
    pub fn translated_pattern(&self) -> &str {
        self.regex.as_str()
    }

    /// Whether it has a backslash that k3s's `hosts.toml` would not pass on as one.
    pub fn has_bare_backslash(&self) -> bool {
        self.pattern.contains('\\') && unescaped(&self.pattern).is_none()
    }

    /// The new name, if the rule matches. Every match is replaced and the path is cleaned, as in k3s. The
    /// result may not be a valid name.
    pub fn apply(&self, repository: &str) -> Option<String> {
        // Looking for groups allocates, and most rules do not match.
        let replace = || cleaned(self.regex.replace_all(repository, &self.template).into_owned());
        self.regex.is_match(repository).then(replace)
    }
}

impl Rewrites {
    pub fn push(&mut self, pattern: &str, replacement: &str, line: u64) -> Result<(), String> {
        Rule::new(pattern, replacement, line).map(|rule| self.0.push(rule))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn rules(&self) -> &[Rule] {
        &self.0
    }

    pub fn rule_for(&self, repository: &str) -> Option<&Rule> {
        self.0.iter().find(|rule| rule.regex.is_match(repository))
    }

    pub fn apply<'a>(&self, repository: &'a str) -> Cow<'a, str> {
        self.0.iter().find_map(|rule| rule.apply(repository)).map_or(repository.into(), Cow::Owned)
    }
}

fn compile(pattern: &str) -> Option<Regex> {
    RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build().ok()
}

/// k3s puts a pattern between the quotes of a TOML string as it is, so a file that works there has `\\.` for
/// `\.`. No name has a backslash, so that can mean nothing else.
fn unescaped(pattern: &str) -> Option<String> {
    let singles = pattern.replace(r"\\", "");
    if !pattern.contains('\\') || singles.split('\\').skip(1).any(|rest| !rest.starts_with(['"', 'u', 'U'])) {
        return None;
    }
    Some(format!("\"{pattern}\"").parse::<toml::Value>().ok()?.as_str()?.to_owned())
}

/// Drops empty parts and `.`, and resolves `..`. One that would leave the endpoint's path stays, and makes the
/// name invalid.
fn cleaned(path: String) -> String {
    if !path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return path;
    }
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}
