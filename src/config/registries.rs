//! Where each registry is pulled from, and how each host is spoken to.

use std::collections::HashMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::{DockerConfig, Endpoint, Rewrites, Secret, TlsSettings};
use crate::oci::Host;

#[derive(Debug, Default)]
pub struct Registries {
    /// By registry, with Docker Hub under `docker.io`.
    pub mirrors: HashMap<Host, Mirror, ahash::RandomState>,
    /// The `"*"` entry.
    pub wildcard: Option<Mirror>,
    /// By the `host[:port]` of an endpoint.
    pub configs: HashMap<Host, Arc<HostConfig>>,
    /// The certificates of `configs."*"`.
    pub wildcard_config: Option<Arc<HostConfig>>,
    /// Logins for hosts that have none under `configs`. Being named here does not list a host.
    pub docker: DockerConfig,
}

#[derive(Clone, Debug, Default)]
pub struct Mirror {
    pub endpoints: Vec<Endpoint>,
    pub rewrites: Rewrites,
    /// Stands in for `registry:2` as a proxy, which asks one upstream for each name as it was typed.
    pub verbatim: bool,
}

impl Mirror {
    /// Whether the endpoint at `index` is the registry itself as the last resort, which gets no rewrite.
    pub fn is_fallback(&self, index: usize, registry: &Host) -> bool {
        let is_default =
            |endpoint: &Endpoint| endpoint.is_default_of(registry) && endpoint.has_assumed_scheme();
        index > 0 && index + 1 == self.endpoints.len() && is_default(&self.endpoints[index])
    }
}

#[derive(Clone, Debug, Default)]
pub struct HostConfig {
    pub credentials: Option<Credentials>,
    pub tls: Option<Arc<TlsSettings>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Credentials {
    Password {
        username: String,
        password: Secret,
    },
    /// An OAuth refresh token, good only at the token endpoint.
    IdentityToken(Secret),
}

impl Credentials {
    /// From the base64 of `user:password`.
    pub fn from_base64(encoded: &str) -> Option<Self> {
        let encoded: String = encoded.split_whitespace().collect();
        let decoded = String::from_utf8(STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?).ok()?;
        // `echo user:password | base64` leaves a line break.
        let (username, password) = decoded.trim_end_matches(['\r', '\n']).split_once(':')?;
        Some(Self::Password { username: username.to_owned(), password: Secret::new(password) })
    }
}

impl Registries {
    pub fn has_credentials(&self) -> bool {
        !self.docker.is_empty() || self.configs.values().any(|config| config.credentials.is_some())
    }

    /// The registries under `mirrors`. `None` if `"*"` stands for all.
    pub fn mirrored_hosts(&self) -> Option<Vec<Host>> {
        self.wildcard.is_none().then(|| self.mirrors.keys().cloned().collect())
    }

    /// The settings for an endpoint on `host`. As in k3s, a registry that has none of its own gets those of `"*"`,
    /// and a mirror does not.
    pub fn config_for(&self, host: &Host) -> Option<&Arc<HostConfig>> {
        let named = self.named_config(host);
        let has_settings = named.is_some_and(|config| config.credentials.is_some() || config.tls.is_some());
        self.wildcard_config.as_ref().filter(|_| !has_settings && !self.is_only_a_mirror(host)).or(named)
    }

    /// Whether `host` is an endpoint of other registries, and not named as a registry itself.
    fn is_only_a_mirror(&self, host: &Host) -> bool {
        !host.is_docker_hub()
            && !self.mirrors.contains_key(host)
            && self.endpoints().any(|endpoint| endpoint.host() == host)
    }

    /// The entry under `configs` that names `host`. Keys match literally, except among Docker Hub's names.
    pub fn named_config(&self, host: &Host) -> Option<&Arc<HostConfig>> {
        self.configs.get(host).or_else(|| {
            let hub = self.configs.iter().filter(|(key, _)| host.is_docker_hub() && key.is_docker_hub());
            hub.min_by_key(|(key, _)| *key).map(|(_, config)| config)
        })
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.mirrors.values().chain(&self.wildcard).flat_map(|mirror| &mirror.endpoints)
    }

    /// Whether the operator has named this registry, and so allows it to be anywhere.
    pub fn lists(&self, registry: &Host) -> bool {
        self.mirrors.contains_key(registry)
            || self.named_config(registry).is_some()
            || self.endpoints().any(|endpoint| endpoint.is_on(registry))
    }

    /// Applies `REGISTRY_PROXY_REMOTEURL` and its login, wherever the file does not say otherwise.
    pub fn add_proxy_remote(&mut self, remote: Endpoint, credentials: Option<Credentials>) {
        let host = remote.host().clone();
        let mut config = self.config_for(&host).map(|config| HostConfig::clone(config)).unwrap_or_default();
        config.credentials = config.credentials.or(credentials);
        self.configs.insert(host.clone(), Arc::new(config));

        let verbatim = !host.is_docker_hub();
        for registry in [Host::docker_hub(), host.canonical()] {
            let mirror = self.mirrors.entry(registry).or_default();
            if mirror.endpoints.is_empty() {
                mirror.endpoints.push(remote.clone());
                mirror.verbatim = verbatim;
            }
        }
    }
}
