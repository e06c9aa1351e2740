//! Every node pulls one cold layer at the same moment, and each node's link is as slow as the upstream's, both ways.
//!
//! A node is a network namespace, whose link `tc` shapes. Its client reaches it over a second link without a limit.
//! The direct figure is that of `curl` behind such a link. Needs root.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use testkit::cluster::ranks;
use testkit::real::Sandbox;
use testkit::{Image, MIB};

use super::in_sandbox;
use crate::client::{Client, REPOSITORY, TAG, block_on};
use crate::contender::Contender::Direct;
use crate::contender::{BUILDS_AND_DIRECT, Field};
use crate::report::Row;
use crate::rounds::{Figures, medians_within, quantile, ready_page_cache, seconds};
use crate::upstream::{Link, Upstream};

/// The second byte of each network's addresses.
const SHAPED: u8 = 214;
const UNLIMITED: u8 = 215;

#[derive(Clone, Copy)]
struct Rollout {
    nodes: u8,
    layer_mib: usize,
    /// Slow enough that two cores can play all nodes and their links. At 128 MiB/s in all they are full.
    mib_per_second: usize,
    /// The link of the owner's successor is ten times slower. That node's own time does not count.
    has_slow_node: bool,
}

pub fn run(field: &Field) -> Vec<Row> {
    let sixteen = Rollout { nodes: 16, layer_mib: 32, mib_per_second: 4, has_slow_node: false };
    let sixty_four = Rollout { nodes: 64, layer_mib: 16, mib_per_second: 1, has_slow_node: false };
    let rows = |rollout: Rollout| {
        let [slowest, median, mut copies] = in_sandbox(|sandbox| rollout.measure(field, sandbox));
        copies.remove(&Direct);
        let Rollout { nodes, layer_mib, mib_per_second, has_slow_node } = rollout;
        let work = format!("{nodes} nodes{}", if has_slow_node { ", one of them 10× slower" } else { "" });
        let links = format!("a cold {layer_mib} MiB layer, every link {mib_per_second} MiB/s");
        [
            Row::new(format!("{work}, {links}: slowest node"), "s", slowest).against(Direct).at_most(1.5),
            Row::new(format!("{work}: median node"), "s", median).against(Direct),
            Row::new(format!("{work}: copies sent by the upstream"), "", copies).at_most(1.05),
        ]
    };
    [sixteen, Rollout { has_slow_node: true, ..sixteen }, sixty_four].into_iter().flat_map(rows).collect()
}

fn address(network: u8, node: u8) -> SocketAddr {
    ([10, network, 0, 10 + node], 5000).into()
}

/// `rate` is in bytes per second.
fn add_node(sandbox: &Sandbox, node: u8, rate: usize) {
    sandbox.run(&format!("ip netns add node{node}"));
    sandbox.run(&format!("ip -n node{node} link set lo up"));
    for network in [SHAPED, UNLIMITED] {
        for line in [
            format!("link add n{network}-{node} type veth peer name eth{network} netns node{node}"),
            format!("link set n{network}-{node} master switch{network} up"),
            format!("-n node{node} address add {}/16 dev eth{network}", address(network, node).ip()),
            format!("-n node{node} link set eth{network} up"),
        ] {
            sandbox.run(&format!("ip {line}"));
        }
    }
    let limit = format!("root tbf rate {rate}bps burst 64kb latency 20ms");
    sandbox.run(&format!("tc qdisc add dev n{SHAPED}-{node} {limit}"));
    sandbox.run(&format!("tc -n node{node} qdisc add dev eth{SHAPED} {limit}"));
}

impl Rollout {
    /// The seconds of the slowest and of the median node, and the copies that the upstream sent.
    fn measure(self, field: &Field, sandbox: &Sandbox) -> [Figures; 3] {
        let (image, rate) = (Image::seeded("rollout", &[self.layer_mib * MIB]), self.mib_per_second * MIB);
        let (layer, peers) =
            (&image.layers[0], Vec::from_iter((0..self.nodes).map(|it| address(SHAPED, it))));
        let ranks = ranks(&peers, &layer.digest);
        let is_slow = |node: u8| self.has_slow_node && usize::from(node) == ranks[1];
        for network in [SHAPED, UNLIMITED] {
            sandbox.run(&format!("ip link add switch{network} up type bridge"));
            sandbox.run(&format!("ip address add 10.{network}.0.1/16 dev switch{network}"));
        }
        (0..self.nodes)
            .for_each(|node| add_node(sandbox, node, if is_slow(node) { rate / 10 } else { rate }));

        medians_within(Duration::from_secs(25), &field.among(BUILDS_AND_DIRECT), 3, |contender| {
            let link = Link { shared_rate: Some(rate), ..Link::default() };
            let upstream = Upstream::start_on(Ipv4Addr::new(10, SHAPED, 0, 1), link, [(TAG, &image)]);
            if contender == Direct {
                let url = format!("http://{}/v2/{REPOSITORY}/blobs/{}", upstream.addr, layer.digest);
                let curl = format!("ip netns exec node{} curl -fsS --noproxy * -o /dev/null {url}", ranks[0]);
                let time = seconds(|| sandbox.run(&curl));
                return [time, time, 1.0];
            }
            let start = |node| {
                let launch = field.build(contender, &upstream).wrapped_in([
                    "ip",
                    "netns",
                    "exec",
                    &format!("node{node}"),
                ]);
                launch.listen([SHAPED, UNLIMITED].map(|network| address(network, node))).peers(&peers).start()
            };
            let nodes: Vec<_> = (0..self.nodes).map(start).collect();
            ready_page_cache(layer.size() * nodes.len());
            let began = Instant::now();
            let pull = async |node| {
                Client::plain(address(UNLIMITED, node)).pull(&image).await;
                began.elapsed().as_secs_f64()
            };
            let times = block_on(async {
                // The slow node asks first, so that others are placed behind it.
                let slow = async {
                    join_all((0..self.nodes).filter(|&it| is_slow(it)).map(&pull)).await;
                    std::future::pending().await
                };
                tokio::select! {
                    biased;
                    never = slow => never,
                    times = join_all((0..self.nodes).filter(|&it| !is_slow(it)).map(&pull)) => times,
                }
            });
            [quantile(times.clone(), 1.0), quantile(times, 0.5), upstream.copies_sent(layer)]
        })
    }
}
