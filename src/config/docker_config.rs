//! Logins from a Docker `config.json`, which is also what a Kubernetes pull Secret holds.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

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

/// A key: a host whose labels may be `*`, as the kubelet allows, and perhaps a path.
#[derive(Clone, Debug)]
struct Scope {
    host: String,
    path: String,
}

impl Scope {
    fn new(key: &str) -> Self {
        let key = key.trim().to_ascii_lowercase();
        let key = key.split_once("://").map_or(&*key, |(_, rest)| rest);
        let (host, path) = key.split_once('/').unwrap_or((key, ""));
        let path = path.trim_matches('/');
        let path = path
            .strip_prefix("v1")
            .or(path.strip_prefix("v2"))
            .filter(|rest| rest.is_empty() || rest.starts_with('/'))
            .unwrap_or(path);
        let host = host.parse().map_or_else(|_| host.to_owned(), |host: Host| host.canonical().to_string());
        Self { host, path: path.trim_start_matches('/').to_owned() }
    }

    fn covers(&self, host: &Host, repository: &str) -> bool {
        let labels = |text: &'_ str| text.split(['.', ':']).map(str::to_owned).collect::<Vec<_>>();
        let (wanted, actual) = (labels(&self.host), labels(host.clone().canonical().as_str()));
        wanted.len() == actual.len()
            && self.host.contains(':') == host.clone().canonical().as_str().contains(':')
            && wanted.iter().zip(&actual).all(|(wanted, actual)| wanted == "*" || wanted == actual)
            && (self.path.is_empty()
                || repository
                    .strip_prefix(&self.path)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')))
    }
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
        let section = |name: &str| root.get(name).and_then(Value::as_object).into_iter().flatten();
        let mut entries = Vec::new();
        for (key, helper) in section("credHelpers") {
            entries.extend(helper_name(helper)?.map(|name| (Scope::new(key), DockerLogin::Helper(name))));
        }
        // The older `.dockercfg` has its entries at the top.
        let at_top = root.iter().filter(|(_, entry)| !root.contains_key("auths") && entry.is_object());
        for (key, entry) in section("auths").chain(at_top) {
            let scope = Scope::new(key);
            let login = stored_login(entry).with_context(|| {
                format!("the entry for {}", scope.host.rsplit('@').next().unwrap_or_default())
            })?;
            entries.extend(login.map(|login| (scope, DockerLogin::Stored(login))));
        }
        entries.sort_by_key(|(scope, _)| (scope.host.contains('*'), std::cmp::Reverse(scope.path.len())));
        Ok(Self { entries, default_helper: root.get("credsStore").map(helper_name).transpose()?.flatten() })
    }

    pub fn login_for(&self, host: &Host, repository: &str) -> Option<DockerLogin> {
        let entry = self.entries.iter().find(|(scope, _)| scope.covers(host, repository));
        entry.map(|(_, login)| login.clone()).or_else(|| self.default_helper.clone().map(DockerLogin::Helper))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.default_helper.is_none()
    }
}

fn helper_name(value: &Value) -> Result<Option<String>> {
    let name = value.as_str().unwrap_or_default();
    let is_plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
    ensure!(is_plain, "a credential helper is named by what follows docker-credential-, such as ecr-login");
    Ok(Some(name.to_owned()).filter(|name| !name.is_empty()))
}

fn stored_login(entry: &Value) -> Result<Option<Credentials>> {
    let field = |name: &str| entry.get(name).and_then(Value::as_str).filter(|text| !text.is_empty());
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

    #[test]
    fn a_mistake_is_named_without_the_secret() {
        for text in [
            r#""hunter2""#,
            r#"{"auths": {"r.test": {"password": "hunter2"}}}"#,
            r#"{"auths": {"r.test": {"auth": "hunter2"}}}"#,
            r#"{"credsStore": "../hunter2"}"#,
        ] {
            assert!(!format!("{:#}", DockerConfig::parse(text).unwrap_err()).contains("hunter2"));
        }
    }
}
