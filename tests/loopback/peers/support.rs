//! A cluster in front of one upstream, numbered so that tests can tell who does what.

use std::net::SocketAddr;

use testkit::client::Download;
use testkit::cluster::{Addresses, ranks};
use testkit::{Blob, FakeRegistry, Gate, Image, Launch, MIB, Pullgate, Repo};

use crate::site::{APP, hub, in_parallel, pullgate, registry_with};
use crate::yaml;

pub const LAYER_BYTES: usize = 2 * MIB;
pub const HALF: usize = LAYER_BYTES / 2;

/// Node 0 owns the image's one layer, node 1 is next in rank, and so on.
pub struct Cluster {
    pub nodes: Vec<Pullgate>,
    pub addresses: Addresses,
    pub upstream: FakeRegistry,
    pub image: Image,
}

impl Cluster {
    pub fn start(size: u8) -> Self {
        Self::launched(size, |_, launch| launch)
    }

    pub fn launched(size: u8, change: impl Fn(usize, Launch) -> Launch) -> Self {
        Self::with_views(size, |index, all, launch| change(index, launch.peers(all)))
    }

    /// `join` gives each node its list of peers.
    pub fn with_views(size: u8, join: impl Fn(usize, &[SocketAddr], Launch) -> Launch) -> Self {
        Self::serving(Image::seeded("app", &[LAYER_BYTES]), size, join)
    }

    pub fn with_layer(size: u8, layer_bytes: usize) -> Self {
        Self::serving(Image::seeded("app", &[layer_bytes]), size, |_, all, launch| launch.peers(all))
    }

    fn serving(image: Image, size: u8, join: impl Fn(usize, &[SocketAddr], Launch) -> Launch) -> Self {
        let (upstream, mut addresses) = (registry_with(&image), Addresses::reserve(size));
        let order = ranks(&addresses.all, &image.layers[0].digest);
        addresses.all = order.into_iter().map(|index| addresses.all[index]).collect();
        let start = |(index, address)| {
            let launch = pullgate().registries(yaml::hub_at(&[&upstream])).listen([address]);
            join(index, &addresses.all, launch).start()
        };
        Self { nodes: addresses.all.iter().enumerate().map(start).collect(), addresses, upstream, image }
    }

    pub fn app(&self, node: usize) -> Repo {
        hub(&self.nodes[node], APP)
    }

    pub fn layer(&self) -> &Blob {
        &self.image.layers[0]
    }

    /// The nodes in order of rank for `team/app:v1`.
    pub fn tag_ranks(&self) -> Vec<usize> {
        ranks(&self.addresses.all, &format!("docker.io/{APP}:v1"))
    }

    pub fn pull_everywhere(&self) {
        in_parallel(self.nodes.len(), |node| self.app(node).pull("v1", &self.image));
    }

    #[track_caller]
    pub fn cache_layer(&self, node: usize) {
        self.app(node).pull_blob(self.layer());
        self.nodes[node].wait_until_cached(self.layer());
    }

    /// Holds the upstream's first reply half way, and has a client of each of `nodes`, in that
    /// order, read up to there.
    pub fn pull_half(&self, nodes: impl IntoIterator<Item = usize>) -> (Gate, Vec<Download>) {
        let gate = Gate::default();
        let (held, half) = (gate.clone(), self.layer().size() / 2);
        self.upstream.once(self.layer(), move |_, reply| reply.hold_at(half, &held));
        let begin = |node| self.app(node).blob_call("GET", self.layer()).open().read_to(half);
        (gate, nodes.into_iter().map(begin).collect())
    }

    #[track_caller]
    pub fn finish(&self, downloads: impl IntoIterator<Item = Download>) {
        downloads.into_iter().for_each(|download| drop(download.finish().delivers(self.layer())));
    }

    /// The offset that each of the upstream's replies with the layer began at.
    pub fn upstream_offsets(&self) -> Vec<usize> {
        let requests = self.upstream.requests(self.layer());
        requests.iter().map(|request| request.range().map_or(0, |(start, _)| start)).collect()
    }

    pub fn sent_by(&self, node: usize) -> usize {
        self.nodes[node].metric("peer_sent_bytes_total") as usize
    }
}
