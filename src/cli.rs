//! The command line. Results go to standard output, and everything else to standard error.

mod check;
mod healthcheck;
mod serve;
mod setup;
mod variables;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use crate::config::EnvFile;

/// A pull-through OCI registry proxy with rewrites, a streaming cache and pushes
#[derive(clap::Parser)]
#[command(name = "pullgate", version)]
enum Command {
    /// Serve the registry API
    Serve(Box<serve::Args>),
    /// Print the configuration that sends a client's pulls through pullgate
    Setup(setup::Args),
    /// Read the configuration as serve would, and report its mistakes
    Check(Box<check::Args>),
    /// Hash everything stored, remove damaged cached blobs, and report damaged pushed ones
    Verify(verify::Args),
    /// Succeed if the server on this machine answers
    Healthcheck(healthcheck::Args),
}

/// Runs the command in the process's arguments.
pub fn run() -> ExitCode {
    let result = execute();
    crate::log::flush();
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn execute() -> anyhow::Result<()> {
    let file = EnvFile::load()?;
    let definition = variables::attach(Command::command(), &file);
    let warnings = variables::check(&definition, &file)?;
    match Command::from_arg_matches(&definition.get_matches())? {
        Command::Serve(args) => serve::run(*args, warnings),
        Command::Setup(args) => setup::run(&args),
        Command::Check(args) => check::run(*args, warnings),
        Command::Verify(args) => verify::run(&args),
        Command::Healthcheck(args) => healthcheck::run(&args),
    }
}
