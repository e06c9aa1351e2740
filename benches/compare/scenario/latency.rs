//! Four clients each pull a cold 128 MiB layer over a link of 256 MiB/s in all. For as long as that lasts,
//! another, on a thread of its own, asks for a cached manifest every 2 ms.
//!
//! A request that is held up by the one before counts from the time when it was due, so that a stall weighs as
//! much as it would with independent clients. `docker-registry` is left out: it cannot answer that often even
//! when idle.

use std::thread;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use testkit::{Blob, Image, MIB};

use crate::client::{Client, TAG, block_on};
use crate::contender::Contender::{Nginx, Pullgate};
use crate::contender::{Field, Setup};
use crate::report::Row;
use crate::rounds::{medians, quantile, ready_page_cache};
use crate::upstream::{Link, Upstream};

const INTERVAL: Duration = Duration::from_millis(2);

pub fn run(field: &Field) -> Vec<Row> {
    let cached = Image::small("latency");
    let cold = Image::seeded("fills", &[128 * MIB; 4]);
    let link = Link { shared_rate: Some(256 * MIB), ..Link::default() };
    let [median, p99] = medians(&field.among(&[Pullgate, Nginx]), 3, |contender| {
        ready_page_cache(512 * MIB);
        let upstream = Upstream::start(link, [(TAG, &cached), ("cold", &cold)]);
        let server = field.start(contender, &upstream, Setup { disk_threads: true, ..Setup::default() });
        server.warm(&upstream, &cached);
        let client = &server.client;
        let gets: Vec<_> = cold.layers.iter().map(|layer| client.get_blob(layer)).collect();
        let latencies = thread::scope(|scope| {
            let fills = scope.spawn(|| block_on(join_all(gets.iter().map(|get| client.fetch(get)))));
            block_on(probe(client, &cached.manifest, || fills.is_finished()))
        });
        [0.5, 0.99].map(|fraction| quantile(latencies.clone(), fraction))
    });
    vec![
        Row::new("Cached manifest during four 128 MiB downloads: median latency", "ms", median),
        Row::new("Cached manifest during four 128 MiB downloads: p99 latency", "ms", p99),
    ]
}

/// Returns each request's latency in milliseconds.
async fn probe(client: &Client, manifest: &Blob, done: impl Fn() -> bool) -> Vec<f64> {
    let get = client.get_manifest(manifest);
    let mut connection = client.connect().await;
    let (mut latencies, mut due) = (Vec::new(), Instant::now());
    while !done() {
        if let Some(wait) = due.checked_duration_since(Instant::now()) {
            // Nothing else runs on this thread, and tokio's timers are too coarse.
            thread::sleep(wait);
            // Oversleeping is not the server's doing.
            due = Instant::now();
        }
        connection.fetch(&get).await;
        latencies.push(due.elapsed().as_secs_f64() * 1e3);
        due += INTERVAL;
    }
    latencies
}
