//! nginx, in front of some servers.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use tempfile::TempDir;

use super::process::{Daemon, find_program};
use crate::{Client, ReservedPort, wait_until};

pub struct Balancer {
    pub addr: SocketAddr,
    _daemon: Daemon,
    _port: ReservedPort,
    _directory: TempDir,
}

impl Balancer {
    /// `site` gives the content of nginx's `http` block, for the address to listen on.
    #[track_caller]
    pub fn start(site: impl FnOnce(SocketAddr) -> String) -> Self {
        let (port, directory) = (ReservedPort::on_loopback(), TempDir::with_prefix("nginx-").unwrap());
        let addr = port.addr;
        let scratch =
            ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|it| format!("{it}_temp_path {it};"));
        let process = "daemon off; master_process off; pid pid; events {}";
        let configuration =
            format!("{process} http {{ access_log off; {}\n{} }}", scratch.concat(), site(addr));
        std::fs::write(directory.path().join("nginx.conf"), configuration).unwrap();
        let mut command = Command::new(find_program("nginx"));
        command.arg("-p").arg(directory.path()).args(["-c", "nginx.conf", "-e", "stderr"]);
        let daemon = Daemon::spawn("nginx", &mut command);
        wait_until("nginx to listen", || TcpStream::connect(addr).is_ok());
        Self { addr, _daemon: daemon, _port: port, _directory: directory }
    }

    pub fn client(&self) -> Client {
        Client::new(self.addr)
    }
}
