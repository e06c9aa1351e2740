//! Logins from a Docker `config.json`, which is also what a Kubernetes pull Secret holds.

mod scope;

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

use self::scope::Scope;
use super::text::read_text;
use super::{Credentials, Secret};
use crate::oci::Host;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DockerLogin {
    Stored(Credentials),
    /// The name after `docker-credential-`.
    Helper(String),
}

#[derive(Clone, Debug, Default)]
pub struct DockerConfig {
    /// Most specific first.
    entries: Vec<(Scope, DockerLogin)>,
    /// `credsStore`, for hosts with no entry.
    default_helper: Option<String>,
}

impl DockerConfig {
    /// `path` may be the directory that holds the file, as when a Secret is mounted whole.
    pub fn load(path: &Path) -> Result<Self> {
        let inside = [".dockerconfigjson", "config.json", ".dockercfg"].map(|name| path.join(name));
        let path = inside.iter().find(|file| super::watched::exists(file)).map_or(path, |file| file);
        Self::parse(&read_text(path)?).with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let root: Map<String, Value> = serde_json::from_str(text).map_err(|error| {
            anyhow!("line {} is not valid JSON; expected a Docker config.json", error.line())
        })?;
        let mut entries = Vec::new();
        for (key, helper) in section(&root, "credHelpers")? {
            entries.extend(helper_name(helper)?.map(|name| (Scope::new(key), DockerLogin::Helper(name))));
        }
        // The older `.dockercfg` has its entries at the top.
        let at_top = root.iter().filter(|_| field(&root, "auths").is_none());
        for (key, entry) in section(&root, "auths")?.chain(at_top) {
            let (scope, Some(entry)) = (Scope::new(key), entry.as_object()) else { continue };
            let login = stored_login(entry).with_context(|| format!("the entry for {}", scope.name()))?;
            entries.extend(login.map(|login| (scope, DockerLogin::Stored(login))));
        }
        entries.sort_by_key(|(scope, login)| {
            (scope.rank(), matches!(login, DockerLogin::Stored(_)), !scope.is_usual())
        });
        let default_helper = field(&root, "credsStore").map(helper_name).transpose()?.flatten();
        Ok(Self { entries, default_helper })
    }

    /// The most specific login that the kubelet or Docker would use.
    pub fn login_for(&self, host: &Host, repository: &str) -> Option<DockerLogin> {
        let stored = || self.entries.iter().filter(|(_, login)| matches!(login, DockerLogin::Stored(_)));
        let login = |(_, login): &(Scope, DockerLogin)| login.clone();
        let by_path = self.entries.iter().find(|(scope, _)| scope.covers(host, repository));
        let by_path = by_path.or_else(|| stored().find(|(scope, _)| scope.is_prefix_of(host, repository)));
        // A URL's path is more likely that of the API than a namespace.
        let by_host =
            || stored().filter(|(scope, _)| scope.is_on(host)).min_by_key(|(scope, _)| !scope.is_url());
        // With a `credsStore`, Docker reads no password from the file.
        let by_store = || self.default_helper.clone().map(DockerLogin::Helper);
        by_path.map(login).or_else(by_store).or_else(|| by_host().map(login))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.default_helper.is_none()
    }
}

/// Go, in which both Docker and the kubelet are written, ignores the case of a field's name.
fn field<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let other_case = || Some(object.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1);
    object.get(name).or_else(other_case).filter(|value| !value.is_null())
}

fn section<'a>(
    root: &'a Map<String, Value>,
    name: &str,
) -> Result<impl Iterator<Item = (&'a String, &'a Value)> + use<'a>> {
    let section = field(root, name);
    ensure!(section.is_none_or(Value::is_object), "{name} must be an object, with a key for each registry");
    Ok(section.and_then(Value::as_object).into_iter().flatten())
}

fn helper_name(value: &Value) -> Result<Option<String>> {
    let name = value.as_str().unwrap_or_default();
    let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
    ensure!(is_plain, "a credential helper is named by what follows docker-credential-, such as ecr-login");
    Ok(Some(name.to_owned()).filter(|name| !name.is_empty()))
}

fn stored_login(entry: &Map<String, Value>) -> Result<Option<Credentials>> {
    for name in ["identitytoken", "auth", "username", "password"] {
        ensure!(field(entry, name).is_none_or(Value::is_string), "{name} must be text; put it in quotes");
    }
    let field = |name: &str| field(entry, name).and_then(Value::as_str).filter(|text| !text.is_empty());
    if let Some(token) = field("identitytoken") {
        return Ok(Some(Credentials::IdentityToken(Secret::new(token))));
    }
    if let Some(encoded) = field("auth") {
        return Credentials::from_base64(encoded)
            .map(Some)
            .context("auth must be the base64 of user:password");
    }
    ensure!(
        field("username").is_some() || field("password").is_none(),
        "there is a password but no username"
    );
    let password = Secret::new(field("password").unwrap_or_default());
    Ok(field("username").map(|username| Credentials::Password { username: username.to_owned(), password }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_entry_applies() {
        let config = DockerConfig::parse(
            r#"{"auths": {
                "https://index.docker.io/v1/": {"auth": "aHViOnA="},
                "r.test": {"username": "host", "password": "p"},
                "r.test/team": {"username": "team", "password": "p"},
                "*.cloud.test": {"username": "cloud", "password": "p"},
                "helped.test": {"username": "stale", "password": "p"},
                "stored.test": {}
            }, "credHelpers": {"helped.test": "ecr-login"}, "credsStore": "pass"}"#,
        );
        let config = config.unwrap();
        for (host, repository, expected) in [
            ("registry-1.docker.io", "a", "hub"),
            ("r.test", "team/a", "team"),
            ("r.test", "teams/a", "host"),
            ("r.test:5000", "a", "pass"),
            ("a.cloud.test", "a", "cloud"),
            ("a.b.cloud.test", "a", "pass"),
            ("helped.test", "a", "ecr-login"),
            ("stored.test", "a", "pass"),
        ] {
            match config.login_for(&host.parse().unwrap(), repository).unwrap() {
                DockerLogin::Helper(name)
                | DockerLogin::Stored(Credentials::Password { username: name, .. }) => {
                    assert_eq!(name, expected)
                }
                DockerLogin::Stored(other) => panic!("{other:?}"),
            }
        }
    }

    /// The key whose login goes to `image`.
    fn key_for(keys: &[&str], image: &str) -> Option<String> {
        let auths = keys.iter().map(|key| (key.to_string(), serde_json::json!({ "Username": key })));
        let config = serde_json::json!({ "Auths": auths.collect::<Map<_, _>>() }).to_string();
        let (host, repository) = image.split_once('/').unwrap();
        match DockerConfig::parse(&config).unwrap().login_for(&host.parse().unwrap(), repository)? {
            DockerLogin::Stored(Credentials::Password { username, .. }) => Some(username),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_key_matches_where_the_kubelet_or_docker_would_match_it() {
        for (key, image) in [
            ("https://r.test/artifactory/api/docker/local/", "r.test/team/app"),
            ("r.test:5000/other", "r.test:5000/team/app"),
            ("https://robot@r.test", "r.test/app"),
            ("http://[::1]:5000/v2/", "[::1]:5000/app"),
            ("app*.r.test", "apps.r.test/app"),
            ("*-docker.r.test", "eu-docker.r.test/app"),
            ("a*b*c.test:5000", "a-b-c.test:5000/app"),
            ("*.r.test/team", "a.r.test/teams/app"),
            ("https://*.r.test/v2/team/", "a.r.test/team/app"),
            ("docker.io/team", "registry-1.docker.io/team/app"),
        ] {
            assert_eq!(key_for(&[key], image).as_deref(), Some(key));
        }
    }

    #[test]
    fn a_key_matches_nowhere_else() {
        for (key, image) in [
            ("r.test:*", "r.test:5000/app"),
            ("r.test", "r.test:443/app"),
            ("r.test:5000/api", "r.test/app"),
            ("https://r.test/api", "r.test.other.test/app"),
            ("https://r.test@other.test", "r.test/app"),
            ("other.test/r.test", "r.test/app"),
            ("*.r.test", "r.test/app"),
            ("*.r.test", "a.r.test:5000/app"),
            ("*.test", "a.r.test/app"),
            ("ab*ba.test", "aba.test/app"),
            ("*.r.test/team", "a.r.test/other/app"),
            ("*.r.test/team/", "a.r.test/teams/app"),
            ("docker.io/team", "registry-1.docker.io/library/app"),
            ("https://index.docker.io/v1/access-token", "registry-1.docker.io/library/app"),
        ] {
            assert_eq!(key_for(&[key], image), None, "{key}");
        }
    }

    #[test]
    fn of_two_keys_that_match_the_first_here_wins() {
        for (keys, image) in [
            (["r.test", "https://r.test"], "r.test/app"),
            (["https://index.docker.io/v1/", "docker.io"], "registry-1.docker.io/library/app"),
            (["app*.test", "*.test"], "apps.test/app"),
            (["*.test", "r.test/team"], "r.test/app"),
            (["https://r.test/api", "r.test/a-team"], "r.test/other"),
        ] {
            assert_eq!(key_for(&keys, image).as_deref(), Some(keys[0]));
        }
    }

    #[test]
    fn a_mistake_is_named_without_the_secret() {
        for text in [
            r#""hunter2""#,
            r#"{"auths": {"r.test": {"password": "hunter2"}}}"#,
            r#"{"auths": {"r.test": {"auth": "hunter2"}}}"#,
            r#"{"credsStore": "../hunter2"}"#,
            r#"{"auths": ["hunter2"]}"#,
            r#"{"auths": {"https://u:hunter2@r.test": {"username": "u", "password": 1234}}}"#,
        ] {
            assert!(!format!("{:#}", DockerConfig::parse(text).unwrap_err()).contains("hunter2"));
        }
    }
}
