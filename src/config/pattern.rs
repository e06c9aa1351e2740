//! Patterns over names, as `--local`, `--allow`, `--deny` and the policy file take them.

use std::str::FromStr;

use regex::Regex;

use crate::oci::{Host, RemoteName, Repository};

/// What a `*` is replaced with, to ask whether another pattern matches whatever it could stand for.
const ANY_TEXT: &str = "0any0text0";

/// Text in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(pub String);

impl Glob {
    pub fn matches(&self, text: &str) -> bool {
        let Some((start, pattern)) = self.0.split_once('*') else { return self.0 == text };
        let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
        let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
        inner
            .and_then(|inner| middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)))
            .is_some()
    }

    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        self.matches(&other.0.replace('*', ANY_TEXT))
    }
}

/// `*` stands for any text, slashes included. A pattern also covers everything beneath what it names.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn matches(&self, repository: &Repository) -> bool {
        self.0.is_match(repository.as_str())
    }

    /// Whether it matches all that the pattern with this text does.
    pub fn covers(&self, other: &str) -> bool {
        self.0.is_match(&other.replace('*', ANY_TEXT))
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let glob = text.trim().trim_end_matches('/');
        if glob.replace('*', "x").parse::<Repository>().is_err() {
            return Err(format!("{text:?} matches no repository name; write it like team/app, team/* or *"));
        }
        compile(glob, "(/|$)").map(Self)
    }
}

fn compile(glob: &str, end: &str) -> Result<Regex, String> {
    let expression = glob.split('*').map(regex::escape).collect::<Vec<_>>().join(".*");
    Regex::new(&format!("^{expression}{end}")).map_err(|error| error.to_string())
}

/// A registry, and perhaps repositories in it. They are matched apart, so that `*.corp.test` does
/// not cover `other.test/a.corp.test`. As in an image's name, no registry means Docker Hub.
#[derive(Clone, Debug)]
pub struct ImagePattern {
    pub text: String,
    registry: Regex,
    /// The registry as written, in lower case.
    registry_glob: String,
    repository: Option<Pattern>,
    repository_glob: String,
}

impl ImagePattern {
    /// Whether it picks out this registry, as `r.corp.test` and `*.corp.test` do. Anyone can own a host
    /// under `*`, `*.io` or `corp.*`.
    pub fn names(&self, registry: &Host) -> bool {
        let is_narrow = self
            .registry_glob
            .rsplit_once('*')
            .is_none_or(|(_, domain)| domain.starts_with('.') && domain.matches('.').count() >= 2);
        is_narrow && self.matches_registry(registry)
    }

    /// The one registry that it is about, if it has no `*` there.
    pub fn registry(&self) -> Option<Host> {
        self.registry_glob.parse().ok()
    }

    /// Whether it matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let sample = format!("{}/{}", other.registry_glob, other.repository_glob).replace('*', ANY_TEXT);
        let is_hub = other.registry().is_some_and(|it| it.is_docker_hub());
        // On Docker Hub `alpine` also means `library/alpine`.
        let long = sample.replacen('/', "/library/", 1);
        let matches = |name: &str| name.parse().is_ok_and(|name| self.matches(&name));
        matches(&sample) && (!is_hub || other.repository_glob.starts_with("library/") || matches(&long))
    }

    /// True only if no name can match both.
    pub fn is_apart_from(&self, other: &Self) -> bool {
        let excludes = |one: &Self, other: &Self| {
            one.registry()
                .is_some_and(|host| !other.matches_registry(&host) && !other.registry_glob.contains(':'))
        };
        let [own, others] = [self, other].map(|it| {
            let glob = it.repository_glob.strip_prefix("library/").unwrap_or(&it.repository_glob);
            glob.split('*').next().filter(|start| !"library/".starts_with(start)).unwrap_or_default()
        });
        excludes(self, other)
            || excludes(other, self)
            || !(own.starts_with(others) || others.starts_with(own))
    }

    fn matches_registry(&self, registry: &Host) -> bool {
        self.registry.is_match(registry.as_str()) || self.registry.is_match(registry.name())
    }

    /// A pattern without a port covers every port, so that adding `:443` gets around nothing.
    pub fn matches(&self, name: &RemoteName) -> bool {
        let short =
            name.repository.as_str().strip_prefix("library/").filter(|_| name.registry.is_docker_hub());
        let covers = |pattern: &Pattern| {
            pattern.matches(&name.repository) || short.is_some_and(|short| pattern.0.is_match(short))
        };
        self.matches_registry(&name.registry) && self.repository.as_ref().is_none_or(covers)
    }
}

impl FromStr for ImagePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_end_matches('/');
        let (first, rest) = text.split_once('/').map_or((text, None), |(first, rest)| (first, Some(rest)));
        let is_host = first.contains(['.', ':']) || matches!(first, "*" | "localhost");
        let (registry, repository) = if is_host { (first, rest) } else { ("docker.io", Some(text)) };
        if registry.replace('*', "1").parse::<Host>().is_err() {
            return Err(format!(
                "{text:?} names no registry; write it like quay.io, *.example.com or docker.io/rancher/*"
            ));
        }
        let registry = registry
            .parse()
            .map_or_else(|_| registry.to_ascii_lowercase(), |host: Host| host.canonical().to_string());
        Ok(Self {
            text: text.to_owned(),
            registry: compile(&registry, "$")?,
            registry_glob: registry,
            repository: repository.map(str::parse).transpose()?,
            repository_glob: repository.unwrap_or("*").to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn image_patterns_match_registry_and_repository_apart() {
        for (pattern, name, expected) in [
            ("quay.test", "quay.test:443/a/b", true),
            ("quay.test:5000", "quay.test/a", false),
            ("*.corp.test", "r.corp.test/a", true),
            ("*.corp.test", "other.test/a.corp.test", false),
            ("rancher/*", "docker.io/rancher/pause", true),
            ("rancher/*", "quay.test/rancher/pause", false),
            ("index.docker.io/alpine", "docker.io/library/alpine", true),
            ("*/team", "quay.test/team/a", true),
        ] {
            assert_eq!(
                pattern.parse::<ImagePattern>().unwrap().matches(&name.parse().unwrap()),
                expected,
                "{pattern} {name}"
            );
        }
    }

    #[test]
    fn a_glob_matches_the_whole_text() {
        let matches = |glob: &str, text| Glob(glob.into()).matches(text);
        assert!(
            matches("v*", "v") && matches("*.*.*", "1.2.3-a") && matches("*", "") && matches("a*b*b", "abb")
        );
        assert!(
            !matches("*.*.*", "1.2")
                && !matches("a*a", "a")
                && !matches("v1", "v1.2")
                && !matches("v*", "V1")
        );
    }

    #[test]
    fn one_pattern_covers_another_or_overlaps_it_or_is_apart() {
        for (one, other, covers, is_apart) in [
            ("*", "*.corp.test/a/*", true, false),
            ("q.test", "q.test:5000/a", true, false),
            ("q.test:5000", "q.test/a", false, false),
            ("q.test/a", "q.test/a/*", true, false),
            ("q.test/a/*", "q.test/a", false, false),
            ("alpine", "docker.io/library/alpine", true, false),
            ("library/*", "docker.io/alpine", false, false),
            ("docker.io/library", "docker.io/alpine", false, false),
            ("q.test/a/*", "q.test/b/*", false, true),
            ("*.corp.test", "q.test/a", false, true),
        ] {
            let [first, second] = [one, other].map(|it| it.parse::<ImagePattern>().unwrap());
            assert_eq!(
                (first.covers(&second), first.is_apart_from(&second)),
                (covers, is_apart),
                "{one} {other}"
            );
        }
    }

    #[test]
    fn only_a_pattern_with_a_fixed_domain_names_a_registry() {
        let names =
            |pattern: &str| pattern.parse::<ImagePattern>().unwrap().names(&"r.corp.test".parse().unwrap());
        assert!(["r.corp.test", "R.corp.test/team/*", "*.corp.test"].into_iter().all(names));
        assert!(!["*", "*/team", "*.test", "r.corp.*", "*corp.test", "s.corp.test"].into_iter().any(names));
    }

    #[test]
    fn patterns_match_whole_segments() {
        for (pattern, name, expected) in [
            ("team", "team", true),
            ("team/", "team/a/b", true),
            ("team", "teams/a", false),
            ("team/*", "team/a/b", true),
            ("team/*", "team", false),
            ("*-dev", "a/b-dev", true),
            ("a.b", "axb", false),
        ] {
            assert_eq!(
                pattern.parse::<Pattern>().unwrap().matches(&name.parse().unwrap()),
                expected,
                "{pattern}"
            );
        }
        assert!("^team/.*".parse::<Pattern>().is_err());
    }
}
