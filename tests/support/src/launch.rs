//! Runs the pullgate binary, cut off from the machine's environment and configuration.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::poll::{wait_for, wait_until};

/// A file that exists only inside a sandbox.
pub(crate) const SANDBOX_MARK: &str = "/run/pullgate-sandbox";

/// How to start `pullgate serve`. Clones share the scratch directory, and so the store.
#[derive(Clone)]
#[must_use]
pub struct Launch {
    binary: PathBuf,
    wrapper: Vec<OsString>,
    scratch: Arc<TempDir>,
    data_dir: PathBuf,
    listen: Vec<String>,
    args: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    registries: Option<String>,
    default_endpoint: bool,
}

impl Launch {
    /// A server on a free loopback port, with an empty store and `--no-default-endpoint`.
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let scratch = Arc::new(TempDir::with_prefix("pullgate-").unwrap());
        Self {
            binary: binary.into(),
            wrapper: Vec::new(),
            data_dir: scratch.path().join("data"),
            scratch,
            listen: vec!["127.0.0.1:0".into()],
            args: Vec::new(),
            env: Vec::new(),
            registries: None,
            default_endpoint: false,
        }
    }

    /// The text of `registries.yaml`.
    pub fn registries(self, yaml: impl Into<String>) -> Self {
        Self { registries: Some(yaml.into()), ..self }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Replaces the `--listen` addresses.
    pub fn listen(self, addresses: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { listen: addresses.into_iter().map(|address| address.to_string()).collect(), ..self }
    }

    pub fn data_dir(self, directory: impl Into<PathBuf>) -> Self {
        Self { data_dir: directory.into(), ..self }
    }

    /// Runs the binary through a command that ends by executing it, such as `ip netns exec NAME`.
    pub fn wrapped_in(self, command: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        Self { wrapper: command.into_iter().map(|word| word.as_ref().into()).collect(), ..self }
    }

    /// Drops `--no-default-endpoint`. Every registry that the test then names must be on loopback.
    pub fn with_default_endpoint(self) -> Self {
        Self { default_endpoint: true, ..self }
    }

    /// The bare binary in the clean environment, for any subcommand. The store and `registries.yaml`
    /// are named by variables, and last as long as this `Launch`.
    pub fn command(&self) -> Command {
        let mut words = self.wrapper.iter().map(OsString::as_os_str).chain([self.binary.as_os_str()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words).stdin(Stdio::null()).env_clear();
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.scratch.path()).env("PULLGATE_DATA_DIR", &self.data_dir);
        command.env("PULLGATE_ENV_FILE", "/dev/null");
        // Outside a sandbox, the machine's name servers are not the test's own.
        command.envs((!Path::new(SANDBOX_MARK).exists()).then_some(("RES_OPTIONS", "attempts:0")));
        command.envs(
            self.registries.iter().map(|yaml| ("PULLGATE_REGISTRIES", self.write("registries.yaml", yaml))),
        );
        command.envs(self.env.iter().cloned());
        command
    }

    pub(crate) fn has_default_endpoint(&self) -> bool {
        self.default_endpoint
    }

    /// A place in the scratch directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Writes a file into the scratch directory.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// Starts the server and waits until it listens.
    #[track_caller]
    pub fn start(self) -> Pullgate {
        let mut server = self.spawn();
        server.addrs = wait_for("pullgate to listen", || {
            assert!(server.is_running(), "pullgate ended before it listened");
            Some(listening_addrs(&server.log()))
                .filter(|addrs| addrs.len() >= server.launch.listen.len().max(1))
        });
        server
    }

    /// Starts a server that must refuse to run, and returns what it said.
    #[track_caller]
    pub fn refusal(self) -> String {
        let mut server = self.spawn();
        wait_until("pullgate to refuse to start", || {
            assert!(listening_addrs(&server.log()).is_empty(), "pullgate started");
            !server.is_running()
        });
        assert!(matches!(server.wait().code(), Some(1 | 2)), "pullgate did not end with a plain failure");
        server.log()
    }

    fn spawn(self) -> Pullgate {
        let (log, log_file) = tempfile::NamedTempFile::new_in(self.scratch.path()).unwrap().keep().unwrap();
        let mut command = self.command();
        command.arg("serve").args(self.listen.iter().flat_map(|address| ["--listen", address]));
        command.args((!self.default_endpoint).then_some("--no-default-endpoint")).args(&self.args);
        let child = command.stdout(File::try_clone(&log).unwrap()).stderr(log).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Pullgate { launch: self, child, log_file, addrs: Vec::new() }
    }
}

/// Reads `listening on ADDRESS` from text or JSON lines. All interfaces are reached through loopback.
fn listening_addrs(log: &str) -> Vec<SocketAddr> {
    let parse = |line: &str| {
        let address = line.split_once("listening on ")?.1.split([' ', '"', ',', '\n']).next()?;
        match address.strip_prefix(':') {
            Some(port) => Some((Ipv4Addr::LOCALHOST, port.parse().ok()?).into()),
            None => address.parse().ok(),
        }
    };
    log.split_inclusive('\n').filter(|line| line.ends_with('\n')).filter_map(parse).collect()
}

/// A running `pullgate serve`. Dropping it kills the process, and shows its log if the test is failing.
pub struct Pullgate {
    launch: Launch,
    child: Child,
    log_file: PathBuf,
    addrs: Vec<SocketAddr>,
}

impl Pullgate {
    /// The first address listened on.
    pub fn addr(&self) -> SocketAddr {
        self.addrs[0]
    }

    pub fn addrs(&self) -> &[SocketAddr] {
        &self.addrs
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn data_dir(&self) -> &Path {
        &self.launch.data_dir
    }

    /// How this server was started, for another command or server on the same store.
    pub fn launch(&self) -> Launch {
        self.launch.clone()
    }

    /// All that this process has printed. Its log is buffered, so wait for a line that you expect.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log_file).unwrap()).into_owned()
    }

    /// Waits for a log line that contains every one of `words`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, words: &[&str]) -> String {
        wait_for(&format!("a log line with {words:?}"), || {
            self.log().lines().find(|line| words.iter().all(|word| line.contains(word))).map(String::from)
        })
    }

    /// The most memory that the process has had resident, in bytes.
    pub fn peak_memory(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() * crate::KIB
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Sends SIGTERM without waiting for the exit.
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
    }

    pub fn hang_up(&mut self) {
        self.signal(Signal::HUP);
    }

    /// Stops the process without closing its sockets.
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    fn signal(&mut self, signal: Signal) {
        // The id of a process that has been reaped may belong to another by now.
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for("pullgate to exit", || self.child.try_wait().unwrap())
    }

    /// Sends SIGTERM and waits for a clean exit.
    #[track_caller]
    pub fn stop(&mut self) {
        self.terminate();
        assert!(self.wait().success(), "pullgate did not exit cleanly");
    }

    /// Kills the process if it still runs, and starts another on the same store, with a new log and,
    /// where the port was 0, a new port.
    #[track_caller]
    pub fn restart(&mut self) {
        self.restart_with(|launch| launch);
    }

    /// Like [`Self::restart`], with changed settings.
    #[track_caller]
    pub fn restart_with(&mut self, change: impl FnOnce(Launch) -> Launch) {
        self.kill();
        *self = change(self.launch()).start();
    }
}

impl Drop for Pullgate {
    fn drop(&mut self) {
        const LINES_SHOWN: usize = 60;
        if std::thread::panicking() {
            // The lines that explain the failure may still be in the server's buffer.
            std::thread::sleep(std::time::Duration::from_millis(200));
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
            eprintln!("--- log of pullgate {:?} ---\n{tail}", self.addrs);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
