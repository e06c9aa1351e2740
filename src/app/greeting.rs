//! What a server logs once it listens: warnings about its settings, and where to find it.

use std::net::SocketAddr;

use crate::config::{Settings, Size};
use crate::routing::Resolver;
use crate::storage::disk::Store;

pub fn announce(settings: &Settings, store: &Store, routing: &Resolver, addresses: &[SocketAddr]) {
    let warnings = [settings.flags.exposure(&routing.registries), settings.flags.dropped_login()];
    for warning in warnings.into_iter().flatten() {
        tracing::warn!("{warning}");
    }
    let (cached, cap) = (Size(store.space.cached_bytes()), Size(store.space.cache_size()));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %cached, %cap, "storing in {}", store.dir.path().display());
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
