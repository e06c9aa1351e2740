//! nginx as a registry cache, set up by `nginx.conf` beside this file.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use testkit::real::{Daemon, find_program};
use testkit::{Identity, wait_until};

use crate::contender::Setup;

pub struct Nginx {
    pub addr: SocketAddr,
    master: Daemon,
    prefix: TempDir,
}

impl Nginx {
    pub fn start(upstream: SocketAddr, tls: Option<&Identity>, setup: Setup) -> Self {
        // nginx cannot be asked to choose a port.
        let addr = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let certificate = tls.map(|Identity { cert_file, key_file }| {
            format!("ssl_certificate {cert_file:?}; ssl_certificate_key {key_file:?};")
        });
        // One worker may get every client, and begins to close idle ones when it is nearly full.
        let worker_connections = setup.connections + setup.connections / 8 + 256;
        let config = include_str!("nginx.conf")
            .replace("@WORKER_CONNECTIONS@", &worker_connections.to_string())
            .replace("@SENDFILE@", if setup.sendfile { "on" } else { "off" })
            .replace("@AIO@", if setup.disk_threads { "threads" } else { "off" })
            .replace("@UPSTREAM@", &upstream.to_string())
            .replace("@LISTEN@", &format!("{addr}{}", if tls.is_some() { " ssl" } else { "" }))
            .replace("@CERTIFICATE@", &certificate.unwrap_or_default());
        let prefix = TempDir::with_prefix("nginx-").unwrap();
        fs::write(prefix.path().join("nginx.conf"), config).unwrap();

        let mut command = Command::new(find_program("nginx"));
        command.arg("-p").arg(prefix.path()).args(["-c", "nginx.conf"]);
        let mut nginx = Self { addr, master: Daemon::spawn("nginx", &mut command), prefix };
        nginx.master.wait_for_log("start cache loader process");
        nginx
    }

    pub fn pid(&self) -> u32 {
        self.master.pid()
    }
}

impl Drop for Nginx {
    /// Killing the master would leave its workers running. It removes its file when they have ended.
    fn drop(&mut self) {
        let pid_file = self.prefix.path().join("nginx.pid");
        if pid_file.exists() && kill_process(Pid::from_raw(self.pid() as i32).unwrap(), Signal::TERM).is_ok()
        {
            wait_until("nginx to stop", || !pid_file.exists());
        }
    }
}
