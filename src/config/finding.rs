//! Something that the operator should know about the configuration.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// `serve` would not start.
    Error,
    /// Probably not what was meant.
    Warning,
    /// k3s would read it differently.
    Note,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    #[serde(flatten)]
    pub place: Option<Location>,
    pub message: String,
}

#[derive(Debug, Serialize)]
pub struct Location {
    pub file: PathBuf,
    pub line: u64,
    /// As much of the line as is known to be no secret.
    pub text: String,
}

impl Finding {
    /// For a message that says by itself what it is about.
    pub fn unplaced(severity: Severity, message: impl fmt::Display) -> Self {
        Self { severity, place: None, message: format!("{message:#}") }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Some(place) => write!(f, "{}:{}: {}", place.file.display(), place.line, self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        })
    }
}
