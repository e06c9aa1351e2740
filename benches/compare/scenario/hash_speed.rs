//! One client asks a cache for a 1 GiB layer that the upstream, or a peer, sends as fast as it can. A cache must hash
//! all of it before the client gets the last byte, so the direct figure is the time to hash it in memory.
//!
//! Upstream, cache and client share the cores, so the machine's busy time for each core is a floor under the time.
//! nginx shows what the same transfer costs without a hash.

use std::time::Duration;

use testkit::cluster::{Addresses, ranks};
use testkit::{Image, sha256, wait_until};

use super::GIB;
use crate::client::{Client, TAG, block_on};
use crate::contender::Contender::{Baseline, Direct, Nginx, Pullgate};
use crate::contender::{BUILDS_AND_DIRECT, Contender, Field, Setup};
use crate::report::Row;
use crate::rounds::{medians_within, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};
use crate::usage::busy_seconds_per_core;

pub fn run(field: &Field) -> Vec<Row> {
    let image = Image::seeded("hash speed", &[GIB]);
    let (layer, upstream) = (&image.layers[0], Upstream::start(Link::default(), [(TAG, &image)]));
    let download = |address| {
        let client = Client::plain(address);
        ready_page_cache(GIB);
        let before = busy_seconds_per_core();
        [seconds(|| block_on(client.fetch(&client.get_blob(layer)))), busy_seconds_per_core() - before]
    };
    let measure = |able: &[Contender], work: &dyn Fn(Contender) -> [f64; 2]| {
        medians_within(Duration::from_secs(30), &field.among(able), 7, |contender| match contender {
            Direct => [seconds(|| assert_eq!(sha256(&layer.bytes), layer.digest)); 2],
            _ => work(contender),
        })
    };
    let [cold, cold_floor] = measure(&[Pullgate, Baseline, Direct, Nginx], &|contender| {
        download(field.start(contender, &upstream, Setup::default()).addr)
    });
    let [stored, stored_floor] = measure(BUILDS_AND_DIRECT, &|contender| {
        let addresses = Addresses::reserve(2);
        let nodes = addresses.start(|_| field.build(contender, &upstream));
        let [owner, other] = ranks(&addresses.all, &layer.digest).try_into().unwrap();
        download(nodes[owner].addr());
        wait_until("the layer to be stored", || nodes[owner].metric("cache_bytes") >= GIB as f64);
        upstream.unused_by(|| download(nodes[other].addr()))
    });
    vec![
        Row::new("Cold 1 GiB layer, unlimited link (direct: hashing it)", "s", cold)
            .against(Direct)
            .at_most(1.6),
        Row::new("Cold 1 GiB layer: busy time of each core", "s", cold_floor).against(Direct),
        Row::new("The same layer, stored on a peer", "s", stored).against(Direct).at_most(3.0),
        Row::new("The same layer, stored on a peer: busy time of each core", "s", stored_floor)
            .against(Direct),
    ]
}
