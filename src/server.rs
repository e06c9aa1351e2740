//! Puts the parts together, runs them, and takes them down in order.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwapOption;
use bytes::Bytes;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::api::{Api, Board};
use crate::bucket::Bucket;
use crate::config::{Reload, Settings, Size, TlsMode, Users, Watched, hostname};
use crate::fill::Fills;
use crate::listen::{self, Authority, Protocol, Server, Tls};
use crate::nearby::Nearby;
use crate::oci::Host;
use crate::peer::{Answers, Identity, Peers};
use crate::pull::{Policy, Puller};
use crate::push::{Pusher, Writes};
use crate::replica::Replica;
use crate::resolve::Resolver;
use crate::store::{Limits, Store};
use crate::task::blocking;
use crate::upstream::Upstreams;
use crate::{admin, maintenance};

/// Enough to keep a disk busy. More only queue inside the kernel, with a stack each.
const MAX_BLOCKING_THREADS: usize = 64;
/// A turn of a download moves hundreds of kilobytes, so the default of 61 keeps new requests waiting.
const TASKS_BETWEEN_SOCKET_POLLS: u32 = 15;
/// How long disk work in progress gets once everything else has stopped.
const DISK_GRACE: Duration = Duration::from_secs(3);
const FILE_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Serves until SIGTERM or SIGINT.
pub fn run(settings: &Settings) -> Result<()> {
    let routing = Resolver::following(&settings.flags.routing)?;
    let store = Store::open(&settings.data_dir, Limits::from(&settings.flags.cache))?;
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .event_interval(TASKS_BETWEEN_SOCKET_POLLS)
        .enable_all()
        .build()?;
    let served = runtime.block_on(serve(settings, &store, &routing));
    // Downloads are dropped where they stand, and resumed by the next request for them.
    runtime.shutdown_timeout(DISK_GRACE);
    store.save_recency();
    store.save_history(true);
    served
}

async fn serve(settings: &Settings, store: &Arc<Store>, routing: &Arc<Watched<Resolver>>) -> Result<()> {
    let flags = &settings.flags;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hang_up = signal(SignalKind::hangup())?;
    let mut stop_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };

    let listeners = listen::bind(&settings.listen)?;
    let addresses: Vec<SocketAddr> = listeners.iter().map(|listener| listener.address).collect();
    let bucket = tokio::select! {
        bucket = Bucket::for_server(flags.bucket(), store, flags.dial.upstream_timeout, flags.gc_grace) => bucket?,
        () = stop_signal() => return Ok(()),
    };
    let peers = peers(settings, &addresses).await?;
    let nearby = peers.clone().map(|it| it as Arc<dyn Nearby>).or(bucket.clone().map(|it| it as _));
    let mut api = assemble(settings, store, routing, nearby, bucket.clone())?;
    api.configuration.extend(peers.iter().map(|peers| peers.identity.clone() as Arc<dyn Reload>));
    let answers = peers.map(|peers| Answers::new(peers, api.puller.clone(), store.clone()));
    let tls = tls(settings, api.authority.clone())?;
    api.configuration.extend(tls.clone().map(|tls| tls as Arc<dyn Reload>));
    tokio::spawn(follow_files(api.configuration.clone(), hang_up));
    let api = Arc::new(api);
    if let Some(bucket) = bucket.clone() {
        let authority = authority_directory(settings).zip(tls.clone().map(|tls| tls as Arc<dyn Reload>));
        Replica { bucket, api: api.clone(), authority }.start().await;
    }
    let options = listen::Options {
        other_protocol: answers.map(|answers| Arc::new(answers) as Arc<dyn Protocol>),
        tls,
        client_timeout: flags.client_timeout,
        max_connections: flags.max_connections as usize,
        sendfile: !flags.no_sendfile,
    };
    let puller = api.puller.clone();
    let server = Server::start(api, listeners, options).context("cannot start listening")?;
    let _admin = admin::listen(store.clone(), puller)
        .inspect_err(|error| tracing::warn!(%error, "commands cannot reach this server"));
    let stopping = CancellationToken::new();
    maintenance::start(store, flags.gc_grace, flags.scrub_interval, &stopping);
    announce(settings, store, &routing.get(), &addresses);
    crate::systemd::report_ready();

    stop_signal().await;
    tracing::info!("draining");
    stopping.cancel();
    let drained = async {
        server.drain().await;
        // The disk may go with this process.
        if let Some(bucket) = &bucket {
            bucket.flush().await;
        }
    };
    tokio::select! {
        () = drained => tracing::info!("stopped"),
        () = tokio::time::sleep(flags.drain_timeout) => tracing::warn!("stopped with requests in progress, after --drain-timeout"),
        () = stop_signal() => tracing::warn!("stopped with requests in progress, on a second signal"),
    }
    Ok(())
}

async fn follow_files(configuration: Vec<Arc<dyn Reload>>, mut hang_up: Signal) {
    loop {
        let forced = tokio::time::timeout(FILE_POLL_INTERVAL, hang_up.recv()).await.is_ok();
        let configuration = configuration.clone();
        blocking(move || configuration.iter().for_each(|files| files.reload(forced))).await;
    }
}

type WatchedTls = Arc<Watched<Tls>>;

/// Where our own CA is, if there is one.
fn authority_directory(settings: &Settings) -> Option<PathBuf> {
    let flags = &settings.flags.security;
    (flags.tls != TlsMode::Off && flags.uses_own_authority()).then(|| settings.data_dir.join("tls"))
}

/// How to speak TLS. Each load puts the certificate of our own CA in `published`.
fn tls(settings: &Settings, published: Arc<ArcSwapOption<Bytes>>) -> Result<Option<WatchedTls>> {
    let (flags, directory) = (settings.flags.security.clone(), authority_directory(settings));
    if flags.tls == TlsMode::Off {
        return Ok(None);
    }
    let names: Vec<Host> = settings.flags.routing.alias.iter().cloned().chain(hostname().parse()).collect();
    let load = move || {
        let authority = directory.as_deref().map(Authority::open).transpose()?.map(Arc::new);
        let tls = Tls::new(&flags, authority.as_ref(), &names)?;
        published.store(authority.map(|authority| Arc::new(authority.pem.clone().into())));
        Ok((tls, Vec::new()))
    };
    Watched::new("tls", load).map(Some)
}

async fn peers(settings: &Settings, listening: &[SocketAddr]) -> Result<Option<Arc<Peers>>> {
    let flags = &settings.flags;
    let (Some(secret_file), Some(&first)) = (flags.peers.peer_secret_file.clone(), listening.first()) else {
        return Ok(None);
    };
    let identity = Watched::new("peer-secret", move || Ok((Identity::load(&secret_file)?, Vec::new())))?;
    Peers::start(&flags.peers, identity, first, flags.dial.upstream_timeout).await.map(Some)
}

fn assemble(
    settings: &Settings,
    store: &Arc<Store>,
    routing: &Arc<Watched<Resolver>>,
    nearby: Option<Arc<dyn Nearby>>,
    bucket: Option<Arc<Bucket>>,
) -> Result<Api> {
    let (flags, security) = (&settings.flags, &settings.flags.security);
    let users = security
        .htpasswd
        .clone()
        .map(|path| Watched::new("htpasswd", move || Users::load(&path)))
        .transpose()?;
    let mut configuration: Vec<Arc<dyn Reload>> = vec![routing.clone()];
    configuration.extend(users.clone().map(|users| users as Arc<dyn Reload>));
    let upstreams = Arc::new(Upstreams::new(routing.clone(), flags.dial.upstream_timeout)?);
    let fills = Fills::new(
        store.clone(),
        upstreams.clone(),
        nearby,
        flags.bandwidth_limit.map(|rate| rate.0),
        !flags.no_parallel_ranges,
    );
    let policy = Policy {
        tag_ttl: flags.tag_ttl,
        strict_tags: flags.strict_tags,
        offline: flags.dial.offline,
        prefetch: !flags.no_prefetch,
    };
    let puller = Arc::new(
        Puller::new(store.clone(), upstreams.clone(), Arc::new(fills), routing.clone(), policy)
            .with_bucket(bucket),
    );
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
        pusher: Pusher::new(store.clone(), puller.clone(), writes),
        puller,
        store: store.clone(),
        upstreams,
        authority: Default::default(),
        access: security.requires_login().then(|| Access::new(users, security.anonymous_pull)).transpose()?,
        configuration,
        board: Arc::<Board>::default(),
        client_timeout: flags.client_timeout,
    })
}

fn announce(settings: &Settings, store: &Store, routing: &Resolver, addresses: &[SocketAddr]) {
    let warnings = [settings.flags.exposure(&routing.registries), settings.flags.dropped_login()];
    for warning in warnings.into_iter().flatten() {
        tracing::warn!("{warning}");
    }
    let (cached, cap) = (Size(store.cached_bytes()), Size(store.cache_size()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %cached, %cap, "storing in {}", store.directory().display());
    if settings.data_dir.join("docker/registry/v2").exists() {
        tracing::warn!(
            "the registry:2 data in this directory is left untouched and is not served; push those images again, or run `pullgate import` on the directory"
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
