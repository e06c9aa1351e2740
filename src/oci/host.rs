//! A registry's `host[:port]`.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use super::Invalid;

/// Lower case, with IPv6 in brackets. The port stays as written, because `m` and `m:443` are
/// different keys in `registries.yaml`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    text: Arc<str>,
    port: Option<u16>,
}

static DOCKER_HUB: LazyLock<Host> = LazyLock::new(|| Host { text: "docker.io".into(), port: None });

impl Host {
    pub fn docker_hub() -> Self {
        DOCKER_HUB.clone()
    }

    /// One that no text parses to.
    pub fn unnameable() -> Self {
        Self { text: "(bucket)".into(), port: None }
    }

    /// Where Docker Hub's API answers.
    pub fn docker_hub_api() -> Self {
        Self { text: "registry-1.docker.io".into(), port: None }
    }

    pub fn is_docker_hub(&self) -> bool {
        matches!(self.port, None | Some(443))
            && matches!(
                self.name(),
                "docker.io" | "index.docker.io" | "registry-1.docker.io" | "registry.hub.docker.com"
            )
    }

    /// Folds Docker Hub's spellings into `docker.io`.
    pub fn canonical(self) -> Self {
        if self.as_str() != "docker.io" && self.is_docker_hub() { Self::docker_hub() } else { self }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The host without its port.
    pub fn name(&self) -> &str {
        let port_length = self.port.map_or(0, |port| port.ilog10() as usize + 2);
        &self.text[..self.text.len() - port_length]
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.name().trim_matches(['[', ']']).parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        self.name() == "localhost" || self.ip().is_some_and(|ip| ip.is_loopback())
    }

    pub fn is_unspecified(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_unspecified())
    }

    /// `localhost` or a name under it.
    pub fn is_localhost_name(&self) -> bool {
        self.name() == "localhost" || self.name().ends_with(".localhost")
    }

    /// Takes in one pass what nearly every request has two of.
    fn already_normal(text: &str) -> Option<Self> {
        let (mut last, mut port) = (b'.', None);
        for (index, b) in text.bytes().enumerate() {
            match b {
                b'a'..=b'z' | b'0'..=b'9' | b'-' => last = b,
                b'.' if last != b'.' => last = b,
                b':' => {
                    let digits = Some(&text[index + 1..]).filter(|it| !it.starts_with(['0', '+']))?;
                    port = Some(digits.parse().ok()?);
                    break;
                }
                _ => return None,
            }
        }
        (last != b'.').then(|| Self { text: text.into(), port })
    }
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = |why| Invalid::new("host", text, why);
        if text.len() > 255 {
            return Err(invalid("longer than 255 characters"));
        }
        if let Some(host) = Self::already_normal(text) {
            return Ok(host);
        }
        let (name, digits) = match text.bytes().rposition(|b| b == b':') {
            Some(colon) if !text.ends_with(']') => (&text[..colon], Some(&text[colon + 1..])),
            _ => (text, None),
        };
        let port = digits
            .map(|digits| digits.parse().ok().filter(|&port: &u16| port > 0 && !digits.starts_with('+')));
        let port =
            port.map(|port| port.ok_or_else(|| invalid("the port must be from 1 to 65535"))).transpose()?;
        let name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
            Some(ip) => format!("[{}]", ip.parse::<Ipv6Addr>().map_err(|_| invalid("not an IPv6 address"))?),
            None if !name.as_bytes().split(|&b| b == b'.').all(is_label) => {
                return Err(invalid("expected a name or address with an optional port, IPv6 in brackets"));
            }
            None => name.to_ascii_lowercase(),
        };
        Ok(Self { text: port.map_or(name.clone(), |port| format!("{name}:{port}")).into(), port })
    }
}

/// Underscores are not legal in DNS host names, but Docker gives them to containers.
fn is_label(label: &[u8]) -> bool {
    !label.is_empty() && label.iter().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_'))
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_split_and_normalised() {
        for (text, name, port) in [
            ("Quay.IO", "quay.io", None),
            ("m:443", "m", Some(443)),
            ("[0::1]:05000", "[::1]", Some(5000)),
            ("[::1]", "[::1]", None),
        ] {
            let host: Host = text.parse().unwrap();
            assert_eq!((host.name(), host.port()), (name, port));
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::invariants::seeded())]

        /// Capitals keep a text off the short way.
        #[test]
        fn the_short_way_agrees_with_the_long(text in "[ab.]{0,2}a[b1._-]{0,3}(:[+0-9:]{0,6})?") {
            proptest::prop_assert_eq!(text.parse::<Host>().ok(), text.to_uppercase().parse().ok());
        }
    }

    #[test]
    fn anything_that_could_change_a_url_or_path_is_refused() {
        for text in
            ["", "..", "a..b", "a/b", "u@h", "h:0", "h:", "h:+1", "h:65536", "::1", "[x]", "h#", "a b"]
        {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
    }

    #[test]
    fn docker_hub_has_one_canonical_name() {
        for text in ["index.docker.io", "registry-1.docker.io:443", "DOCKER.IO"] {
            assert_eq!(text.parse::<Host>().unwrap().canonical(), Host::docker_hub());
        }
        assert!(!"docker.io:5000".parse::<Host>().unwrap().is_docker_hub());
    }
}
