//! Patterns over repository names, as `--local` takes them.

use std::str::FromStr;

use regex::Regex;

use crate::oci::Repository;

/// `*` stands for any text, slashes included. A pattern also covers everything beneath what it names.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn matches(&self, repository: &Repository) -> bool {
        self.0.is_match(repository.as_str())
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let glob = text.trim().trim_end_matches('/');
        if glob.replace('*', "x").parse::<Repository>().is_err() {
            return Err(format!("{text:?} matches no repository name; write it like team/app, team/* or *"));
        }
        let expression = glob.split('*').map(regex::escape).collect::<Vec<_>>().join(".*");
        Regex::new(&format!("^{expression}(/|$)")).map(Self).map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
