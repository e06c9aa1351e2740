//! Name resolution that works in a static binary, where glibc's can crash.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{LookupIpStrategy, ResolverConfig};
use parking_lot::Mutex;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::time::Instant;

use super::guard;

/// A laptop changes networks, and a machine may start without one.
const CONFIGURATION_LIFETIME: Duration = Duration::from_secs(10);

type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Default)]
pub struct Dns(Arc<Mutex<Option<(Instant, TokioResolver)>>>);

impl Dns {
    pub async fn lookup(&self, name: &str) -> Result<Vec<IpAddr>, Error> {
        match self.resolver().await?.lookup_ip(name).await {
            Ok(found) => Ok(found.iter().collect()),
            Err(error) if error.is_no_records_found() => Err(format!("{name} has no address in DNS").into()),
            Err(error) => Err(format!("cannot resolve {name}: {error}").into()),
        }
    }

    async fn resolver(&self) -> Result<TokioResolver, Error> {
        if let Some((built, resolver)) = &*self.0.lock()
            && built.elapsed() < CONFIGURATION_LIFETIME
        {
            return Ok(resolver.clone());
        }
        let resolver = crate::task::blocking(from_system_configuration).await?;
        *self.0.lock() = Some((Instant::now(), resolver.clone()));
        Ok(resolver)
    }
}

fn from_system_configuration() -> Result<TokioResolver, Error> {
    // Without name servers there is still /etc/hosts. Never fall back to a public resolver.
    let mut builder = TokioResolver::builder_tokio().unwrap_or_else(|_| {
        TokioResolver::builder_with_config(ResolverConfig::from_name_servers(Vec::new()), Default::default())
    });
    let options = builder.options_mut();
    options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    options.negative_max_ttl = Some(Duration::from_secs(1));
    Ok(builder.build()?)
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
        let resolve =
            |guarded| Dialling { dns: Dns::default(), guarded }.resolve("localhost".parse().unwrap());
        assert!(resolve(false).await.unwrap().any(|address| address.ip().is_loopback()));
        assert_eq!(resolve(true).await.err().unwrap().downcast_ref(), Some(&guard::Refusal::NotPublic));
    }
}
