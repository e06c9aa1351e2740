//! Running other programs: to their end, or in the background.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use tempfile::NamedTempFile;

use crate::poll::wait_for;

/// The file that `name` on `PATH` leads to, after any links.
#[track_caller]
pub fn find_program(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).find_map(|directory| directory.join(name).canonicalize().ok());
    found.unwrap_or_else(|| panic!("{name} is not on PATH; scripts/test installs what the tests need"))
}

/// Runs a command to its end, and fails the test unless it ends as expected.
pub trait Run {
    /// Expects success, and returns the standard output without surrounding blanks.
    fn succeeds(&mut self) -> String;

    /// Expects failure, and returns the standard error.
    fn fails(&mut self) -> String;
}

impl Run for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        String::from_utf8_lossy(&finish(self, true).stdout).trim().into()
    }

    #[track_caller]
    fn fails(&mut self) -> String {
        String::from_utf8_lossy(&finish(self, false).stderr).into()
    }
}

#[track_caller]
fn finish(command: &mut Command, expect_success: bool) -> Output {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(
        output.status.success() == expect_success,
        "{command:?} ended with {}\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    output
}

/// A background process. Dropping it kills the process, and shows its log if the test is failing.
pub struct Daemon {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    #[track_caller]
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let handle = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(handle()).stderr(handle()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { name: name.into(), child, log }
    }

    /// A command whose shims, containers and mounts all end with it, being in namespaces of its own.
    #[cfg(target_os = "linux")]
    pub(super) fn contained(program: &std::path::Path) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc"]).arg(program);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into()
    }

    /// Waits for a whole log line that contains `marker`, and returns the rest of that line.
    #[track_caller]
    pub fn wait_for_log(&mut self, marker: &str) -> String {
        wait_for(&format!("{} to log {marker:?}", self.name), || {
            assert!(self.child.try_wait().unwrap().is_none(), "{} ended", self.name);
            Some(self.log().split_once(marker)?.1.split_once('\n')?.0.into())
        })
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        const LINES_SHOWN: usize = 20;
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let tail: Vec<_> = log.lines().skip(log.lines().count().saturating_sub(LINES_SHOWN)).collect();
            eprintln!("--- log of {} ---\n{}", self.name, tail.join("\n"));
        }
    }
}
