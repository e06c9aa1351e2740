//! Running the commands that print a result and end.

use serde_json::Value;
use testkit::{Launch, assert_mentions};

pub struct Outcome {
    succeeded: bool,
    pub stdout: String,
    stderr: String,
}

#[track_caller]
pub fn run(launch: &Launch, args: &[&str]) -> Outcome {
    let output = launch.command().args(args).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(matches!(output.status.code(), Some(0..=2)), "{args:?} ended with {}: {stderr}", output.status);
    Outcome { succeeded: output.status.success(), stdout, stderr }
}

impl Outcome {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.succeeded, "the command failed:\n{}", self.everything());
        self
    }

    #[track_caller]
    pub fn failed(self) -> Self {
        assert!(!self.succeeded, "the command succeeded:\n{}", self.everything());
        self
    }

    #[track_caller]
    pub fn mentions(self, words: &[&str]) -> Self {
        assert_mentions(&self.everything(), words);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON in:\n{}", self.everything()))
    }

    pub fn everything(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}
