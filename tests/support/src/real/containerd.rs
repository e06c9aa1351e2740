//! A containerd with its own socket and store. Needs root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::{NamedTempFile, TempDir};

use super::process::{Daemon, Run, find_program};
use crate::Login;

#[derive(Clone, Copy, Debug)]
pub enum Release {
    /// The distribution's own package: 1.6 on Debian 12.
    System,
    /// The `containerd2` that `scripts/install-tools` unpacks.
    Two,
}

impl Release {
    /// The directory that holds this release's `containerd`, `ctr` and shim.
    pub fn directory(self) -> PathBuf {
        let name = match self {
            Self::System => "containerd",
            Self::Two => "containerd2",
        };
        find_program(name).parent().unwrap().into()
    }
}

pub struct Containerd {
    _daemon: Daemon,
    programs: PathBuf,
    directory: TempDir,
}

impl Containerd {
    /// Starts with an empty store and default settings.
    #[track_caller]
    pub fn start(release: Release) -> Self {
        Self::start_with_config(release, "version = 2\n")
    }

    /// Starts with `config` as the text of `config.toml`.
    #[track_caller]
    pub fn start_with_config(release: Release, config: &str) -> Self {
        let programs = release.directory();
        let directory = TempDir::with_prefix("containerd-").unwrap();
        let file = |name| directory.path().join(name);
        fs::write(file("config.toml"), config).unwrap();

        let mut command = Daemon::contained(&programs.join("containerd"));
        command.arg("--config").arg(file("config.toml")).arg("--address").arg(file("socket"));
        command.arg("--root").arg(file("root")).arg("--state").arg(file("state"));
        // The shim is looked up on PATH, and must be this release's.
        command.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
        let mut daemon = Daemon::spawn("containerd", &mut command);
        daemon.wait_for_log("containerd successfully booted");
        Self { _daemon: daemon, programs, directory }
    }

    /// This release's `ctr`, with the words of `arguments`.
    pub fn ctr(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.programs.join("ctr"));
        command.arg("--address").arg(self.file("socket")).args(arguments.split_whitespace());
        command.env_clear().stdin(Stdio::null());
        command
    }

    /// Pulls and unpacks `reference`, with the `hosts.toml` files under `hosts_dir`.
    pub fn pull(&self, hosts_dir: &Path, reference: &str) -> Command {
        let mut command = self.ctr("images pull --hosts-dir");
        command.arg(hosts_dir).arg(reference);
        command
    }

    /// Asks for `reference` as the kubelet does, which puts the image in the namespace `k8s.io`.
    pub fn pull_through_cri(&self, reference: &str) -> Result<(), String> {
        call_image_service(&self.file("socket"), "PullImage", reference, None)
    }

    /// The same for a pod with a pull secret.
    pub fn pull_with_secret(&self, reference: &str, secret: Login) -> Result<(), String> {
        call_image_service(&self.file("socket"), "PullImage", reference, Some(secret))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

/// Calls `PullImage` or `RemoveImage` of the Container Runtime Interface.
pub(super) fn call_image_service(
    socket: &Path,
    method: &str,
    reference: &str,
    secret: Option<Login>,
) -> Result<(), String> {
    // A request whose first field is an ImageSpec, whose first field is the name. The second is an AuthConfig.
    let auth = secret.map(|(user, password)| {
        field(2, &[field(1, user.as_bytes()), field(2, password.as_bytes())].concat())
    });
    let request = [field(1, &field(1, reference.as_bytes())), auth.unwrap_or_default()].concat();
    let frame = [&[0, 0, 0, 0, request.len() as u8], request.as_slice()].concat();
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, frame).unwrap();

    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*", "--max-time", "180", "--http2-prior-knowledge"]);
    curl.args(["--header", "content-type: application/grpc", "--dump-header", "-", "--output", "/dev/null"]);
    curl.arg("--unix-socket").arg(socket);
    curl.arg("--data-binary").arg(format!("@{}", file.path().display()));
    let headers = curl.arg(format!("http://localhost/runtime.v1.ImageService/{method}")).succeeds();
    if headers.contains("grpc-status: 0") { Ok(()) } else { Err(headers) }
}

/// A protobuf message with `value` as its field `number`.
fn field(number: u8, value: &[u8]) -> Vec<u8> {
    assert!(value.len() < 128, "a longer value needs a length of several bytes");
    [&[number << 3 | 2, value.len() as u8], value].concat()
}
