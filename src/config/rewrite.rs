//! Rules that rename a repository on its way to an endpoint.

use std::borrow::Cow;

use regex::{Regex, RegexBuilder};

/// Real rules compile to a few kilobytes.
const MAX_COMPILED_BYTES: usize = 1 << 20;

/// Rules in file order. The first that matches applies, and no other.
#[derive(Clone, Debug, Default)]
pub struct Rewrites(Vec<Rule>);

#[derive(Clone, Debug)]
pub struct Rule {
    regex: Regex,
    pub replacement: String,
    /// Where it stands in `registries.yaml`.
    pub line: u64,
}

impl Rule {
    pub fn pattern(&self) -> &str {
        self.regex.as_str()
    }

    /// Replaces every match, as Go's `ReplaceAllString` does in k3s. The result may not be a valid name.
    pub fn apply<'a>(&self, repository: &'a str) -> Cow<'a, str> {
        self.regex.replace_all(repository, &self.replacement)
    }
}

impl Rewrites {
    pub fn push(&mut self, pattern: &str, replacement: &str, line: u64) -> Result<(), String> {
        let regex = RegexBuilder::new(pattern).size_limit(MAX_COMPILED_BYTES).build().map_err(|error| {
            // The library draws the pattern over several lines, and ends with the reason.
            let error = error.to_string();
            format!("bad pattern: {}", error.lines().last().unwrap_or_default().trim_start_matches("error: "))
        })?;
        check_replacement(&regex, replacement)?;
        self.0.push(Rule { regex, replacement: replacement.to_owned(), line });
        Ok(())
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
        self.rule_for(repository).map_or(repository.into(), |rule| rule.apply(repository))
    }
}

/// A group that does not exist would expand to nothing, and the pull would fail far from the cause.
fn check_replacement(regex: &Regex, replacement: &str) -> Result<(), String> {
    let mut pieces = replacement.split('$');
    check_literal(pieces.next().unwrap_or_default())?;
    for piece in pieces {
        let (group, literal) = match piece.strip_prefix('{').and_then(|piece| piece.split_once('}')) {
            Some(braced) => braced,
            None => piece.split_at(
                piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len()),
            ),
        };
        let exists = match group.parse::<usize>() {
            Ok(index) => index < regex.captures_len(),
            Err(_) => regex.capture_names().flatten().any(|name| name == group),
        };
        if !exists {
            return Err(match group.find(|c: char| !c.is_ascii_digit()) {
                Some(digits @ 1..) => {
                    let (number, rest) = group.split_at(digits);
                    format!("${group} names a group {group:?}; write ${{{number}}}{rest}")
                }
                _ => format!("the replacement uses ${group}, but the pattern has no such group"),
            });
        }
        check_literal(literal)?;
    }
    Ok(())
}

fn check_literal(literal: &str) -> Result<(), String> {
    match literal.chars().find(|c| !matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-' | '/')) {
        Some('\\') => Err("the replacement holds a backslash; write groups as $1".into()),
        Some(other) => Err(format!("the replacement holds {other:?}, which no repository name can")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rules(list: &[(&str, &str)]) -> Result<Rewrites, String> {
        let mut rewrites = Rewrites::default();
        list.iter().try_for_each(|(pattern, replacement)| rewrites.push(pattern, replacement, 1))?;
        Ok(rewrites)
    }

    #[test]
    fn mistakes_are_named() {
        for (pattern, replacement, expected) in [
            ("a/b", "c/$1", "no such group"),
            ("(a)", "$1_x", "write ${1}_x"),
            ("(?!x)", "a", "look-around"),
            ("(a)", r"b/\1", "backslash"),
            ("(a)", "Hub/$1", "'H'"),
        ] {
            let error = rules(&[(pattern, replacement)]).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn an_unanchored_pattern_replaces_every_match() {
        assert_eq!(rules(&[("(?P<x>a)", "${x}_$1")]).unwrap().apply("a/ba"), "a_a/ba_a");
        assert_eq!(rules(&[("(.*)", "hub/$1")]).unwrap().apply("a/b"), "hub/a/b");
    }

    proptest! {
        #![proptest_config(crate::invariants::seeded())]

        #[test]
        fn the_first_match_applies_and_only_once(name in "(rancher|other)(/[a-z]{1,6}){1,3}") {
            let rewrites = rules(&[("^rancher/(.*)", "internal/rancher/$1"), ("^(.*)", "rest/$1")]).unwrap();
            let prefix = if name.starts_with("rancher/") { "internal" } else { "rest" };
            prop_assert_eq!(rewrites.apply(&name), format!("{prefix}/{name}"));
        }
    }
}
