//! Clients ask an empty cache for one layer, all at once, and the time runs until the last has the whole of it.
//! No manifest is fetched first, so the cache learns the layer's size only from the upstream's reply. The direct
//! figure is always that of a single download.

use std::time::Duration;

use futures_util::future::join_all;
use testkit::{Image, KIB, MIB};

use crate::client::{TAG, block_on};
use crate::contender::Contender::Direct;
use crate::contender::{BUILDS, BUILDS_AND_DIRECT, Field, Server, Setup};
use crate::report::Row;
use crate::rounds::{Figures, medians, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

pub fn herd(field: &Field) -> Vec<Row> {
    let [time, copies] = measure(field, 32, 12 * MIB, Link { shared_rate: Some(6 * MIB), ..Link::default() });
    vec![
        Row::new("32 clients (direct: one), one cold 12 MiB layer, a shared 6 MiB/s link", "s", time)
            .against(Direct)
            .at_most(1.15),
        Row::new("32 clients, one cold layer: copies sent by the upstream", "", copies).at_most(1.0),
    ]
}

pub fn ranges(field: &Field) -> Vec<Row> {
    let [time, copies] =
        measure(field, 1, 128 * MIB, Link { connection_rate: Some(32 * MIB), ..Link::default() });
    vec![
        Row::new("Cold 128 MiB layer, 32 MiB/s for each connection", "s", time).against(Direct).at_most(0.5),
        Row::new("Cold 128 MiB layer: copies sent by the upstream", "", copies).at_most(1.05),
    ]
}

/// As a runtime that pulls lazily asks for a layer's table of contents.
pub fn tail(field: &Field) -> Vec<Row> {
    let image = Image::seeded("tail", &[128 * MIB]);
    let link = Link { round_trip: Duration::from_millis(50), shared_rate: Some(64 * MIB), ..Link::default() };
    let [time] = medians(&field.among(BUILDS_AND_DIRECT), 3, |contender| {
        let upstream = Upstream::start(link, [(TAG, &image)]);
        let server = field.start(contender, &upstream, Setup::default());
        let get = match contender {
            Direct => server.client.get_blob(&image.layers[0]),
            _ => server.client.get_tail(&image.layers[0], 4 * KIB),
        };
        [seconds(|| block_on(server.client.fetch(&get)))]
    });
    let work = "The last 4 KiB (direct: all) of a cold 128 MiB layer, 50 ms away, a 64 MiB/s link";
    vec![Row::new(work, "s", time).against(Direct).at_most(0.15)]
}

pub fn oversized(field: &Field) -> Vec<Row> {
    let image = Image::seeded("oversized", &[64 * MIB]);
    let [copies, memory] = medians(&field.among(BUILDS), 3, |contender| {
        let upstream =
            Upstream::start(Link { shared_rate: Some(64 * MIB), ..Link::default() }, [(TAG, &image)]);
        let server = Server::pullgate(field.build(contender, &upstream).args(["--cache-size", "32MiB"]));
        let get = server.client.get_blob(&image.layers[0]);
        block_on(join_all((0..12).map(|_| server.client.fetch(&get))));
        [upstream.copies_sent(&image.layers[0]), server.usage().peak_memory()]
    });
    vec![
        Row::new("12 clients, a 64 MiB layer, a 32 MiB cache: copies sent by the upstream", "", copies)
            .at_most(2.0),
        Row::new("12 clients, a layer larger than the cache: peak memory", "MiB", memory).at_most(40.0),
    ]
}

/// Seconds, and copies of the layer that crossed the link.
fn measure(field: &Field, clients: usize, size: usize, link: Link) -> [Figures; 2] {
    let image = Image::seeded("cold layer", &[size]);
    let layer = &image.layers[0];
    medians(&field.contenders, 3, |contender| {
        ready_page_cache(size);
        let upstream = Upstream::start(link, [(TAG, &image)]);
        let server = field.start(contender, &upstream, Setup::default());
        let get = server.client.get_blob(layer);
        let clients = if contender == Direct { 1 } else { clients };
        let time = seconds(|| block_on(join_all((0..clients).map(|_| server.client.fetch(&get)))));
        [time, upstream.copies_sent(layer)]
    })
}
