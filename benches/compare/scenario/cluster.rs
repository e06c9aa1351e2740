//! Every node of a cluster pulls one cold image at the same moment, through a link to the upstream that is the
//! limit. Each node is a process with a loopback address of its own and one client, which asks for the tag and then
//! for all layers at once. The direct figure is that of a single pull.
//!
//! An image of one layer is the hard case for a node's link, since one node owns all of it.

use std::time::Duration;

use futures_util::future::join_all;
use testkit::cluster::Addresses;
use testkit::{Image, MIB, Pullgate};

use crate::client::{Client, TAG, block_on};
use crate::contender::Contender::{Direct, Pullgate as Cluster};
use crate::contender::Field;
use crate::report::Row;
use crate::rounds::{Figures, medians_within, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};
use crate::usage::ProcessTree;

const IMAGE_BYTES: usize = 24 * MIB;
/// Slow enough that two cores can play 64 nodes.
const LINK_RATE: usize = 4 * MIB;

pub fn run(field: &Field) -> Vec<Row> {
    let rows = |(nodes, layers): (u8, usize)| {
        let [time, copies, most_sent, cpu] = measure(field, nodes, layers);
        let only_ours = |figures: Figures| figures.into_iter().filter(|(who, _)| *who == Cluster).collect();
        let work = format!(
            "{nodes} nodes, a cold 24 MiB image in {layers} layer{}",
            if layers == 1 { "" } else { "s" }
        );
        [
            Row::new(format!("{work}, a 4 MiB/s link: slowest node"), "s", time).against(Direct).at_most(1.5),
            Row::new(format!("{work}: copies sent by the upstream"), "", only_ours(copies)).at_most(1.05),
            Row::new(format!("{work}: most copies sent by a node"), "", only_ours(most_sent)).at_most(8.0),
            Row::new(format!("{work}: CPU of all nodes"), "s", only_ours(cpu)),
        ]
    };
    [(8, 1), (64, 1), (64, 6)].into_iter().flat_map(rows).collect()
}

fn measure(field: &Field, size: u8, layers: usize) -> [Figures; 4] {
    let image = Image::seeded("rollout", &vec![IMAGE_BYTES / layers; layers]);
    medians_within(Duration::from_secs(90), &field.among(&[Cluster, Direct]), 3, |contender| {
        let upstream =
            Upstream::start(Link { shared_rate: Some(LINK_RATE), ..Link::default() }, [(TAG, &image)]);
        let addresses = Addresses::reserve(if contender == Direct { 0 } else { size });
        let nodes = addresses.start(|_| field.pullgate(&upstream));
        let servers = if contender == Direct { vec![upstream.addr] } else { addresses.all.clone() };
        ready_page_cache(IMAGE_BYTES * servers.len());
        let cpu = || nodes.iter().map(|node| ProcessTree(node.pid()).cpu()).sum::<f64>();
        let cpu_before = cpu();
        let time =
            seconds(|| block_on(join_all(servers.iter().map(|&server| Client::plain(server).pull(&image)))));
        let cpu = cpu() - cpu_before;
        let copies = upstream.bytes_sent_in_the_end() as f64 / IMAGE_BYTES as f64;
        let sent = |node: &Pullgate| node.metric("peer_sent_bytes_total") / IMAGE_BYTES as f64;
        [time, copies, nodes.iter().map(sent).fold(0.0, f64::max), cpu]
    })
}
