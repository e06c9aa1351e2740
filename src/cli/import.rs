//! `pullgate import`

use std::io::stdout;
use std::path::PathBuf;

use anyhow::Result;

use super::console::Console;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{PolicyFlags, StoreFlags};
use crate::images::{CommandReport, Import, ImportSource};

#[derive(clap::Args)]
pub struct Args {
    /// A bundle or other image archive, one of its parts, a directory, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The repository for images that have none, and the prefix for names that have no registry
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "When no server is running (as for serve)")]
    policy: PolicyFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let sources = ImportSource::group(&args.files)?;
    let console = Console::default();
    let client = console.attach(Client::importing(&args.store, &args.policy)?);
    let (mut all, mut errors) = (CommandReport::default(), Vec::new());
    for source in sources {
        let label = source.name();
        let command = Command::Import(Import { source: label.clone(), name: args.name.clone() });
        let bar = console.bar(&label, source.size());
        let report = client.run_from(&command, move |output| source.send(output, |bytes| bar.inc(bytes)));
        let report = report
            .unwrap_or_else(|error| CommandReport { images: Vec::new(), error: Some(format!("{error:#}")) });
        all.images.extend(report.images);
        errors.extend(report.error.map(|error| format!("{label}: {error}")));
    }
    all.error = Some(errors.join("\n")).filter(|errors| !errors.is_empty());
    console.conclude(&all, "imported", args.json, stdout())
}
