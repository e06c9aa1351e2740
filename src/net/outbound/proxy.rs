//! `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, decided for each hop. `ALL_PROXY` is ignored, as Docker and
//! containerd ignore it.
//!
//! reqwest has its own reading of them, but it ignores ports and does not say what it chose, which
//! the address guard must know.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use url::{Position, Url};

use crate::oci::Host;

const SOCKS_PORT: u16 = 1080;

#[derive(Default)]
pub struct Proxies {
    https: Option<Url>,
    http: Option<Url>,
    exempt: NoProxy,
}

impl Proxies {
    pub fn from_env() -> Result<Self> {
        let exempt = variable("NO_PROXY").unwrap_or_default();
        let proxies =
            Self { https: proxy("HTTPS_PROXY")?, http: proxy("HTTP_PROXY")?, exempt: NoProxy::new(&exempt) };
        for (scheme, proxy) in [("https", &proxies.https), ("http", &proxies.http)] {
            if let Some(proxy) = proxy {
                let proxy = proxy_label(proxy);
                tracing::info!(scheme, proxy, except = exempt, "using an outbound proxy");
            }
        }
        Ok(proxies)
    }

    pub fn choose(&self, url: &Url) -> Option<&Url> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        proxy.as_ref().filter(|_| !self.exempt.covers(url))
    }
}

fn variable(name: &str) -> Option<String> {
    let set = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    set(name).or_else(|| set(&name.to_lowercase()))
}

fn proxy(name: &str) -> Result<Option<Url>> {
    let Some(text) = variable(name) else { return Ok(None) };
    // The value is not shown: it may hold a password.
    let url = parse(text.trim());
    url.map(Some).with_context(|| format!("{name} must be an http://, https://, socks5:// or socks5h:// URL"))
}

fn parse(text: &str) -> Option<Url> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    match scheme.to_ascii_lowercase().as_str() {
        "http" | "https" => Url::parse(&format!("{scheme}://{rest}")).ok(),
        // The proxy resolves names under either scheme, as it does for Docker and containerd.
        // Desktops write `socks`.
        "socks5" | "socks5h" | "socks" => {
            let mut url = Url::parse(&format!("socks5h://{rest}")).ok()?;
            url.set_port(url.port().or(Some(SOCKS_PORT))).ok()?;
            Some(url)
        }
        _ => None,
    }
}

/// A proxy's URL without its login.
pub fn proxy_label(proxy: &Url) -> String {
    format!("{}://{}", proxy.scheme(), &proxy[Position::BeforeHost..Position::AfterPort])
}

#[derive(Default)]
pub struct NoProxy(Vec<Exemption>);

enum Exemption {
    Everything,
    Network(IpNet),
    /// The host and every name under it, on its port if it has one.
    Host(Host),
}

impl NoProxy {
    pub fn new(list: &str) -> Self {
        let exemption = |entry: &str| match (entry, entry.parse::<IpNet>(), entry.parse::<IpAddr>()) {
            ("*", ..) => Some(Exemption::Everything),
            (_, Ok(network), _) => Some(Exemption::Network(network)),
            (_, _, Ok(ip)) => Some(Exemption::Network(ip.into())),
            _ => entry.trim_start_matches(['*', '.']).parse().ok().map(Exemption::Host),
        };
        Self(list.split([',', ' ']).filter_map(exemption).collect())
    }

    pub fn covers(&self, url: &Url) -> bool {
        let name = url.host_str().unwrap_or_default().trim_end_matches('.');
        let ip = name.trim_matches(['[', ']']).parse::<IpAddr>();
        self.0.iter().any(|exemption| match exemption {
            Exemption::Everything => true,
            Exemption::Network(network) => ip.as_ref().is_ok_and(|ip| network.contains(ip)),
            Exemption::Host(host) => {
                name.strip_suffix(host.name()).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
                    && host.port().is_none_or(|port| Some(port) == url.port_or_known_default())
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_http_or_socks5_and_is_shown_without_its_login() {
        for (text, expected) in [
            ("proxy.test:3128", Some("http://proxy.test:3128")),
            ("https://user:secret@proxy.test/", Some("https://proxy.test")),
            ("SOCKS5://user:secret@proxy.test", Some("socks5h://proxy.test:1080")),
            ("socks://[::1]:9050/", Some("socks5h://[::1]:9050")),
            ("socks5://", None),
            ("ftp://proxy.test", None),
        ] {
            assert_eq!(parse(text).as_ref().map(proxy_label).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn exemptions_take_suffixes_ports_and_networks() {
        let exempt = NoProxy::new("Corp.test, .svc.test,*.x.test, p.test:443,10.0.0.0/8,::1,127.0.0.1:81,");
        for (host, expected) in [
            ("corp.test", true),
            ("a.corp.test:5000", true),
            ("notcorp.test", false),
            ("a.svc.test", true),
            ("a.x.test", true),
            ("p.test", true),
            ("p.test:5000", false),
            ("10.2.3.4", true),
            ("[::1]:5000", true),
            ("127.0.0.1:81", true),
            ("127.0.0.1:82", false),
        ] {
            assert_eq!(exempt.covers(&format!("https://{host}/").parse().unwrap()), expected, "{host}");
        }
    }
}
