//! `pullgate inspect`

use std::collections::BTreeSet;
use std::io::{Write, stdout};

use anyhow::{Result, bail};

use super::console::Console;
use super::import::ArchiveFlags;
use super::listings::columns;
use super::outcome::print_json;
use crate::config::Size;
use crate::images::{Inspection, inspect};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    archives: ArchiveFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (sources, keys) = args.archives.read()?;
    let [source] = &sources[..] else { bail!("name one archive, or the parts of one") };
    let bar = Console::default().bar(&source.name(), source.size());
    let mut inspection = inspect(source.clone(), &keys, move |bytes| bar.inc(bytes))?;
    if let Some(error) = &mut inspection.error {
        error.extend(source.diagnose().map(|diagnosis| format!("; {diagnosis}")));
    }
    match args.json {
        true => print_json(&mut stdout(), &inspection)?,
        false => print(&mut stdout().lock(), &inspection)?,
    }
    inspection.error.map_or(Ok(()), |error| bail!("{}: {error}", source.name()))
}

fn print(
    out: &mut impl Write,
    Inspection { format, signed, verified, intact, images, .. }: &Inspection,
) -> Result<()> {
    let rows = images.iter().map(|image| {
        let platforms: Vec<_> = image.platforms.iter().map(ToString::to_string).collect();
        [
            image.name.clone(),
            image.digest.as_ref().map(ToString::to_string).unwrap_or_default(),
            platforms.join(","),
            Size(image.size).to_string(),
            Size(image.carried).to_string(),
            image.attachments.to_string(),
            image.needs.len().to_string(),
        ]
    });
    write!(
        out,
        "{}",
        columns(["IMAGE", "DIGEST", "PLATFORMS", "SIZE", "CARRIED", "ATTACHED", "NEEDS"], rows)
    )?;
    images.iter().try_for_each(|image| {
        image.error.iter().try_for_each(|error| writeln!(out, "{}: {error}", image.name))
    })?;
    let kind = format.map_or("another tool's archive".into(), |format| format!("bundle {format}"));
    let signature = match (signed, verified) {
        (_, true) => "verified",
        (true, false) => "present, and not verified",
        (false, false) => "none",
    };
    writeln!(
        out,
        "\nformat: {kind}\nsignature: {signature}\nintact: {}",
        if *intact { "yes" } else { "no" }
    )?;
    let needs: BTreeSet<_> = images.iter().flat_map(|image| &image.needs).collect();
    writeln!(out, "blobs that the site must have: {}", needs.len())?;
    Ok(needs.iter().try_for_each(|digest| writeln!(out, "  {digest}"))?)
}
