//! Running pullgate's commands on a store, with or without its server.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::Launch;
use crate::real::Run;

impl Launch {
    /// The words of `line` as a command that runs in the scratch directory. Like the server, it dials
    /// only listed endpoints unless the test has allowed more.
    pub fn cli(&self, line: &str) -> Command {
        let mut command = self.command();
        command.args(line.split_whitespace()).current_dir(self.path(""));
        command.env("PULLGATE_NO_DEFAULT_ENDPOINT", (!self.has_default_endpoint()).to_string());
        command
    }

    /// Expects success, and returns the standard output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.cli(line).succeeds()
    }

    /// Expects failure, and returns the standard error.
    #[track_caller]
    pub fn fails(&self, line: &str) -> String {
        self.cli(line).fails()
    }

    /// Expects success, and returns the standard error.
    #[track_caller]
    pub fn remarks(&self, line: &str) -> String {
        let output = self.cli(line).output().unwrap();
        let remarks = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{line} failed: {remarks}");
        remarks
    }

    /// Expects success with the file `input` as the standard input.
    #[track_caller]
    pub fn run_on(&self, line: &str, input: &Path) -> String {
        self.cli(line).stdin(File::open(input).unwrap()).succeeds()
    }

    /// What `ls --json` lists.
    #[track_caller]
    pub fn images(&self) -> Vec<Value> {
        serde_json::from_value(
            serde_json::from_str::<Value>(&self.run("ls --json")).unwrap()["images"].take(),
        )
        .unwrap()
    }

    #[track_caller]
    pub fn image_names(&self) -> Vec<String> {
        self.images().iter().map(|image| image["name"].as_str().unwrap().into()).collect()
    }
}
