//! Puts the same work through pullgate, a direct pull, `docker-registry` and nginx, and prints a Markdown
//! table. Run it with `scripts/bench`. Each module under `scenario` describes its method.
//!
//! Every reply is compared with the bytes expected, and a wrong one ends its scenario with a panic. A missed
//! target is a result and not an error: only a broken scenario makes the exit status non-zero.

mod client;
mod contender;
mod nginx;
mod report;
mod rounds;
mod scenario;
mod upstream;
mod usage;

use std::panic::catch_unwind;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::contender::{Contender, Field};
use crate::scenario::Scenario;

/// Compares pullgate with a direct pull, docker-registry and nginx.
#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Options {
    /// What to measure [default: everything]
    scenarios: Vec<Scenario>,

    /// Whom to measure, separated by commas [default: all]
    #[arg(short, long, value_delimiter = ',')]
    contenders: Vec<Contender>,

    /// The pullgate to measure
    #[arg(long, env = "PULLGATE_BINARY", default_value = env!("CARGO_BIN_EXE_pullgate"))]
    binary: PathBuf,

    /// Another build of pullgate, by its absolute path, to take turns with it in the hits and the cold pulls
    #[arg(long)]
    baseline: Option<PathBuf>,

    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs this program too.
    if cfg!(debug_assertions) {
        eprintln!("The benchmark needs an optimised build: run scripts/bench.");
        return ExitCode::SUCCESS;
    }
    let options = Options::parse();
    let mut contenders = chosen(&options.contenders);
    contenders.extend(options.baseline.as_ref().map(|_| Contender::Baseline));
    let field = Field { contenders, binary: options.binary, baseline: options.baseline };
    allow_every_file_descriptor();

    let (mut rows, mut broken) = (Vec::new(), Vec::new());
    for scenario in chosen(&options.scenarios) {
        eprintln!("{scenario:?}");
        match catch_unwind(|| scenario.run(&field)) {
            Ok(measured) => rows.extend(measured),
            Err(_) => broken.push(scenario),
        }
    }
    report::print(&field, &rows);
    if broken.is_empty() {
        return ExitCode::SUCCESS;
    }
    println!("\nThese scenarios failed, and are missing above: {broken:?}");
    ExitCode::FAILURE
}

/// Those named, or all if none was, in their usual order.
fn chosen<T: clap::ValueEnum + PartialEq>(named: &[T]) -> Vec<T> {
    T::value_variants().iter().filter(|value| named.is_empty() || named.contains(value)).cloned().collect()
}

/// This process and the servers, which inherit the limit, each hold one end of 10,000 connections.
fn allow_every_file_descriptor() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
}
