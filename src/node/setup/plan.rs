//! The steps that `setup` prints.

use std::fmt;

use serde::Serialize;

use super::request::SetupRequest;

#[derive(Debug, Default, Serialize)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Step {
    description: String,
    #[serde(flatten)]
    pub action: Action,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Action {
    File {
        path: String,
        content: String,
    },
    /// Text that belongs in something other than a file.
    Snippet {
        content: String,
    },
    Command {
        command: String,
    },
}

impl Plan {
    pub fn file(&mut self, description: &str, path: impl Into<String>, content: impl Into<String>) {
        self.step(description, Action::File { path: path.into(), content: content.into() });
    }

    pub fn snippet(&mut self, description: &str, content: String) {
        self.step(description, Action::Snippet { content });
    }

    pub fn command(&mut self, description: &str, command: impl Into<String>) {
        self.step(description, Action::Command { command: command.into() });
    }

    fn step(&mut self, description: &str, action: Action) {
        self.steps.push(Step { description: description.into(), action });
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// Puts the request's CA at `path`, or says how to give one where it may be needed.
    pub fn trust(&mut self, request: &SetupRequest, path: &str) {
        match &request.ca {
            Some(pem) => self.file("Trust pullgate's CA", path, pem),
            None if request.address.https => self.note(format!(
                "The client must already trust the certificate of {0}. If that is pullgate's own, \
                 save {0}/ca.crt and add --ca-file.",
                request.address
            )),
            None => {}
        }
    }

    /// For a client that may run elsewhere than pullgate, on a `place` such as a node.
    pub fn warn_of_loopback(&mut self, request: &SetupRequest, place: &str) {
        let address = &request.address;
        if address.host.is_loopback() || address.host.is_localhost_name() {
            self.warnings.push(format!(
                "a {place} takes {} to mean itself. Unless pullgate runs in every {place}, \
                 give --address a name that they can reach.",
                address.host
            ));
        }
    }

    pub fn offer_no_fallback(&mut self, request: &SetupRequest) {
        if request.fallback {
            self.note(
                "When pullgate fails or refuses a pull, the client goes to the registry itself. \
                 Add --no-fallback to switch that off.",
            );
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, Step { description, action }) in (1..).zip(&self.steps) {
            writeln!(f, "# {number}. {description}")?;
            match action {
                Action::File { path, content } => writeln!(f, "# File: {path}\n{content}")?,
                Action::Snippet { content } => writeln!(f, "{content}")?,
                Action::Command { command } => writeln!(f, "{command}\n")?,
            }
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "# Note: {note}"))
    }
}

/// Nests lines of YAML by `levels`.
pub fn indent(yaml: &str, levels: usize) -> String {
    yaml.lines().map(|line| format!("{}{line}\n", "  ".repeat(levels))).collect()
}
