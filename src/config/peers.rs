//! The flags that make a server one of a cluster.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};

use super::{ListenAddress, Secret, read_text};
use crate::oci::Host;

/// Anyone who can connect can test guesses at leisure.
const MIN_SECRET_CHARS: usize = 16;
/// Two are enough to rotate, and each takes a moment to turn into a key.
const MAX_SECRETS: usize = 4;

#[derive(Clone, Debug, clap::Args)]
pub struct PeerFlags {
    /// A pullgate to share downloads with, as HOST[:PORT]; a name stands for all its addresses, which may include this one; repeats
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    pub peer: Vec<PeerAddress>,
    /// The address that peers list this server under [default: the first --listen address]
    #[arg(long, value_name = "ADDR")]
    pub advertise: Option<PeerAddress>,
    /// The secret that peers share. Further lines are accepted too, for rotation
    #[arg(long, value_name = "FILE")]
    pub peer_secret_file: Option<PathBuf>,
}

impl PeerFlags {
    pub fn validate(&self, listen: &[ListenAddress], offline: bool) -> Result<()> {
        if self.peer.is_empty() {
            ensure!(
                self.advertise.is_none() && self.peer_secret_file.is_none(),
                "--advertise and --peer-secret-file have no use without --peer"
            );
            return Ok(());
        }
        ensure!(
            self.peer_secret_file.is_some(),
            "--peer needs --peer-secret-file; make one with `openssl rand -hex 32`, and give every peer the same"
        );
        ensure!(!offline, "--peer cannot go with --offline, since peers dial the upstream for each other");
        ensure!(
            self.advertise.is_some() || listen.first().is_some_and(|first| !first.ips().0.is_unspecified()),
            "--peer needs --advertise when listening on all interfaces: give the address that peers reach this server at"
        );
        Ok(())
    }
}

/// Never empty. The first is the one to use.
pub fn read_peer_secrets(path: &Path) -> Result<Vec<Secret>> {
    let (text, file) = (read_text(path)?, path.display());
    let mut secrets = Vec::new();
    for (index, line) in text.lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty()) {
        let place = format!("{file}:{}", index + 1);
        // Taken for a secret, a comment would be one that anybody could guess.
        ensure!(!line.starts_with('#'), "{place}: every line is a peer secret, so there can be no comments");
        ensure!(
            line.chars().count() >= MIN_SECRET_CHARS,
            "{place}: a peer secret needs at least {MIN_SECRET_CHARS} characters; make one with `openssl rand -hex 32`"
        );
        secrets.push(Secret::new(line));
    }
    ensure!(!secrets.is_empty(), "{file} holds no peer secret; make one with `openssl rand -hex 32`");
    ensure!(secrets.len() <= MAX_SECRETS, "{file} holds more than {MAX_SECRETS} peer secrets, a line each");
    Ok(secrets)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerAddress {
    /// A name, or an IP address without brackets.
    pub host: String,
    /// `None` for the port that this server listens on.
    pub port: Option<u16>,
}

impl FromStr for PeerAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let bare_ip = text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text).parse();
        let (ip, port): (Option<IpAddr>, _) = match (bare_ip, text.parse::<SocketAddr>()) {
            (Ok(ip), _) => (Some(ip), None),
            (_, Ok(address)) => (Some(address.ip()), Some(address.port())),
            _ => (None, None),
        };
        let address = match ip {
            Some(ip) if ip.is_unspecified() => return Err(format!("{text} is not an address to dial")),
            Some(ip) => Some(Self { host: ip.to_string(), port }),
            None => Self::named(text),
        };
        address.filter(|address| address.port != Some(0)).ok_or_else(|| {
            format!("{text:?} is not an address; write it like 10.0.0.7:5000 or peers.example:5000, without a scheme")
        })
    }
}

impl PeerAddress {
    /// A final dot is kept, since it spares the resolver its search list.
    fn named(text: &str) -> Option<Self> {
        let (name, port) = match text.split_once(':') {
            Some((name, port)) => (name, Some(port.parse().ok()?)),
            None => (text, None),
        };
        name.strip_suffix('.').unwrap_or(name).parse::<Host>().ok()?;
        Some(Self { host: name.to_ascii_lowercase(), port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_kubernetes_and_people_write_them() {
        for (text, host, port) in [
            ("10.0.0.7", "10.0.0.7", None),
            (" 10.0.0.7:5000", "10.0.0.7", Some(5000)),
            ("fd00::7", "fd00::7", None),
            ("[fd00::7]", "fd00::7", None),
            ("[fd00::7]:5000", "fd00::7", Some(5000)),
            ("Peers.test.:5000", "peers.test.", Some(5000)),
            ("pullgate", "pullgate", None),
        ] {
            assert_eq!(text.parse(), Ok(PeerAddress { host: host.into(), port }), "{text}");
        }
        for text in
            ["", ":5000", "0.0.0.0:5000", "http://a.test", "a.test:0", "a.test:port", "a b", "$(POD_IP)"]
        {
            assert!(text.parse::<PeerAddress>().is_err(), "{text}");
        }
    }
}
