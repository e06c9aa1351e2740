//! Puts the parts together, runs them, and takes them down in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::api::Api;
use crate::config::{Settings, Size, TlsMode};
use crate::fill::Fills;
use crate::listen::{self, Authority, Server, Tls};
use crate::oci::Host;
use crate::pull::{Policy, Puller};
use crate::push::{Pusher, Writes};
use crate::resolve::Resolver;
use crate::store::{Limits, Store};
use crate::upstream::Upstreams;
use crate::{admin, maintenance};

/// Enough to keep a disk busy. More only queue inside the kernel, with a stack each.
const MAX_BLOCKING_THREADS: usize = 64;
/// How long disk work in progress gets once everything else has stopped.
const DISK_GRACE: Duration = Duration::from_secs(3);

/// Serves until SIGTERM or SIGINT.
pub fn run(settings: &Settings) -> Result<()> {
    let limits = Limits {
        cache_size: settings.flags.cache_size.0,
        min_free: settings.flags.min_free.map(|size| size.0),
    };
    let store = Store::open(&settings.data_dir, limits)?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let served = runtime.block_on(serve(settings, &store));
    // Downloads are dropped where they stand, and resumed by the next request for them.
    runtime.shutdown_timeout(DISK_GRACE);
    store.save_recency();
    served
}

async fn serve(settings: &Settings, store: &Arc<Store>) -> Result<()> {
    let flags = &settings.flags;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // Operators send it to mean "reload", and by default it would end the process.
    let _hang_up = signal(SignalKind::hangup())?;
    let mut stop_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };

    let listeners = listen::bind(&settings.listen)?;
    let addresses: Vec<SocketAddr> = listeners.iter().map(|listener| listener.address).collect();
    let hostname = rustix::system::uname().nodename().to_string_lossy().to_ascii_lowercase();
    let (tls, authority) = tls(settings, &hostname)?;
    let api = assemble(settings, store, hostname, authority)?;
    let options = listen::Options {
        tls,
        client_timeout: flags.client_timeout,
        max_connections: flags.max_connections as usize,
        sendfile: !flags.no_sendfile,
    };
    let server = Server::start(Arc::new(api), listeners, options).context("cannot start listening")?;
    let _admin = admin::listen(store.clone())
        .inspect_err(|error| tracing::warn!(%error, "commands cannot reach this server"));
    let stopping = CancellationToken::new();
    maintenance::start(store, flags.gc_grace, flags.scrub_interval, &stopping);
    announce(settings, store, &addresses);

    stop_signal().await;
    tracing::info!("draining");
    stopping.cancel();
    tokio::select! {
        () = server.drain() => tracing::info!("stopped"),
        () = tokio::time::sleep(flags.drain_timeout) => tracing::warn!("stopped with requests in progress, after --drain-timeout"),
        () = stop_signal() => tracing::warn!("stopped with requests in progress, on a second signal"),
    }
    Ok(())
}

/// How to speak TLS, and the PEM of our own CA if there is one.
fn tls(settings: &Settings, hostname: &str) -> Result<(Option<Tls>, Option<String>)> {
    Ok(match (&settings.identity, settings.flags.tls) {
        (Some(identity), _) => (Some(Tls::supplied(identity)?), None),
        (None, TlsMode::Off) => (None, None),
        (None, TlsMode::Auto) => {
            let authority = Authority::open(&settings.data_dir.join("tls"))?;
            let (pem, names) =
                (authority.pem.clone(), settings.flags.alias.iter().cloned().chain(hostname.parse::<Host>()));
            (Some(Tls::automatic(authority, names)), Some(pem))
        }
    })
}

fn assemble(
    settings: &Settings,
    store: &Arc<Store>,
    hostname: String,
    authority: Option<String>,
) -> Result<Api> {
    let flags = &settings.flags;
    let upstreams = Arc::new(Upstreams::new(settings.registries.clone(), flags.upstream_timeout)?);
    let fills = Fills::new(
        store.clone(),
        upstreams.clone(),
        flags.bandwidth_limit.map(|rate| rate.0),
        !flags.no_parallel_ranges,
    );
    let resolver = Resolver {
        registries: settings.registries.clone(),
        aliases: flags.alias.clone(),
        hostname,
        local: flags.local.clone(),
        no_default_endpoint: flags.no_default_endpoint,
    };
    let policy = Policy {
        tag_ttl: flags.tag_ttl,
        strict_tags: flags.strict_tags,
        offline: flags.offline,
        prefetch: !flags.no_prefetch,
    };
    let puller = Arc::new(Puller::new(store.clone(), upstreams.clone(), Arc::new(fills), resolver, policy));
    let writes = if flags.read_only {
        Writes::ReadOnly
    } else if flags.offline && !flags.allow_push {
        Writes::Offline
    } else if settings.allow_delete {
        Writes::Allowed
    } else {
        Writes::NoDeletes
    };
    Ok(Api {
        pusher: Pusher::new(store.clone(), puller.clone(), writes),
        puller,
        store: store.clone(),
        upstreams,
        authority: authority.map(Into::into),
        client_timeout: flags.client_timeout,
    })
}

fn announce(settings: &Settings, store: &Store, addresses: &[SocketAddr]) {
    settings.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let has_login = settings.registries.configs.values().any(|config| config.credentials.is_some());
    if has_login && addresses.iter().any(|address| !address.ip().is_loopback()) {
        tracing::warn!(
            "upstream credentials meet an open listener: anyone who can reach it can pull what they allow"
        );
    }
    let (cached, cap) = (Size(store.cached_bytes()), Size(store.cache_size()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %cached, %cap, "storing in {}", store.directory().display());
    if settings.data_dir.join("docker/registry/v2").exists() {
        tracing::warn!(
            "the registry:2 data in this directory is left untouched and is not served; push those images again"
        );
    }

    // `0.0.0.0` is not an address to give anyone.
    let shown = |address: &SocketAddr| {
        if address.ip().is_unspecified() { format!(":{}", address.port()) } else { address.to_string() }
    };
    let mut places: Vec<String> = addresses.iter().map(shown).collect();
    places.dedup();
    places.iter().for_each(|place| tracing::info!("listening on {place}"));
    if let Some(first) = addresses.first() {
        let is_localhost = first.ip().is_unspecified() || first.ip() == std::net::Ipv4Addr::LOCALHOST;
        let name = if is_localhost { format!("localhost:{}", first.port()) } else { first.to_string() };
        tracing::info!("try it: docker pull {name}/library/alpine");
    }
}
