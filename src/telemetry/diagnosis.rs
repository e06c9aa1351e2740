//! What `doctor` found out about one thing.

use std::fmt::Display;

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub detail: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// There is no way to report a problem without saying what to try.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "result", content = "try", rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Skipped,
    Warning(String),
    Failed(String),
}

impl Check {
    pub fn new(name: impl Display, detail: impl Display, verdict: Verdict) -> Self {
        Self { name: name.to_string(), detail: format!("{detail:#}"), verdict }
    }

    pub fn ok(name: impl Display, detail: impl Display) -> Self {
        Self::new(name, detail, Verdict::Ok)
    }

    pub fn skipped(name: impl Display, detail: impl Display) -> Self {
        Self::new(name, detail, Verdict::Skipped)
    }

    pub fn warning(name: impl Display, detail: impl Display, advice: impl Display) -> Self {
        Self::new(name, detail, Verdict::Warning(advice.to_string()))
    }

    pub fn failed(name: impl Display, detail: impl Display, advice: impl Display) -> Self {
        Self::new(name, detail, Verdict::Failed(advice.to_string()))
    }

    pub fn is_ok(&self) -> bool {
        self.verdict == Verdict::Ok
    }
}
