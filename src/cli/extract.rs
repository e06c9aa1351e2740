//! `pullgate extract`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::console::Console;
use super::outcome::print_json;
use crate::app::admin_client::Client;
use crate::config::{FetchFlags, StoreFlags};
use crate::images::{NamedImage, extract};

#[derive(clap::Args)]
pub struct Args {
    /// A file of an ImageSet, a chart, or another artifact, such as site/install.sh or charts/wiki:3.1.0
    #[arg(value_name = "REF")]
    image: NamedImage,
    /// Where to write its files, which replace those of the same names
    #[arg(long, short, value_name = "DIR", default_value = ".")]
    output: PathBuf,
    #[command(flatten)]
    store: StoreFlags,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    fetch: FetchFlags,
}

pub fn run(args: &Args) -> Result<()> {
    let client = Console::default().attach(Client::creating(&args.store, Some(&args.fetch))?);
    let (name, mut out) = (&args.image.name, stdout().lock());
    let (digest, files) = extract(&client, &args.image, &args.output).with_context(|| name.clone())?;
    match args.json {
        true => {
            let image = serde_json::json!({"name": name, "digest": digest, "files": files, "error": null});
            print_json(&mut out, &serde_json::json!({"images": [image], "error": null}))?;
        }
        false => files.iter().try_for_each(|file| writeln!(out, "{}", file.display()))?,
    }
    Ok(())
}
