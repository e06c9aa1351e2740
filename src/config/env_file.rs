//! `/etc/pullgate/env`: variables for containers whose environment cannot be set, as under k3d.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::text::read_text;

const DEFAULT_PATH: &str = "/etc/pullgate/env";

#[derive(Debug, Default)]
pub struct EnvFile {
    pub path: PathBuf,
    /// By name, the line number and the value.
    pub variables: BTreeMap<String, (usize, String)>,
}

impl EnvFile {
    /// Reads the file that `PULLGATE_ENV_FILE` names, or else the default one if it exists.
    pub fn load() -> Result<Self> {
        let path = match std::env::var_os("PULLGATE_ENV_FILE").filter(|path| !path.is_empty()) {
            Some(path) => PathBuf::from(path),
            None if Path::new(DEFAULT_PATH).exists() => DEFAULT_PATH.into(),
            None => return Ok(Self::default()),
        };
        Self::parse(&read_text(&path)?, &path)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut variables = BTreeMap::new();
        for (line, number) in text.lines().map(str::trim).zip(1..) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let assignment = line.strip_prefix("export ").unwrap_or(line).split_once('=');
            let assignment = assignment.map(|(name, value)| (name.trim(), unquote(value)));
            // The line itself is not shown: it may be a secret.
            match assignment {
                Some((name, Some(value))) if is_variable_name(name) => {
                    variables.insert(name.to_owned(), (number, value.to_owned()));
                }
                Some((_, None)) => bail!("{}:{number}: the value's quotes do not match", path.display()),
                _ => bail!("{}:{number}: expected PULLGATE_NAME=value", path.display()),
            }
        }
        Ok(Self { path: path.to_owned(), variables })
    }
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with("PULLGATE_") && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

/// The value without its quotes or a comment after it.
fn unquote(value: &str) -> Option<&str> {
    let trimmed = value.trim();
    match trimmed.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (inside, after) = trimmed[1..].split_once(quote)?;
            (after.is_empty() || after.trim_start().starts_with('#')).then_some(inside)
        }
        _ => value.split(" #").next()?.split("\t#").next().map(str::trim),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shell_habits_are_understood() {
        let text = "# note\n\nexport PULLGATE_A = \"x #y\" # why\nPULLGATE_B=20 GB # why\nPULLGATE_C=a#b\n";
        let file = EnvFile::parse(text, Path::new("env")).unwrap();
        let values: Vec<_> = file.variables.values().map(|(line, value)| (*line, value.as_str())).collect();
        assert_eq!(values, [(3, "x #y"), (4, "20 GB"), (5, "a#b")]);
    }

    #[test]
    fn a_bad_line_is_named_but_not_shown() {
        for text in ["\nhunter2", "\nPASSWORD=hunter2", "\nPULLGATE_A='hunter2"] {
            let error = EnvFile::parse(text, Path::new("env")).unwrap_err().to_string();
            assert!(error.starts_with("env:2: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
