//! The base URL of a registry's API.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::oci::Host;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    Http,
    Https,
}

/// Such as `https://mirror.test/v2`, with no trailing slash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    url: Arc<str>,
    host: Host,
}

impl Endpoint {
    fn new(scheme: Scheme, host: Host, path: &str) -> Self {
        // `docker.io` is a web site.
        let host = if host == Host::docker_hub() { Host::docker_hub_api() } else { host };
        let scheme = if scheme == Scheme::Http { "http" } else { "https" };
        Self { url: format!("{scheme}://{host}{path}").into(), host }
    }

    /// A registry's own endpoint.
    pub fn of_registry(registry: &Host, scheme: Scheme) -> Self {
        Self::new(scheme, registry.clone(), "/v2")
    }

    /// The scheme that k3s assumes where none is written.
    pub fn assumed_scheme(host: &Host) -> Scheme {
        if host.is_loopback() && !matches!(host.port(), None | Some(443)) {
            Scheme::Http
        } else {
            Scheme::Https
        }
    }

    pub fn as_str(&self) -> &str {
        &self.url
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    fn path(&self) -> &str {
        let after_scheme = self.url.split_once("://").map_or("", |(_, rest)| rest);
        after_scheme.find('/').map_or("", |slash| &after_scheme[slash..])
    }

    /// Whether this is on the registry's host, rather than a mirror of it.
    pub fn is_on(&self, registry: &Host) -> bool {
        self.host == *registry || (self.host.is_docker_hub() && registry.is_docker_hub())
    }

    pub fn is_default_of(&self, registry: &Host) -> bool {
        self.is_on(registry) && self.path() == "/v2"
    }

    /// Whether the scheme is the one that it would have if none were written.
    pub fn has_assumed_scheme(&self) -> bool {
        self.url.starts_with("http:") == (Self::assumed_scheme(&self.host) == Scheme::Http)
    }

    /// Whether the path lacks the `/v2` that it replaces, which is nearly always a slip.
    pub fn lacks_api_root(&self) -> bool {
        !self.path().split('/').any(|segment| segment == "v2")
    }

    /// What the server sees in front of each repository name: `hub` for `/v2/hub`.
    pub fn namespace(&self) -> Option<&str> {
        self.path().split_once("/v2/").map(|(_, namespace)| namespace)
    }

    /// The URL at which the server answers pings.
    pub fn ping_url(&self) -> String {
        let root = self.namespace().and_then(|namespace| self.url.strip_suffix(namespace));
        root.map_or_else(|| format!("{}/", self.url), str::to_owned)
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains('@') {
            return Err("an endpoint cannot hold a login; put it under configs.<host>.auth".into());
        }
        let (scheme, rest) = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (Some(Scheme::Http), rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (Some(Scheme::Https), rest),
            Some(_) => return Err("an endpoint starts with https:// or http://".into()),
            None => (None, text),
        };
        if rest.contains(['?', '#']) {
            return Err("an endpoint cannot have a query or a fragment".into());
        }
        let mut segments = rest.split('/');
        let host = segments.next().unwrap_or_default().parse::<Host>().map_err(|error| error.to_string())?;
        let mut path = String::new();
        for segment in segments {
            let is_plain = segment.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._~%+:=".contains(&b));
            match (segment, path.rfind('/')) {
                ("" | ".", _) => {}
                ("..", Some(slash)) => path.truncate(slash),
                _ if is_plain && segment != ".." => path.extend(["/", segment]),
                _ => return Err(format!("{segment:?} cannot be part of an endpoint's path")),
            }
        }
        let scheme = scheme.unwrap_or_else(|| Self::assumed_scheme(&host));
        let endpoint = Self::new(scheme, host, if path.is_empty() { "/v2" } else { &path });
        url::Url::parse(&endpoint.url).map_err(|error| format!("{text:?} is not a URL: {error}"))?;
        Ok(endpoint)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_mean_what_they_mean_in_k3s() {
        for (text, url) in [
            ("m.test", "https://m.test/v2"),
            ("HTTP://M.test/", "http://m.test/v2"),
            ("localhost:5000", "http://localhost:5000/v2"),
            ("[::1]:5000", "http://[::1]:5000/v2"),
            ("localhost:443", "https://localhost:443/v2"),
            ("localhost", "https://localhost/v2"),
            ("x.localhost:5000", "https://x.localhost:5000/v2"),
            ("https://m.test/hub", "https://m.test/hub"),
            ("http://m.test//v2/docker.io/", "http://m.test/v2/docker.io"),
            ("m.test/v2/./a/../hub", "https://m.test/v2/hub"),
            ("https://docker.io", "https://registry-1.docker.io/v2"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().as_str(), url);
        }
    }

    #[test]
    fn a_namespace_is_what_follows_the_api_root() {
        let harbor: Endpoint = "https://m.test/v2/hub".parse().unwrap();
        assert_eq!((harbor.namespace(), &*harbor.ping_url()), (Some("hub"), "https://m.test/v2/"));
        let artifactory: Endpoint = "https://m.test/api/hub/v2".parse().unwrap();
        assert_eq!((artifactory.namespace(), &*artifactory.ping_url()), (None, "https://m.test/api/hub/v2/"));
    }

    #[test]
    fn a_login_in_the_url_is_refused_without_being_shown() {
        assert!(!"https://u:hunter2@m.test".parse::<Endpoint>().unwrap_err().contains("hunter2"));
    }
}
