//! Resolves names as glibc does, in a way that works in a static binary, where glibc's own code can crash.

mod config;
mod query;
mod search;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::time::{Instant, timeout_at};

use self::config::ResolvConf;
use self::search::NameSearch;
use super::guard;

const FILES: [&str; 3] = ["/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf"];
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// A laptop changes networks, and may keep its `resolv.conf` when it does.
const MAX_TTL: Duration = Duration::from_secs(10);
const FAILURE_TTL: Duration = Duration::from_secs(1);
const MAX_CACHED_NAMES: usize = 256;
/// A server that knows a name under `.localhost` is on this machine or its cluster, and quick.
const LOCALHOST_TIMEOUT: Duration = Duration::from_secs(2);

type Error = Box<dyn std::error::Error + Send + Sync>;
/// The inode, size and time of change of each of [`FILES`].
type Stamps = [Option<(u64, u64, i64, i64)>; 3];

#[derive(Clone)]
pub struct Dns {
    system: Arc<Mutex<Option<Arc<System>>>>,
    time_limit: Duration,
}

struct System {
    stamps: Stamps,
    hosts: HashMap<String, Vec<IpAddr>>,
    is_dns_first: bool,
    search: NameSearch,
    /// Locked during a lookup, so that connections made together share one.
    cache: Cache<String, Arc<tokio::sync::Mutex<Option<Cached>>>>,
}

struct Cached {
    result: Result<Vec<IpAddr>, String>,
    made: Instant,
    ttl: Duration,
}

impl Dns {
    pub fn new(time_limit: Duration) -> Self {
        Self { system: Arc::default(), time_limit }
    }

    /// From the hosts file if it has the name at all, and else from DNS. IPv4 comes first.
    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>, Error> {
        let name = name.to_ascii_lowercase();
        let bare = name.trim_end_matches('.');
        // Docker's DNS knows containers by such names. Loopback is for those that nobody knows.
        let is_local = is_under_localhost(bare);
        let time = if is_local { LOCALHOST_TIMEOUT.min(self.time_limit / 2) } else { self.time_limit };
        let deadline = Instant::now() + time;
        let found = if cfg!(target_os = "macos") {
            ask_the_system(&name, deadline).await
        } else {
            let dns = self.clone();
            let system = crate::util::task::blocking(move || dns.system()).await;
            match system.hosts.get(bare).cloned() {
                Some(listed) if !system.is_dns_first || bare == "localhost" => Ok(listed),
                None if bare == "localhost" => Ok(LOOPBACK.into()),
                listed => system.ask(&name, deadline).await.or_else(|error| listed.ok_or(error)),
            }
        };
        let mut found = found.or_else(|error| if is_local { Ok(LOOPBACK.into()) } else { Err(error) })?;
        let mut seen = HashSet::new();
        found.retain(|&ip| seen.insert(ip));
        found.sort_by_key(IpAddr::is_ipv6);
        Ok(found)
    }

    /// Reads the files again if one has changed.
    fn system(&self) -> Arc<System> {
        let stamp = |file: fs::Metadata| (file.ino(), file.size(), file.ctime(), file.ctime_nsec());
        let stamps = FILES.map(|path| fs::metadata(path).ok().map(stamp));
        let mut known = self.system.lock();
        known.take_if(|system| system.stamps != stamps);
        if let Some(system) = &*known {
            return system.clone();
        }
        let files = FILES.map(fs::read);
        // A read can fail for a passing reason, such as a lack of descriptors.
        let is_whole = files.iter().zip(&stamps).all(|(file, stamp)| file.is_ok() == stamp.is_some());
        let [resolv, hosts, nsswitch] =
            files.map(|file| String::from_utf8_lossy(&file.unwrap_or_default()).into_owned());
        let conf = ResolvConf::parse(&resolv, &crate::config::hostname(), |name| std::env::var(name).ok());
        let system = Arc::new(System {
            stamps,
            hosts: config::parse_hosts(&hosts),
            is_dns_first: config::is_dns_first(&nsswitch),
            search: NameSearch::new(conf),
            cache: Cache::new(MAX_CACHED_NAMES),
        });
        *known = is_whole.then(|| system.clone());
        system
    }
}

impl System {
    async fn ask(&self, name: &str, deadline: Instant) -> Result<Vec<IpAddr>, String> {
        let asked = Instant::now();
        let Ok(entry) =
            self.cache.get_or_insert_with(name, || Ok::<_, std::convert::Infallible>(Arc::default()));
        let mut entry = timeout_at(deadline, entry.lock()).await.map_err(|_| no_answer(name))?;
        if let Some(cached) = entry.as_ref().filter(|cached| asked <= cached.made + cached.ttl) {
            return cached.result.clone();
        }
        let answer = self.search.resolve(name, deadline).await;
        let ttl = answer.as_ref().map_or(FAILURE_TTL, |answer| answer.ttl.min(MAX_TTL));
        let result = answer.map(|answer| answer.addresses);
        entry.insert(Cached { result, made: Instant::now(), ttl }).result.clone()
    }
}

/// macOS has no static binaries, and only its own resolver knows the domains of a VPN.
async fn ask_the_system(name: &str, deadline: Instant) -> Result<Vec<IpAddr>, String> {
    let found =
        timeout_at(deadline, tokio::net::lookup_host((name, 0))).await.map_err(|_| no_answer(name))?;
    Ok(found.map_err(|error| format!("cannot resolve {name}: {error}"))?.map(|it| it.ip()).collect())
}

fn no_answer(name: &str) -> String {
    format!("DNS gave no answer for {name}")
}

fn is_under_localhost(name: &str) -> bool {
    name.rsplit('.').next() == Some("localhost")
}

/// Gives the connector its addresses. Checking them here, not beforehand, defeats DNS rebinding.
pub struct Dialling {
    pub dns: Dns,
    pub guarded: bool,
}

impl Resolve for Dialling {
    fn resolve(&self, name: Name) -> Resolving {
        let (dns, guarded) = (self.dns.clone(), self.guarded);
        Box::pin(async move {
            let addresses = dns.lookup(name.as_str()).await?;
            if guarded {
                guard::check_addresses(&addresses)?;
            }
            Ok(Box::new(addresses.into_iter().map(|ip| SocketAddr::new(ip, 0))) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_guard_sees_what_a_name_resolves_to() {
        let resolve = |guarded| {
            Dialling { dns: Dns::new(Duration::from_secs(5)), guarded }.resolve("localhost".parse().unwrap())
        };
        assert!(resolve(false).await.unwrap().any(|address| address.ip().is_loopback()));
        assert_eq!(resolve(true).await.err().unwrap().downcast_ref(), Some(&guard::GuardError::NotPublic));
    }
}
