//! `pullgate prune`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::console::Console;
use super::lists::Lists;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::StoreFlags;
use crate::images::{CommandReport, Lookup};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    what: What,
    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[group(required = true)]
struct What {
    /// Remove the pushed images that have no tag, such as overwritten builds
    #[arg(long)]
    untagged: bool,
    /// Empty the cache; pushed, imported and pinned images stay
    #[arg(long)]
    cache: bool,
    /// Remove the imported images that this list, ImageSet or lock file does not name; repeats
    #[arg(long, value_name = "FILE")]
    keep: Vec<PathBuf>,
}

pub fn run(Args { what, dry_run, store, json }: &Args) -> Result<()> {
    let (lists, dry_run) = (Lists::read(&what.keep)?, *dry_run);
    ensure!(lists.0.iter().all(|list| !list.is_empty()), "a list names no image, so nothing was removed");
    ensure!(
        !lists.0.iter().any(|list| list.is_incomplete),
        "the site's copies of what was left out would go, so nothing was removed; list them, and delete those lines"
    );
    let console = Console::default();
    let client = console.attach(Client::existing(store)?);
    let resolved = lists.resolve(&client, Lookup::ToKeep)?;
    if !resolved.failures.is_empty() {
        let error = Some("nothing was removed, because these entries cannot be resolved".into());
        let report = CommandReport { error, ..Default::default() }.with_failures(resolved.failures);
        return console.conclude_freeing(&report, dry_run, *json);
    }
    // The cache goes last, since the others can move blobs into it.
    let commands = [
        (!what.keep.is_empty()).then_some(Command::PruneImported { keep: resolved.images, dry_run }),
        what.untagged.then_some(Command::PruneUntagged { dry_run }),
        what.cache.then_some(Command::PruneCache { dry_run }),
    ];
    let mut all = CommandReport::default();
    for command in commands.iter().flatten() {
        let report: CommandReport = client.run(command)?;
        all.images.extend(report.images);
        *all.freed.get_or_insert(0) += report.freed.unwrap_or(0);
    }
    console.conclude_freeing(&all, dry_run, *json)
}
