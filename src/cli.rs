//! The command line. Results go to standard output, and everything else to standard error.

mod chart;
mod check;
mod completions;
mod console;
mod copy;
mod doctor;
mod explain;
mod export;
mod extract;
mod healthcheck;
mod help;
mod images;
mod import;
mod inspect;
mod listings;
mod lists;
mod man;
mod outcome;
mod prune;
mod reference;
mod serve;
mod setup;
mod variables;
mod verify;

use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::config::{DialFlags, EnvFile, RoutingFlags, StoreFlags};
use crate::routing::Resolver;
use crate::upstream::Upstreams;
use crate::util::task::Tasks;

/// A pull-through OCI registry proxy with rewrites, a streaming cache and pushes
#[derive(Parser)]
#[command(name = "pullgate", version)]
enum Command {
    /// Serve the registry API
    Serve(Box<serve::Args>),
    /// Print the configuration that sends a client's pulls through pullgate
    Setup(crate::node::setup::SetupArgs),
    /// Read the configuration as serve would, and report its mistakes
    Check(Box<check::Args>),
    /// Show where an image would be pulled from, why, and what is stored of it
    Explain(Box<explain::Args>),
    /// Test each endpoint, the disk and this node's runtime, and say what to try
    Doctor(Box<doctor::Args>),
    /// Fetch whole images into the cache
    Warm(Box<images::FetchArgs>),
    /// List the cached, pinned and imported images, or the pushed ones
    Ls(listings::LsArgs),
    /// Fetch whole images, and keep them as they are, outside the cache's cap
    Pin(Box<images::FetchArgs>),
    /// Return pinned images to the cache
    Unpin(images::Args),
    /// Remove cached, pinned or imported images, or pushed ones
    Rm(images::RemoveArgs),
    /// Write images to a bundle, to carry to another site
    Export(Box<export::Args>),
    /// Add the images of a bundle or other archive, to be served under their original names
    Import(import::Args),
    /// Show what a bundle holds and needs, and whether it is intact
    Inspect(inspect::Args),
    /// Write the files of an artifact or a chart
    Extract(Box<extract::Args>),
    /// Push images to another registry, with their digests and signatures
    Copy(Box<copy::Args>),
    /// Remove overwritten builds, the cache, or imports that are no longer wanted
    Prune(prune::Args),
    /// Print what this site has, for `export --without`
    Inventory(StoreFlags),
    /// List the images that clients asked for and did not get
    Missing(StoreArgs),
    /// Hash everything stored, remove damaged cached blobs, and report other damage
    Verify(StoreArgs),
    /// Succeed if the server on this machine answers
    Healthcheck(healthcheck::Args),
    /// Print a script that completes these commands in a shell
    Completions(completions::Args),
    /// Print the man page, for `man -l -` or a file named pullgate.1
    Man,
    /// Steps of the Helm chart's pods, which have no shell
    #[command(subcommand, hide = true)]
    Chart(chart::Step),
}

#[derive(clap::Args)]
struct StoreArgs {
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Runs the command in the process's arguments.
pub fn run() -> ExitCode {
    let result = execute();
    crate::telemetry::log::flush();
    outcome::exit_code(result)
}

fn execute() -> anyhow::Result<()> {
    let (definition, warnings) = match with_variables() {
        // The env file may be broken, or closed to this user.
        Err(_) if asks_only_about_the_program() => (Command::command(), Vec::new()),
        result => result?,
    };
    let matches = help::arrange(definition).get_matches();
    if matches.subcommand().is_some_and(|(_, flags)| matches!(flags.try_get_one("json"), Ok(Some(true)))) {
        outcome::promise_json();
    }
    match Command::from_arg_matches(&matches)? {
        Command::Serve(args) => serve::run(*args, warnings),
        Command::Setup(args) => setup::run(&args),
        Command::Check(args) => check::run(*args, warnings),
        Command::Explain(args) => explain::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Warm(args) => images::warm(&args),
        Command::Ls(args) => listings::ls(&args),
        Command::Pin(args) => images::pin(&args),
        Command::Unpin(args) => images::unpin(&args),
        Command::Rm(args) => images::remove(&args),
        Command::Export(args) => export::run(&args),
        Command::Import(args) => import::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Extract(args) => extract::run(&args),
        Command::Copy(args) => copy::run(&args),
        Command::Prune(args) => prune::run(&args),
        Command::Inventory(store) => listings::inventory(&store),
        Command::Missing(args) => listings::missing(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Healthcheck(args) => healthcheck::run(&args),
        Command::Chart(step) => chart::run(&step),
        // From the bare definition, in which this machine's env file has set no defaults.
        Command::Completions(args) => completions::run(&args, Command::command()),
        Command::Man => man::run(&Command::command()),
    }
}

/// The command line's definition with the env file's values, and the warnings about that file.
fn with_variables() -> anyhow::Result<(clap::Command, Vec<String>)> {
    let file = EnvFile::load()?;
    let definition = variables::attach(Command::command(), &file);
    let warnings = variables::check(&definition, &file)?;
    Ok((definition, warnings))
}

fn asks_only_about_the_program() -> bool {
    match Command::try_parse() {
        Ok(command) => matches!(command, Command::Completions(_) | Command::Man),
        // To clap, --help and --version are errors that go to standard output.
        Err(error) => !error.use_stderr(),
    }
}

/// The server's view of the upstreams, for a command that looks at them by itself.
fn load_upstreams(
    routing: &RoutingFlags,
    dial: &DialFlags,
) -> anyhow::Result<(Arc<Resolver>, Arc<Upstreams>)> {
    let watched = Resolver::following(routing)?;
    // No log has been started, and a warning is often the very answer that is being looked for.
    routing.load()?.1.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let resolver = watched.get().clone();
    Ok((resolver, Arc::new(Upstreams::new(watched, dial.upstream_timeout, &Tasks::default())?)))
}
