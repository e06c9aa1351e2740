//! One HTTP request to one URL, by the right proxy and TLS settings, past the address guard.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, Method};
use quick_cache::sync::Cache;
use reqwest::{Client, Response};
use tokio::time::timeout;
use url::Url;

use super::dns::{Dialling, Dns};
use super::failure::{Cause, Failure, chain};
use super::guard::{self, Refusal};
use super::proxy::Proxies;
use crate::config::TlsSettings;

/// Below the minute after which load balancers and NAT gateways tend to forget a connection.
const POOL_IDLE_TIME: Duration = Duration::from_secs(50);
/// Each reload brings new TLS settings, and so new clients.
const MAX_CLIENTS: usize = 128;
const POOL_IDLE_PER_HOST: usize = 32;
/// Behind a proxy there may be no DNS at all, and each request would wait for it.
const PROXIED_LOOKUP_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
}

impl Request {
    pub fn get(url: Url) -> Self {
        Self { method: Method::GET, url, headers: HeaderMap::new(), body: None }
    }
}

/// How a request may travel.
pub struct Path {
    pub tls: Option<Arc<TlsSettings>>,
    pub guarded: bool,
    pub time_limit: Duration,
}

/// Clients do not share connections, so one that was never checked cannot serve a guarded request.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ClientKey {
    /// The address of the settings, which the client keeps alive.
    tls: Option<usize>,
    proxy: Option<Url>,
    guarded: bool,
}

pub struct Transport {
    clients: Cache<ClientKey, Client>,
    pub proxies: Proxies,
    pub dns: Dns,
    /// For the guard's look at a name that a proxy will dial.
    proxied_dns: Dns,
    connect_timeout: Duration,
}

impl Transport {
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

    pub async fn send(&self, request: Request, path: &Path) -> Result<Response, Failure> {
        let url = &request.url;
        let proxy = self.proxies.choose(url);
        if path.guarded {
            self.check(url, proxy.is_some()).await.map_err(|refusal| refused(url, &refusal))?;
        }
        let client =
            self.client(path, proxy).map_err(|error| Failure::at(url, Cause::Broken, chain(&*error)))?;
        let proxy_name = proxy.map(super::proxy::label);
        tracing::debug!(method = %request.method, url = super::failure::without_secrets(url), proxy = proxy_name, "asking");

        let once = || {
            let builder =
                client.request(request.method.clone(), url.clone()).headers(request.headers.clone());
            request.body.iter().fold(builder, |builder, body| builder.body(body.clone())).send()
        };
        let sent = async {
            match once().await {
                // The server may have closed a pooled connection just as it was reused.
                Err(error) if !error.is_connect() && !error.is_timeout() => once().await,
                result => result,
            }
        };
        let through = proxy_name.map(|proxy| format!(" (through the proxy {proxy})")).unwrap_or_default();
        match timeout(path.time_limit, sent).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) => Err(explain(url, error.without_url(), &through)),
            Err(_) => {
                Err(Failure::at(url, Cause::Silent, format!("no answer in {:?}{through}", path.time_limit)))
            }
        }
    }

    /// A client for a URL that the operator chose, and so needs no guard.
    pub fn trusting_client(
        &self,
        url: &Url,
        tls: Option<Arc<TlsSettings>>,
    ) -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
        self.client(&Path { tls, guarded: false, time_limit: self.connect_timeout }, self.proxies.choose(url))
    }

    async fn check(&self, url: &Url, proxied: bool) -> Result<(), Refusal> {
        guard::check_url(url)?;
        // The proxy does the dialling. A name that does not resolve here is left to it.
        if proxied
            && let Some(name) = url.domain()
            && let Ok(addresses) = self.proxied_dns.lookup(name).await
        {
            guard::check_addresses(&addresses)?;
        }
        Ok(())
    }

    fn client(
        &self,
        path: &Path,
        proxy: Option<&Url>,
    ) -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
        let guarded = path.guarded && proxy.is_none();
        let key = ClientKey {
            tls: path.tls.as_ref().map(|tls| Arc::as_ptr(tls).addr()),
            proxy: proxy.cloned(),
            guarded,
        };
        let build = || -> Result<Client, Box<dyn std::error::Error + Send + Sync>> {
            let builder = Client::builder()
                .tls_backend_preconfigured(super::tls::client_config(path.tls.clone())?)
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

fn refused(url: &Url, refusal: &Refusal) -> Failure {
    Failure::at(url, Cause::Guarded, format!("refused: {refusal}"))
}

fn explain(url: &Url, error: reqwest::Error, through: &str) -> Failure {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref()) {
        return refused(url, refusal);
    }
    let text = chain(&error);
    let advice = if text.contains("UnknownIssuer") {
        " (unknown issuer: give its CA as configs.<host>.tls.ca_file)"
    } else if text.contains("InvalidContentType") {
        " (it does not speak TLS: is it plain HTTP? Then write the endpoint with http://)"
    } else if text.contains("invalid HTTP version") {
        " (it does not speak plain HTTP: should the endpoint start with https://?)"
    } else {
        ""
    };
    let cause = if error.is_timeout() { Cause::Silent } else { Cause::Broken };
    Failure::at(url, cause, format!("{text}{advice}{through}"))
}
