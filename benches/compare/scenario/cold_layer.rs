//! Clients ask an empty cache for one layer, all at once, and the time runs until the last has the whole of it.
//! No manifest is fetched first, so the cache learns the layer's size only from the upstream's reply. The direct
//! figure is always that of a single download.

use futures_util::future::join_all;
use testkit::{Image, MIB};

use crate::client::{TAG, block_on};
use crate::contender::Contender::Direct;
use crate::contender::{Field, Setup};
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
