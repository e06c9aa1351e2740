//! Gives every flag its variable. The flag wins, then the environment, then the env file.

use anyhow::{Result, anyhow};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

use crate::config::EnvFile;

/// These say what one run of a command acts on, which a forgotten variable must not decide.
pub const WITHOUT_VARIABLE: [&str; 19] = [
    "all",
    "apply",
    "base",
    "cache",
    "collect",
    "delta",
    "dry-run",
    "everywhere",
    "file",
    "keep",
    "lock",
    "name",
    "output",
    "pulled-since",
    "pushed",
    "to",
    "undo",
    "untagged",
    "without",
];

fn variable_of(flag: &Arg) -> Option<String> {
    let long = flag.get_long().filter(|long| !WITHOUT_VARIABLE.contains(long));
    long.map(|long| format!("PULLGATE_{}", long.replace('-', "_").to_uppercase()))
}

pub fn attach(command: Command, file: &EnvFile) -> Command {
    let attach_one = |mut flag: Arg| {
        let Some(variable) = variable_of(&flag) else { return flag };
        if matches!(flag.get_action(), ArgAction::SetTrue) {
            flag = flag.value_parser(BoolishValueParser::new());
        }
        if let Some((_, value)) = file.variables.get(&variable).filter(|(_, value)| !value.is_empty()) {
            flag = flag.default_value(value).required(false);
        }
        // Templates leave variables empty to mean "not set".
        if std::env::var_os(&variable).is_some_and(|value| value.is_empty()) {
            flag
        } else {
            flag.env(variable).hide_env_values(true)
        }
    };
    command.mut_args(attach_one).mut_subcommands(|subcommand| attach(subcommand, file))
}

/// Fails on a bad value in the file, with its line. Returns warnings about names that no flag has.
pub fn check(command: &Command, file: &EnvFile) -> Result<Vec<String>> {
    let flags = command.get_subcommands().flat_map(Command::get_arguments);
    let flags: Vec<(String, &Arg)> = flags.filter_map(|flag| Some((variable_of(flag)?, flag))).collect();
    let mut warnings = Vec::new();
    for (name, (line, _)) in &file.variables {
        let place = format!("{}:{line}", file.path.display());
        match flags.iter().min_by_key(|(known, _)| strsim::levenshtein(known, name)) {
            Some((known, flag)) if known == name => {
                let alone =
                    Command::new("pullgate").arg(Arg::clone(flag).env(clap::builder::Resettable::Reset));
                alone.try_get_matches_from(["pullgate"]).map_err(|error| {
                    let error = error.to_string();
                    anyhow!(
                        "{place}: {name}: {}",
                        error.lines().next().unwrap_or_default().trim_start_matches("error: ")
                    )
                })?;
            }
            nearest => warnings.extend(
                nearest.map(|(known, _)| format!("{place}: {name} is ignored; did you mean {known}?")),
            ),
        }
    }
    Ok(warnings)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// Kubernetes sets `NAME_PORT…` and `NAME_SERVICE_…` for each Service, such as one named `pullgate`.
    #[test]
    fn no_variable_can_be_set_by_a_service_link() {
        let command = crate::cli::Command::command();
        for variable in command.get_subcommands().flat_map(Command::get_arguments).filter_map(variable_of) {
            assert!(!variable.split('_').any(|word| word == "PORT" || word == "SERVICE"), "{variable}");
        }
    }
}
