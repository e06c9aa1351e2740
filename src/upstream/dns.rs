//! Name resolution that works in a static binary, where glibc's can crash.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select;
use hickory_resolver::config::ResolverConfig;
use hickory_resolver::lookup::Lookup;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{self, RecordType};
use hickory_resolver::{Hosts, TokioResolver};
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::time::{Instant, timeout};

use super::guard;

/// A laptop changes networks, and a machine may start without one.
const CONFIGURATION_LIFETIME: Duration = Duration::from_secs(10);
/// Some servers answer for one address family and ignore the other.
const SECOND_FAMILY_WAIT: Duration = Duration::from_millis(250);

type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub struct Dns {
    system: Arc<Mutex<Option<Arc<System>>>>,
    patience: Duration,
}

struct System {
    read_at: Instant,
    hosts: Hosts,
    resolver: TokioResolver,
}

impl Dns {
    pub fn new(patience: Duration) -> Self {
        Self { system: Arc::default(), patience }
    }

    /// From the hosts file if it has the name at all, and else from DNS. IPv4 comes first.
    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>, Error> {
        let (system, parsed) = (self.system().await?, rr::Name::from_str_relaxed(name)?);
        let listed = |family| system.hosts.lookup_static_host(&Query::query(parsed.clone(), family));
        let mut found = addresses([RecordType::A, RecordType::AAAA].into_iter().filter_map(listed));
        if found.is_empty() {
            let asked = timeout(self.patience, system.ask(parsed)).await;
            found = asked.map_err(|_| format!("DNS gave no answer for {name}"))??;
        }
        found.sort_by_key(IpAddr::is_ipv6);
        Ok(found)
    }

    async fn system(&self) -> Result<Arc<System>, Error> {
        if let Some(system) =
            self.system.lock().clone().filter(|it| it.read_at.elapsed() < CONFIGURATION_LIFETIME)
        {
            return Ok(system);
        }
        let system = Arc::new(crate::task::blocking(System::read).await?);
        *self.system.lock() = Some(system.clone());
        Ok(system)
    }
}

impl System {
    fn read() -> Result<Self, Error> {
        // Never fall back to a public resolver.
        let mut builder = TokioResolver::builder_tokio().unwrap_or_else(|_| {
            TokioResolver::builder_with_config(
                ResolverConfig::from_name_servers(Vec::new()),
                Default::default(),
            )
        });
        builder.options_mut().negative_max_ttl = Some(Duration::from_secs(1));
        Ok(Self {
            read_at: Instant::now(),
            hosts: Hosts::from_system().unwrap_or_default(),
            resolver: builder.build()?,
        })
    }

    async fn ask(&self, name: rr::Name) -> Result<Vec<IpAddr>, Error> {
        let ask = |family| self.resolver.lookup(name.clone(), family);
        let (v4, v6) = (pin!(ask(RecordType::A)), pin!(ask(RecordType::AAAA)));
        let (first, second) = select(v4, v6).await.factor_first();
        let found = match first {
            Ok(first) => addresses(
                [Some(first), timeout(SECOND_FAMILY_WAIT, second).await.ok().and_then(Result::ok)]
                    .into_iter()
                    .flatten(),
            ),
            Err(_) => match second.await {
                Err(error) if !error.is_no_records_found() => {
                    return Err(format!("cannot resolve {name}: {error}").into());
                }
                second => addresses(second),
            },
        };
        if found.is_empty() { Err(format!("{name} has no address in DNS").into()) } else { Ok(found) }
    }
}

fn addresses(lookups: impl IntoIterator<Item = Lookup>) -> Vec<IpAddr> {
    let of_one = |lookup: Lookup| {
        lookup.answers().iter().filter_map(|record| record.data.ip_addr()).collect::<Vec<_>>()
    };
    lookups.into_iter().flat_map(of_one).collect()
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
        assert_eq!(resolve(true).await.err().unwrap().downcast_ref(), Some(&guard::Refusal::NotPublic));
    }
}
