//! A machine for one test: no route out, every port free, and system files that it may change.

use std::fs;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::process::Run;

/// Where clients and runtimes keep sockets, locks, images and what they remember about registries.
const EMPTIED: [&str; 5] =
    ["/run", "/dev/shm", "/var/lib/containerd", "/var/lib/containers", "/var/lib/docker"];

/// The machine's own settings for those programs, which must not steer a test.
const SETTINGS: [&str; 4] =
    ["/etc/containerd", "/etc/containers/registries.conf.d", "/etc/docker", "/etc/pullgate"];

const HOME: &str = "/run/home";

/// Seconds after which a client counts as hung.
const COMMAND_LIMIT: &str = "180";

/// Proof that this thread, and whatever it starts from now on, has network and mount namespaces of its own.
/// They vanish, with all that was written in them, when the last of those ends. Needs root.
pub struct Sandbox {
    /// On any other thread the same paths are the machine's real files.
    not_send: PhantomData<*const ()>,
}

impl Sandbox {
    /// An address of the sandbox outside `127.0.0.0/8`, where clients relax their TLS checks.
    pub const ADDRESS: &str = "10.213.0.1";

    #[track_caller]
    pub fn enter() -> Self {
        #[allow(unsafe_code)]
        // SAFETY: the call takes no pointers, and these flags leave the descriptor table shared.
        let result = unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) };
        assert_eq!(result, 0, "making namespaces needs root: {}", std::io::Error::last_os_error());
        system("mount --make-rprivate /");
        for directory in EMPTIED {
            fs::create_dir_all(directory).unwrap();
            system(&format!("mount -t tmpfs tmpfs {directory}"));
        }
        system(&format!("mkdir -p {HOME} /run/etc/upper /run/etc/work"));
        system(
            "mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/upper,workdir=/run/etc/work overlay /etc",
        );
        system(&format!("rm -rf /etc/hosts /etc/resolv.conf {}", SETTINGS.join(" ")));
        system("ip link set lo up");
        system(&format!("ip address add {}/32 dev lo", Self::ADDRESS));

        let sandbox = Self { not_send: PhantomData };
        sandbox.write(crate::launch::SANDBOX_MARK, "");
        sandbox.write("/etc/hosts", "127.0.0.1 localhost\n");
        sandbox.write("/etc/resolv.conf", format!("nameserver {}\n", Self::ADDRESS));
        sandbox
    }

    pub fn add_host(&self, name: &str, address: &str) {
        self.write("/etc/hosts", format!("{}{address} {name}\n", self.read("/etc/hosts")));
    }

    /// A relative `path` is taken from the directory that commands run in.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        Path::new(HOME).join(path)
    }

    /// Writes a file and its directories.
    #[track_caller]
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        assert!(path.starts_with("/etc") || path.starts_with("/run"), "{path:?} would outlive the sandbox");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    /// The words of `line` as a command with a clean environment, a home of its own and a time limit.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=5", COMMAND_LIMIT]).args(line.split_whitespace());
        command.env_clear().env("HOME", HOME).envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.current_dir(HOME).stdin(Stdio::null());
        command
    }

    /// One of the project's scripts, with the static binary and a cargo that works.
    pub fn script(&self, name: &str) -> Command {
        let mut command = self.command("");
        let inherited = ["STATIC_PULLGATE", "CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"];
        command.envs(std::env::vars_os().filter(|(name, _)| inherited.iter().any(|known| name == known)));
        command.arg(format!("{}/../../scripts/{name}", env!("CARGO_MANIFEST_DIR")));
        command
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.command(line).succeeds()
    }
}

#[track_caller]
fn system(line: &str) {
    let mut words = line.split_whitespace();
    Command::new(words.next().unwrap()).args(words).succeeds();
}
