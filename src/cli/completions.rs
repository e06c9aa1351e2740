//! `pullgate completions`

use std::io::{self, Write};

use clap::Command;
use clap_complete::aot::{Bash, Fish, Zsh, generate};

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

/// Not the library's own list, which would link in the generators for shells that pullgate does not run under.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

pub fn run(args: &Args, mut definition: Command) -> anyhow::Result<()> {
    // The generators panic if a write fails.
    let mut script = Vec::new();
    match args.shell {
        Shell::Bash => generate(Bash, &mut definition, "pullgate", &mut script),
        Shell::Zsh => generate(Zsh, &mut definition, "pullgate", &mut script),
        Shell::Fish => generate(Fish, &mut definition, "pullgate", &mut script),
    }
    Ok(io::stdout().write_all(&script)?)
}
