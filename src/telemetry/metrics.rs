//! What `/metrics` reports. No label takes its value from a client, so every set is bounded.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels<const N: usize> = [(&'static str, &'static str); N];
/// A listed endpoint, Docker Hub, or `other`.
type EndpointLabels<const N: usize> = [(&'static str, String); N];

const SECONDS: [f64; 12] = [0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0];

macro_rules! metrics {
    ($($name:ident: $type:ty = $make:expr, $help:literal;)*) => {
        pub struct Metrics {
            registry: Registry,
            $(#[doc = $help] pub $name: $type,)*
        }

        impl Metrics {
            fn new() -> Self {
                let mut registry = Registry::with_prefix("pullgate");
                $(
                    let $name: $type = $make;
                    registry.register(stringify!($name), $help, $name.clone());
                )*
                Self { registry, $($name,)* }
            }
        }
    };
}

metrics! {
    requests: Family<Labels<3>, Counter> = Family::default(), "Requests, by kind, cache result and class of status";
    request_duration_seconds: Family<Labels<1>, Histogram, fn() -> Histogram> =
        Family::new_with_constructor(|| Histogram::new(SECONDS)), "Time until the headers of a reply, by kind";
    served_bytes: Family<Labels<1>, Counter> = Family::default(), "Bytes of manifests and blobs sent to clients, by cache result";
    sendfile_bytes: Counter = Counter::default(), "Bytes sent without being copied";
    connections: Gauge = Gauge::default(), "Open client connections";
    login_failures: Counter = Counter::default(), "Wrong passwords from clients";
    client_fallbacks: Family<Labels<1>, Counter> = Family::default(), "Refused and failed pull requests, after which a node goes round pullgate, by cause";
    fetched_bytes: Family<EndpointLabels<1>, Counter> = Family::default(), "Bytes of manifests and blobs received, by endpoint";
    upstream_operations: Family<EndpointLabels<2>, Counter> = Family::default(), "Fetches and checks, by endpoint and result";
    endpoint_up: Family<EndpointLabels<1>, Gauge> = Family::default(), "0 while an endpoint is down or has asked us to wait";
    fallbacks: Family<EndpointLabels<1>, Counter> = Family::default(), "Answers from an endpoint that is not the first for its registry";
    upstream_quota_remaining: Family<EndpointLabels<1>, Gauge> = Family::default(), "Pulls left, as Docker Hub last reported";
    upstream_quota_limit: Family<EndpointLabels<1>, Gauge> = Family::default(), "Pulls allowed, as Docker Hub last reported";
    peers: Family<Labels<1>, Gauge> = Family::default(), "Other nodes of the cluster, by state";
    peer_requests: Family<Labels<1>, Counter> = Family::default(), "Requests to peers for content, by result";
    peer_received_bytes: Counter = Counter::default(), "Bytes of manifests and blobs received from peers";
    peer_sent_bytes: Counter = Counter::default(), "Bytes of manifests and blobs sent to peers";
    downloads: Gauge = Gauge::default(), "Blob downloads in progress";
    uncached_blobs: Counter = Counter::default(), "Blobs served without being cached, for lack of room or a failing disk";
    cache_bytes: Gauge = Gauge::default(), "Bytes under the cap";
    cache_limit_bytes: Gauge = Gauge::default(), "The cap";
    disk_free_bytes: Gauge = Gauge::default(), "Free space on the file system of the data directory";
    disk_size_bytes: Gauge = Gauge::default(), "Size of the file system of the data directory";
    evictions: Counter = Counter::default(), "Blobs, tags and unfinished downloads evicted";
    evicted_bytes: Counter = Counter::default(), "Bytes evicted";
    damaged_blobs: Family<Labels<1>, Counter> = Family::default(), "Stored blobs found damaged, by tier";
    bucket_up: Family<Labels<0>, Gauge> = Family::default(), "0 while pulls pass over the bucket";
    bucket_operations: Family<Labels<1>, Counter> = Family::default(), "Operations on the bucket, by outcome";
    bucket_bytes: Family<Labels<1>, Counter> = Family::default(), "Bytes to and from the bucket, by direction";
    bucket_backlog: Family<Labels<0>, Gauge> = Family::default(), "Fetched blobs, manifests and tags waiting to be written to the bucket";
    bucket_cache_bytes: Family<Labels<0>, Gauge> = Family::default(), "Cached bytes in the bucket, when last counted";
    bucket_cache_limit_bytes: Family<Labels<0>, Gauge> = Family::default(), "The bound on them";
    bucket_evicted_bytes: Family<Labels<0>, Counter> = Family::default(), "Bytes that this replica evicted from the bucket";
    bucket_kept_bytes: Family<Labels<0>, Gauge> = Family::default(), "Pushed, imported and pinned bytes in the bucket";
    policy_decisions: Family<Labels<2>, Counter> = Family::default(), "Requests that the policy objected to, by action and reason";
    policy_waiting_tags: Family<Labels<2>, Gauge> = Family::default(), "Tags whose current digest the policy objects to, by mode and reason";
    policy_recorded_tags: Family<Labels<0>, Gauge> = Family::default(), "Tags in the policy's record";
    policy_unrecorded_tags: Family<Labels<0>, Counter> = Family::default(), "Pulls of tags that the policy's record had no room for";
    sync_images: Family<Labels<1>, Gauge> = Family::default(), "Images of the synced set after its last pass, by state";
    sync_passes: Family<Labels<1>, Counter> = Family::default(), "Passes over the synced set, by result";
    sync_last_success_timestamp_seconds: Family<Labels<0>, Gauge> = Family::default(), "When the whole synced set was last warm";
    reloads: Family<Labels<2>, Counter> = Family::default(), "Reloads, by configuration and result";
    configuration_ok: Family<Labels<1>, Gauge> = Family::default(), "0 while a broken file is being ignored";
}

impl Metrics {
    /// In the OpenMetrics text format.
    pub fn encode(&self) -> String {
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }

    pub fn request_series(
        &self,
        kind: &'static str,
        cache: &'static str,
        status: &'static str,
    ) -> RequestSeries {
        RequestSeries {
            count: self.requests.get_or_create_owned(&[("kind", kind), ("cache", cache), ("status", status)]),
            wait: self.request_duration_seconds.get_or_create_owned(&[("kind", kind)]),
            bytes: self.served_bytes.get_or_create_owned(&[("cache", cache)]),
        }
    }

    pub fn note_configuration(&self, name: &'static str, is_ok: bool) {
        self.configuration_ok.get_or_create(&[("configuration", name)]).set(is_ok.into());
    }

    pub fn note_reload(&self, name: &'static str, is_ok: bool) {
        self.reloads
            .get_or_create(&[("configuration", name), ("result", if is_ok { "ok" } else { "error" })])
            .inc();
        self.note_configuration(name, is_ok);
    }
}

/// What one sort of request is counted in.
pub struct RequestSeries {
    pub count: Counter,
    pub wait: Histogram,
    pub bytes: Counter,
}

/// Gauges are signed.
pub fn level(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
