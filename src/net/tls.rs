//! The server's side of TLS: which certificate a client is shown.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use quick_cache::sync::Cache;
use rustls::ServerConfig;
use rustls::server::danger::ClientCertVerifier;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::StartHandshake;
use tokio_rustls::server::TlsStream;

use super::authority::{Authority, check_dates};
use super::client_certificates;
use crate::config::{Identity, SecurityFlags};
use crate::oci::Host;

/// Clients can ask for any number of names under `.localhost`.
const MAX_CERTIFICATES: usize = 64;
const REISSUE_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

pub enum Tls {
    Supplied(Arc<ServerConfig>),
    Automatic(Box<Issuer>),
}

pub struct Issuer {
    authority: Arc<Authority>,
    clients: Arc<dyn ClientCertVerifier>,
    /// In every certificate.
    names: Vec<String>,
    /// By the address dialled, and the name asked for if it is under `.localhost`.
    issued: Cache<(IpAddr, Option<String>), (SystemTime, Arc<ServerConfig>)>,
}

impl Tls {
    /// Serves the operator's certificate, or else ones from `authority` for loopback, the address
    /// dialled, and `own_names`.
    pub fn new(
        flags: &SecurityFlags,
        authority: Option<&Arc<Authority>>,
        own_names: &[Host],
    ) -> anyhow::Result<Self> {
        let clients = client_certificates::verifier(flags.client_authorities()?)?;
        if let Some(identity) = flags.identity()? {
            identity.leaf().into_iter().for_each(check_dates);
            return server_config(&identity, clients).map(Self::Supplied);
        }
        let authority = authority.context("there is no certificate to serve")?.clone();
        let own_names = own_names.iter().map(|host| host.name().trim_matches(['[', ']']));
        let names =
            ["localhost", "127.0.0.1", "::1"].into_iter().chain(own_names).map(str::to_owned).collect();
        Ok(Self::Automatic(Box::new(Issuer {
            authority,
            clients,
            names,
            issued: Cache::new(MAX_CERTIFICATES),
        })))
    }

    pub fn needs_renewal(&self) -> bool {
        matches!(self, Self::Automatic(issuer) if issuer.authority.needs_renewal())
    }

    pub(super) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        handshake: StartHandshake<S>,
        local: IpAddr,
        offer_http2: bool,
    ) -> io::Result<TlsStream<S>> {
        let mut config = match self {
            Self::Supplied(config) => config.clone(),
            Self::Automatic(issuer) => {
                issuer.config(local, handshake.client_hello().server_name()).map_err(io::Error::other)?
            }
        };
        if !offer_http2 {
            Arc::make_mut(&mut config).alpn_protocols.clear();
        }
        handshake.into_stream(config).await
    }
}

impl Issuer {
    /// A name under `.localhost` can only mean the client's own machine, and wildcards do not cover
    /// it, so it is signed on demand. No other name that a client asks for is.
    fn config(&self, local: IpAddr, asked: Option<&str>) -> anyhow::Result<Arc<ServerConfig>> {
        let asked = asked.and_then(|name| name.parse::<Host>().ok()).filter(Host::is_localhost_name);
        let key = (local.to_canonical(), asked.map(|host| host.name().to_owned()));
        // By the wall clock, since that is what clients check it against.
        if let Some((_, config)) =
            self.issued.get(&key).filter(|(when, _)| when.elapsed().is_ok_and(|age| age < REISSUE_AFTER))
        {
            return Ok(config);
        }
        let mut names: Vec<String> =
            self.names.iter().cloned().chain([key.0.to_string()]).chain(key.1.clone()).collect();
        names.sort();
        names.dedup();
        let config = server_config(&self.authority.issue(names)?, self.clients.clone())?;
        self.issued.insert(key, (SystemTime::now(), config.clone()));
        Ok(config)
    }
}

fn server_config(
    identity: &Identity,
    clients: Arc<dyn ClientCertVerifier>,
) -> anyhow::Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let mut config = builder
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_cert_resolver(identity.resolver());
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
