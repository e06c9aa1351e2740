//! A server that a runtime is told to pull from.

use std::fmt;
use std::path::PathBuf;

use crate::oci::Host;

pub const API_ROOT: &str = "/v2";

#[derive(Clone)]
pub struct Mirror {
    pub https: bool,
    pub host: Host,
    /// What the runtime puts in front of a repository's name. Runtimes differ in whether they add `/v2` to it.
    pub path: String,
    /// The CA files that the runtime adds to the system's, if it verifies the certificate.
    pub authorities: Option<Vec<PathBuf>>,
}

impl Mirror {
    /// With HTTPS if `url` has no scheme, and the path as it is written.
    pub fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("https", url));
        let rest = rest.split(['?', '#']).next()?;
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let parts = path.split('/').filter(|part| !matches!(*part, "" | "."));
        matches!(scheme, "http" | "https").then_some(Self {
            https: scheme == "https",
            host: authority.rsplit('@').next()?.parse().ok()?,
            path: parts.flat_map(|part| ["/", part]).collect(),
            authorities: None,
        })
    }

    pub fn base(&self) -> String {
        format!("{}://{}", if self.https { "https" } else { "http" }, self.host)
    }

    pub fn port(&self) -> u16 {
        self.host.port().unwrap_or(if self.https { 443 } else { 80 })
    }
}

impl fmt::Display for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.base(), self.path)
    }
}
