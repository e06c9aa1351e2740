//! Addresses to listen on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenAddress {
    Exactly(SocketAddr),
    /// `localhost:5000` or `5000`, in both address families.
    Loopback(u16),
    /// `:5000`, in both address families.
    Everywhere(u16),
}

impl ListenAddress {
    pub fn port(self) -> u16 {
        match self {
            Self::Exactly(address) => address.port(),
            Self::Loopback(port) | Self::Everywhere(port) => port,
        }
    }

    /// The address to bind, and one in the other family to bind if the machine has that family.
    pub fn ips(self) -> (IpAddr, Option<IpAddr>) {
        match self {
            Self::Exactly(address) => (address.ip(), None),
            Self::Loopback(_) => (Ipv4Addr::LOCALHOST.into(), Some(Ipv6Addr::LOCALHOST.into())),
            Self::Everywhere(_) => (Ipv4Addr::UNSPECIFIED.into(), Some(Ipv6Addr::UNSPECIFIED.into())),
        }
    }

    /// Where a client on this machine reaches it.
    pub fn reachable(self) -> SocketAddr {
        let ip = self.ips().0;
        SocketAddr::new(if ip.is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { ip }, self.port())
    }
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (host, port) = text.rsplit_once(':').unwrap_or(("localhost", text));
        match (host, port.parse(), text.parse()) {
            ("" | "[::]", Ok(port), _) => Ok(Self::Everywhere(port)),
            ("localhost", Ok(port), _) => Ok(Self::Loopback(port)),
            (_, _, Ok(address)) => Ok(Self::Exactly(address)),
            _ => Err(format!(
                "{text:?} is not an address; write it like 127.0.0.1:5000, [::1]:5000, localhost:5000, \
                 or :5000 for all interfaces"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_port_stays_on_loopback() {
        assert_eq!("5000".parse(), Ok(ListenAddress::Loopback(5000)));
        assert_eq!(":5000".parse(), Ok(ListenAddress::Everywhere(5000)));
        assert_eq!("[::1]:0".parse(), Ok(ListenAddress::Exactly("[::1]:0".parse().unwrap())));
        assert!("registry.test:5000".parse::<ListenAddress>().is_err());
        assert!("127.0.0.1".parse::<ListenAddress>().is_err());
    }
}
