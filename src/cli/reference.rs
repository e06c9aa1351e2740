//! Keeps `docs/flags.md` true to the command line.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};

const PREAMBLE: &str = "# Flags\n\n\
    Generated from the code by `UPDATE_DOCS=1 cargo test --lib reference`. Every flag also has a\n\
    [variable](configuration.md#flags-and-variables).\n";

fn usage(flag: &Arg) -> String {
    let value =
        flag.get_value_names().filter(|_| flag.get_action().takes_values()).map(|names| names.join(" "));
    let choices: Vec<String> = flag.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
    let value = value.map(|name| if choices.is_empty() { name } else { choices.join("\\|") });
    let names = flag
        .get_short()
        .map(|short| format!("-{short},"))
        .into_iter()
        .chain(flag.get_long().map(|long| format!("--{long}")));
    format!("`{}`", names.chain(value).collect::<Vec<_>>().join(" "))
}

/// A flag that an earlier command has described in the same words is only named.
fn describe(command: &Command, seen: &mut Vec<String>, page: &mut String) -> std::fmt::Result {
    write!(page, "\n## {}\n\n{}.\n", command.get_name(), command.get_about().unwrap_or_default())?;
    let (mut rows, mut repeated) = (String::new(), Vec::new());
    for flag in command.get_arguments().filter(|flag| !flag.is_hide_set()) {
        let defaults =
            flag.get_default_values().iter().map(|value| format!(" [default: {}]", value.display()));
        let meaning = format!("{}{}", flag.get_help().unwrap_or_default(), defaults.collect::<String>());
        let row = format!("| {} | {} |\n", usage(flag), meaning.replace('|', "\\|").replace('*', "\\*"));
        if seen.contains(&row) {
            repeated.push(usage(flag));
        } else {
            rows.push_str(&row);
            seen.push(row);
        }
    }
    if !rows.is_empty() {
        write!(page, "\n| Flag | Meaning |\n|---|---|\n{rows}")?;
    }
    if !repeated.is_empty() {
        write!(page, "\nAs above: {}.\n", repeated.join(", "))?;
    }
    Ok(())
}

#[test]
fn the_flag_reference_is_current() {
    let (mut page, mut seen) = (PREAMBLE.to_owned(), Vec::new());
    for command in super::Command::command().get_subcommands() {
        describe(command, &mut seen, &mut page).unwrap();
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/flags.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run: UPDATE_DOCS=1 cargo test --lib reference");
}
