//! `pullgate import`

use std::io::{sink, stdout};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::console::Console;
use super::lists::read_input;
use super::outcome::Incomplete;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{PolicyFlags, StoreFlags};
use crate::images::{Collected, CommandReport, Import, ImportSource, verifying_key};
use crate::policy::signatures::Signer;

#[derive(clap::Args)]
pub struct ArchiveFlags {
    /// A bundle or other image archive, one of its parts, a directory, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Refuse an archive unless it is a bundle that this public key in PEM has signed; repeats, and any one will do
    #[arg(long, value_name = "KEY")]
    verify_key: Vec<PathBuf>,
}

impl ArchiveFlags {
    pub fn read(&self) -> Result<(Vec<ImportSource>, Arc<[Signer]>)> {
        let keys =
            self.verify_key.iter().map(|path| read_input(path, verifying_key)).collect::<Result<_>>()?;
        for whole in self.files.iter().filter(|it| it.is_file() && it.with_added_extension("001").is_file()) {
            eprintln!(
                "warning: {0} is read, and not the parts beside it; for those, name {0}.001",
                whole.display()
            );
        }
        Ok((ImportSource::group(&self.files)?, keys))
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    archives: ArchiveFlags,
    /// The repository for images that have none, and the prefix for names that have no registry
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Make the images pushed ones, as when moving from registry:2
    #[arg(long)]
    pushed: bool,
    /// Copy the parts to this directory, and import them once all are there; until then, exit with 3
    #[arg(long, value_name = "DIR")]
    collect: Option<PathBuf>,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "When no server is running (as for serve)")]
    policy: PolicyFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let (mut sources, keys) = args.archives.read()?;
    let collected = args.collect.as_deref().map(|directory| collect(&sources, directory)).transpose()?;
    collected.iter().for_each(|collected| sources = vec![ImportSource::Parts(collected.parts.clone())]);
    let console = Console::default();
    let client = console.attach(Client::importing(&args.store, &args.policy)?);
    let (mut all, mut errors) = (CommandReport::default(), Vec::new());
    for source in sources {
        let label = source.name();
        let import = Import { source: label.clone(), name: args.name.clone() };
        let command = if args.pushed { Command::ImportPushed(import) } else { Command::Import(import) };
        let (bar, sent, keys) = (console.bar(&label, source.size()), source.clone(), keys.clone());
        let report =
            client.run_from(&command, move |output| sent.send(output, &keys, |bytes| bar.inc(bytes)), sink());
        let report = report.unwrap_or_else(|error| CommandReport {
            error: Some(format!("{error:#}")),
            ..Default::default()
        });
        let diagnosis =
            (report.error.is_some() || report.failures() > 0).then(|| source.diagnose()).flatten();
        all.images.extend(report.images);
        errors.extend(report.error.into_iter().chain(diagnosis).map(|error| format!("{label}: {error}")));
    }
    all.error = Some(errors.join("\n")).filter(|errors| !errors.is_empty());
    console.conclude(&all, "imported", args.json, stdout())?;
    Ok(collected.map_or(Ok(()), Collected::remove)?)
}

/// Fails unless all the parts are there now.
fn collect(sources: &[ImportSource], directory: &std::path::Path) -> Result<Collected> {
    let [ImportSource::Parts(parts)] = sources else {
        bail!("--collect takes the numbered parts of one archive")
    };
    let collected = parts.collect_in(directory)?;
    match (collected.damaged.join(", "), collected.awaited.join(", ")) {
        (damaged, _) if !damaged.is_empty() => bail!(
            "carry these parts again; damaged: {damaged}; if they are of a newer bundle, first delete {}",
            collected.directory.display()
        ),
        (_, awaited) if !awaited.is_empty() => {
            bail!(Incomplete(format!("nothing is imported yet; still to come: {awaited}")))
        }
        _ => Ok(collected),
    }
}
