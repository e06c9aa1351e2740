//! Eight nodes, each in a network namespace of its own, that find each other through a DNS server.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use testkit::cluster::ranks;
use testkit::real::{Daemon, Run, Sandbox};
use testkit::{Blob, FakeRegistry, Gate, Image, MIB, Pullgate, Repo};

use crate::pullgate;

const APP: &str = "team/app";
const NODES: usize = 8;
const UP: &str = r#"peers state="up""#;

struct Network {
    nodes: Vec<Pullgate>,
    upstream: FakeRegistry,
    dns: Option<Daemon>,
    sandbox: Sandbox,
}

fn address(node: usize) -> SocketAddr {
    ([10, 214, (node / 200) as u8, 10 + (node % 200) as u8], 5000).into()
}

impl Network {
    fn start() -> Self {
        let sandbox = Sandbox::enter();
        for line in
            ["link add switch type bridge", "address add 10.214.0.1/16 dev switch", "link set switch up"]
        {
            sandbox.run(&format!("ip {line}"));
        }
        let upstream = FakeRegistry::start_on(Ipv4Addr::new(10, 214, 0, 1));
        let mut network = Self { nodes: Vec::new(), upstream, dns: None, sandbox };
        network.list_in_dns(0..NODES);
        (0..NODES).for_each(|_| network.add_node());
        network.wait_until_all_see(NODES - 1);
        network
    }

    /// As a headless Service does.
    fn list_in_dns(&mut self, nodes: impl Iterator<Item = usize>) {
        let records: String = nodes.map(|node| format!("{} peers.test\n", address(node).ip())).collect();
        let records = self.sandbox.write("records", records);
        let mut dnsmasq = std::process::Command::new("dnsmasq");
        // With `--no-daemon` it would serve one TCP connection at a time, and a node keeps its own open.
        dnsmasq.args(["--keep-in-foreground", "--user=root", "--pid-file=", "--log-facility=-"]);
        dnsmasq.args(["--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/test/"]);
        dnsmasq.args(["--bind-interfaces", "--listen-address", Sandbox::ADDRESS]);
        self.dns = None;
        self.dns = Some(Daemon::spawn("dnsmasq", dnsmasq.arg(format!("--addn-hosts={}", records.display()))));
    }

    fn add_node(&mut self) {
        let (name, address) = (format!("node{}", self.nodes.len()), address(self.nodes.len()));
        for line in [
            format!("netns add {name}"),
            format!("link add {name} type veth peer name eth0 netns {name}"),
            format!("link set {name} master switch up"),
            format!("-n {name} address add {}/16 dev eth0", address.ip()),
            format!("-n {name} link set eth0 up"),
            format!("-n {name} route add {} via 10.214.0.1", Sandbox::ADDRESS),
        ] {
            self.sandbox.run(&format!("ip {line}"));
        }
        let mirrors = format!("mirrors: {{registry.test: {{endpoint: [{:?}]}}}}", self.upstream.url(""));
        let launch = pullgate().wrapped_in(["ip", "netns", "exec", &name]).registries(mirrors);
        self.nodes.push(launch.listen([address]).peers(["peers.test"]).start());
    }

    fn wait_until_all_see(&self, peers: usize) {
        self.nodes.iter().for_each(|node| node.wait_for_metric(UP, peers));
    }

    fn app(&self, node: usize) -> Repo {
        self.nodes[node].repo(APP).ns("registry.test")
    }

    /// Pulls a new image on every node at once, and returns the copies of it that the upstream was asked for.
    fn roll_out(&self, tag: &str) -> f64 {
        let image = Image::seeded(tag, &[MIB, 3 * MIB, MIB / 2, 2 * MIB]);
        self.upstream.add_image(APP, tag, &image);
        thread::scope(|scope| {
            for app in (0..self.nodes.len()).map(|node| self.app(node)) {
                let image = &image;
                scope.spawn(move || app.pull(tag, image));
            }
        });
        self.copies(&image.layers)
    }

    /// At most: a reply that was cut short counts as whole.
    fn copies(&self, layers: &[Blob]) -> f64 {
        let asked_for = |layer: &Blob| -> usize {
            let requests = self.upstream.requests(layer);
            requests.iter().map(|request| layer.size() - request.range().map_or(0, |(start, _)| start)).sum()
        };
        layers.iter().map(asked_for).sum::<usize>() as f64
            / layers.iter().map(Blob::size).sum::<usize>() as f64
    }

    fn filter(&self, node: usize, rules: &str) {
        let file = self.sandbox.write("rules", format!("flush ruleset\n{rules}\n"));
        self.sandbox.command(&format!("ip netns exec node{node} nft -f")).arg(file).succeeds();
    }
}

#[test]
fn eight_nodes_pull_a_cold_image_together_for_one_copy() {
    assert!(Network::start().roll_out("v1") <= 1.05);
}

#[test]
fn with_three_killed_mid_pull_the_others_finish_for_at_most_two_copies() {
    let mut network = Network::start();
    let image = Image::seeded("v1", &[4 * MIB]);
    let (layer, gate) = (&image.layers[0], Gate::default());
    network.upstream.add_image(APP, "v1", &image);
    network.upstream.once(layer, move |_, reply| reply.hold_at(MIB, &gate));
    // The worst three: the owner, the next in rank, and the one after, who are also the first relays.
    let ranks = ranks(&(0..NODES).map(address).collect::<Vec<_>>(), &layer.digest);
    let begin = |&node: &usize| {
        network.app(node).pull_manifest("v1", &image.manifest);
        network.app(node).blob_call("GET", layer).open().read_to(MIB)
    };
    let downloads: Vec<_> = ranks.iter().map(begin).collect();
    ranks[..3].iter().rev().for_each(|&node| network.nodes[node].kill());

    downloads.into_iter().skip(3).for_each(|download| drop(download.finish().delivers(layer)));
    assert!(network.copies(&image.layers) <= 2.0, "{:?}", network.upstream.requests(layer));
    ranks[3..].iter().for_each(|&node| network.app(node).pull("v1", &image));
}

#[test]
fn a_partition_fails_no_pull_and_heals() {
    let network = Network::start();
    let far_side: Vec<_> = (NODES / 2..NODES).map(|node| address(node).ip().to_string()).collect();
    let rules = format!(
        "table ip cut {{ chain in {{ type filter hook input priority 0; ip saddr {{ {} }} drop; }}; }}",
        far_side.join(", ")
    );
    (0..NODES / 2).for_each(|node| network.filter(node, &rules));
    let copies = network.roll_out("apart");
    assert!((2.0..4.0).contains(&copies), "{copies}");

    (0..NODES / 2).for_each(|node| network.filter(node, ""));
    network.wait_until_all_see(NODES - 1);
    assert!(network.roll_out("together") <= 1.05);
}

#[test]
fn membership_follows_dns_and_outlasts_its_outage() {
    let mut network = Network::start();
    network.add_node();
    network.list_in_dns(0..=NODES);
    network.wait_until_all_see(NODES);
    assert!(network.roll_out("grown") <= 1.05);

    network.nodes.pop();
    network.list_in_dns(0..NODES);
    network.nodes.iter().for_each(|node| node.wait_for_metric("peers", NODES - 1));

    network.dns = None;
    network.nodes[0].wait_for_log(&["cannot look up peers"]);
    assert!(network.roll_out("without-dns") <= 1.05);

    // Too many for an answer by UDP.
    network.list_in_dns(0..1000);
    network.nodes.iter().for_each(|node| node.wait_for_metric("peers", 999));
}
