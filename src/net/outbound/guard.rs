//! Keeps a client from aiming pullgate at the inside of a network.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use url::Url;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GuardError {
    #[error("an unlisted host is reached only over HTTPS")]
    NotHttps,
    /// The address is left out, so that clients cannot map the network's DNS.
    #[error("an unlisted host is reached only at public addresses, and this one has another")]
    NotPublic,
}

/// What can be told before DNS.
pub fn check_url(url: &Url) -> Result<(), GuardError> {
    match (url.scheme(), url.host()) {
        ("https", Some(url::Host::Ipv4(ip))) => check_addresses(&[ip.into()]),
        ("https", Some(url::Host::Ipv6(ip))) => check_addresses(&[ip.into()]),
        ("https", Some(url::Host::Domain(name))) => {
            let last_label = name.trim_end_matches('.').rsplit('.').next();
            if last_label == Some("localhost") { Err(GuardError::NotPublic) } else { Ok(()) }
        }
        _ => Err(GuardError::NotHttps),
    }
}

pub fn check_addresses(addresses: &[IpAddr]) -> Result<(), GuardError> {
    if addresses.iter().all(|&ip| is_public(ip)) { Ok(()) } else { Err(GuardError::NotPublic) }
}

/// Follows IANA's special-purpose address registries.
fn is_public(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => is_public_v4(ip),
        IpAddr::V6(ip) => is_public_v6(ip),
    }
}

fn is_public_v4(ip: Ipv4Addr) -> bool {
    !matches!(
        ip.octets(),
        [0 | 10 | 127 | 224..=255, ..]
            | [100, 64..=127, ..]
            | [169, 254, ..]
            | [172, 16..=31, ..]
            | [192, 168, ..]
            | [192, 0, 0 | 2, _]
            | [192, 88, 99, _]
            | [198, 18 | 19, ..]
            | [198, 51, 100, _]
            | [203, 0, 113, _]
            // Azure's host agent, which looks public.
            | [168, 63, 129, 16]
    )
}

fn is_public_v6(ip: Ipv6Addr) -> bool {
    let embedded = |high: u16, low: u16| is_public_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    match ip.segments() {
        // NAT64 and 6to4 lead to the IPv4 address inside them.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => false,
        [first, ..] => (0x2000..=0x3fff).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_globally_routed_addresses_are_public() {
        let inside = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.169.254 172.31.255.255 192.168.0.1 192.0.2.1 \
                      198.19.0.1 224.0.0.1 255.255.255.255 168.63.129.16 :: ::1 ::ffff:10.0.0.1 ::10.0.0.1 fd00:ec2::254 \
                      fe80::1 ff02::1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1";
        let outside = "1.1.1.1 100.63.255.255 100.128.0.0 172.32.0.0 223.255.255.255 2600::1 ::ffff:1.1.1.1 64:ff9b::101:101";
        for (list, expected) in [(inside, false), (outside, true)] {
            for ip in list.split_whitespace() {
                assert_eq!(is_public(ip.parse().unwrap()), expected, "{ip}");
            }
        }
    }

    #[test]
    fn one_inside_address_among_public_ones_is_refused() {
        assert_eq!(check_addresses(&[[1, 1, 1, 1].into(), [10, 0, 0, 1].into()]), Err(GuardError::NotPublic));
    }

    #[test]
    fn no_spelling_of_an_inside_address_passes() {
        for host in
            ["2130706433", "0x7f.1", "0177.0.0.1", "127.1.", "[::ffff:7f00:1]", "LOCALHOST.", "a.localhost"]
        {
            assert_eq!(
                check_url(&format!("https://{host}/").parse().unwrap()),
                Err(GuardError::NotPublic),
                "{host}"
            );
        }
        assert_eq!(check_url(&"http://registry.test/".parse().unwrap()), Err(GuardError::NotHttps));
        assert_eq!(check_url(&"https://registry.test/".parse().unwrap()), Ok(()));
    }
}
