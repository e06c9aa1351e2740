//! `pullgate export`

use std::fs::File;
use std::io::{IsTerminal, Write, sink, stdout};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::console::Console;
use super::lists::{FetchChoices, SelectionFlags, read_input};
use super::outcome::on_interrupt;
use crate::admin::Command;
use crate::app::admin_client::Client;
use crate::config::{FetchFlags, Size, StoreFlags};
use crate::images::{
    CommandReport, Export, Inventory, Lookup, NamedImage, Output, Savings, Selection, Signing, SigningKey,
    is_lock,
};

/// Anything less is a size whose unit was left out.
const MIN_PART_BYTES: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    images: SelectionFlags,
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
    base: Vec<NamedImage>,
    /// Write what each name resolved to, as a list that gives the same bundle again with -f
    #[arg(long, value_name = "FILE")]
    lock: Option<PathBuf>,
    /// Sign the bundle with this private key in PEM, from openssl or cosign. COSIGN_PASSWORD opens cosign's
    #[arg(long, value_name = "KEY")]
    sign_key: Option<PathBuf>,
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
    let is_piped = args.output == Path::new("-");
    ensure!(!(is_piped && (args.split.is_some() || args.json)), "--split and --json need a file, not -o -");
    ensure!(
        !(is_piped && stdout().is_terminal()),
        "a bundle is not for a terminal; redirect it, or name a file"
    );
    ensure!(args.split.is_none_or(|size| size.0 >= MIN_PART_BYTES), "--split must be at least 64KiB");

    if let Some(lock) = &args.lock {
        ensure!(
            std::path::absolute(lock)? != std::path::absolute(&args.output)?,
            "--lock and --output name one file"
        );
        let is_replaceable =
            || read_input(lock, |text| Ok(text.trim().is_empty() || is_lock(text))).unwrap_or(false);
        ensure!(
            !lock.is_file() || is_replaceable(),
            "--lock would replace {}, which is no lock file",
            lock.display()
        );
    }
    let (selection, lists) = args.images.read()?;
    let without = args.without.as_ref().map(|path| read_input(path, Inventory::parse)).transpose()?;
    let key = args.sign_key.as_ref().map(|path| read_input(path, SigningKey::parse)).transpose()?;
    if !matches!(selection, Selection::Named) {
        Client::expect_store(&args.store)?;
    }
    let console = Console::skipping(args.choices.skip_missing);
    let client = console.attach(Client::creating(&args.store, Some(&args.fetch))?);
    let bundle = (!is_piped).then(|| Output::create(&args.output, args.split.map(|size| size.0)));
    let (mut bundle, mut lock) =
        (bundle.transpose()?, args.lock.as_deref().map(|path| Output::create(path, None)).transpose()?);
    let discarders: Vec<_> = bundle.iter().chain(&lock).map(Output::discarder).collect();
    on_interrupt(|| discarders.into_iter().for_each(|discard| discard()))?;

    let mut resolved = lists.resolve(&client, Lookup::Everything)?;
    let mut report = CommandReport::default();
    if !resolved.failures.is_empty() && !args.choices.skip_missing {
        report.error = Some("no bundle was written, because these entries cannot be resolved".into());
    } else {
        let command = Command::Export(Export {
            images: resolved.images.clone(),
            selection,
            platforms: args.choices.platforms(),
            without: without.unwrap_or_default(),
            delta: args.delta,
            bases: args.base.clone(),
            skip_missing: args.choices.skip_missing,
            lock: lock.is_some(),
        });
        let output: Box<dyn Write> = match &mut bundle {
            Some(bundle) => Box::new(bundle),
            // `Stdout` would look through the bundle for ends of lines.
            None => Box::new(File::from(stdout().as_fd().try_clone_to_owned()?)),
        };
        let mut output = Signing::new(output, key.as_ref());
        report = client.run_from(&command, resolved.take_input(), &mut output)?;
        report.error.is_none().then(|| output.finish()).transpose()?;
        tell_savings(&report, args.delta, &console);
    }

    let mut files = Vec::new();
    if report.error.is_none() {
        if let (Some(lock), Some(path)) = (&mut lock, &args.lock) {
            ensure!(!report.lock.is_empty(), "the running pullgate is older than --lock; restart it");
            let directory = path.parent().unwrap_or(path).join(".");
            lock.write_all(resolved.lock_file(&report, &directory, &client).as_bytes())
                .context("cannot write the lock file")?;
        }
        bundle
            .into_iter()
            .chain(lock)
            .try_for_each(|output| output.finish().map(|paths| files.extend(paths)))?;
    }
    let report = CommandReport { lock: Vec::new(), ..report }.with_failures(resolved.failures);
    let concluded = match is_piped {
        true => console.conclude(&report, "exported", false, sink()),
        false => console.conclude(&report, "exported", args.json, stdout()),
    };
    for file in files {
        eprintln!("wrote {}, {}", file.display(), Size(file.metadata()?.len()));
    }
    concluded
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
