//! `pullgate export`

use std::fs::File;
use std::io::{IsTerminal, sink, stdout};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::console::Console;
use super::images::{ImageFlags, PlatformFlags, read_input};
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{FetchFlags, Size, StoreFlags, duration};
use crate::images::{CommandReport, Export, Inventory, Output, Savings, Selection};
use crate::oci::ImageName;

/// Anything less is a size whose unit was left out.
const MIN_PART_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    images: ImageFlags,
    /// Every image that `ls` shows, with the platforms that are stored
    #[arg(long, conflicts_with = "pulled_since")]
    all: bool,
    /// Every image that clients pulled within this time, such as 2h, with the platforms that they pulled
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pulled_since: Option<Duration>,
    /// The bundle to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Write FILE.001, FILE.002 and so on, of at most this size each, such as 4GB
    #[arg(long, value_name = "SIZE")]
    split: Option<Size>,
    /// Leave out the blobs of the site that printed this with `pullgate inventory`
    #[arg(long, value_name = "INVENTORY")]
    without: Option<PathBuf>,
    /// Send each layer as its difference from layers that the site has. The site needs a pullgate that reads bundle format 2
    #[arg(long, requires = "without")]
    delta: bool,
    /// An earlier image that the site has, for --delta; repeats [default: chosen from those cached or exported here]
    #[arg(long, value_name = "REF", requires = "delta")]
    base: Vec<ImageName>,
    #[command(flatten)]
    platforms: PlatformFlags,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fetch: FetchFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let is_piped = args.output == Path::new("-");
    let selection = match (args.all, args.pulled_since) {
        (true, _) => Selection::All,
        (false, Some(time)) => Selection::PulledWithin(time),
        (false, None) => Selection::Named,
    };
    let is_named = matches!(selection, Selection::Named);
    ensure!(!(is_named && args.images.is_empty()), "name some images, or pass -f, --all or --pulled-since");
    ensure!(!(is_piped && (args.split.is_some() || args.json)), "--split and --json need a file, not -o -");
    ensure!(
        !(is_piped && stdout().is_terminal()),
        "a bundle is not for a terminal; redirect it, or name a file"
    );
    ensure!(args.split.is_none_or(|size| size.0 >= MIN_PART_BYTES), "--split must be at least 64KiB");

    let without = args.without.as_ref().map(|path| read_input(path, Inventory::parse)).transpose()?;
    let (images, platforms) = (args.images.read()?, args.platforms.platforms());
    let (without, delta, bases) = (without.unwrap_or_default(), args.delta, args.base.clone());
    let command = Command::Export(Export { images, selection, platforms, without, delta, bases });
    if !is_named {
        Client::expect_store(&args.store)?;
    }
    let console = Console::default();
    let client = console.attach(Client::creating(&args.store, Some(&args.fetch))?);
    if is_piped {
        // `Stdout` would look through the bundle for ends of lines.
        let report = client.run_into(&command, File::from(stdout().as_fd().try_clone_to_owned()?))?;
        tell_savings(&report, delta, &console);
        return console.conclude(&report, "exported", false, sink());
    }
    let mut output = Output::create(&args.output, args.split.map(|size| size.0))?;
    let report: CommandReport = client.run_into(&command, &mut output)?;
    let files = if report.error.is_none() { output.finish()? } else { Vec::new() };
    tell_savings(&report, delta, &console);
    console.conclude(&report, "exported", args.json, stdout())?;
    for file in files {
        eprintln!("wrote {}, {}", file.display(), Size(file.metadata()?.len()));
    }
    Ok(())
}

fn tell_savings(report: &CommandReport, was_asked_for: bool, console: &Console) {
    if was_asked_for && report.error.is_none() && report.images.iter().all(|image| image.delta.is_none()) {
        console.say("warning: the running pullgate is older than --delta, so every layer went whole");
    }
    for image in &report.images {
        let Some(Savings { saved, layers }) = &image.delta else { continue };
        let total = layers.iter().fold(0_u64, |sum, layer| sum.saturating_add(layer.size));
        console.say(&match (100 * u128::from(*saved)).checked_div(total.into()) {
            Some(percent) => {
                format!("{}: saved {} of {} ({percent}%)", image.name, Size(*saved), Size(total))
            }
            None => format!("{}: the site has all of its layers", image.name),
        });
        for (layer, why) in layers.iter().filter_map(|layer| Some((layer, layer.whole.as_ref()?))) {
            console.say(&format!("  {} ({}) went whole: {why}", layer.digest, Size(layer.size)));
        }
    }
}
