//! `pullgate prune`

use std::io::stdout;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::console::Console;
use super::lists::Lists;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{Size, StoreFlags};
use crate::images::{CommandReport, Lookup};

#[derive(clap::Args)]
pub struct Args {
    /// Remove the imported images that this list, ImageSet or lock file does not name; repeats
    #[arg(long, value_name = "FILE", required = true)]
    keep: Vec<PathBuf>,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let lists = Lists::read(&args.keep)?;
    ensure!(lists.0.iter().all(|list| !list.is_empty()), "a list names no image, so nothing was removed");
    ensure!(
        !lists.0.iter().any(|list| list.is_incomplete),
        "the site's copies of what was left out would go, so nothing was removed; list them, and delete those lines"
    );
    let console = Console::default();
    let client = console.attach(Client::existing(&args.store)?);
    let resolved = lists.resolve(&client, Lookup::ToKeep)?;
    let report = match resolved.failures.is_empty() {
        true => client.run(&Command::PruneImported { keep: resolved.images, dry_run: args.dry_run })?,
        false => {
            let error = Some("nothing was removed, because these entries cannot be resolved".into());
            CommandReport { error, ..Default::default() }.with_failures(resolved.failures)
        }
    };
    let (done, freed) =
        if args.dry_run { ("would be removed", "would be freed") } else { ("removed", "freed") };
    console.conclude(&report, done, args.json, stdout())?;
    eprintln!("{} {freed}", Size(report.freed.unwrap_or(0)));
    Ok(())
}
