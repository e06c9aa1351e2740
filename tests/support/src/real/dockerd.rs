//! A Docker daemon inside a sandbox.

use super::containerd::Release;
use super::process::{Daemon, Run, find_program};
use super::sandbox::Sandbox;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// The distribution's own package, with the classic image store.
    System,
    /// The `dockerd2` that `scripts/install-tools` unpacks, whose `docker save` writes an OCI layout.
    NewClassic,
    /// The same with containerd's image store.
    NewContainerd,
}

/// Serves the usual socket and reads the usual `/etc/docker`, both of which are the sandbox's own.
pub struct Dockerd<'a> {
    sandbox: &'a Sandbox,
    _daemon: Daemon,
}

impl<'a> Dockerd<'a> {
    #[track_caller]
    pub fn start(sandbox: &'a Sandbox) -> Self {
        Self::start_as(sandbox, Engine::System)
    }

    #[track_caller]
    pub fn start_as(sandbox: &'a Sandbox, engine: Engine) -> Self {
        let program = find_program(if engine == Engine::System { "dockerd" } else { "dockerd2" });
        let mut command = Daemon::contained(&program);
        if engine != Engine::System {
            let (own, containerd) = (program.parent().unwrap().display(), Release::Two.directory());
            command.env("PATH", format!("{own}:{}:{}", containerd.display(), std::env::var("PATH").unwrap()));
        }
        // Naming a driver keeps Docker's own image store and registry client in use.
        command.arg(match engine {
            Engine::NewContainerd => "--feature=containerd-snapshotter=true",
            _ => "--storage-driver=overlay2",
        });
        let mut daemon = Daemon::spawn("dockerd", &mut command);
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
