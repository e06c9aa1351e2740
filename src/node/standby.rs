//! Whether a standby address can be reached. A refused connection costs containerd nothing, and silence much.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::oci::Host;

pub const COST_OF_SILENCE: &str = "it drops packets, and containerd 1.x, which ignores dial_timeout, would wait 30 s \
                                   for it on each request that pullgate refuses or fails";

const TIMEOUT: Duration = Duration::from_secs(2);
/// A new Service may take a moment to be set up on the node.
const TRIES: usize = 3;

/// Only an IP address is tried, as a Service's is. A name may mean something else to the runtime.
pub fn drops_packets(host: &Host, is_https: bool) -> bool {
    let Some(ip) = host.ip() else { return false };
    let address = SocketAddr::new(ip, host.port().unwrap_or(if is_https { 443 } else { 80 }));
    (0..TRIES).all(|_| {
        TcpStream::connect_timeout(&address, TIMEOUT).is_err_and(|it| it.kind() == ErrorKind::TimedOut)
    })
}
