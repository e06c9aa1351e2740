//! Opens the listening sockets.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::config::ListenAddress;

/// The kernel lowers it to its own limit.
const BACKLOG: i32 = 16384;

pub struct Listener {
    pub(super) socket: TcpListener,
    pub address: SocketAddr,
    pub is_node_local: bool,
}

pub fn bind(addresses: &[ListenAddress]) -> Result<Vec<Listener>> {
    let mut listeners: Vec<Listener> = Vec::new();
    for address in addresses {
        let (ip, other_family) = address.ips();
        let wanted = SocketAddr::new(ip, address.port());
        let is_open =
            |listeners: &[Listener], wanted| listeners.iter().any(|listener| listener.address == wanted);
        let mut port = wanted.port();
        if !is_open(&listeners, wanted) {
            let listener = open(wanted).map_err(|error| explain(wanted, &error))?;
            port = listener.address.port();
            listeners.push(listener);
        }
        let Some(twin) =
            other_family.map(|ip| SocketAddr::new(ip, port)).filter(|&twin| !is_open(&listeners, twin))
        else {
            continue;
        };
        match open(twin) {
            Ok(listener) => listeners.push(listener),
            // Clients that prefer IPv6 would reach some other program.
            Err(error) if error.kind() == ErrorKind::AddrInUse && address.port() != 0 => {
                return Err(explain(twin, &error));
            }
            Err(error) => tracing::debug!(address = %twin, %error, "not listening on IPv6"),
        }
    }
    Ok(listeners)
}

fn open(address: SocketAddr) -> io::Result<Listener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    let socket = TcpListener::from(socket);
    Ok(Listener { address: socket.local_addr()?, socket, is_node_local: false })
}

fn explain(address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let advice = match error.kind() {
        ErrorKind::AddrInUse if cfg!(target_os = "macos") && address.port() == 5000 => {
            "switch off AirPlay Receiver, or"
        }
        ErrorKind::AddrInUse => "stop the program that has the port, or",
        ErrorKind::PermissionDenied => "ports below 1024 need privileges, so",
        ErrorKind::AddrNotAvailable => "this machine has no such address, so",
        _ => "try to",
    };
    anyhow!("cannot listen on {address}: {error}; {advice} choose another address with --listen")
}

/// Returns the limit now in force. The usual soft limit of 1,024 is for programs that use `select`.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // macOS calls it unlimited, and takes no more than its own figure.
    for current in [maximum, Some(10240)] {
        if setrlimit(Resource::Nofile, Rlimit { current, maximum }).is_ok() {
            break;
        }
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
