//! Puts the parts together, runs them, and takes them down in order.

pub mod admin_client;
pub mod backends;
mod greeting;
pub mod maintenance;
mod parts;
pub mod replica;
mod retention;
pub mod standalone;
pub mod sync;
pub mod systemd;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::api::peer_server::Answers;
use crate::app::backends::{Backends, S3Backend};
use crate::app::replica::Replica;
use crate::app::sync::Syncer;
use crate::config::{Reload, Settings, Watched};
use crate::net::{self, Protocol, Server, Tls};
use crate::routing::Resolver;
use crate::storage::disk::{Limits, Store};
use crate::util::task::{Tasks, blocking};

/// Enough to keep a disk busy. More only queue inside the kernel, with a stack each.
const MAX_BLOCKING_THREADS: usize = 64;
/// A turn of a download moves hundreds of kilobytes, so the default of 61 keeps new requests waiting.
const TASKS_BETWEEN_SOCKET_POLLS: u32 = 15;
/// How long disk work in progress gets once everything else has stopped.
const DISK_GRACE: Duration = Duration::from_secs(3);
/// How long a task that cleans up gets, such as one that aborts an upload to the bucket.
const CLEAN_UP_GRACE: Duration = Duration::from_secs(1);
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
    let tasks = Tasks::default();
    let served = runtime.block_on(serve(settings, &store, &routing, &tasks));
    // Downloads are dropped where they stand, and resumed by the next request for them.
    runtime.block_on(end_tasks(&tasks));
    runtime.shutdown_timeout(DISK_GRACE);
    store.space.save_recency();
    store.history.save(&store.dir, true);
    served
}

async fn end_tasks(tasks: &Tasks) {
    let _ = tokio::time::timeout(CLEAN_UP_GRACE, tasks.shutdown()).await;
}

async fn serve(
    settings: &Settings,
    store: &Arc<Store>,
    routing: &Arc<Watched<Resolver>>,
    tasks: &Tasks,
) -> Result<()> {
    let flags = &settings.flags;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hang_up = signal(SignalKind::hangup())?;
    let mut stop_signal = async || {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };

    let mut listeners = net::bind(&settings.listen)?;
    for mut listener in net::bind(&flags.private.node_local_listen)? {
        listener.is_node_local = true;
        listeners.push(listener);
    }
    let addresses: Vec<SocketAddr> = listeners.iter().map(|listener| listener.address).collect();
    let s3 = tokio::select! {
        s3 = S3Backend::for_server(flags.bucket(), store, flags.dial.upstream_timeout, flags.gc_grace, tasks) => s3?,
        () = stop_signal() => return Ok(()),
    };
    let peers = parts::peers(settings, &addresses, tasks).await?;
    let backends = Backends::new(store, peers.clone(), s3.as_ref());
    let mut api = parts::api(settings, store, routing, backends, tasks)?;
    api.peers = peers.clone();
    api.configuration.extend(peers.iter().map(|peers| peers.identity.clone() as Arc<dyn Reload>));
    let answers = peers.clone().map(|peers| Answers::new(peers, api.reader.clone(), store.clone()));
    let tls = parts::tls(settings, api.authority.clone())?;
    api.configuration.extend(tls.clone().map(|tls| tls as Arc<dyn Reload>));
    let set = flags.sync.clone().map(|path| Watched::new("sync", move || sync::load(&path))).transpose()?;
    api.configuration.extend(set.clone().map(|set| set as Arc<dyn Reload>));
    tasks.spawn("configuration reload", follow_files(api.configuration.clone(), hang_up));
    if let Some(tls) = &tls {
        tasks.spawn("certificate renewal", follow_clock(tls.clone()));
    }
    let admission = api.reader.admission.clone();
    if admission.policy.get().is_present() {
        // Before a peer's request can replace a cached tag, or a download evict a former image.
        admission.look_after_record().await;
    }
    tasks.spawn("policy upkeep", admission.keep_up());
    let api = Arc::new(api);
    if let Some(S3Backend { bucket, tier }) = s3.clone() {
        let authority =
            parts::authority_directory(settings).zip(tls.clone().map(|tls| tls as Arc<dyn Reload>));
        Replica { bucket, api: api.clone(), authority }.start(tasks).await;
        tasks.spawn("bucket cache reconciliation", tier.writer.clone().reconcile());
    }
    let options = net::ServerOptions {
        other_protocol: answers.map(|answers| Arc::new(answers) as Arc<dyn Protocol>),
        tls,
        client_timeout: flags.client_timeout,
        max_connections: flags.max_connections as usize,
        sendfile: !flags.no_sendfile,
    };
    let reader = api.reader.clone();
    let server = Server::start(api.clone(), listeners, options).context("cannot start listening")?;
    let _admin = crate::admin::listen(store.clone(), reader.clone(), peers, flags.gc_grace, tasks)
        .inspect_err(|error| tracing::warn!(%error, "commands cannot reach this server"));
    // Ended before the drain, so that it leaves the disk to the last requests.
    let maintenance = Tasks::default();
    crate::app::maintenance::start(store, flags.gc_grace, flags.scrub_interval, &maintenance);
    retention::start(store, &api.reader, flags.gc_grace, &maintenance);
    if let Some((set, status)) = set.zip(api.sync.clone()) {
        Syncer { set, status, interval: flags.sync_interval }.start(api, maintenance.stopping().clone())?;
    }
    greeting::announce(settings, store, &routing.get(), &addresses);
    crate::app::systemd::report_ready();

    stop_signal().await;
    tracing::info!("draining");
    end_tasks(&maintenance).await;
    let drained = async {
        server.drain().await;
        retention::record_uses(&reader, flags.gc_grace).await;
        if let Some(s3) = &s3 {
            s3.flush().await;
        }
    };
    tokio::select! {
        () = drained => tracing::info!("stopped"),
        () = tokio::time::sleep(flags.drain_timeout) => tracing::warn!("stopped with requests in progress, after --drain-timeout"),
        () = stop_signal() => tracing::warn!("stopped with requests in progress, on a second signal"),
    }
    Ok(())
}

/// A board with no battery learns the time only after it has started.
async fn follow_clock(tls: Arc<Watched<Tls>>) {
    loop {
        tokio::time::sleep(FILE_POLL_INTERVAL).await;
        if tls.get().needs_renewal() && tls.problem().is_none() {
            let tls = tls.clone();
            blocking(move || tls.reload(true)).await;
        }
    }
}

async fn follow_files(configuration: Vec<Arc<dyn Reload>>, mut hang_up: Signal) {
    loop {
        let forced = tokio::time::timeout(FILE_POLL_INTERVAL, hang_up.recv()).await.is_ok();
        let configuration = configuration.clone();
        blocking(move || configuration.iter().for_each(|files| files.reload(forced))).await;
    }
}
