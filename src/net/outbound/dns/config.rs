//! `resolv.conf`, `hosts` and `nsswitch.conf`, read as glibc reads them.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::time::Duration;

const PORT: u16 = 53;
const MAX_SERVERS: usize = 3;

#[derive(Debug, PartialEq)]
pub struct ResolvConf {
    pub servers: Vec<SocketAddr>,
    /// In lower case, without dots at either end. The root is empty.
    pub search: Vec<String>,
    pub ndots: usize,
    pub timeout: Duration,
    pub attempts: usize,
    pub rotate: bool,
    pub edns: bool,
    pub tcp_only: bool,
    pub no_aaaa: bool,
    pub no_tld_query: bool,
}

impl ResolvConf {
    /// `variable` gives `LOCALDOMAIN` and `RES_OPTIONS`, which override the file.
    pub fn parse(text: &str, hostname: &str, variable: impl Fn(&str) -> Option<String>) -> Self {
        let mut conf = Self {
            servers: Vec::new(),
            search: domains(hostname.split_once('.').map(|(_, domain)| domain)),
            ndots: 1,
            timeout: Duration::from_secs(5),
            attempts: 2,
            rotate: false,
            edns: false,
            tcp_only: false,
            no_aaaa: false,
            no_tld_query: false,
        };
        for line in text.lines() {
            let mut words = line.split(['#', ';']).next().unwrap_or_default().split_whitespace().peekable();
            match (words.next(), words.peek()) {
                (Some("nameserver"), Some(address)) => conf.servers.extend(server(address)),
                (Some("domain"), Some(_)) => conf.search = domains(words.take(1)),
                (Some("search"), Some(_)) => conf.search = domains(words),
                (Some("options"), _) => words.for_each(|option| conf.set(option)),
                _ => {}
            }
        }
        if let Some(list) = variable("LOCALDOMAIN") {
            conf.search = domains(list.split_whitespace());
        }
        variable("RES_OPTIONS").unwrap_or_default().split_whitespace().for_each(|option| conf.set(option));
        conf.servers.truncate(MAX_SERVERS);
        if conf.servers.is_empty() {
            conf.servers.push((Ipv4Addr::LOCALHOST, PORT).into());
        }
        conf
    }

    fn set(&mut self, option: &str) {
        let (name, value) = option.split_once(':').unwrap_or((option, ""));
        match (name, value.parse::<usize>()) {
            ("ndots", Ok(count)) => self.ndots = count.min(15),
            ("timeout", Ok(seconds)) => self.timeout = Duration::from_secs(seconds.clamp(1, 30) as u64),
            ("attempts", Ok(count)) => self.attempts = count.min(5),
            ("rotate", _) => self.rotate = true,
            ("edns0", _) => self.edns = true,
            ("use-vc", _) => self.tcp_only = true,
            ("no-aaaa", _) => self.no_aaaa = true,
            ("no-tld-query" | "no_tld_query", _) => self.no_tld_query = true,
            _ => {}
        }
    }

    /// The domains to append to `name`, in order. The empty one stands for the name as it is.
    pub fn suffixes(&self, name: &str) -> Vec<&str> {
        if name.ends_with('.') {
            return vec![""];
        }
        let dots = name.matches('.').count();
        let first = (dots >= self.ndots).then_some("");
        let last = (dots > 0 || self.search.is_empty() || !self.no_tld_query).then_some("");
        let mut suffixes = Vec::new();
        for suffix in first.into_iter().chain(self.search.iter().map(String::as_str)).chain(last) {
            if !suffixes.contains(&suffix) {
                suffixes.push(suffix);
            }
        }
        suffixes
    }
}

fn domains<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    words.into_iter().map(|domain| domain.trim_matches('.').to_ascii_lowercase()).collect()
}

/// A router's link-local address comes with its interface, as in `fe80::1%eth0`.
fn server(text: &str) -> Option<SocketAddr> {
    let Some((ip, interface)) = text.split_once('%') else {
        return Some(SocketAddr::new(text.parse().ok()?, PORT));
    };
    let index = interface.parse().ok().or_else(|| {
        std::fs::read_to_string(format!("/sys/class/net/{interface}/ifindex")).ok()?.trim().parse().ok()
    });
    Some(SocketAddrV6::new(ip.parse().ok()?, PORT, 0, index.unwrap_or(0)).into())
}

/// The addresses of each name and alias, by its lower case.
pub fn parse_hosts(text: &str) -> HashMap<String, Vec<IpAddr>> {
    let mut hosts = HashMap::<_, Vec<_>>::new();
    for line in text.lines() {
        let mut words = uncommented(line).split_whitespace();
        let Some(Ok(ip)) = words.next().map(str::parse) else { continue };
        for name in words {
            hosts.entry(name.trim_end_matches('.').to_ascii_lowercase()).or_default().push(ip);
        }
    }
    hosts
}

/// Whether `nsswitch.conf` puts DNS before the hosts file.
pub fn is_dns_first(text: &str) -> bool {
    let sources = text.lines().find_map(|line| uncommented(line).trim_start().strip_prefix("hosts:"));
    sources.unwrap_or_default().split_whitespace().find(|source| matches!(*source, "dns" | "files"))
        == Some("dns")
}

fn uncommented(line: &str) -> &str {
    line.split('#').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_cannot_be_used_spoils_no_other() {
        let text = "; comment\nnameserver\nnameserver bad\nnameserver fe80::1%7 # router\r\nsortlist 10.0.0.0\n\
                    search A.test. b.test\nsearch\noptions ndots:99 timeout:0 attempts:x unknown\n\
                    nameserver 10.0.0.1\nnameserver 10.0.0.2\nnameserver 10.0.0.3\n";
        let conf = ResolvConf::parse(text, "box.c.test", |_| None);
        let servers = ["[fe80::1%7]:53", "10.0.0.1:53", "10.0.0.2:53"].map(|it| it.parse().unwrap());
        assert_eq!((&conf.servers[..], conf.suffixes("x")), (&servers[..], vec!["a.test", "b.test", ""]));
        assert_eq!((conf.ndots, conf.timeout.as_secs(), conf.attempts), (15, 1, 2));
    }

    #[test]
    fn without_a_file_only_this_machine_is_asked() {
        assert_eq!(ResolvConf::parse("", "box", |_| None).servers, ["127.0.0.1:53".parse().unwrap()]);
    }
}
