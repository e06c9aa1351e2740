//! Connections that pullgate makes: HTTP clients with its own DNS, TLS and proxy settings.

mod dns;
mod guard;
mod proxy;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use reqwest::Client;
use url::Url;

use self::dns::Dialling;
pub use self::dns::Dns;
pub use self::guard::GuardError;
#[cfg(any(test, fuzzing))]
pub use self::proxy::NoProxy;
pub use self::proxy::{Proxies, proxy_label};
pub use self::tls::client_config;
use crate::config::TlsSettings;

/// Below the minute after which load balancers and NAT gateways tend to forget a connection.
const POOL_IDLE_TIME: Duration = Duration::from_secs(50);
/// Each reload brings new TLS settings, and so new clients.
const MAX_CLIENTS: usize = 128;
const POOL_IDLE_PER_HOST: usize = 32;
/// Behind a proxy there may be no DNS at all, and each request would wait for it.
const PROXIED_LOOKUP_TIME: Duration = Duration::from_secs(1);

/// Clients do not share connections, so one that was never checked cannot serve a guarded request.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ClientKey {
    /// The address of the settings, which the client keeps alive.
    tls: Option<usize>,
    proxy: Option<Url>,
    guarded: bool,
}

pub struct Dialer {
    clients: Cache<ClientKey, Client>,
    pub proxies: Proxies,
    pub dns: Dns,
    /// For the guard's look at a name that a proxy will dial.
    proxied_dns: Dns,
    connect_timeout: Duration,
}

impl Dialer {
    pub fn new(proxies: Proxies, connect_timeout: Duration) -> Self {
        // DNS gives up first, so that the error names it.
        Self {
            clients: Cache::new(MAX_CLIENTS),
            proxies,
            dns: Dns::new(connect_timeout * 4 / 5),
            proxied_dns: Dns::new(PROXIED_LOOKUP_TIME),
            connect_timeout,
        }
    }

    /// The address guard, as far as it can be applied before a connection is made.
    pub async fn check(&self, url: &Url) -> Result<(), GuardError> {
        guard::check_url(url)?;
        // The proxy does the dialling. A name that does not resolve here is left to it.
        if self.proxies.choose(url).is_some()
            && let Some(name) = url.domain()
            && let Ok(addresses) = self.proxied_dns.lookup(name).await
        {
            guard::check_addresses(&addresses)?;
        }
        Ok(())
    }

    /// A `guarded` client dials only public addresses. Its URL must have passed [`Self::check`].
    pub fn client(
        &self,
        url: &Url,
        tls: Option<&Arc<TlsSettings>>,
        guarded: bool,
    ) -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
        let proxy = self.proxies.choose(url);
        let guarded = guarded && proxy.is_none();
        let key = ClientKey { tls: tls.map(|tls| Arc::as_ptr(tls).addr()), proxy: proxy.cloned(), guarded };
        let build = || -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
            let builder = Client::builder()
                .tls_backend_preconfigured(client_config(tls.cloned())?)
                .dns_resolver(Dialling { dns: self.dns.clone(), guarded })
                .redirect(reqwest::redirect::Policy::none())
                .user_agent(concat!("pullgate/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(self.connect_timeout)
                .pool_idle_timeout(POOL_IDLE_TIME)
                .pool_max_idle_per_host(POOL_IDLE_PER_HOST)
                .http1_allow_obsolete_multiline_headers_in_responses(true)
                .http1_allow_spaces_after_header_name_in_responses(true)
                .http1_ignore_invalid_headers_in_responses(true)
                .no_proxy();
            Ok(match proxy {
                Some(proxy) => builder.proxy(reqwest::Proxy::all(proxy.clone())?).build()?,
                None => builder.build()?,
            })
        };
        self.clients.get_or_insert_with(&key, build)
    }
}

/// An error with its causes, since the outermost rarely says what happened.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<String> =
        std::iter::successors(Some(error), |it| it.source()).map(|it| it.to_string()).collect();
    parts.dedup();
    parts.retain(|part| !part.starts_with("client error (") && part != "error sending request");
    parts.join(": ")
}
