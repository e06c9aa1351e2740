//! Loopback ports, plain TCP plumbing, and a name server.

mod name_server;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::thread;

use socket2::{Domain, Socket, Type};

pub use self::name_server::NameServer;

/// A port that no other test can be given. It refuses connections until a server that sets
/// `SO_REUSEADDR` listens on it, and again afterwards.
pub struct ReservedPort {
    pub addr: SocketAddr,
    _holder: Socket,
}

impl ReservedPort {
    pub fn on(ip: impl Into<IpAddr>) -> Self {
        let holder = bind(SocketAddr::new(ip.into(), 0));
        Self { addr: holder.local_addr().unwrap().as_socket().unwrap(), _holder: holder }
    }

    pub fn on_loopback() -> Self {
        Self::on(Ipv4Addr::LOCALHOST)
    }
}

pub(crate) fn bind(addr: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&addr.into()).unwrap_or_else(|error| panic!("cannot bind {addr}: {error}"));
    socket
}

/// Relays bytes between `client` and a new connection to `target`, until both have finished.
pub fn relay(client: &TcpStream, target: SocketAddr) -> io::Result<()> {
    let server = TcpStream::connect(target)?;
    let copy = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| copy(client, &server));
        copy(&server, client);
    });
    Ok(())
}
