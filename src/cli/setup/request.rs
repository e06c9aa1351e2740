//! What the user asked `setup` for, checked.

use std::fmt;
use std::net::Ipv4Addr;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};

use super::{Args, Target};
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

#[derive(Clone)]
pub struct Request {
    pub address: Address,
    pub standby: Option<Address>,
    /// In PEM.
    pub ca: Option<String>,
    /// Empty stands for every registry.
    pub mirrors: Vec<String>,
    pub fallback: bool,
}

impl Request {
    pub fn new(args: &Args) -> Result<Self> {
        let default = match args.target {
            Target::K3d | Target::Kind => "registry.localhost:5001",
            _ => "localhost",
        };
        let address = args.address.clone().unwrap_or_else(|| default.parse().expect("the default is valid"));
        ensure!(
            !address.host.is_unspecified(),
            "--address stands for every interface: give a name or address that clients can dial"
        );
        ensure!(
            address.https || args.ca_file.is_none(),
            "--ca-file needs an --address that starts with https://"
        );
        if let Some(standby) = &args.standby {
            ensure!(args.target.hosts_dir().is_some(), "--standby is for containerd, k3s and rke2");
            ensure!(
                standby.host != address.host && !standby.host.is_unspecified(),
                "--standby must name another pullgate than --address does"
            );
            ensure!(standby.https == address.https, "--standby and --address must have the same scheme");
        }

        let mut mirrors = Vec::new();
        for registry in args.mirror.iter().cloned().map(Host::canonical) {
            ensure!(registry != address.host, "--mirror {registry} names pullgate itself");
            let registry = registry.to_string();
            if !mirrors.contains(&registry) {
                mirrors.push(registry);
            }
        }
        let ca = args.ca_file.as_deref().map(read_certificates).transpose()?;
        Ok(Self { address, standby: args.standby.clone(), ca, mirrors, fallback: !args.no_fallback })
    }

    /// `first`, and then the standby if there is one.
    pub fn endpoints<'a>(&'a self, first: &'a Address) -> impl Iterator<Item = &'a Address> {
        [first].into_iter().chain(&self.standby)
    }

    /// The registries asked for, or else `default`.
    pub fn mirrors_or<'a>(&'a self, default: &[&'a str]) -> Vec<&'a str> {
        if self.mirrors.is_empty() {
            default.into()
        } else {
            self.mirrors.iter().map(String::as_str).collect()
        }
    }
}

fn read_certificates(path: &Path) -> Result<String> {
    let pem = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        !pem.contains("PRIVATE KEY"),
        "{} holds a private key: give the certificate alone",
        path.display()
    );
    ensure!(pem.contains("-----BEGIN CERTIFICATE-----"), "{} holds no PEM certificate", path.display());
    Ok(format!("{}\n", pem.trim()))
}
