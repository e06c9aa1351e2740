//! Several pullgates that are each other's peers.

use std::cmp::Reverse;
use std::net::SocketAddr;

use crate::{Launch, Pullgate, ReservedPort, sha256};

pub const PEER_SECRET: &str = "a secret that only the test's nodes know";

impl Launch {
    /// With [`PEER_SECRET`] in the scratch file `peer-secret`.
    pub fn peers(self, listed: impl IntoIterator<Item = impl ToString>) -> Self {
        let secret = self.write("peer-secret", format!("{PEER_SECRET}\n"));
        let flags = listed.into_iter().flat_map(|peer| ["--peer".into(), peer.to_string()]);
        self.args(flags).arg("--peer-secret-file").arg(secret)
    }
}

/// Indexes into `nodes`, the owner first. `subject` is a digest, or `registry/repository:tag`. This
/// is written from the manual and not shared with the server, so a change of ranks fails tests.
pub fn ranks(nodes: &[SocketAddr], subject: &str) -> Vec<usize> {
    let mut ranks: Vec<usize> = (0..nodes.len()).collect();
    ranks.sort_by_key(|&index| Reverse(sha256(format!("{subject} {}", nodes[index]).as_bytes())));
    ranks
}

/// A loopback address each, which stays its own across restarts.
pub struct Addresses {
    pub all: Vec<SocketAddr>,
    _ports: Vec<ReservedPort>,
}

impl Addresses {
    pub fn reserve(count: u8) -> Self {
        let ports: Vec<_> = (0..count).map(|index| ReservedPort::on([127, 0, 1, index + 1])).collect();
        Self { all: ports.iter().map(|port| port.addr).collect(), _ports: ports }
    }

    /// Starts a node at each, and all list all.
    pub fn start(&self, launch: impl Fn(usize) -> Launch) -> Vec<Pullgate> {
        let start = |(index, address)| launch(index).listen([address]).peers(&self.all).start();
        self.all.iter().enumerate().map(start).collect()
    }
}
