//! `pullgate copy`

use std::io::{Write, sink, stdout};

use anyhow::Result;

use super::console::Console;
use super::lists::{FetchChoices, SelectionFlags};
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{FetchFlags, StoreFlags};
use crate::images::{CommandReport, Copy, Destination, Lookup, Selection};

#[derive(clap::Args)]
#[command(mut_arg("platform", |flag| flag.help("Which platforms of an image to take, such as linux/arm64; repeats [default: those of the ImageSet, or else all that can be had]")))]
pub struct Args {
    #[command(flatten)]
    images: SelectionFlags,
    /// The registry, and perhaps a prefix for the repositories, such as https://harbor.example.com/site
    #[arg(long, value_name = "URL[/PREFIX]")]
    to: String,
    /// Put each image's registry in its path: PREFIX/REGISTRY/REPOSITORY
    #[arg(long)]
    keep_registry: bool,
    /// If the registry refuses an index for the platforms that it lacks, tag a new index without them. That has another digest
    #[arg(long)]
    trim_index: bool,
    #[command(flatten)]
    choices: FetchChoices,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fetch: FetchFlags,
}

pub fn run(args: &Args) -> Result<()> {
    // Not parsed by clap, whose error would quote a password in it.
    let to: Destination = args.to.parse().map_err(|why| anyhow::anyhow!("--to: {why}"))?;
    let (selection, lists) = args.images.read()?;
    if !matches!(selection, Selection::Named) {
        Client::expect_store(&args.store)?;
    }
    let console = Console::skipping(args.choices.skip_missing);
    let client = console.attach(Client::creating(&args.store, Some(&args.fetch))?);
    let mut resolved = lists.resolve(&client, Lookup::Everything)?;
    let command = Command::Copy(Copy {
        images: resolved.images.clone(),
        selection,
        platforms: args.choices.platforms(),
        to,
        keep_registry: args.keep_registry,
        trim_index: args.trim_index,
    });
    let report: CommandReport = client.run_from(&command, resolved.take_input(), sink())?;
    let report = report.with_failures(resolved.failures);
    if args.json {
        return console.conclude(&report, "copied", true, stdout());
    }
    // The output as a whole is a registries.yaml.
    let mut out = stdout().lock();
    for image in report.images.iter().filter(|image| image.error.is_none()) {
        image.digest.iter().try_for_each(|digest| writeln!(out, "# {}\t{digest}", image.name))?;
    }
    report
        .registries
        .iter()
        .filter(|_| report.failures() < report.images.len())
        .try_for_each(|yaml| write!(out, "{yaml}"))?;
    console.conclude(&report, "copied", false, sink())
}
