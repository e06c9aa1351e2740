//! A Docker daemon inside a sandbox.

use super::process::{Daemon, Run, find_program};
use super::sandbox::Sandbox;

/// Serves the usual socket and reads the usual `/etc/docker`, both of which are the sandbox's own.
pub struct Dockerd<'a> {
    sandbox: &'a Sandbox,
    _daemon: Daemon,
}

impl<'a> Dockerd<'a> {
    #[track_caller]
    pub fn start(sandbox: &'a Sandbox) -> Self {
        let mut command = Daemon::contained(&find_program("dockerd"));
        // Naming a driver keeps Docker's own registry client in use; containerd's is tested by itself.
        let mut daemon = Daemon::spawn("dockerd", command.arg("--storage-driver=overlay2"));
        daemon.wait_for_log("API listen on");
        Self { sandbox, _daemon: daemon }
    }

    /// Runs `docker` with the words of `arguments`, and returns its output.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        self.sandbox.command(&format!("docker {arguments}")).succeeds()
    }
}

impl Drop for Dockerd<'_> {
    /// Control groups are the one thing that containers would leave behind on the machine.
    fn drop(&mut self) {
        let _ = self.sandbox.command("sh -c").arg("docker ps -aq | xargs -r docker rm --force").output();
    }
}
