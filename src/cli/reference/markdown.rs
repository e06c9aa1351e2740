//! Keeps `docs/flags.md` true to the command line.

use std::fmt::Write;

use clap::CommandFactory;

use super::{Flag, Section};

const PREAMBLE: &str = "# Flags\n\n\
    Generated from the code by `UPDATE_DOCS=1 cargo test --lib reference`. Most flags also have a\n\
    [variable](configuration.md#flags-and-variables).\n";

fn code(text: &str) -> String {
    format!("`{}`", text.replace('|', "\\|"))
}

fn describe(section: &Section, page: &mut String) -> std::fmt::Result {
    write!(page, "\n## {}\n\n{}.\n", section.command, section.about)?;
    if !section.flags.is_empty() {
        write!(page, "\n| Flag | Meaning |\n|---|---|\n")?;
    }
    for Flag { usage, meaning } in &section.flags {
        writeln!(page, "| {} | {} |", code(usage), meaning.replace('|', "\\|").replace('*', "\\*"))?;
    }
    if !section.as_above.is_empty() {
        let usages: Vec<_> = section.as_above.iter().map(|usage| format!("`{usage}`")).collect();
        write!(page, "\nAs above: {}.\n", usages.join(", "))?;
    }
    Ok(())
}

#[test]
fn the_flag_reference_is_current() {
    let mut page = PREAMBLE.to_owned();
    for section in super::sections(&crate::cli::Command::command()) {
        describe(&section, &mut page).unwrap();
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/flags.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run: UPDATE_DOCS=1 cargo test --lib reference");
}
