//! Makes each part of a server from its settings.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwapOption;
use bytes::Bytes;

use crate::api::access::{Access, Tokens};
use crate::api::{Api, Reports, SyncStatus};
use crate::app::backends::Backends;
use crate::config::{Reload, Settings, TlsMode, Users, Watched, hostname};
use crate::images::DockerEngine;
use crate::net::{Authority, Tls};
use crate::oci::Host;
use crate::policy::Surroundings;
use crate::proxy::ProxyOptions;
use crate::proxy::download::DownloadOptions;
use crate::registry::builds::Builds;
use crate::registry::writer::{Writer, Writes};
use crate::registry::{AccessOptions, PolicyOptions, Reader};
use crate::routing::Resolver;
use crate::storage::disk::Store;
use crate::tiers::peer::{PeerIdentity, Peers};
use crate::upstream::docker::DockerClient;
use crate::util::task::Tasks;

pub fn api(
    settings: &Settings,
    store: &Arc<Store>,
    routing: &Arc<Watched<Resolver>>,
    Backends { hosted, tiers }: Backends,
    tasks: &Tasks,
) -> Result<Api> {
    let (flags, security) = (&settings.flags, &settings.flags.security);
    if !(flags.dial.offline && flags.read_only) {
        store.dir.require_writable()?;
    }
    let users = security
        .htpasswd
        .clone()
        .map(|path| Watched::new("htpasswd", move || Users::load(&path)))
        .transpose()?;
    let mut configuration: Vec<Arc<dyn Reload>> = vec![routing.clone()];
    configuration.extend(users.clone().map(|users| users as Arc<dyn Reload>));
    let surroundings = Surroundings {
        has_no_logins: !security.requires_login(),
        anonymous_pull: security.anonymous_pull,
        ..Surroundings::default()
    };
    let policy = PolicyOptions::follow(&flags.routing.policy, surroundings)?;
    configuration.push(policy.file.clone());
    let options = ProxyOptions {
        tag_ttl: flags.tag_ttl,
        strict_tags: flags.strict_tags,
        prefetch: !flags.no_prefetch,
        complete_images: flags.complete_images,
        offline: flags.dial.offline,
        upstream_timeout: flags.dial.upstream_timeout,
        downloads: DownloadOptions {
            bytes_per_second: flags.bandwidth_limit.map(|rate| rate.0),
            parallel_ranges: !flags.no_parallel_ranges,
            forwards_ranges: !flags.verify_ranges,
        },
    };
    let (mut reader, private) =
        (Reader::new(store, hosted, tiers, routing, policy, options, tasks)?, &flags.private);
    if private.forward_credentials {
        reader.forward_credentials(
            AccessOptions { ttl: private.access_ttl, grace: private.access_grace },
            tasks,
        )?;
    }
    if let Some(socket) = &flags.docker_socket {
        let client = Arc::new(DockerClient::new(socket)?);
        reader.builds = Some(Builds::new(DockerEngine::new(client.clone(), store)));
        // Not fatal: a restart of Docker takes away the socket's permissions, and pulls must go on.
        tasks.spawn("Docker check", async move {
            client.ping().await.inspect_err(|error| tracing::warn!(%error, "Docker's images are not served"))
        });
    }
    let (reader, tokens) = (Arc::new(reader), Arc::new(Tokens::new()?));
    let access =
        security.requires_login().then(|| Access::new(users, security.anonymous_pull, tokens.clone()));
    let writes = if flags.read_only {
        Writes::ReadOnly
    } else if flags.dial.offline && !flags.allow_push && !security.requires_login() {
        Writes::Offline
    } else if settings.allow_delete {
        Writes::Allowed
    } else {
        Writes::NoDeletes
    };
    Ok(Api {
        writer: Writer::new(store.clone(), reader.clone(), writes),
        upstreams: reader.upstreams.clone(),
        reader,
        store: store.clone(),
        authority: Default::default(),
        peers: None,
        access: access.transpose()?,
        tokens,
        forwards_credentials: private.forward_credentials,
        configuration,
        reports: Arc::new(Reports::new(tasks)),
        sync: flags.sync.as_ref().map(|_| Arc::new(SyncStatus::new())),
        tasks: tasks.clone(),
        client_timeout: flags.client_timeout,
    })
}

/// Where our own CA is, if there is one.
pub fn authority_directory(settings: &Settings) -> Option<PathBuf> {
    settings.flags.security.uses_own_authority().then(|| settings.data_dir.join("tls"))
}

/// How to speak TLS. Each load puts the certificate of our own CA in `published`.
pub fn tls(settings: &Settings, published: Arc<ArcSwapOption<Bytes>>) -> Result<Option<Arc<Watched<Tls>>>> {
    let (flags, directory) = (settings.flags.security.clone(), authority_directory(settings));
    if flags.tls == TlsMode::Off {
        return Ok(None);
    }
    let names: Vec<Host> = settings.flags.routing.alias.iter().cloned().chain(hostname().parse()).collect();
    let may_be_read_only = settings.flags.dial.offline && settings.flags.read_only;
    let temporary =
        directory.as_deref().filter(|_| may_be_read_only).and_then(temporary_authority).map(Arc::new);
    let load = move || {
        let authority = match &temporary {
            Some(temporary) => Some(temporary.clone()),
            None => directory.as_deref().map(Authority::open).transpose()?.map(Arc::new),
        };
        let tls = Tls::new(&flags, authority.as_ref(), &names)?;
        published.store(authority.map(|authority| Arc::new(authority.pem.clone().into())));
        Ok((tls, Vec::new()))
    };
    Watched::new("tls", load).map(Some)
}

/// A CA for this process alone, if the data directory has none that it can use and is read-only.
fn temporary_authority(directory: &Path) -> Option<Authority> {
    let is_writable = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
    if directory.parent().is_some_and(is_writable) || Authority::open(directory).is_ok() {
        return None;
    }
    // A container with a read-only root still has the second.
    let scratch = tempfile::tempdir().or_else(|_| tempfile::tempdir_in("/dev/shm")).ok()?;
    let authority = Authority::open(&scratch.path().join("tls")).ok()?;
    tracing::warn!(
        "the data directory is read-only and has no usable CA, so TLS uses one that lasts until the next start"
    );
    Some(authority)
}

pub async fn peers(
    settings: &Settings,
    listening: &[SocketAddr],
    tasks: &Tasks,
) -> Result<Option<Arc<Peers>>> {
    let flags = &settings.flags;
    let (Some(secret_file), Some(&first)) = (flags.peers.peer_secret_file.clone(), listening.first()) else {
        return Ok(None);
    };
    let identity = Watched::new("peer-secret", move || Ok((PeerIdentity::load(&secret_file)?, Vec::new())))?;
    Peers::start(&flags.peers, identity, first, flags.dial.upstream_timeout, tasks).await.map(Some)
}
