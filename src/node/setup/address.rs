//! The value of `--address`.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use crate::oci::Host;

/// The port that pullgate listens on unless told otherwise, in its image too.
pub const DEFAULT_PORT: u16 = 5000;

/// Where a client reaches pullgate. Displayed as a URL.
#[derive(Clone, Debug)]
pub struct Address {
    pub https: bool,
    pub host: Host,
}

impl Address {
    /// Whether the name is one that a developer's machine takes for itself, but a container may also bear.
    pub fn is_under_localhost(&self) -> bool {
        self.host.name().ends_with(".localhost")
    }

    pub fn with_port(&self, port: u16) -> Self {
        let host = format!("{}:{port}", self.host.name()).parse().expect("only the port changed");
        Self { host, ..*self }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) =
            text.split_once("://").map_or((None, text), |(scheme, rest)| (Some(scheme), rest));
        // A template cannot know the family of the address that it will be given, so it always writes brackets.
        let bracketed = rest.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let ipv4 = bracketed.filter(|(ip, _)| ip.parse::<Ipv4Addr>().is_ok());
        let rest = ipv4.map_or(rest.into(), |(ip, port)| format!("{ip}{port}"));
        let host = rest.trim_end_matches('/').parse::<Host>();
        let (Ok(host), None | Some("http" | "https")) = (host, scheme) else {
            return Err(
                "expected HOST[:PORT], http://HOST[:PORT] or https://HOST[:PORT], with no path".into()
            );
        };
        let address = Self { https: scheme == Some("https"), host };
        Ok(if scheme.is_none() && address.host.port().is_none() {
            address.with_port(DEFAULT_PORT)
        } else {
            address
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.https { "https" } else { "http" }, self.host)
    }
}
